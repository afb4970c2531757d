"""Runs on conversations: their loss on any mesh, resumes, and what the commands show and score."""

import json
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import yalm_jax
from tests.data.chats import CHATML, END, stored, sums, write_chats, write_tokenizer
from tests.helpers import assert_same_bits, programs_of, values
from tests.train.small_runs import SETTINGS
from yalm_jax.config.curriculum import Shape
from yalm_jax.config.parse import load_config
from yalm_jax.data.prepare.chat_job import ChatJob
from yalm_jax.data.prepare.chat_reader import ChatReader
from yalm_jax.data.prepare.files import find_splits
from yalm_jax.data.prepare.job import prepare
from yalm_jax.data.prepare.store_writer import store_texts
from yalm_jax.data.store import TokenStore
from yalm_jax.data.stream import TokenStream
from yalm_jax.data.tokenizer import load_tokenizer
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import find_corpus, with_epochs, with_known_length, with_whole_conversations

pytestmark = pytest.mark.xdist_group("chat")

LENGTH = 56
"""It holds two of the shorter conversations, and not the longest."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has the stores `chats` and `text`."""
    folder = tmp_path_factory.mktemp("chat")
    tokenizer, reader = write_tokenizer(folder / "model"), ChatReader()
    files = find_splits([str(write_chats(folder / "chats.jsonl", sums(60)))], reader)
    prepare(files, str(folder / "chats"), tokenizer, reader, 0.3, kind=ChatJob)
    store_texts([f"{n} and {n} make {2 * n}." for n in range(200)], tokenizer, folder / "text", 0.1)
    return folder


def fit(folder, run, *overrides):
    sources = f"data.sources=[{{path: {folder}/text, weight: 1}}, {{path: {folder}/chats, weight: 2}}]"
    settings = f"seq_len={LENGTH}", "steps=8", "eval.tokens=4096", "checkpoint.probe_tokens=112", sources
    return yalm_jax.fit("tiny", *SETTINGS, *settings, f"run_dir={run}", *overrides)


@pytest.fixture(scope="module")
def run(folder):
    fit(folder, folder / "run")
    return folder / "run"


def mean_loss(model, conversations):
    """That of the counted tokens, with each conversation in a row of its own."""
    longest = max(len(ids) for ids, _ in conversations)
    ids, mask = (
        np.array([np.pad(one, (0, longest - len(one))) for one in column])
        for column in zip(*conversations, strict=True)
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:])
    return losses.mean(where=mask[:, 1:])


def fitting(conversations):
    return [one for one in conversations if len(one[0]) <= LENGTH + 1]


def small_programs(*overrides, devices):
    model = "model={layers: 1, hidden: 16, embed: 16, heads: 4, ffn: 16}"
    settings = "precision=fp32", "curriculum=[]", model, "data.mask_documents=true", "optimizer.clip=0"
    return programs_of(
        *settings, f"seq_len={LENGTH}", "thermometers.enabled=false", *overrides, devices=devices
    )


@pytest.fixture(scope="module")
def epoch(folder):
    """A batch of all the held-out conversations, and their loss and gradient when they are not packed."""
    store, programs = TokenStore(folder / "chats"), small_programs(devices=1)
    split, conversations = store.split("validation"), fitting(stored(store, "validation"))
    rows = TokenStream([split], LENGTH, seed=0).rows(0, split.conversations.packed(LENGTH).rows, LENGTH)
    assert 8 < len(rows.inputs) < len(conversations)
    params = jax.tree.map(lambda leaf: 8 * np.asarray(leaf), programs.initial_state()["params"])
    unpacked = jax.value_and_grad(lambda params: mean_loss(programs.model.bind(params), conversations))
    return rows, params, jax.jit(unpacked)(params)


@pytest.mark.parametrize(
    "overrides",
    [
        ["hybrid", "mesh={data: 2, fsdp: 2}", "micro_batch=1"],
        ["context-parallel", "mesh={context: 2, tensor: 2}"],
    ],
    ids=" ".join,
)
def test_the_loss_is_the_mean_over_counted_tokens_as_if_each_conversation_were_alone(epoch, overrides):
    (rows, params, (loss, gradient)), programs = epoch, small_programs(*overrides, devices=4)
    step = programs.compile_step(Shape(*rows.inputs.shape))
    placed = jax.device_put(
        params, jax.tree.map(lambda leaf: leaf.sharding, programs.abstract_state["params"])
    )
    state, metrics = step(
        programs.state_around(placed), programs.batcher.place(*rows), programs.place_controls()
    )
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    momentum, largest = state["opt_state"]["adam"].mu, optax.tree.max(gradient)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(10 * a, b, atol=1e-4 * largest), momentum, gradient)


def test_a_mixture_resumes_exactly_and_reports_what_is_too_long(folder, run, tmp_path, caplog):
    fit(folder, tmp_path, "stop_at=3")
    fit(folder, tmp_path)
    assert values(tmp_path) == values(run)
    assert_same_bits(*(nnx.to_pure_dict(nnx.state(yalm_jax.load(one).module)) for one in (tmp_path, run)))
    every = stored(TokenStore(folder / "chats"), "train")
    assert f"Leaving out {len(every) - len(fitting(every))} of the 42 conversations" in caplog.text
    tokenizer = load_tokenizer(run)
    assert (tokenizer.chat_template, tokenizer.stop_ids[0]) == (CHATML, END)


