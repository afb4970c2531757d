"""The record of phases, and the stream and the rates that follow from it. Nothing here trains."""

import dataclasses
import itertools
import json
import shutil
import tempfile
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.helpers import ROOT
from yalm_jax.config.curriculum import Stage
from yalm_jax.config.schema import CheckpointConfig, Config
from yalm_jax.data.config import DataConfig, MixtureStage, SourceConfig
from yalm_jax.data.corpus import Corpus, Source, fingerprint, open_store
from yalm_jax.data.order import shuffle, shuffle_first
from yalm_jax.data.phases import DataPhase, phased_stream, readable_from
from yalm_jax.data.tokenizer import ByteTokenizer, UnknownTokenizer
from yalm_jax.errors import UserError
from yalm_jax.optim.config import OptimizerConfig
from yalm_jax.run import schemas
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import Facts, Phases, parse_phases
from yalm_jax.run.record import read_phases
from yalm_jax.run.rollback_log import RollbackLog

pytestmark = pytest.mark.quick

WINDOW, APART = 4, 10_000
SIZES = {"a": 40, "b": 90, "c": 21, "d": 4096, "e": 4096}
FROZEN = ROOT / "tests/data/frozen"


class Numbers:
    """A store in which each token tells its source and its place."""

    def __init__(self, name):
        self.tokenizer = UnknownTokenizer()
        self.folder, self.size, self._first = f"/{name}", SIZES[name], APART * list(SIZES).index(name)

    def split(self, _):
        return self

    def read(self, ranges):
        return self._first + np.concatenate([np.arange(*one) for one in ranges])


SPLITS = {name: Numbers(name) for name in SIZES}


