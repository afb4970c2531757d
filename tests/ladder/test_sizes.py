import pytest

from yalm_jax.config.parse import load_config
from yalm_jax.ladder.sizes import at_width, round_widths
from yalm_jax.model.specs import count_active_parameters
from yalm_jax.run.corpus import with_vocabulary

pytestmark = pytest.mark.quick


def loaded(name, *overrides):
    return with_vocabulary(load_config(name, overrides), None)


@pytest.mark.parametrize("name", ["tiny", "yalm-13b", "llama-8b", "olmoe-1b-7b", "qwen3-30b-a3b"])
@pytest.mark.parametrize("width", [48, 256, 1536, 8192])
def test_a_shipped_config_keeps_its_proportions_at_any_width(name, width):
    config = loaded(name)
    resized = at_width(config, width, 20, devices=8)
    old, new = config.model.architecture, resized.model.architecture
    assert (new.hidden, new.layers, resized.model.experts) == (width, old.layers, config.model.experts)
    assert new.ffn / width == pytest.approx(old.ffn / old.hidden, rel=0.1)
    assert resized.scale.tokens == pytest.approx(20 * count_active_parameters(resized.model), rel=0.01)
    assert resized.batch_size % 8 == 0
    assert 0.05 <= resized.optimizer.warmup / resized.steps <= 0.251
    if width >= 256:
        assert new.head_size == old.head_size


def test_what_is_counted_in_steps_keeps_its_share_of_the_run():
    settings = "optimizer={decay: wsd, decay_steps: 4000, warmup: 2000}", "checkpoint.every=2000"
    resized = at_width(loaded("yalm-125m", *settings, "stop_at=5"), 384, 20, devices=1)
    counts = resized.optimizer.decay_steps, resized.checkpoint.every, resized.curriculum[1].until
    assert [count / resized.steps for count in counts] == pytest.approx([0.2, 0.1, 0.075], rel=0.01)
    assert [resized.batch_size, *(stage.batch_size for stage in resized.curriculum)] == [128, 32, 64]
    assert resized.stop_at is None


@pytest.mark.parametrize("devices", [1, 8, 136])
@pytest.mark.parametrize("rows", [32, 64, 256])
@pytest.mark.parametrize("width", [128, 768, 4352])
def test_every_stage_stays_and_divides_over_the_devices(devices, rows, width):
    config = at_width(loaded("yalm-125m", f"batch_size={rows}"), width, 20, devices)
    shapes = [shape for shape, _ in config.stages().stretches(1, config.steps)]
    assert [shape.seq_len for shape in shapes] == [256, 512, 1024]
    assert not any(shape.batch_size % devices for shape in shapes)


def test_the_settings_follow_the_rule():
    config = loaded("llama-8b")
    resized = at_width(config, 256, 20, devices=1)
    # A sixteenth of the width gives 16 times the rate, and a sixteenth of the batch takes half of that back.
    assert resized.optimizer.lr == pytest.approx(8 * config.optimizer.lr, rel=0.005)
    assert resized.model.init_std == pytest.approx(4 * config.model.init_std)


def test_round_widths_hold_whole_heads():
    widths = round_widths(loaded("llama-8b").model, 200, 9000)
    assert widths[:3] == [256, 384, 512]
    assert widths[-3:] == [7936, 8192, 8704]
