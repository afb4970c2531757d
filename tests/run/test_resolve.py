"""What a launch makes of a config, a run's record and the data. Nothing here has a folder, or trains."""

import dataclasses
import json

import optax
import pytest

from tests.run.test_phases import Numbers
from yalm_jax.config.parse import load_config
from yalm_jax.data.corpus import Corpus, Source
from yalm_jax.data.stream import Boundary
from yalm_jax.data.tokenizer import ByteTokenizer, UnknownTokenizer
from yalm_jax.errors import UserError
from yalm_jax.model.config import ModelConfig
from yalm_jax.run.phases import Facts
from yalm_jax.run.record import RunRecord, identity
from yalm_jax.run.resolve import resolve
from yalm_jax.run.rollback_log import RollbackLog
from yalm_jax.run.start import StartModel, read_start, require_same_start
from yalm_jax.train.setup import require_same_text

pytestmark = pytest.mark.quick

NEW = RunRecord("/project/runs/a")
LLAMA = ModelConfig(family="llama", vocab_size=384, rotary_base=5e5, rotary_scale=8)
START = StartModel(vars(LLAMA.architecture), step=0, max_length=512, needs_fp32=True)


class OneId(ByteTokenizer):
    bos = eos = 257


def corpus(tokenizer=None, name="d"):
    return Corpus([Source(name, 1, Numbers(name))], tokenizer or ByteTokenizer())


def config(*overrides):
    return load_config("tiny", ["data.path=/d", "batch_size=4", "seq_len=8", "curriculum=[]", *overrides])


def launched(record, *overrides, until=10, data=None, start=None, optimizer=None):
    """The record after a launch that went on from the newest step, and saved `until`."""
    data, step = data or corpus(), record.newest_step
    launch = resolve(config(*overrides), record, data, start, optimizer)
    position = record.phases.position_after(step)
    record = dataclasses.replace(
        record,
        config=launch.config,
        phases=launch.phases.replanned(launch.config, data, record.rollback_log, step, position),
        steps=tuple(sorted({*record.steps, until})),
        tokenizer=identity(data.tokenizer),
    )
    assert (
        RunRecord.from_json(json.loads(json.dumps(record.to_json()))) == record
    )  # as other processes get it
    return record


def test_the_same_command_changes_nothing_and_another_says_what_it_changes():
    record = launched(NEW)
    assert resolve(config(), record, corpus()).changed == {}
    assert resolve(config("batch_size=8", "model.kv_heads=8"), record, corpus()).changed == {
        "batch_size": (4, 8)
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed=1", "seed=0, not 1"),
        ("model.init_std=0.01", r"model\.init_std=0\.02, not 0\.01"),
        ("model.layers=7", r"model\.layers=\d+, not 7"),
        ("optimizer.name=muon", r"optimizer\.name=lamb, not muon"),
        ("seq_len=4", "seq_len=8, not 4"),
    ],
)
def test_what_the_saved_steps_depend_on_is_fixed_once_there_is_one(change, message):
    record = launched(NEW)
    with pytest.raises(UserError, match=f"trained with {message}"):
        resolve(config(change), record, corpus())
    assert resolve(config(change), dataclasses.replace(record, steps=()), corpus()).changed == {}


def test_rows_may_be_as_short_as_those_that_trained_the_newest_step():
    never_saved = launched(launched(NEW), "seq_len=16")
    assert resolve(config(), never_saved, corpus()).changed == {"seq_len": (16, 8)}


def test_a_budget_counts_past_steps_at_their_size_and_the_same_one_keeps_its_steps_after_a_rollback():
    record = launched(launched(launched(NEW), until=20), "batch_size=8", "tokens=1280", until=25)
    assert record.config.steps == 20 + (1280 - 20 * 32) // 64
    back = dataclasses.replace(record, rollback_log=RollbackLog(target=10, pending=True))
    assert resolve(config("batch_size=8", "tokens=1280"), back, corpus()).config.steps == 30
    assert resolve(config("batch_size=8", "tokens=1344"), back, corpus()).config.steps == 10 + 1024 // 64


def test_a_run_keeps_a_larger_vocabulary_than_its_data_needs():
    record = launched(NEW, "model.vocab_size=512")
    sizes = [resolve(config(), one, corpus()).config.model.vocab_size for one in (NEW, record)]
    assert sizes == [384, 512]


def test_back_at_the_seed_the_phases_stay_only_for_their_skips():
    record = dataclasses.replace(launched(NEW), steps=())
    assert not resolve(config(), record, corpus()).phases.data
    record = dataclasses.replace(record, rollback_log=RollbackLog(skips=[(0, 32)]))
    assert resolve(config(), record, corpus()).phases == record.phases


def test_a_run_on_token_files_may_be_told_their_tokenizer():
    record = launched(NEW, "model.vocab_size=384", data=corpus(UnknownTokenizer()))
    with pytest.raises(UserError, match="its tokenizer is not this data's"):
        resolve(config(), record, corpus())
    assert resolve(config("data.tokenizer=bytes"), record, corpus()).changed == {
        "data.tokenizer": (None, "bytes")
    }


