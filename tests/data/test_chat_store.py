"""`yalm prepare --chat`, and the rows that its stores give."""

import collections
import contextlib
import csv
import json
import operator
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.chats import CHATML, END, UNMARKED, dialogue, stored, sums, write_chats, write_tokenizer
from yalm_jax.data.chat import ChatTemplate
from yalm_jax.data.conversations import read_conversation
from yalm_jax.data.corpus import Corpus, Source, fingerprint
from yalm_jax.data.packing import Conversations, PackedOrder, RepackedOrder
from yalm_jax.data.prepare import chat_job, store_writer
from yalm_jax.data.prepare.chat_reader import ChatReader
from yalm_jax.data.showing import row_text
from yalm_jax.data.store import SPLITS, TokenStore
from yalm_jax.data.stream import Boundary, TokenStream
from yalm_jax.errors import UserError

FROZEN = Path(__file__).parent / "frozen/chat_store_v2"
PAIRS = [("What is 1,5?", 'A "number".'), ("Grüße", "Hallo\nWelt"), ("q", "a")]
NAMES = st.sampled_from(["messages", "conversations", "prompt", "completion", "system", "tools"])
ATOMS = st.sampled_from([None, True, 0, 1.5, "", "a", "user", "gpt", "[]", [], {}, [{"text": 1}]])
KEYS = st.sampled_from(["role", "content", "from", "value", "weight", "tool_calls", "thinking"])
MESSAGES = st.builds(
    operator.or_, st.sampled_from(dialogue("q", "a")), st.dictionaries(KEYS, ATOMS, max_size=2)
)
VALUES = ATOMS | st.lists(MESSAGES, max_size=3)
LENGTHS = st.lists(st.integers(2, 24), min_size=1, max_size=40)