class Run:
    """Does to the record what launches, steps and rollbacks do."""

    def __init__(self, weights, **changes):
        self.phases, self.rollback_log, self.batches = Phases(), RollbackLog(), []
        self.config = Config(steps=1000, batch_size=3, seq_len=WINDOW)
        self.launch(weights, **changes)

    @property
    def position(self):
        return self.batches[-1][0] + self.batches[-1][1].size if self.batches else 0

    def launch(self, weights=None, schedule=(), **changes):
        if weights:
            sources = tuple(SourceConfig(f"/{name}", weight) for name, weight in weights.items())
            changes["data"] = DataConfig(sources=sources, schedule=schedule)
        self.config = config = dataclasses.replace(self.config, **changes)
        self.names = [source.label for source in config.data.all_sources]
        self.corpus = Corpus([Source(name, 1, SPLITS[name]) for name in self.names], ByteTokenizer())
        planned = self.phases.replanned(
            config, self.corpus, self.rollback_log, len(self.batches), self.position
        )
        self.phases = parse_phases(planned.dump(), "")  # as a fork, or the next launch, has it
        assert self.phases == planned
        splits = {fingerprint(SPLITS[name]): SPLITS[name] for name in self.names}
        self.stream = phased_stream(self.phases.data, splits, seed=0)

    def train(self, steps):
        shapes = [self.config.stages().shape_at(len(self.batches) + 1 + step) for step in range(steps)]
        for position, shape in self.rollback_log.place(self.position, shapes, self.config.seq_len):
            self.batches.append((position, rows := self.stream.rows(position, *shape).inputs))
            names = [list(SIZES)[row[0] // APART] for row in rows]
            recorded = dict(self.phases.data_phase_at(len(self.batches)).weights)
            assert all(fingerprint(SPLITS[name]) in recorded for name in set(names))
            if all(stop <= position for _, stop in self.rollback_log.skips):
                weights = dict(zip(self.names, self.config.data.weights_at(len(self.batches)), strict=True))
                assert all(weights[name] for name in names)

    def go_back(self, steps, skipping):
        end = self.position
        del self.batches[max(0, len(self.batches) - steps) :]
        if skipping and self.position < end:
            self.rollback_log.skip(self.position, end)
        self.launch()

    def replay(self, position, rows, length):
        until = [phase for phase in self.phases.data if phase.position <= position]
        splits = {fingerprint(split): split for split in SPLITS.values()}
        return phased_stream(until, splits, seed=0).rows(position, rows, length).inputs


@st.composite
def mixtures(draw):
    names = draw(st.lists(st.sampled_from("abc"), min_size=1, unique=True))
    weights = st.lists(st.integers(0, 3), min_size=len(names), max_size=len(names)).filter(any)
    starts = sorted(draw(st.sets(st.integers(1, 25), max_size=2)))
    schedule = tuple(MixtureStage(after, tuple(draw(weights))) for after in starts)
    return dict(zip(names, draw(weights), strict=True)), schedule


CHANGES = st.one_of(
    st.tuples(st.just("launch"), mixtures()),
    st.tuples(st.just("go_back"), st.tuples(st.integers(0, 9), st.booleans())),
)


@settings(max_examples=100)
@given(mixtures(), st.lists(st.tuples(CHANGES, st.integers(0, 8)), max_size=7))
def test_no_change_repeats_a_window_within_its_epoch_or_alters_the_past(first, changes):
    run = Run(first[0], schedule=first[1])
    for (action, arguments), steps in changes:
        getattr(run, action)(*arguments)
        run.train(steps)
    run.train(1)
    for position, rows in run.batches:
        np.testing.assert_array_equal(run.replay(position, *rows.shape), rows)
    steps = range(1, len(run.batches) + 1)
    assert [run.phases.stretch_at(n).position_of(n) for n in steps] == [
        position for position, _ in run.batches
    ]
    splits = {fingerprint(split): split for split in SPLITS.values()}
    whole = phased_stream(run.phases.data, splits, seed=0)
    starts = whole.rows(0, run.position // WINDOW, WINDOW).inputs[:, 0]  # with those that were skipped
    epochs = dict(zip(run.names, run.stream.epochs(run.position), strict=True))
    for index, (name, size) in enumerate(SIZES.items()):
        own, windows = starts[starts // APART == index].tolist(), len(range(0, size, WINDOW))
        for epoch in (own[at : at + windows] for at in range(0, len(own), windows)):
            assert len(set(epoch)) == len(epoch)
        assert epochs.get(name, len(own) / windows) == len(own) / windows


def test_a_run_whose_data_never_changes_has_the_plain_stream():
    run = Run({"a": 1, "c": 0, "b": 3})
    run.train(5)
    run.launch({"a": 1, "b": 3})
    run.train(30)
    plain = Corpus([Source("a", 1, SPLITS["a"]), Source("b", 3, SPLITS["b"])], ByteTokenizer())
    expected = plain.stream(WINDOW, 0).rows(0, 105, WINDOW).inputs
    np.testing.assert_array_equal(np.concatenate([rows for _, rows in run.batches]), expected)


def test_text_that_the_guard_skipped_does_not_come_again_after_a_scheduled_change():
    run = Run({"b": 1, "d": 0}, schedule=(MixtureStage(3, (0, 1)),))
    run.train(5)
    skipped = np.concatenate([rows for _, rows in run.batches[1:]])
    run.go_back(4, skipping=True)
    run.train(6)
    later = np.concatenate([rows for _, rows in run.batches[1:]])
    assert (later[:, 0] // APART).tolist() == [1] * 6 + [3] * 12
    assert not set(later[:, 0]) & set(skipped[:, 0])


def skip_by_hand(run, target, ranges):
    """Rolls back, and returns the source and the start of each window that it skips."""
    skipped = set()
    for first, last in ranges:
        start, stop = run.batches[first - 1][0], run.batches[last - 1][0] + 3 * WINDOW
        skipped |= {row[0] for _, rows in run.batches[first - 1 : last] for row in rows}
        run.rollback_log.skip(start, stop)
    run.go_back(len(run.batches) - target, skipping=False)
    return skipped


@pytest.mark.parametrize(
    ("target", "ranges", "switch"),
    [(5, [(11, 13)], 10), (5, [(9, 13)], 10), (0, [(1, 13)], 10), (5, [(7, 7), (15, 15)], 9)],
)
def test_a_stage_comes_early_only_to_keep_a_later_skip_on_its_text(target, ranges, switch):
    run = Run({"d": 1, "e": 0}, schedule=(MixtureStage(10, (0, 1)),))
    run.train(20)
    skipped = skip_by_hand(run, target, ranges)
    run.train(20 - target)
    assert not skipped & {row[0] for _, rows in run.batches for row in rows}
    assert [rows[0, 0] // APART for _, rows in run.batches] == [3] * switch + [4] * (20 - switch)


@settings(max_examples=40)
@given(st.data())
def test_no_skipped_window_is_trained_on_whatever_the_rollbacks_and_resumes(data):
    weights, steps = st.sampled_from([(1, 0), (0, 1), (1, 2)]), st.integers(1, 12)
    schedule = tuple(
        MixtureStage(after, data.draw(weights))
        for after in sorted(data.draw(st.sets(steps, min_size=1, max_size=2)))
    )
    run, skipped = Run({"d": 1, "e": 0}, schedule=schedule), set()
    run.train(12)
    for _ in range(3):
        target = data.draw(st.integers(0, 11))
        ends = st.lists(st.integers(target + 1, 12), min_size=2, max_size=2).map(sorted)
        skipped |= skip_by_hand(run, target, data.draw(st.lists(ends, max_size=2)))
        run.train(data.draw(st.integers(0, 12 - target)))
        planned = run.phases.data
        run.launch()
        assert run.phases.data == planned
        run.train(12 - len(run.batches))
        assert not skipped & {row[0] for _, rows in run.batches for row in rows}


def test_a_new_schedule_holds_despite_a_skip_ahead():
    run = Run({"d": 1, "e": 0}, schedule=(MixtureStage(10, (0, 1)),))
    run.train(15)
    skip_by_hand(run, 5, [(15, 15)])
    run.launch({"d": 1, "e": 0}, schedule=(MixtureStage(6, (0, 1)),))
    run.train(2)
    assert [rows[0, 0] // APART for _, rows in run.batches[5:]] == [3, 4]


@given(st.integers(1, 300), st.data())
def test_shuffling_many_is_shuffling_each(size, data):
    count = data.draw(st.integers(0, size))
    found = [index for part in shuffle_first(count, size, "key") for index in part]
    assert sorted(found) == sorted(shuffle(index, size, "key") for index in range(count))


def read_windows(stream, phase, count):
    return stream.rows(phase.first_window * phase.window, count, phase.window)[:2]


def numbers(size):
    return SimpleNamespace(size=size, read=lambda ranges: np.concatenate([np.arange(*one) for one in ranges]))


@seed(0)
@settings(max_examples=150)
@given(st.integers(100, 3000), st.data())
def test_an_epoch_gives_each_token_once_however_often_the_window_changes(size, data):
    windows = data.draw(st.lists(st.integers(1, 40), min_size=2, max_size=4, unique=True))
    size -= size % windows[0]  # or its last window would wrap around
    phases, splits, position, seen = [], {"a": numbers(size)}, 0, []
    for window in windows:
        phases.append(phase := DataPhase(0, position, window, (("a", 1),)))
        stream, position = phased_stream(phases, splits, seed=1), phase.first_window * window
        (epochs,) = stream.epochs(position)
        assert epochs == pytest.approx(len(seen) / size, abs=2 * window / size)
        if not (left := round((1 - epochs) * -(-size // window))):
            break
        count = left if window == windows[-1] else data.draw(st.integers(1, left))
        inputs, targets = read_windows(stream, phase, count)
        np.testing.assert_array_equal(targets, (inputs + 1) % size)
        is_unbroken = (np.diff(inputs) == 1).all(1).tolist()
        assert is_unbroken == sorted(is_unbroken, reverse=True)
        seen, position = seen + inputs.ravel().tolist(), position + inputs.size
        if count == left:
            break
    assert len(set(seen)) == len(seen) > size - window
    following = stream.rows(position, -(-size // window), window).inputs
    assert set(following.ravel()) == set(range(size))


@seed(0)
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 9), st.integers(1, 12)), min_size=1, max_size=3))
def test_no_rise_repeats_text_in_a_mixture_through_rollbacks_and_curricula(changes):
    run = Run({"d": 1, "e": 2})
    run.train(30)
    for rise, back, steps in changes:
        length = run.config.seq_len + 2 * rise
        run.launch(seq_len=length, curriculum=(Stage(len(run.batches) + 2, 2, length // 2),))
        run.train(steps)
        run.go_back(back, skipping=back % 2)
        run.train(2)
    tokens = np.concatenate([rows.ravel() for _, rows in run.batches])
    assert len(set(tokens)) == len(tokens)
    for position, rows in run.batches[::3]:
        np.testing.assert_array_equal(run.replay(position, *rows.shape), rows)


def test_longer_rows_take_every_unbroken_stretch_first():
    run = Run({"d": 1})
    run.train(100)
    unread = np.ones(SIZES["d"], bool)
    unread[np.concatenate([rows for _, rows in run.batches]) % APART] = False
    whole = sum(len(list(group)) // 16 for is_unread, group in itertools.groupby(unread) if is_unread)
    run.launch(seq_len=16)
    run.train(60)
    rows = np.concatenate([rows for _, rows in run.batches[100:]])
    assert (np.diff(rows) == 1).all(1).tolist() == [True] * whole + [False] * (180 - whole)


def test_seq_len_may_return_to_what_the_surviving_steps_had():
    run = Run({"d": 1})
    run.train(2)
    run.launch(seq_len=8)
    run.train(2)
    with pytest.raises(UserError, match="trained with seq_len=8, not 4"):
        run.launch(seq_len=4)
    run.config = dataclasses.replace(run.config, seq_len=8)
    run.go_back(2, skipping=True)
    run.launch(seq_len=4)
    run.train(2)
    assert len({row[0] for _, rows in run.batches for row in rows}) == 12


def test_the_past_is_readable_as_far_as_its_sources_and_its_window_are_the_present_ones():
    old, both = (("a", 1.0),), (("a", 1.0), ("b", 1.0))
    phases = [DataPhase(0, 0, 4, old), DataPhase(1, 12, 8, both), DataPhase(2, 40, 8, old)]
    assert [readable_from(phases, sources) for sources in ("ab", "a")] == [16, 40]


def rates(run, first, last):
    return [run.phases.at(step).rate(step) for step in range(first, last + 1)]


def test_a_rise_is_warmed_up_through_relaunches_and_a_fall_is_not():
    def level(lr):
        return OptimizerConfig(lr=lr, warmup=4, final_lr_fraction=1)

    run = Run({"d": 1}, optimizer=level(1))
    run.train(6)
    run.launch(optimizer=level(5))
    run.train(2)
    run.launch(stop_at=50)
    run.train(4)
    run.launch(optimizer=level(2))
    assert rates(run, 3, 13) == pytest.approx([0.75, 1, 1, 1, 2, 3, 4, 5, 5, 5, 2])
    run.go_back(7, skipping=False)
    assert rates(run, 5, 10) == pytest.approx([1, 1.25, 1.5, 1.75, 2, 2])


@pytest.mark.parametrize(
    ("change", "turns"),
    [
        ({"data": DataConfig(path="/moved/d")}, [6]),
        ({"checkpoint": CheckpointConfig(exact_every=100)}, [6]),
        ({"batch_size": 6}, [6, 8]),
    ],
)
def test_a_change_that_leaves_the_schedule_alone_leaves_its_ramp_alone(change, turns):
    run = Run({"d": 1}, optimizer=OptimizerConfig(lr=1, warmup=4, final_lr_fraction=1))
    run.train(6)
    run.launch(optimizer=dataclasses.replace(run.config.optimizer, lr=5))
    run.train(2)
    run.launch(**change)
    assert rates(run, 6, 11) == [1, 2, 3, 4, 5, 5]
    assert run.phases.turning_points() == turns


def test_a_longer_schedule_leaves_the_first_warmup_alone():
    run = Run({"d": 1}, optimizer=OptimizerConfig(lr=1, warmup=10))
    run.train(4)
    run.launch(steps=2000)
    assert rates(run, 4, 6) == pytest.approx([0.4, 0.5, 0.6])


def test_a_budget_counts_past_steps_at_their_own_size():
    run = Run({"d": 1})
    run.train(10)
    run.launch(batch_size=6, tokens=600)
    assert run.config.with_budget(10, run.phases.tokens_until(10)).steps == 30
    assert run.phases.tokens_until(30) == 600


def test_a_fingerprint_follows_the_text_and_never_changes_between_releases():
    changed = SimpleNamespace(
        size=SIZES["d"], read=lambda ranges: np.minimum(SPLITS["d"].read(ranges), 34_094)
    )
    assert fingerprint(SimpleNamespace(split=lambda _: changed)) != fingerprint(SPLITS["d"])
    assert fingerprint(open_store(FROZEN / "store_v1")) == "b6a7fdd2de6d6f1b"


def frozen(name):
    """The phases of a run with this record."""
    with tempfile.TemporaryDirectory() as address:
        shutil.copy(FROZEN / name, f"{address}/phases.json")
        (folder := RunFolder(address)).record_setup(Config(), ByteTokenizer())
        return read_phases(folder)


def test_the_frozen_version_1_record_gives_its_batches_and_rates():
    run = Run({"a": 1})
    run.phases = frozen("phases_v1.json")
    expected = {
        (0, 4): [10080, 36, 10020],
        (36, 4): [10000, 10072, 10076],
        (48, 4): [31532, 10008, 32532],
        (88, 8): [10048, 33680, 10064],
    }
    assert {at: run.replay(at[0], 3, at[1])[:, 0].tolist() for at in expected} == expected
    assert rates(run, 4, 6) == pytest.approx([1, 2, 2.75])
    assert [run.phases.is_milestone(step) for step in (2, 3, 6)] == [True, False, False]


def released_rises():
    """e1b6147 wrote this after 100 steps of 4 tokens a row and 30 of 8, as it went on with 16."""
    run = Run({"d": 1})
    run.phases = frozen("phases_v1_rises.json")
    run.config = dataclasses.replace(run.config, seq_len=16)
    for position in (*range(0, 1200, 12), *range(1200, 1920, 24)):
        run.batches.append((position, run.replay(position, 3, 4 if position < 1200 else 8)))
    return run


def checksum(batches):
    return zlib.crc32(np.concatenate([rows.ravel() for _, rows in batches]).astype("<i4").tobytes())


def test_rises_that_a_release_recorded_keep_their_order():
    run = released_rises()
    for _ in range(2):
        run.launch()
        run.train(40)
    assert checksum(run.batches) == 757065149


def test_a_new_rise_after_a_released_one_repeats_nothing():
    run = released_rises()
    run.launch()
    run.train(20)
    seen = {token for _, rows in run.batches for token in rows.ravel()}
    run.launch(seq_len=32)
    run.train(12)
    tokens = np.concatenate([rows.ravel() for _, rows in run.batches[150:]])
    assert len(set(tokens) - seen) == len(tokens) == SIZES["d"] - 2880 - 64
    assert dataclasses.replace(run.phases, batches=()) == frozen("phases_v2.json")


def test_the_frozen_version_2_record_gives_its_batches():
    run = Run({"d": 1})
    run.phases = frozen("phases_v2.json")
    batches = [(at, run.replay(at, 50, length)) for at, length in ((1920, 16), (2880, 32))]
    assert checksum(batches) == 3032456816
    assert [one.config.seq_len for one in run.phases.settings] == [4, 8, 16, 32]


def test_the_frozen_version_3_record_is_what_is_written():
    run = Run({"d": 1})
    run.phases = dataclasses.replace(run.phases, facts=Facts(False, "../base", True, "0123abcd"))
    run.train(6)
    run.rollback_log.lr_factor = 0.3
    run.go_back(2, skipping=True)
    run.train(2)
    run.launch(batch_size=6, optimizer=OptimizerConfig(lr=1))
    assert run.phases.batches == ((0, 0, 3, 4, 1), (4, 72, 3, 4, 0.3), (6, 96, 6, 4, 0.3))
    assert frozen("phases_v3.json") == run.phases


def test_a_milestone_stays_one_if_any_phase_since_has_pinned_it():
    run = Run({"d": 1})
    for every in (4, None, 3, None):
        run.launch(checkpoint=CheckpointConfig(exact_every=every))
        run.train(4)
    assert [step for step in range(1, 17) if run.phases.is_milestone(step)] == [3, 4, 6, 9, 12]


def test_a_change_of_settings_does_not_record_the_data_again():
    run = Run({"d": 1, "e": 1}, schedule=tuple(MixtureStage(n, (1, n)) for n in range(2, 50)))
    size = len(run.phases.dump())
    run.train(1)
    run.launch(optimizer=OptimizerConfig(lr=1e-3))
    assert 0 < len(run.phases.dump()) - size < 100


def test_a_record_that_could_not_be_read_is_never_made(monkeypatch):
    run = Run({"d": 1})
    run.train(1)
    monkeypatch.setattr("yalm_jax.run.phases.MAX_BYTES", len(run.phases.dump()))
    run.launch()
    with pytest.raises(UserError, match="phases would be larger"):
        run.launch({"e": 1})


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("settings", []),
        ("settings/0/step", 9),
        ("settings/0/config", {"steps": "x"}),
        ("settings/0/config/optimizer/lr", -1),
        ("settings/0/fingerprints", []),
        ("settings/1/warm_after", 7),
        ("settings/1/warm_from", "x"),
        ("data/0/position", 4),
        ("data/0/window", 0),
        ("data/0/weights", []),
        ("data/0/weights/0/0", "unlisted"),
        ("data/0/weights/0/1", 0),
        ("batches/1/0", 9),
        ("batches/1/4", None),
        ("sources", {}),
        ("known_after", -1),
        ("facts/learns_starts", "no"),
        ("more", 1),
    ],
)
def test_a_damaged_record_is_refused(path, value):
    values = node = json.loads((FROZEN / "phases_v3.json").read_bytes())
    *parents, last = (int(key) if key.isdecimal() else key for key in path.split("/"))
    for key in parents:
        node = node[key]
    node[last] = value
    with pytest.raises(UserError, match=r"phases\.json is damaged: .+ Put back a copy"):
        parse_phases(json.dumps(values).encode(), "phases.json")


@given(st.sampled_from(["phases_v1.json", "phases_v2.json", "phases_v3.json"]), st.data())
def test_a_record_with_any_value_changed_is_refused_or_works(name, data):
    values = node = json.loads((FROZEN / name).read_bytes())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 0, 1e99, "x", [], {}]))
    try:
        phases = parse_phases(json.dumps(values).encode(), "phases.json")
    except UserError:
        return
    assert phases.at(5).rate(5) >= 0
    assert parse_phases(phases.dump(), "") == phases
    phased_stream(phases.data, {}, 0).epochs(999)


@pytest.mark.parametrize(
    ("live", "frozen_schema"),
    [
        (OptimizerConfig, schemas.OptimizerV3),
        (DataConfig, schemas.DataV1),
        (SourceConfig, schemas.WeightedSourceV1),
        (MixtureStage, schemas.MixtureStageV1),
        (Stage, schemas.StageV1),
    ],
)
def test_the_record_holds_every_key_of_its_sections(live, frozen_schema):
    """A new key needs a new version of phases.json, or a cooldown would take it at its default."""
    assert {field.name for field in dataclasses.fields(live)} <= frozen_schema.__annotations__.keys()


@pytest.mark.parametrize("name", ["phases_v1.json", "phases_v2.json", "phases_v3.json"])
def test_a_record_is_read_after_the_config_has_gained_and_lost_keys(name, monkeypatch):
    expected = parse_phases(content := (FROZEN / name).read_bytes(), name)
    kept = [(one.name, one.type, one.default) for one in dataclasses.fields(OptimizerConfig)]
    kept = [field for field in kept if field[0] != "eps"]
    optimizer = dataclasses.make_dataclass("Optimizer", [*kept, ("beta3", float, 0.5)], frozen=True)
    later = dataclasses.make_dataclass(
        "Config", [("optimizer", optimizer, optimizer())], bases=(Config,), frozen=True
    )
    monkeypatch.setattr("yalm_jax.config.parse.Config", later)
    phases = parse_phases(content, name)
    assert phases.settings[-1].config.optimizer.beta3 == 0.5
    assert [phases.at(n).rate(n) for n in range(1, 9)] == [expected.at(n).rate(n) for n in range(1, 9)]


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(UserError, match=r"version 4\. Upgrade"):
        parse_phases(b'{"version": 4}', "phases.json")
