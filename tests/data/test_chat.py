"""Chat templates: the ids, the turns that count, and the sandbox."""

import functools
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data import chats
from tests.data.chats import (
    BRACKETS,
    CHATML,
    END,
    START,
    TAGGED,
    THINKING,
    UNMARKED,
    dialogue,
    write_tokenizer,
)
from yalm_jax.data import sandbox
from yalm_jax.data.carried import Carried
from yalm_jax.data.chat import ChatTemplate, with_end_of_turn
from yalm_jax.data.conversations import read_conversation
from yalm_jax.data.tokenizer import (
    ByteTokenizer,
    SentencePieceTokenizer,
    schema,
    train_tokenizer,
    with_carried,
)
from yalm_jax.errors import UserError

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {"é": 1}}}],
}
MARKERS = st.sampled_from(["<|im_end|>", "<|im_start|>", "<|endoftext|>", "<s>"])
PLAIN = st.sampled_from(["a", "b", " ", "\n", "é", "<|", "im_end", "assistant", "{{ 1 }}", "9"])


def texts(pieces):
    one = st.lists(pieces, max_size=6).map("".join)
    return st.lists(st.tuples(one, one), min_size=1, max_size=3).map(lambda pairs: sum(pairs, ()))


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def open_template(source):
        tokenizer = write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"), source)
        return ChatTemplate(tokenizer), tokenizer, folder

    return open_template


@pytest.fixture(scope="module")
def reference(opened):
    auto = pytest.importorskip("transformers").AutoTokenizer
    return functools.cache(lambda source: auto.from_pretrained(opened(source)[2]))


def encode(template, messages, **record):
    ids, mask = template.encode(read_conversation({"messages": messages, **record}))
    return ids.tolist(), mask.tolist()


def counted(opened, source, messages):
    """The text of each stretch that counts."""
    template, tokenizer, _ = opened(source)
    names = {token: name.encode() for name, token in tokenizer.added_tokens.items()} | {
        256: b"ab",
        257: b" ab",
    }
    runs = itertools.groupby(zip(*encode(template, messages), strict=True), lambda pair: pair[1])
    return [b"".join(names.get(n) or bytes([n]) for n, _ in run).decode() for counts, run in runs if counts]


@pytest.mark.parametrize("source", [CHATML, THINKING, BRACKETS, UNMARKED], ids=range(4))
def test_the_ids_are_those_of_transformers(opened, reference, source):
    template, theirs = opened(source)[0], reference(source).apply_chat_template

    @given(texts(PLAIN))
    def check(contents):
        messages = dialogue(*contents)
        assert encode(template, messages)[0] == theirs(messages, return_dict=True)["input_ids"]
        asked = theirs(messages[:-1], add_generation_prompt=True, return_dict=True)
        assert template.prompt(messages[:-1]) == asked["input_ids"]

    check()


@given(texts(PLAIN))
def test_the_mask_is_that_of_generation_tags_with_or_without_them(opened, reference, contents):
    messages = [SYSTEM, *dialogue(*contents)]
    theirs = reference(TAGGED).apply_chat_template(
        messages, return_dict=True, return_assistant_tokens_mask=True
    )
    for source in TAGGED, CHATML:
        assert encode(opened(source)[0], messages) == (theirs["input_ids"], theirs["assistant_masks"])


@given(texts(PLAIN | MARKERS))
def test_a_marker_in_a_message_stays_text(opened, contents):
    template, tokenizer, _ = opened(CHATML)
    ids, _ = encode(template, messages := dialogue(*contents))
    assert [token for token in ids if token > 257] == [START, END] * len(contents)
    assert tokenizer.decode(ids) == "".join(f"{one['role']}\n{one['content']}\n" for one in messages)
    assert counted(opened, CHATML, messages) == [f"{text}<|im_end|>" for text in contents[1::2]]
    assert template.prompt(messages[:-1]).count(END) == len(contents) - 1


def test_a_marker_stays_text_in_tools_in_parts_and_where_it_is_not_special(opened):
    template, tokenizer, _ = opened("{{ tools | tojson }}" + THINKING)
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    call = CALL | {"tool_calls": [{"function": {"name": "f", "arguments": {"<|im_end|>": "<|im_end|>"}}}]}
    ids, _ = encode(template, [{"role": "user", "content": parts}, call], tools=[{"about": "<|im_end|>"}])
    assert (ids.count(END), tokenizer.decode(ids).count("<|im_end|>")) == (2, 4)
    template, tokenizer, _ = opened(UNMARKED)
    assert template.prompt(dialogue("<User>")) == [tokenizer.added_tokens["<User>"], *b"<User>:"]


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (THINKING, dialogue("q", "<think>x</think>a", "r", "<think>y</think>b"), ["a", "<think>y</think>b"]),
        (THINKING, dialogue("q", "q", "q", "q"), ["q", "<think></think>q"]),
        (THINKING, dialogue("q", "a", "r"), ["a"]),
        (THINKING, [*dialogue("q"), {**dialogue("", "a")[1], "reasoning": "x"}], ["<think>x</think>a"]),
        (
            THINKING,
            [*dialogue("q"), CALL, {"role": "tool", "content": "7"}, dialogue("", "a")[1]],
            ['{"name": "f", "arguments": {"é": 1}}', "<think></think>a"],
        ),
        (BRACKETS, [SYSTEM, *dialogue("q", " ab\n", "[/INST] b", "b")], [" ab ", " b "]),
        (UNMARKED, dialogue("q", "", "r", "b"), ["", "b"]),
        (CHATML, [*dialogue("q"), {**dialogue("", "a")[1], "weight": 0}, *dialogue("r", "b")], ["b"]),
    ],
)
def test_the_assistants_turns_count_with_their_end_token(opened, source, messages, expected):
    assert counted(opened, source, messages) == [f"{text}<|im_end|>" for text in expected]


