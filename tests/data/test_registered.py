"""A user's own source of tokens."""

# ruff: noqa: F811

import json
import re
import subprocess
import sys

import numpy as np
import pytest

import yalm_jax
from tests.data.helpers import BYTE_LEVEL
from tests.helpers import ROOT, events, json_lines, values
from tests.train.small_runs import SETTINGS, tokens  # noqa: F401
from yalm_jax.data.corpus import Corpus, Source, fingerprint, open_store
from yalm_jax.data.registered import MaskedTokens, TokenSource, register_source
from yalm_jax.errors import UserError

IDS = np.arange(1000) % 200
GIVEN = {}
WITHOUT_PLUGIN = """
import json, sys
from yalm_jax.cli import main
for command in json.loads(sys.argv[1]):
    try:
        main(command)
    except SystemExit as end:
        print("status", end.code)
"""


@register_source("given")
def given(argument):
    return GIVEN[argument]


@register_source("letters")
def letters(argument):
    """Only the argument's own letters are predicted."""
    ids = np.frombuffer("".join(f"{n}{argument}" for n in range(300)).encode(), np.uint8)
    mask = ids > ord("9")
    return TokenSource(MaskedTokens(ids[40:], mask[40:]), MaskedTokens(ids[:40], mask[:40]), "bytes")


class Lazy:
    def __init__(self, size, values):
        self.size, self.values = size, values

    def __len__(self):
        return self.size

    def __getitem__(self, span):
        return self.values(span.start, span.stop)


def opened(source):
    GIVEN["it"] = source
    return open_store("source://given:it")


def short_near_the_end(start, stop):
    return IDS[: stop - start - (stop > 2000)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((IDS, IDS), "must return a TokenSource, not tuple"),
        (TokenSource(IDS, IDS, object()), "must name its tokenizer"),
        (TokenSource(iter(IDS), IDS), "train split of .* has the type iterator"),
        (TokenSource(IDS, []), "validation split of .* has 0 token"),
        (TokenSource(IDS / 1, IDS), "ids of type float64"),
        (TokenSource("some text", IDS), r"ids of shape \(\)"),
        (TokenSource(IDS.reshape(-1, 10), IDS), r"ids of shape \(100, 10\)"),
        (TokenSource([[1, 2], [3]], IDS), "rows of unequal length"),
        (TokenSource(IDS + 100, IDS, "bytes"), "holds the id 258, outside the vocabulary of 258"),
        (TokenSource(IDS - 100, IDS), "holds the id -100"),
        (TokenSource(IDS + 2**32, IDS), "holds the id 4294967296"),
        (TokenSource(MaskedTokens(IDS, IDS[1:] > 0), IDS), "1,000 ids, but a loss mask of 999"),
        (TokenSource(MaskedTokens(IDS, IDS), IDS), "a loss mask of type int64"),
        (TokenSource(Lazy(3000, short_near_the_end), IDS), r"shape \(\d+,\) for the slice"),
        (
            TokenSource(Lazy(1000, lambda *_: np.random.default_rng().permutation(IDS)), IDS),
            "different values",
        ),
    ],
)
def test_bad_returns_are_refused_by_name(source, message):
    with pytest.raises(UserError, match=message) as refusal:
        opened(source).split("train").read([(0, 2), (1500, 2500)])
    assert "source://given:it" in str(refusal.value)


def test_an_unknown_name_imports_nothing():
    with pytest.raises(UserError, match=r"No data source is registered as `this`.*--plugin"):
        open_store("source://this:argument")
    assert "this" not in sys.modules


def test_a_source_may_be_computed_and_may_reuse_its_buffer(yalm):
    buffer = np.empty(2048, np.int64)

    def counting(start, stop):
        buffer[: stop - start] = np.arange(start, stop) % 251
        return buffer[: stop - start]

    store = opened(TokenSource(Lazy(251 * 10**10, counting), IDS, "bytes"))
    rows = Corpus([Source("a", 1, store)]).stream(16, 0).rows(16 * 10**9, 4, 16)
    assert len(set(rows.inputs[:, 0])) > 1
    np.testing.assert_array_equal(rows.targets, (rows.inputs + 1) % 251)
    shown = json.loads(yalm("data", "show", "source://given:it", "--json").out)
    assert (shown["tokens"], shown["max_id"]) == (251 * 10**10 + 1000, None)


def test_the_fingerprint_follows_the_ids_and_the_mask():
    trains = IDS, IDS.tolist(), IDS[::-1], MaskedTokens(IDS, IDS > 5), MaskedTokens(IDS, IDS > 6)
    array, listed, *others = (fingerprint(opened(TokenSource(train, IDS))) for train in trains)
    assert array == listed
    assert len({array, *others}) == 4


def test_a_source_has_the_tokenizer_of_the_others(tokens, tmp_path):
    stored = Source("stored", 1, open_store(tokens))
    corpus = Corpus([Source("own", 1, opened(TokenSource(Lazy(9999, np.arange), IDS))), stored])
    with pytest.raises(UserError, match="outside the vocabulary of 258"):
        corpus.rows("train", 16, 9999)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/tokenizer.json").write_text(json.dumps(BYTE_LEVEL))
    with pytest.raises(UserError, match="source://given:it has another tokenizer"):
        Corpus([stored, Source("own", 1, opened(TokenSource(IDS, IDS, f"{tmp_path}/other")))])


def test_a_run_mixes_it_with_a_store_and_resumes_exactly(yalm, tokens, tmp_path):
    run = tmp_path / "run"

    def fit(folder, argument, *overrides):
        sources = f"data.sources=[{{path: {tokens}}}, {{path: 'source://letters:{argument}', weight: 2}}]"
        return yalm_jax.fit(
            "tiny", *SETTINGS, "stop_at=7", "eval.tokens=64", sources, f"run_dir={folder}", *overrides
        )

    fit(tmp_path / "unbroken", "ab")
    fit(run, "ab", "stop_at=3")
    fit(run, "ab")
    assert [row["loss"] for row in values(run)] == [row["loss"] for row in values(tmp_path / "unbroken")]

    (result,) = (one for one in yalm_jax.evaluate(run, precision="fp32") if one.source == "letters")
    assert (result.tokens, result.bytes) == (24, 24)  # 0ab to 11ab, and then 12
    assert result.loss == pytest.approx(json_lines(run / "metrics.jsonl")[-1]["val_loss/letters"], rel=1e-5)
    assert next(yalm_jax.evaluate(run, "source://letters:abc")).tokens == 30
    assert "ab" in yalm("data", "batch", run, 2).out
    assert "largest id 98" in yalm("data", "show", "source://letters:ab").out

    fit(run, "cd", "stop_at=8")
    assert "data.fingerprint/letters" in events(run, "resume")[-1]["changed"]

    commands = [
        ["generate", str(run), "--prompt=a", "--out-seq-length=2"],
        ["export", str(run), f"--out={run}-hf"],
        ["report", str(run)],
        ["eval", str(run)],
        ["data", "batch", str(run), "2"],
    ]
    command = sys.executable, "-c", WITHOUT_PLUGIN, json.dumps(commands)
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert re.findall(r"status (\d+)", done.stdout) == ["0", "0", "0", "1", "1"], done.stderr
    assert done.stderr.count("--plugin") == 2
