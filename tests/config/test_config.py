import contextlib
import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from yalm_jax.config import parse
from yalm_jax.config.parse import dump_config, flatten_config, load_config, shipped_configs
from yalm_jax.config.schema import Config
from yalm_jax.errors import UserError
from yalm_jax.model.families import FAMILIES, FAMILY_KEYS

pytestmark = pytest.mark.quick

CLEAN = "run_dir: прогон\nsteps: 7\nprecision: fp32\noptimizer:\n  lr: 1e-4\nguard:\n  enabled: false\n"
KEYS = sorted(flatten_config(Config()))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("config") / "config.yaml"

    def load(content, *overrides):
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(file, overrides)

    return load


def test_values_take_the_type_of_their_key(load):
    config = load(
        CLEAN, "steps=1e3", "run_dir=007", "data.path=[a]: b #c", "optimizer.clip=2", "stop_at=null"
    )
    assert (config.optimizer.lr, config.optimizer.clip, config.steps) == (1e-4, 2.0, 1000)
    assert (config.run_dir, config.data.path, config.stop_at) == ("007", "[a]: b #c", None)
    assert type(config.steps) is int
    assert config.guard.enabled is False


@pytest.mark.parametrize(
    ("tokens", "steps"), [(1, 1), (15 * 256, 15), (15 * 256 + 1, 16), (15 * 256 + 3072, 18)]
)
def test_a_budget_takes_the_fewest_steps_that_reach_it(tokens, steps):
    assert load_config("tiny", [f"tokens={tokens}"]).steps == steps