def test_a_steps_batch_shows_the_tokens_that_it_counted(run, yalm):
    step = next(row for row in values(run) if row["targets"] < LENGTH / 2)  # it has only conversations
    shown = yalm("data", "batch", run, step["step"]).out
    answers = re.findall(r"<\|im_start\|>assistant\n⟦(.*?)<\|im_end\|>⟧", shown)
    assert len(answers) == shown.count("⟦") == shown.count("assistant")
    assert sum(len(answer) + 1 for answer in answers) == step["targets"]


def test_evaluation_scores_only_the_counted_tokens(folder, run, yalm):
    every, model = stored(TokenStore(folder / "chats"), "validation"), yalm_jax.load(run, precision="fp32")
    assert fitting(every) != every
    for length, conversations in (LENGTH, fitting(every)), (100, every):
        said = yalm("eval", run, folder / "chats", "--json", "--precision=fp32", "--seq-length", length)
        result, tokens = json.loads(said.out), sum(sum(mask) for _, mask in conversations)
        assert result["loss"] == pytest.approx(float(mean_loss(model.module, conversations)), rel=1e-5)
        assert result["tokens"] == tokens
        assert result["bytes"] == tokens - sum(ids.count(END) // 2 for ids, _ in conversations)
        assert ("Leaving out" in said.err) == (length == LENGTH)
    expected = mean_loss(model.module, fitting(every))
    assert values(run)[-1]["val_loss/chats"] == pytest.approx(float(expected), rel=1e-5)


def test_a_run_on_text_evaluates_a_set_of_conversations(folder, tmp_path):
    text = "data.sources=[]", f"data.path={folder}/text", "checkpoint.probe_tokens=0", "eval.tokens=2048"
    fit(folder, tmp_path, *text, f"eval.sets=[{{path: {folder}/chats}}]", "steps=2")
    conversations = fitting(stored(TokenStore(folder / "chats"), "validation"))
    expected = mean_loss(yalm_jax.load(tmp_path, precision="fp32").module, conversations)
    assert values(tmp_path)[-1]["val_loss/chats"] == pytest.approx(float(expected), rel=1e-5)


def test_rows_that_would_cut_a_conversation_are_refused(folder):
    def resolved(*overrides, done=0):
        config = load_config("tiny", overrides)  # its first 15 steps have short rows
        return with_whole_conversations(config, find_corpus(config.data), done)

    chats = f"data.path={folder}/chats"
    with pytest.raises(UserError, match=r"Set curriculum=\[\]"):
        resolved(chats, done=14)
    with pytest.raises(UserError, match=r"No conversation of .* fits a row of 16 tokens"):
        resolved(chats, "curriculum=[]", "seq_len=16")
    assert resolved(chats, done=15).data.mask_documents
    sources = f"data.sources=[{{path: {folder}/text, weight: 1}}, {{path: {folder}/chats, weight: 0}}]"
    assert resolved(sources, "data.schedule=[{after: 15, weights: [1, 1]}]").data.mask_documents
    with pytest.raises(UserError, match="curriculum"):
        resolved(sources, "data.schedule=[{after: 14, weights: [1, 1]}]")


def test_the_shipped_config_stops_after_three_epochs_and_its_command_resumes(folder, tmp_path, caplog):
    model = "model={layers: 1, hidden: 16, embed: 16, heads: 2, ffn: 32}"
    settings = model, f"data.path={folder}/chats", f"run_dir={tmp_path}", f"seq_len={LENGTH}"
    settings += "micro_batch=null", "eval.tokens=1024", "checkpoint={codec: lossless, probe_tokens: 0}"
    yalm_jax.fit("chat", *settings, "stop_at=2")
    yalm_jax.fit("chat", *settings)
    last = values(tmp_path)[-1]
    assert last["step"] > 2
    assert 3 <= last["epochs"] < 3 * last["step"] / (last["step"] - 1)
    assert load_config(str(tmp_path / "config.yaml")).steps == last["step"]
    with caplog.at_level("INFO", "yalm_jax"):
        yalm_jax.fit("chat", *settings)
    assert "Raise epochs or stop_at" in caplog.text


def test_a_mixture_ends_when_its_first_source_has_had_its_epochs(folder):
    sources = f"data.sources=[{{path: {folder}/text, weight: 1}}, {{path: {folder}/chats, weight: 3}}]"
    config = load_config("chat", [sources, f"seq_len={LENGTH}", "epochs=20"])
    corpus = find_corpus(config.data)
    tokens = with_epochs(config, corpus).tokens
    assert max(corpus.stream(LENGTH, 0, None).epochs(tokens)) == pytest.approx(20, abs=0.1)
    assert with_known_length(config).steps == -(-tokens // (8 * LENGTH))
    with pytest.raises(UserError, match=r"no data\.schedule"):
        with_epochs(load_config("chat", [sources, "data.schedule=[{after: 5, weights: [1, 1]}]"]), corpus)


@pytest.mark.parametrize(
    ("overrides", "budget"),
    [
        ([], (None, 3)),
        (["steps=7"], (None, None)),
        (["tokens=1e6"], (10**6, None)),
        (["tokens=1e6", "epochs=0.5"], (None, 0.5)),
        (["tokens=null", "eval.tokens=5"], (None, 3)),
    ],
)
def test_the_length_that_is_given_last_counts(overrides, budget):
    config = load_config("chat", overrides)
    assert (config.tokens, config.epochs) == budget
