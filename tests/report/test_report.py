import base64
import dataclasses
import html
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.helpers import fingerprint
from yalm_jax.config.parse import dump_config, load_config
from yalm_jax.data.config import DataConfig
from yalm_jax.excp.tools.inventory import CheckpointSummary
from yalm_jax.report import charts
from yalm_jax.report.history import read_history
from yalm_jax.report.page import render
from yalm_jax.run.rollback_log import RollbackLog

pytestmark = pytest.mark.quick

STEPS, SPIKE = 20_000, 12_345
HOSTILE = '<script>alert("$x^{")</script>'


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def run(tmp_path):
    def metrics(steps):
        for step in steps:
            shape = {"batch_size": 8, "seq_len": 32 if step <= 5000 else 64}
            yield {"step": step, "loss": 9.0 if step == SPIKE else 3 + 100 / (step + 50), "lr": 1e-3, **shape}

    folder = tmp_path / "run <b>$1"
    write_rows(folder / "metrics.jsonl", metrics(range(1, STEPS + 1)))
    write_rows(folder / "abandoned/1/metrics.jsonl", metrics(range(7001, 7400)))
    readings = (
        {"step": n, "ffn_rms": [n, None if n > 19_000 else 2 * n], HOSTILE: n} for n in range(1, STEPS, 7)
    )
    write_rows(folder / "thermometers.jsonl", readings)
    write_rows(
        folder / "events.jsonl", [{"event": "rollback", "step": 7399, "to_step": 7000, "cause": HOSTILE}]
    )
    (folder / "rollbacks.json").write_bytes(RollbackLog(rollbacks=1).dump())
    config = dataclasses.replace(load_config("tiny"), data=DataConfig(path=HOSTILE))
    (folder / "config.yaml").write_text(dump_config(config))
    return folder