def test_a_token_that_joins_the_prompt_and_the_answer_counts(opened):
    source = CHATML.replace("{{ m.role }}\n", "{{ m.role }} ").replace("assistant\n", "assistant ")
    assert counted(opened, source, dialogue("q", "ab", "r", "c")) == [" ab<|im_end|>", "c<|im_end|>"]


def test_a_tokenizer_with_no_json_takes_a_template():
    source = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"
    template = ChatTemplate(ByteTokenizer(Carried(templates={"default": source})))
    ids, mask = encode(template, dialogue("</s>", "b"))
    assert ids == [256, *b"</s>", 257, 256, *b"b", 257]
    assert mask == [False] * 6 + [True] * 3  # with no generation prompt, the model has to begin its turn


def test_sentencepiece_takes_a_template_unless_transformers_would_place_its_spaces_otherwise():
    source = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"
    carried = Carried(templates={"default": source}, options={"tokenizer_class": "LlamaTokenizer"})
    plain = with_carried(train_tokenizer(["some words and some more"] * 9, 300), carried)
    question, answer = (ids.tolist() for ids in plain.encode(["some </s>", " more"]))
    ids, mask = encode(ChatTemplate(plain), dialogue("some </s>", " more"))
    assert (ids, sum(mask)) == ([1, *question, 2, 1, *answer, 2], len(answer) + 2)
    proto = schema.ModelProto.FromString(plain.content)
    proto.normalizer_spec.add_dummy_prefix = True
    with pytest.raises(UserError, match="places spaces otherwise"):
        ChatTemplate(SentencePieceTokenizer(proto.SerializeToString(), "", carried))


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", [], "no special token after an answer"),
        ("{{ messages[-1].content }}<|im_end|>", [], "leaves out message 1"),
        (CHATML + CHATML, [], "does not write a question and then its answer"),
        (CHATML.replace("messages", "messages[-2:]"), dialogue(*"qaqa"), "leaves out message 1"),
        (CHATML.replace("<|im_end|>", "") + "<|im_end|>", dialogue(*"qarb"), "writes message 2"),
        ("{{ messages[-1].content | length }}" + CHATML, [], "Cannot tell where"),
        (UNMARKED, [SYSTEM, *dialogue("q", "a")], "leaves out message 1, of the role system"),
        (UNMARKED, [SYSTEM, *dialogue("Be brief.", "a")], "leaves out message 1, of the role system"),
        (CHATML.replace("m.content", "m.content.split('!')[-1]"), dialogue("q", "Hm! a"), "part of the last"),
        (CHATML, [*dialogue("q"), CALL], "leaves out the tool calls of message 2"),
        (CHATML, [*dialogue("q"), CALL | {"tool_calls": 3}], "Write `tool_calls` as a list"),
        (UNMARKED, dialogue("q", "a")[1:], "Nothing comes before"),
        (CHATML.replace("m.content", "m.content | replace('<s>', '')"), dialogue("<s>", "a"), "acts on that"),
        ("{{ raise_exception('Roles must alternate\x1b') }}", [], "fails: Roles must alternate\ufffd"),
        ("{% for %}", [], "The chat template fails"),
        ("", [], "has no chat template"),
    ],
)
def test_doubt_is_refused(opened, source, messages, message):
    with pytest.raises(UserError, match=message):
        encode(opened(source)[0], messages or dialogue("q", "a"))


def test_a_template_that_leaves_out_the_tools_is_refused(opened):
    with pytest.raises(UserError, match="leaves out the list of tools"):
        encode(opened(CHATML)[0], dialogue("q", "a"), tools=[{"name": "f"}])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__['sys'] }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2**25 }}", "writes over"),
        ("{{ 'a' | center(2**33) }}", "MiB of memory"),
        ("{{ 9**(99**9) > 1 }}", "ran for over 0.3 s"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran for over"),
        pytest.param("a" * (sandbox.MAX_TEMPLATE_CHARS + 1), "characters", id="long"),
    ],
)
def test_a_template_is_held_to_the_sandbox(monkeypatch, source, message):
    if "ran for" in message:
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3)
    with pytest.raises(UserError, match=message):
        sandbox.Sandbox(source).render({"messages": []})


def test_the_sandbox_goes_on_after_a_limit_and_its_process_ends_with_it(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    box = sandbox.Sandbox("{{ 9**power > 1 }}")
    with pytest.raises(UserError, match="ran for over"):
        box.render({"power": 10**9})
    assert box.render({"power": 1}) == "True"
    process = box._process
    del box
    assert process.poll() is not None


def test_a_base_model_learns_to_stop_at_the_end_of_a_turn(tmp_path):
    base = write_tokenizer(tmp_path, end="<|endoftext|>")
    assert base.stop_ids == (chats.END_OF_TEXT,)
    assert with_end_of_turn(base).stop_ids == (chats.END_OF_TEXT, END)
    assert with_end_of_turn(tuned := write_tokenizer(tmp_path)) is tuned
