"""Sets up JAX before anything imports it. Subprocesses inherit the same environment."""

import collections
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

import pytest
from hypothesis import settings

from tests.bucket import bucket, gcs_bucket  # noqa: F401

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # its gRPC client cannot be pointed at an emulator
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if os.environ["JAX_PLATFORMS"] == "cpu":  # tests spend their time compiling, not computing
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    os.environ.setdefault("PJRT_NPROC", "24")  # as `split_cpu` would, had JAX not started by then
    if "XLA_FLAGS" not in os.environ:
        os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"  # it halves the time to compile
        if subprocess.run(
            [sys.executable, "-c", "import jax; jax.devices()"], capture_output=True
        ).returncode:
            os.environ["XLA_FLAGS"] = ""  # an XLA that has dropped the flag aborts on it

KEPT_PROGRAMS = 40

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure(config):
    # Many tests launch the same small program, so they share one compilation cache for the run.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="yalm-test-cache-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    hugging_face = tempfile.TemporaryDirectory(prefix="yalm-test-hf-")
    config.add_cleanup(hugging_face.cleanup)
    os.environ["HF_HOME"] = hugging_face.name


@pytest.fixture(scope="session", autouse=True)
def _keep_uncached_programs():
    """Steps on a CPU mesh bypass the compilation cache, so a process keeps the newest for its later tests."""
    import jax

    compile_anew, kept = jax.stages.Lowered.compile, collections.OrderedDict()

    def compile_once(lowered, options=None, **others):
        if (
            jax.config.values["jax_enable_compilation_cache"]
            or others
            or "callback" in (text := lowered.as_text())
        ):
            return compile_anew(lowered, options, **others)
        key = hashlib.sha256(f"{options}{text}".encode()).digest(), lowered.in_tree, lowered.out_tree
        kept[key] = compiled = kept.pop(key, None) or compile_anew(lowered, options)
        if len(kept) > KEPT_PROGRAMS:
            kept.popitem(last=False)
        return compiled

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.stages.Lowered, "compile", compile_once)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs a GPU: run scripts/gpu_check.sh on one")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def yalm(capsys, monkeypatch):
    """Runs the command in this process. An error that would show a traceback fails the test."""
    from yalm_jax.cli import main

    def run(*arguments, code=0):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:  # noqa: PT012
            for attribute in ("handlers", "propagate", "level"):
                logger = logging.getLogger("yalm_jax")
                patch.setattr(logger, attribute, getattr(logger, attribute))
            main([str(argument) for argument in arguments])
        outcome = Outcome(stopped.value.code, *capsys.readouterr())
        assert outcome.code == code, outcome.err
        return outcome

    return run