def tags_of(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


def test_the_worst_tensor_is_charted_and_its_name_stays_text(run):
    history = read_history(str(run))
    history.checkpoints = [
        CheckpointSummary(step, "default", error=error, worst_tensor=name)
        for step, error, name in [(10, None, None), (20, 0.2, HOSTILE), (30, 0.1, "params/head")]
    ]
    assert f"is {html.escape(HOSTILE)}, off by 20.0% at step 20." in render([history])
    (line,) = charts.checkpoint_charts([history]).axes[1].lines
    np.testing.assert_allclose(line.get_ydata(), [np.nan, 20, 10])


def test_the_page_loads_nothing_and_text_stays_text(yalm, run, tmp_path):
    before = fingerprint(run)
    yalm("report", run, shutil.copytree(run, tmp_path / "other"), "--out", tmp_path / "new/both.html")
    page = (tmp_path / "new/both.html").read_text()
    tags = tags_of(page)
    assert not {"script", "link", "b", "a", "iframe"} & {tag for tag, _ in tags}
    pictures = [
        base64.b64decode(found["src"].partition("base64,")[2]).decode() for tag, found in tags if tag == "img"
    ]
    assert len(pictures) == 5
    assert "<script" not in "".join(pictures)
    assert all(label in pictures[0] for label in ("run 2", "abandoned steps", "new stage", "rolled back to"))
    assert "ffn_rms" in pictures[3]
    assert len(page) < 1_500_000
    assert fingerprint(run) == before


def test_thinning_keeps_a_spike_and_the_marks(run):
    (axes,) = charts.loss_chart([read_history(str(run))]).axes
    assert max(len(line.get_xdata()) for line in axes.lines) <= charts.BUCKETS
    step, peak = max(axes.collections[-1].get_paths()[0].vertices, key=lambda point: point[1])
    assert (peak, step) == (9, pytest.approx(SPIKE, abs=STEPS / charts.BUCKETS))
    marks = {line.get_label(): line.get_xdata()[0] for line in axes.lines}
    assert (marks["new stage"], marks["rolled back to"]) == (5001, 7000)


def test_a_heat_map_has_layers_up_and_steps_across(run):
    (image,) = [image for axes in charts.heat_maps(read_history(str(run))).axes for image in axes.images]
    cells = image.get_array()
    np.testing.assert_allclose(cells[:, charts.BUCKETS // 2], [STEPS / 2, STEPS], rtol=0.02)
    assert cells.mask[:, -1].tolist() == [False, True]


def test_a_live_run_with_half_written_lines(yalm, run):
    for name in ("metrics", "thermometers", "events"):
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('\n[]\n{"step": 20001, "loss": "x"}\n{"step": 20002, "lo')
    yalm("report", run)
    assert re.search(r"20,001 of 40</td><td>3\.0050<", (run / "report.html").read_text())


def test_a_run_that_has_not_made_a_step(yalm, run):
    for file in run.glob("*.jsonl"):
        file.unlink()
    yalm("report", run)
    assert "- of 40" in (run / "report.html").read_text()


def test_refusals(yalm, run, tmp_path):
    assert "is not a run folder" in yalm("report", tmp_path, code=1).err
    assert "end in .html" in yalm("report", run, "--out", run / "metrics.jsonl", code=1).err


@pytest.fixture
def mixture(run):
    """48 layers of 128 experts. Expert 5 of layer 3 has died, and a crash has cut the last row short."""
    config = load_config("tiny", ["model={layers: 48, experts: 128}"])
    (run / "config.yaml").write_text(dump_config(config))
    loads = np.random.default_rng(0).lognormal(0, 0.5, (48, 128)).round(1).clip(0.01)
    loads[3, 5] = 0

    def row(step):
        readings = {"expert_load_max": [2.5] * 48, "router_entropy": [4 - step / STEPS] * 48}
        readings |= {"dead_experts": [int(layer == 3 and step > 9000) for layer in range(48)]}
        return {"step": step, **readings} | ({} if step % 3200 else {"expert_load": loads.tolist()})

    write_rows(run / "thermometers.jsonl", map(row, range(200, STEPS, 200)))
    with (run / "thermometers.jsonl").open("a") as file:
        file.write(json.dumps(row(22_400))[:-9])
    return run


def test_a_mixture_shows_each_layers_routing_and_its_newest_loads_on_a_small_page(mixture):
    history = read_history(str(mixture))
    busiest, dead, entropy, loads = (
        image for axes in charts.expert_charts(history).axes for image in axes.images
    )
    assert (busiest.get_array() == 2.5).all()
    assert np.flatnonzero(dead.get_array()[:, -1]).tolist() == [3]
    assert not dead.get_array()[:, 0].any()
    assert entropy.get_clim() == pytest.approx((3.01, np.log(128)))
    assert "step 19,200" in loads.axes.get_title("left")
    is_black = (loads.to_rgba(loads.get_array())[..., :3] == 0).all(-1)
    assert np.argwhere(is_black).tolist() == [[3, 5]]

    page = render([history])
    assert "<h2>Experts</h2>" in page
    assert len(page) < 400_000


@pytest.mark.parametrize("loads", [3, [1, 2], [], [[1, 2], [3]], [[]]], ids=repr)
def test_loads_that_are_no_table_are_left_out(mixture, loads):
    write_rows(mixture / "thermometers.jsonl", [{"step": 1, "expert_load": loads}])
    assert read_history(str(mixture)).loads is None


def test_two_steps_that_were_timed_together_are_drawn_at_their_true_speed(run):
    speeds = [100, 100, 50, 1e7, 100]
    shape = {"batch_size": 8, "seq_len": 32}
    rows = [{"step": step, "tokens_per_second": speed, **shape} for step, speed in enumerate(speeds, 1)]
    write_rows(run / "metrics.jsonl", rows)
    drawn = charts.pace_charts([read_history(str(run))]).axes[2].lines[0].get_ydata()
    np.testing.assert_allclose(drawn[[0, 1, 3]], 100, rtol=1e-4)
