import pytest

import yalm_jax
from tests.model.helpers import REFERENCE
from yalm_jax.config.parse import load_config
from yalm_jax.train.launch import open_run

RUN_SETTINGS = (
    *("steps=12", "precision=fp32", "curriculum=[]", "batch_size=4", "seq_len=32", "mesh.fsdp=1"),
    *("model={layers: 1, ffn: 43}", "data.stdlib_chars=30000", "eval={every: 4, tokens: 1e6}"),
    "checkpoint={every: 4, probe_tokens: 0}",
)


@pytest.fixture(scope="session")
def case_b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "b"
    yalm_jax.import_yalm(REFERENCE / "case_b/weights", folder, heads=6, vocab_file=REFERENCE / "tiny.sp")
    return folder


@pytest.fixture(scope="session")
def model_b(case_b):
    return yalm_jax.load(case_b, precision="fp32")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Bytes as tokens, and a vocabulary that is padded."""
    folder = tmp_path_factory.mktemp("runs") / "run"
    with open_run(load_config("tiny", [f"run_dir={folder}", *RUN_SETTINGS])) as opened:
        opened.train()
    return folder
