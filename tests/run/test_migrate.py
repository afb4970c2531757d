"""The records that earlier releases' run folders give, and how a run knows its start after a move."""

import json
import shutil
import zlib

import numpy as np
import pytest

from tests.helpers import ROOT, fingerprint
from tests.run.test_relaunch import launch, run, token_file  # noqa: F401
from yalm_jax.config.parse import LAST_LAUNCH, RETIRED_KEYS, load_config
from yalm_jax.config.schema import InitConfig
from yalm_jax.data.config import DataConfig
from yalm_jax.errors import UserError
from yalm_jax.run.corpus import find_corpus
from yalm_jax.run.folder import CONFIG, PHASES, ROLLBACKS, RunFolder
from yalm_jax.run.migrate import first_release_loss_hash
from yalm_jax.run.phases import Facts
from yalm_jax.run.record import read_record
from yalm_jax.run.start import is_start_of

pytestmark = pytest.mark.quick


def log(log, *rows):
    for row in rows:
        log.append(row)
    log.close()


def edit(folder, old, new):
    for file in (folder.path / LAST_LAUNCH, folder.path / CONFIG):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))


def as_version_2(folder):
    values = json.loads((file := folder.path / PHASES).read_text())
    del values["batches"], values["facts"]
    file.write_text(json.dumps(values | {"version": 2}))