@pytest.fixture
def prepare(yalm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokenizer(tmp_path / "model")

    def run(*arguments, out="store", code=0):
        return yalm("prepare", *arguments, "--chat", "--tokenizer=model", "--out", out, code=code)

    return run


def everything(folder="store"):
    return sorted(one for name in SPLITS for one in stored(TokenStore(folder), name))


def encoded(conversations):
    template = ChatTemplate(TokenStore("store").tokenizer)
    pairs = (template.encode(read_conversation({"messages": one})) for one in conversations)
    return sorted((tuple(ids.tolist()), tuple(mask.tolist())) for ids, mask in pairs)


def share_gpt(question, answer):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def write_records(file, records):
    if file.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    elif file.suffix == ".json":
        file.write_text(json.dumps(records, indent=2))
    else:
        file.write_text("\n".join(map(json.dumps, records)))


FORMS = {
    "messages.jsonl": lambda q, a: {"prompt": q, "messages": dialogue(q, a)},
    "array.json": share_gpt,
    "pairs.jsonl": lambda q, a: {"prompt": q, "completion": a},
    "lists.parquet": lambda q, a: {"prompt": dialogue(q), "completion": dialogue(q, a)[1:], "raw": b"\0"},
    "share.parquet": share_gpt,
    "pairs.csv": None,
    "lists.tsv": None,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_store(prepare, name):
    file = Path(name)
    if file.suffix == ".csv":
        text = 'Export\n\nPrompt;Completion\nWhat is 1,5?;"A ""number""."\nGrüße;"Hallo\nWelt"\nq;a\n'
        file.write_text(text, "utf-8-sig")
    elif file.suffix == ".tsv":
        with file.open("w", newline="") as stream:
            rows = [(number, json.dumps(dialogue(*pair))) for number, pair in enumerate(PAIRS)]
            csv.writer(stream, delimiter="\t").writerows([("id", "messages"), *rows])
    else:
        write_records(file, [FORMS[name](*pair) for pair in PAIRS])
    assert "train: 2 conversations" in prepare(file).out
    assert everything() == encoded(dialogue(*pair) for pair in PAIRS)


@pytest.mark.parametrize("flag", ["loss", "train", "training"])
def test_other_trainers_names_for_a_system_prompt_and_a_mask_are_read(flag):
    turns = dialogue("q", "wrong", "r", "right")
    turns[1][flag] = False
    messages, counted, *_ = read_conversation({"system_prompt": "s", "messages": turns})
    assert (messages[0], counted) == ({"role": "system", "content": "s"}, [4])


def test_only_a_completions_turns_count_and_a_system_field_comes_first():
    record = {"system": "s", "prompt": dialogue("q", "a", "r"), "completion": "b"}
    messages, counted, *_ = read_conversation(record)
    assert (messages, counted) == ([{"role": "system", "content": "s"}, *dialogue("q", "a", "r", "b")], [4])
    assert read_conversation({"chosen": dialogue("q", "a")}, "chosen").counted == [1]
    repeated = [{"role": "system", "content": "s", "weight": 0}, *dialogue("q", "a")]
    assert read_conversation({"system": "s", "messages": repeated}).messages == repeated


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.parquet"])
def test_a_list_of_answers_takes_its_question_from_the_prompt(tmp_path, name):
    whole = dialogue("q", "a")
    write_records(tmp_path / name, [{"prompt": whole[:1], "chosen": one} for one in (whole[1:], whole)])
    found = ChatReader(field="chosen").conversations([tmp_path / name])
    assert [one.conversation[:2] for one in found] == [(whole, [1])] * 2
    with pytest.raises(UserError, match="'prompt', 'chosen'"):
        list(ChatReader().conversations([tmp_path / name]))


@pytest.mark.parametrize(("name", "form"), [("calls.jsonl", json.dumps), ("calls.parquet", dict)])
def test_a_tool_call_reaches_the_template_with_its_own_arguments_as_an_object(tmp_path, name, form):
    def calling(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [*dialogue("q"), {"role": "assistant", "tool_calls": [call]}]

    given = {"city": "Oslo"}, {"days": 2}
    write_records(tmp_path / name, [{"messages": calling(form(one)), "tools": "[]"} for one in given])
    found = [one.conversation for one in ChatReader().conversations([tmp_path / name])]
    assert [(one.messages, one.tools) for one in found] == [(calling(one), None) for one in given]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([], "not an object"),
        ({"instruction": "q", "output": "a"}, "its fields are: 'instruction', 'output'"),
        ({"prompt": "q", "completion": " "}, "'completion' is empty"),
        ({"prompt": "2+2", "completion": 4}, "neither text nor a list"),
        ({"messages": "q"}, "not a list"),
        ({"messages": []}, "from 1 to 2,048"),
        ({"messages": dialogue(*"qa" * 1025)}, "from 1 to 2,048"),
        ({"messages": ["q", "a"]}, "Message 1 is not an object"),
        ({"messages": dialogue("q")}, "no message of the assistant's"),
        ({"messages": dialogue("q", None)}, "Message 2 has no text"),
        ({"messages": dialogue("q", 4)}, "Message 2 has no text"),
        ({"messages": dialogue([{"type": "image"}], "a")}, "a part that is not text"),
        ({"messages": dialogue("q", "\ud800")}, "surrogate"),
        ({"messages": dialogue("q", "a" * 2**23)}, "characters"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "may or may not be the assistant's"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "neither 0 nor 1"),
        (
            {"system": "s", "messages": [{"role": "system", "content": "t"}, *dialogue("q", "a")]},
            "two different",
        ),
    ],
)
def test_a_bad_record_is_refused(record, message):
    with pytest.raises(UserError, match=message):
        read_conversation(record)


@given(st.dictionaries(NAMES, VALUES))
def test_any_record_is_read_or_refused_in_words(record):
    with contextlib.suppress(UserError):
        messages, counted, *_ = read_conversation(record)
        assert {messages[place]["role"] for place in counted} == {"assistant"}


def test_bad_records_are_named_or_counted(prepare):
    write_tokenizer(Path("model"), UNMARKED)
    file = write_chats(
        Path("chats.jsonl"), [*sums(3), [{"role": "system", "content": "s!"}, *dialogue("q", "a")]]
    )
    assert "chats.jsonl, line 4: The chat template leaves out message 1" in prepare(file, code=1).err
    file.write_text(file.read_text() + '{"text": "t"}\n')
    assert "chats.jsonl, line 5: It has no field `messages`" in prepare(file, code=1).err
    said = prepare(file, "--skip-bad").err
    assert "Skipped 1 bad record(s)" in said
    assert "Skipped 1 conversation(s)" in said
    assert everything() == encoded(sums(3))
    Path("book.txt").write_text("Once upon a time")
    assert "book.txt is plain text" in prepare("book.txt", out="other", code=1).err


def test_a_command_that_does_not_fit_its_input_names_the_option(prepare, yalm):
    file = write_chats(Path("chats.jsonl"), sums(3))
    assert "`yalm prepare --chat`" in yalm("prepare", file, "--tokenizer=model", "--out=a", code=1).err
    assert "with --tokenizer" in yalm("prepare", file, "--chat", "--out=a", code=1).err
    said = yalm("prepare", file, "--chat", "--tokenizer=bytes", "--out=a", code=1).err
    assert "has no chat template" in said
    write_records(file, [{"chosen": one} for one in sums(3)])
    assert "its fields are: 'chosen'" in prepare(file, code=1).err
    prepare(file, "--field=chosen")
    assert everything() == encoded(sums(3))


def test_shards_and_small_files_make_the_same_store(prepare, yalm, monkeypatch):
    prepare(file := write_chats(Path("chats.jsonl"), sums(60)), "--validation=0.1")
    monkeypatch.setattr(chat_job, "BLOCK_CHARS", 2000)
    monkeypatch.setattr(store_writer, "FILE_TOKENS", 256)
    monkeypatch.setattr(store_writer, "CHUNK_TOKENS", 64)
    for shard in "0/2", "1/2":
        prepare(file, "--validation=0.1", "--shard", shard, out="joined")
    for name in SPLITS:
        assert stored(TokenStore("joined"), name) == stored(TokenStore("store"), name)
    masks = [mask for _, mask in stored(TokenStore("store"), "validation")]
    expected = {"documents": 6, "tokens": sum(map(len, masks)), "targets": sum(map(sum, masks))}
    assert json.loads(yalm("data", "show", "joined", "--json").out)["splits"]["validation"] == expected


def test_no_question_is_on_both_sides_unless_many_open_with_it(prepare):
    twice = [dialogue(f"q{n}", answer) for n in range(20) for answer in "ab"]
    prepare(write_chats(Path("twice.jsonl"), twice), "--validation=0.5")
    train, held = ({ids[: ids.index(END)] for ids, _ in stored(TokenStore("store"), name)} for name in SPLITS)
    assert (len(train), len(held), train & held) == (10, 10, set())

    write_chats(Path("train.jsonl"), [*twice, *(dialogue("Hi", "Hello", f"{n}?", "Yes") for n in range(20))])
    write_chats(Path("validation.jsonl"), [dialogue("q0", "c"), dialogue("Hi", "Hello", "0?", "Yes")])
    write_chats(Path("test.jsonl"), [dialogue("q1", "c")])
    said = prepare("train.jsonl", "validation.jsonl", "test.jsonl", out="given")
    assert "Leaving out 5 training conversation(s)" in said.err
    assert [split.documents for split in TokenStore("given").summaries.values()] == [55, 2]
    assert "none can be held out" in prepare(write_chats(Path("one.jsonl"), twice[:2]), out="one", code=1).err


def conversations_in(order, cursors):
    numbers = {start: number for number, start in enumerate(order.conversations.starts.tolist())}
    rows = [order.pieces(cursor) for cursor in cursors]
    assert all(0 < sum(stop - start for start, stop in row) <= order.window for row in rows)
    pieces = [(numbers[start], stop - start) for row in rows for start, stop in row]
    assert all(order.conversations.lengths[number] == size + 1 for number, size in pieces)
    return [number for number, _ in pieces]


@given(LENGTHS, st.integers(1, 30))
def test_each_epoch_has_every_conversation_that_fits_once_and_whole(lengths, window):
    order = PackedOrder(Conversations(np.array([2, *lengths]), ""), window, seed=3)
    fitting = [number for number, length in enumerate([2, *lengths]) if length <= window + 1]
    for first in 0, order.windows:
        assert sorted(conversations_in(order, range(first, first + order.windows))) == fitting
    used = [sum(stop - start for start, stop in order.pieces(cursor)) for cursor in range(order.windows)]
    assert sum(size <= window / 2 for size in used) <= 1


@given(LENGTHS, st.lists(st.tuples(st.integers(0, 12), st.integers(1, 9)), max_size=3))
def test_longer_rows_repeat_no_conversation_within_an_epoch(lengths, rises):
    order, cursor = PackedOrder(Conversations(np.array([2, *lengths]), ""), 8, seed=0), 0
    seen = collections.defaultdict(list)

    def read(count):
        for one in range(cursor, cursor + count):
            seen[order.epoch(one)] += conversations_in(order, [one])
        return cursor + count

    for count, rise in rises:
        order = RepackedOrder(order, read(count), order.window + rise)
        cursor = order.first
    epoch = order.epoch(cursor)
    read((epoch + 1) * order.windows - cursor)
    assert all(len(set(numbers)) == len(numbers) for numbers in seen.values())
    assert sorted(seen[epoch]) == np.flatnonzero(order.conversations.fit(order.window)).tolist()


def test_a_mixture_leaves_the_rows_of_each_source_as_they_were(prepare):
    write_tokenizer(Path("model"), UNMARKED, end="<|endoftext|>")  # each turn ends as a document does
    prepare(write_chats(Path("chats.jsonl"), sums(40)))
    chat = TokenStore("store")
    text = store_writer.store_texts([f"Text {n} " * 5 for n in range(200)], chat.tokenizer, "text", 0.05)
    boundary = Boundary(chat.tokenizer.eos)
    mixed = Corpus([Source("chat", 1, chat), Source("text", 1, text)]).stream(64, 0, boundary).rows(0, 8, 64)
    alone = [
        TokenStream([chat.split("train")], 64, 0).rows(0, 4, 64),
        TokenStream([text.split("train")], 64, 0, boundary=boundary).rows(0, 4, 64),
    ]
    for source, rows in enumerate(alone):
        np.testing.assert_array_equal(np.array(mixed)[:, source::2], rows)
    assert alone[1].segments.any()


def test_a_mixture_takes_the_template_of_its_conversations_and_refuses_two(prepare):
    prepare(file := write_chats(Path("chats.jsonl"), sums(5)))
    base = write_tokenizer(Path("model"), "", end="<|endoftext|>")
    text = Source("text", 1, store_writer.store_texts(["Text " * 99], base, "text", 0.1))
    chat = Source("chat", 1, TokenStore("store"))
    tokenizer = Corpus([text, chat]).tokenizer
    assert (tokenizer.chat_template, tokenizer.stop_ids[0]) == (CHATML, END)
    write_tokenizer(Path("model"), UNMARKED)
    prepare(file, out="other")
    with pytest.raises(UserError, match="another chat template"):
        Corpus([chat, Source("other", 1, TokenStore("other"))])


def test_version_2_opens_and_keeps_its_order():
    store = TokenStore(FROZEN)
    assert fingerprint(store) == "418257fbe6b63f39"
    rows = TokenStream([store.split("train")], 16, seed=0).rows(0, 3, 16)
    assert [row_text(rows, number, store.tokenizer) for number in range(3)] == [
        "10*10=⟦100</s>⟧\n7=⟦7</s>⟧\n(padding: 4)",
        "2+2=⟦4</s>⟧+1=⟦5</s>⟧\n1+1=⟦2</s>⟧\n(padding: 1)",
        "9*9*9=⟦729</s>⟧\n3-1=⟦2</s>⟧\n(padding: 2)",
    ]


def test_a_store_whose_arrays_disagree_is_refused(tmp_path):
    copy = shutil.copytree(FROZEN, tmp_path / "store")
    shutil.rmtree(copy / "train_mask/c")
    with pytest.raises(UserError, match="train_mask is damaged"):
        fingerprint(TokenStore(copy))
    description = json.loads((copy / "store.json").read_text())
    description["train"]["documents"] += 1
    (copy / "store.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match="train_lengths is damaged"):
        TokenStore(copy).split("train")
