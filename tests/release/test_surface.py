"""What a program written against a release may use is still there, and means the same."""

import json
import tomllib

import pytest

import yalm_jax
from tests.helpers import ROOT
from tests.release import surface
from yalm_jax import excp
from yalm_jax.config.parse import load_config, shipped_configs
from yalm_jax.config.schema import Config

pytestmark = pytest.mark.quick

RELEASED = json.loads((ROOT / "tests/data/frozen/surface_846412d.json").read_text())
# Left out, it is still 0.01, but for corpora of over ten billion tokens. CHANGELOG.md has the upgrade step.
RELEASED["commands"]["yalm prepare"]["flags"]["--validation"]["default"] = "None"


@pytest.mark.parametrize("name", RELEASED["callables"])
def test_a_released_call_still_binds(name):
    released, now = RELEASED["callables"][name], surface.callables()[name]
    positional = [one for one in released if one[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert all(one in now for one in released)
    assert all(default is not None for *_, default in [one for one in now if one not in released])


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_released_command_line_still_parses(name):
    released, now = RELEASED["commands"][name], surface.commands()[name]
    assert now["arguments"] == released["arguments"]
    assert released["flags"].items() <= now["flags"].items()
    assert not [flag for flag in now["flags"].keys() - released["flags"] if now["flags"][flag]["required"]]


def test_released_config_keys_are_read_and_keep_their_defaults(tmp_path):
    keys = RELEASED["config_keys"]
    assert keys.items() <= surface.config_keys(Config()).items()
    (file := tmp_path / "all.yaml").write_text(json.dumps(keys))
    assert load_config(file) == Config()


def test_released_configs_extras_and_names_remain():
    assert set(RELEASED["configs"]) <= shipped_configs().keys()
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {"cuda", "tpu", "gcs", "s3", "bench", "wandb", "harness", "hf", "dev"} <= extras.keys()
    assert issubclass(excp.CheckpointError, ValueError)


def test_the_harness_adapter_keeps_its_arguments():
    pytest.importorskip("lm_eval")
    released = RELEASED["harness"]
    assert surface.parameters(yalm_jax.HarnessModel)[: len(released)] == released


def test_orbax_finds_the_handler_under_the_name_that_checkpoints_store():
    from yalm_jax.excp.handler import HandlerV1

    stored = "yalm_jax.excp.handler.HandlerV1"
    assert excp.Handler.typestr() == f"{HandlerV1.__module__}.{HandlerV1.__qualname__}" == stored