def test_the_later_of_steps_and_tokens_holds(load, tmp_path):
    (later := tmp_path / "later.yaml").write_text("steps: 3")
    budget = dump_config(load_config("tiny", ["steps=9", "tokens=512"]), to_edit=True)
    assert [load(budget, *more).steps for more in ([], ["steps=5"], [str(later)])] == [2, 5, 3]
    with pytest.raises(UserError, match="both steps and tokens"):
        load(budget + "steps: 7")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("steps", "Steps").replace("fp32", "FP32").replace("false", "No"),
        CLEAN.replace("optimizer:\n  lr", "optimizer.lr"),
        "---\n" + CLEAN + "model:\n",
        CLEAN.replace(" ", "\xa0"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "Unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("lr=1", "Did you mean optimizer.lr?"),
        ("learning_rate=1", "Unknown key learning_rate. Did you mean optimizer.lr?"),
        ("guard.xyzzy_plugh=1", "The keys there are guard.enabled, guard.rise"),
        ("optimizer.schedule=wsd", "Did you mean optimizer.decay?"),
        ("stpes=1", "Did you mean steps?"),
        ("steps=1.5", "steps must be a whole number"),
        ("steps=0", "steps must be at least 1"),
        ("optimizer.lr=nan", "optimizer.lr must be a number"),
        ("optimizer.lr=0,001", "optimizer.lr must be a number"),
        ("precision=fp8", "precision must be one of bf16, fp16, fp32"),
        ("model=big", "model is a section"),
        ("steps", "Write overrides as key=value"),
        ("curriculum=[{until: 3}]", "curriculum[0].batch_size is missing"),
        ("model.heads=5", "multiple of twice model.heads=5"),
        ("checkpoint.bits=0", "bits must be from 0.05 to 10"),
        ("checkpoint.max_error=25", "max_error must be a share such as 0.05"),
        ("checkpoint.max_error=0", "max_error must be a share such as 0.05"),
        ("checkpoint={codec: paper, bits: 2}", "takes neither bits nor"),
        ("checkpoint={probe_tokens: 0, max_loss_rise: 0.01}", "needs checkpoint.probe_tokens above 0"),
        ("micro_batch=most", "micro_batch must be a number"),
        ("profile.steps=15:10", "a first and a last such as 10:15"),
        ("run_dir=ftp://host/run", "must be a local folder, gs://"),
        ("version=2", "Upgrade yalm-jax"),
        ("tokens=1e15", "takes over 16777216 steps"),
        ("optimizer.decay_steps=5", "is for optimizer.decay=wsd"),
        ("checkpoint.minutes=0", "checkpoint.minutes must be positive"),
        ("checkpoint.keep_last=0", "checkpoint.keep_last must be at least 1"),
        ("data.sources=[{path: a, weight: 0}]", "All of data.sources have the weight 0"),
        ("data.schedule=[{after: 5, weights: [0]}]", "and not all 0"),
        ("data.schedule=[{after: 5, weights: [1, 2]}]", "2 weights after step 5, for 0 data.sources"),
        ("eval.sets=[{path: a/x}, {path: b/x}]", "are called x"),
    ],
)
def test_a_bad_override_names_its_key(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config("tiny", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2 is not valid YAML: steps is given twice"),
        ("model:\n\tlayers: 1\n", "Indent with spaces"),
        ("- a\n", "key: value"),
        ("\n", "config.yaml is empty"),
        ("steps: " + "[" * 5000, "nests deeper than 16"),
        ("#" * (1 << 20) + "\n", "too large"),
        ("run_dir: é".encode("latin-1"), "not UTF-8"),
        ("steps: !!python/object/apply:os.getpid []", "steps takes one value"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_names_the_cause(load, content, message):
    with pytest.raises(UserError, match=message):
        load(content)


@pytest.mark.parametrize("name", ["tiny", "quickstart", "yalm-125m", "yalm-1.3b", "yalm-13b", "yalm-100b"])
def test_a_shipped_config_survives_being_written_out(load, name):
    assert name in shipped_configs()
    config = load_config(name, ["data.path=none of: these"])
    assert load(dump_config(config)) == config


@pytest.mark.parametrize("path", ["a:\xa0b", "a\x85b", "a\u2028 b", "a\udc80", " a\n- b #c"])
def test_any_path_survives_being_written_out(load, path):
    assert load(dump_config(load_config("tiny", [f"data.path={path}"]))).data.path == path


def test_a_config_is_refused_unless_its_run_could_read_it_back(tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "MAX_BYTES", 1000)
    config = load_config("tiny")
    size = len(text := dump_config(config))
    for name in (parse.LAST_LAUNCH, "config.yaml"):
        (tmp_path / name).write_text(text)
    assert size > parse.MAX_BYTES
    assert parse.parse_config(text.encode(), "it") == config
    assert load_config(tmp_path / "config.yaml", ["run_dir=runs/tiny"]) == config
    monkeypatch.setattr(parse, "MAX_OWN_BYTES", size - 1)
    with pytest.raises(UserError, match="Written out in full, the config is larger"):
        load_config("tiny")


@given(st.sampled_from(KEYS), st.text("0123456789e.-_ []{}:,&*!abflstnu\n", max_size=12))
def test_any_override_is_taken_or_refused_in_words(load, key, value):
    with contextlib.suppress(UserError):
        config = load_config("tiny", [f"{key}={value}"])
        assert load(dump_config(config)) == config


@given(
    st.lists(
        st.sampled_from(
            [*KEYS, "model", ":", ": ", "\n", "  ", "- ", "[", "{", "}", "]", "1", "&a ", "*a", "? "]
        )
    )
)
def test_any_file_is_taken_or_refused_in_words(load, words):
    with contextlib.suppress(UserError):
        assert isinstance(load("".join(words)), Config)


def test_a_shipped_configs_frequencies_are_not_forced_on_a_continued_model():
    launches = [], ["init.path=model"], ["init.path=model", "model.rotary_base=7"]
    assert [load_config("llama-8b", one).model.rotary_base for one in launches] == [500_000, None, 7]


def test_configs_compose_in_order(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: tiny\nmodel.layers: 3\nmesh: {tensor: 2}\n")
    (tmp_path / "mine.yaml").write_text("extends: [base.yaml, ZeRO1]\nmodel: {heads: 4}\n")
    config = load_config(tmp_path / "mine.yaml")
    assert (config.model.layers, config.model.heads, config.model.hidden) == (3, 4, 64)
    assert (config.run_dir, config.mesh.tensor, config.sharding.state) == ("runs/mine", 1, ("data",))
    config = load_config(tmp_path / "mine.yaml", ["mesh.context=2", "tensor-sequence", "mesh.tensor=8"])
    assert (config.mesh.context, config.mesh.tensor, config.sharding.state) == (1, 8, ())
    (tmp_path / "base.yaml").write_text("extends: mine.yaml\n")
    with pytest.raises(UserError, match="extends itself"):
        load_config(tmp_path / "mine.yaml")


def test_the_manual_lists_every_key():
    documented = set(
        re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/reference/configuration.md").read_text(), re.MULTILINE)
    )
    assert documented == set(KEYS)


def test_the_manuals_defaults_are_the_codes(tmp_path):
    rows = re.findall(
        r"^\| `([\w.]+)` \| `?(.*?)`? \|",
        (ROOT / "docs/reference/configuration.md").read_text(),
        re.MULTILINE,
    )
    in_words = {"unset": "null", "runs/NAME": "runs/a"}
    (file := tmp_path / "a.yaml").write_text("seed: 0")
    documented = load_config(file, [f"{key}={in_words.get(value, value)}" for key, value in rows])
    default = load_config(file)
    # For the options that a family sets, the manual has YaLM's values.
    options = {key: getattr(default.model.architecture, key) for key in FAMILY_KEYS}
    assert documented == dataclasses.replace(default, model=dataclasses.replace(default.model, **options))


def test_the_manuals_families_are_the_codes():
    def options(*settings):
        architecture = load_config("tiny", ["model.layers=12", *settings]).model.architecture
        return {key: getattr(architecture, key) for key in FAMILY_KEYS}

    manual, settings = (ROOT / "docs/reference/configuration.md").read_text(), {"yalm": []}
    for family, like, changes in re.findall(
        r"^\| ([a-z\d]+) \| ([a-z\d]+) \| (`.*`) \|$", manual, re.MULTILINE
    ):
        settings[family] = settings[like] + [f"model.{one}" for one in re.findall("`(.*?)`", changes)]
        assert options(*settings[family]) == options(f"model.family={family}")
    assert settings.keys() == FAMILIES.keys()


def test_a_run_folder_is_answered_with_its_config(tmp_path):
    (tmp_path / "config.yaml").write_text("steps: 1")
    with pytest.raises(ValueError, match=r"To resume a run, give .*config\.yaml"):
        load_config(str(tmp_path))


def test_a_parts_options_are_typed_by_their_spelling_and_survive_a_dump():
    options = "model.mlp_options={power: 3, gain: 1e-2, kind: tanh, gated: true, cap: null}"
    config = load_config("tiny", [options, "model.mlp_options.width=[1, 2.0]", "model.layers=2"])
    expected = {"power": 3, "gain": 0.01, "kind": "tanh", "gated": True, "cap": None, "width": [1, 2.0]}
    assert repr(config.model.mlp_options) == repr(expected)
    assert parse.parse_config(dump_config(config).encode(), "") == config
    with pytest.raises(UserError, match=r"model\.mlp_options\.power takes one value"):
        load_config("tiny", ["model.mlp_options.power.of=2"])


def test_a_key_is_given_even_if_it_has_its_default():
    assert {"precision", "model.rotary_base"}.isdisjoint(load_config("continue").given)
    given = load_config("continue", ["precision=bf16", "model={rotary_base: 10000}"]).given
    assert {"precision", "model.rotary_base"} <= given
    with pytest.raises(UserError, match="Unknown key given"):
        load_config("tiny", ["given=[seed]"])