def test_a_run_goes_back_to_its_own_text_only_with_the_tokenizer_that_it_has():
    record, own = launched(NEW, "data.stdlib_vocab=384"), config("data.path=null", "data.stdlib_vocab=384")
    same, other = ({own.data.stdlib_folder: digest} for digest in (record.tokenizer, "another"))
    assert resolve(own, dataclasses.replace(record, own_stores=same), None).changed.keys() == {"data.path"}
    for stores in (other, {}):
        with pytest.raises(UserError, match="its tokenizer is not this data's"):
            resolve(own, dataclasses.replace(record, own_stores=stores), None)


def test_only_a_run_that_began_without_learning_starts_goes_on_so(caplog):
    def boundary(record, tokenizer):
        return resolve(config("data.mask_documents=true"), record, corpus(tokenizer)).boundary

    assert resolve(config(), NEW, corpus()).boundary is None
    assert [boundary(NEW, one) for one in (ByteTokenizer(), OneId())] == [Boundary(257), Boundary(257, True)]
    assert not caplog.text
    old = launched(NEW, "data.mask_documents=true")
    old = dataclasses.replace(old, phases=dataclasses.replace(old.phases, facts=Facts(learns_starts=False)))
    assert boundary(launched(old, "data.mask_documents=true"), OneId()) == Boundary(257, False)
    assert "never learns how a document starts" in caplog.text
    assert boundary(dataclasses.replace(old, steps=()), OneId()) == Boundary(257, True)


@pytest.mark.parametrize(
    ("overrides", "base", "scale", "precision"),
    [
        ([], 5e5, 8, "fp32"),
        (["model.rotary_base=2e6", "model.norm=layer"], 2e6, 8, "fp32"),
        (["model.rotary_base=10000", "model.rotary_scale=1", "precision=bf16"], 10_000, 1, "bf16"),
    ],
)
def test_a_frequency_or_a_precision_that_is_given_holds_even_if_it_is_the_default(
    overrides, base, scale, precision
):
    given = load_config("continue", ["init.path=/model", "data.path=/d", *overrides])
    resolved = resolve(given, NEW, corpus(), START).config
    assert resolved.model.architecture == dataclasses.replace(
        LLAMA.architecture, rotary_base=base, rotary_scale=scale
    )
    assert (resolved.precision, resolved.init.step, resolved.init.max_length) == (precision, 0, 512)


def test_yarn_may_be_set_anew_but_the_windows_are_the_models(caplog):
    olmo = ModelConfig(family="olmo3", vocab_size=384).architecture
    start = StartModel(json.loads(json.dumps(vars(olmo))), step=0, max_length=512)
    settings = "model={rotary_scaling: yarn, rotary_scale: 4, windows: [8], rotary_layers: [true, true]}"
    given = load_config("continue", ["init.path=/model", "data.path=/d", settings])
    resolved = resolve(given, NEW, corpus(), start).config.model.architecture
    assert resolved == dataclasses.replace(olmo, rotary_scaling="yarn", rotary_scale=4)
    assert "model.windows=" in caplog.text
    assert "rotary_layers" not in caplog.text


def test_a_run_that_has_trained_knows_its_start_without_opening_it():
    record = launched(NEW, "init.path=/project/model", start=START)
    assert read_start(config("init.path=/project/model"), record) == START
    assert record.phases.facts.start_location == "../../model"


@pytest.mark.parametrize(("was", "now"), [(None, "/model"), ("/model", None), ("/model", "/other")])
def test_a_run_that_has_trained_keeps_its_start(was, now):
    record = launched(NEW, f"init.path={was}", start=START if was else None)
    require_same_start(config(f"init.path={was}"), record)
    require_same_start(config(f"init.path={now}"), dataclasses.replace(record, steps=()))
    with pytest.raises(UserError, match=rf"trained with init\.path={was}, not {now}"):
        require_same_start(config(f"init.path={now}"), record)


@pytest.mark.parametrize("part", ["mlp=mine", "self_attention=mine", "mlp_options.experts=4"])
def test_another_part_than_the_starts_is_refused(part):
    with pytest.raises(UserError, match="a run keeps the parts that it starts from"):
        resolve(config("init.path=/model", f"model.{part}"), NEW, corpus(), START)


def test_data_with_another_tokenizer_than_the_start_is_refused():
    with pytest.raises(UserError, match=r"tokenizer is not that of init\.path=/model"):
        resolve(config("init.path=/model"), NEW, corpus(), dataclasses.replace(START, tokenizer="another"))


def test_an_own_optimizer_must_keep_the_form_of_its_state():
    record = launched(NEW, optimizer=optax.adam(1e-3))
    assert resolve(config(), record, corpus(), optimizer=optax.adam(1e-4)).changed == {}
    with pytest.raises(UserError, match="keeps another state"):
        resolve(config(), record, corpus(), optimizer=optax.sgd(1e-3))


def test_a_host_with_other_text_is_refused():
    require_same_text(corpus(), corpus().fingerprints)
    with pytest.raises(UserError, match="/d holds other text than in process 0"):
        require_same_text(corpus(), corpus(name="e").fingerprints)