def test_a_frozen_run_is_read_whole_and_left_as_it_is(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/data/frozen/run_v1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    folder, before = RunFolder("run"), fingerprint(tmp_path)
    record, rows = read_record(folder), list(folder.metrics.rows())
    assert [record.locate_batch(row["step"])[0] for row in rows] == [row["position"] for row in rows]
    assert record.phases.tokens_until(6) == rows[-1]["tokens"]
    assert fingerprint(tmp_path) == before


def test_the_batches_and_the_rates_factor_come_from_the_log(run):  # noqa: F811
    """The last launch had 4 rows and a factor of 1, and the log has lost step 5."""
    rate = run.read_config().optimizer.lr / 1000
    rows = [{"step": n, "position": 16 * (n - 1), "batch_size": 2, "seq_len": 8} for n in (1, 2, 3)]
    rows += [{"step": n, "position": 32 * (n - 1), "batch_size": 4, "seq_len": 8} for n in (4, *range(6, 11))]
    log(run.metrics, *(row | {"lr": float(np.float32(0.3 * rate * row["step"]))} for row in rows))
    record = read_record(run)
    assert [record.locate_batch(step) for step in (3, 5, 11)] == [(32, (2, 8)), (128, (4, 8)), (320, (4, 8))]
    assert record.phases.tokens_until(10) == 3 * 16 + 7 * 32
    assert record.phases.stretch_at(10).lr_factor == 0.3


def test_a_run_of_this_release_needs_no_log(run):  # noqa: F811
    launch(run, 0)
    before = read_record(run)
    log(run.metrics, {"step": 10, "position": 8000, "batch_size": 1, "seq_len": 8, "lr": 1.0})
    log(run.events, {"step": 5, "changed": {"data.path": ["a", "b"]}, "skipped_steps": [[1, 2]]})
    assert read_record(run) == before


@pytest.mark.parametrize(
    ("name", "size", "is_logged", "is_same"),
    [
        ("renamed.bin", 1000, True, True),
        ("anneal.bin", 2000, True, False),
        ("web.bin", 2000, True, False),
        ("web.bin", 1000, False, True),
        ("anneal.bin", 1000, False, False),
    ],
)
def test_a_lost_store_is_known_by_its_epochs(run, tmp_path, name, size, is_logged, is_same):  # noqa: F811
    if is_logged:  # 990 training tokens make 124 windows
        log(run.metrics, {"step": 10, "position": 288, "batch_size": 4, "seq_len": 8, "epochs": 40 / 124})
    (tmp_path / "web.bin").unlink()
    corpus = find_corpus(DataConfig(path=token_file(tmp_path / "new" / name, size)))
    assert list(read_record(run).with_data(run, corpus).phases.sources) == (
        corpus.fingerprints if is_same else ["unknown"]
    )


@pytest.mark.parametrize(
    ("masking", "learns"),
    [
        ("true\n  learn_starts: true", True),
        ("true\n  learn_starts: false", False),
        ("true\n  learn_starts: null", False),
        ("true", False),
        ("false\n  learn_starts: null", True),
    ],
)
def test_retired_keys_become_facts_and_their_files_still_launch(run, masking, learns):  # noqa: F811
    launch(run, 0)
    as_version_2(run)
    edit(run, "mask_documents: false", f"mask_documents: {masking}")
    edit(run, "prepend_begin: null", "prepend_begin: null, needs_fp32: true")
    assert read_record(run).phases.facts == Facts(learns_starts=learns, start_needs_fp32=True)
    assert load_config(run.path / CONFIG).data == run.read_config().data
    with pytest.raises(UserError, match=r"Remove data\.learn_starts"):
        load_config(run.path / CONFIG, ["data.learn_starts=false"])


def test_a_run_opens_after_the_config_has_gained_and_lost_keys(run, monkeypatch):  # noqa: F811
    launch(run, 0)
    before = read_record(run)
    edit(run, "showcase: false", "withdrawn: 1")
    with pytest.raises(UserError, match="Unknown key withdrawn"):  # it may be a later release's
        read_record(run)
    monkeypatch.setitem(RETIRED_KEYS, "withdrawn", "")
    assert read_record(run) == before
    assert load_config(run.path / CONFIG).data == before.config.data


def test_without_phases_only_the_first_release_does_not_learn_starts(run):  # noqa: F811
    edit(run, "mask_documents: false", "mask_documents: true")
    assert read_record(run).phases.facts.learns_starts
    edit(run, "tokens: null\n", "")
    assert not read_record(run).phases.facts.learns_starts


def test_steps_that_were_just_skipped_by_hand_are_known_from_the_last_event(run):  # noqa: F811
    (run.path / ROLLBACKS).write_text('{"version": 2, "target": 10}')
    log(run.events, {"event": "rollback", "step": 10, "skipped_steps": [[11, 12]]})
    assert read_record(run).rollback_log.skipped_steps == [(11, 12)]
    log(run.events, {"event": "resume", "step": 10})
    assert read_record(run).rollback_log.skipped_steps == []


@pytest.mark.parametrize("release", ["this", "earlier", "first"])
def test_a_start_moves_with_its_project_and_no_other_model_passes_for_it(run, tmp_path, monkeypatch, release):  # noqa: F811
    def is_start(address, path):
        return is_start_of(read_record(RunFolder(address)), str(path.absolute()))

    project, moved = tmp_path / "project", tmp_path / "moved"
    for name in ("models/v1/base", "base"):
        (project / name).mkdir(parents=True)
        (project / name / "model.json").touch()
    path = "models/v1/base" if release == "first" else str(project / "models/v1/base")
    launch(run, 0, Facts(start_location="../models/v1/base"), init=InitConfig(path), run_dir="run")
    if release != "this":
        as_version_2(run)
    shutil.move(run.path, project)
    monkeypatch.chdir(project)
    assert [is_start("run", project / name) for name in ("models/v1/base", "base")] == [True, False]
    monkeypatch.chdir(project.rename(moved))
    assert [is_start("run", moved / name) for name in ("models/v1/base", "base")] == [True, False]


def test_a_start_has_moved_only_if_its_old_address_is_known_to_be_empty(run, tmp_path):  # noqa: F811
    old, beside = tmp_path / "old", str(tmp_path / "base")
    launch(run, 0, Facts(start_location="../base"), init=InitConfig(str(old)))
    record = read_record(run)
    assert is_start_of(record, beside)
    old.symlink_to(old)  # which no stat can follow
    with pytest.raises(OSError, match="symbolic links"):
        is_start_of(record, beside)
    old.unlink()
    old.mkdir()
    (old / "model.json").touch()
    assert not is_start_of(record, beside)


def test_the_first_releases_checksum_of_a_mixture():
    config = load_config("tiny", ["data.sources=[{path: /a, name: a}, {path: /b, weight: 2, name: b}]"])
    released = (
        "(DataConfig(path=None, sources=(SourceConfig(path='/a', weight=1.0, name='a'), "
        "SourceConfig(path='/b', weight=2.0, name='b')), tokenizer=None, stdlib_chars=400000, "
        "stdlib_vocab=0, mask_documents=False), "
        "GuardConfig(enabled=True, rise=0.1, patience=5, tries=8, lr_factor=0.3), 0.0)"
    )
    assert first_release_loss_hash(config, config) == zlib.crc32(released.encode())
    assert first_release_loss_hash(config, load_config("tiny")) is None
