"""Runs on token files whose names release 0.2 sorted into other splits."""

import numpy as np
import pytest

from yalm_jax.config.schema import Config
from yalm_jax.data.config import DataConfig
from yalm_jax.data.corpus import Corpus, Source
from yalm_jax.data.token_files import TokenFiles, describe_file
from yalm_jax.data.tokenizer import UnknownTokenizer
from yalm_jax.errors import UserError
from yalm_jax.run.batches import batch_text
from yalm_jax.run.corpus import find_corpus
from yalm_jax.run.folder import RunFolder
from yalm_jax.run.phases import Phases
from yalm_jax.run.rollback_log import RollbackLog

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        (["cooking", "travel"], ["web-dev"], []),
        (["cooking", "travel"], [], ["unit-testing"]),
        (["corpus", "holdout"], [], []),
    ],
)
def test_the_run_refuses_other_splits_and_goes_on_once_its_files_are_renamed(
    tmp_path, train, validation, test
):
    (data := tmp_path / "data").mkdir()
    for number, name in enumerate(train + validation + test, 1):
        np.arange(1000 * number, 1000 * number + 400, dtype="<u2").tofile(data / f"{name}.bin")
    files = ([describe_file(data / f"{name}.bin") for name in names] for names in (train, validation))
    released = Corpus([Source("data", 1, TokenFiles(data, *files))])
    config, run = Config(data=DataConfig(str(data)), batch_size=4, seq_len=8), RunFolder(tmp_path / "run")
    run.record_setup(config, UnknownTokenizer())
    run.record_phases(phases := Phases().replanned(config, released, RollbackLog(), 0, 0))
    run.metrics.append({"step": 1, "position": 0, "batch_size": 4, "seq_len": 8})
    run.metrics.close()

    rows = [list(map(int, row.split())) for row in batch_text(run.address, 1, None)[1]]
    assert rows == released.stream(8, 0).rows(0, 4, 8).inputs.tolist()
    with pytest.raises(UserError, match=r"This run held out .* train_0001\.bin"):
        phases.replanned(config, find_corpus(config.data), RollbackLog(), 1, 32)
    for split, names in ("train", train), ("val", validation), ("test", test):
        for number, name in enumerate(names, 1):
            (data / f"{name}.bin").rename(data / f"{split}_{number:04}.bin")
    assert phases.replanned(config, find_corpus(config.data), RollbackLog(), 1, 32) == phases
