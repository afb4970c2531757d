"""Features that have tests of their own, used together as a user would."""

import json
import math

import jax
import numpy as np
import pytest

import yalm_jax
from tests.cli.other_trainer import OTHER_RUN, RUN, assert_holds
from tests.cli.test_ckpt_follow import of_run, out, output, start, train  # noqa: F401
from tests.data.chats import dialogue, sums, write_chats, write_tokenizer
from tests.helpers import assert_same_bits, events, values
from tests.train.small_runs import SETTINGS, arguments, store_tokens
from yalm_jax import extend
from yalm_jax.train.loop import Trainer


def test_a_mixture_learns_conversations_over_an_expert_axis_and_exports_with_their_template(yalm, tmp_path):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    write_tokenizer(tmp_path / "tokenizer")
    chats, run = tmp_path / "chats", tmp_path / "run"
    file = write_chats(tmp_path / "chats.jsonl", sums(60))
    yalm("prepare", file, "--chat", "--tokenizer", tmp_path / "tokenizer", "--validation=0.3", "--out", chats)
    settings = (
        *("tiny", *SETTINGS, f"data.path={chats}", "seq_len=64", "steps=8", "eval.tokens=4096"),
        *("model={family: qwen3, experts: 4}", "checkpoint={every: 4, probe_tokens: 128}"),
    )
    yalm_jax.fit(*settings, f"run_dir={run}", "mesh.expert=2", "stop_at=4")
    result = yalm_jax.fit(*settings, f"run_dir={run}")
    yalm_jax.fit(*settings, f"run_dir={tmp_path}/unbroken")
    for key in ("targets", "loss", "loss/balance"):
        resumed, unbroken = ([row[key] for row in values(one)] for one in (run, tmp_path / "unbroken"))
        np.testing.assert_allclose(resumed, unbroken, rtol=1e-3, atol=1e-6)
    assert json.loads(yalm("eval", run, chats, "--json").out)["loss"] == pytest.approx(result.val_loss, 1e-4)

    yalm("ckpt", "copy", run, tmp_path / "public", "--portable")
    yalm("export", tmp_path / "public", "--out", tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    exported = transformers.Qwen3MoeForCausalLM.from_pretrained(tmp_path / "exported")
    prompt = tokenizer.apply_chat_template(dialogue("3+1?"), add_generation_prompt=True, return_dict=False)
    theirs = exported.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
    (ours,) = yalm_jax.load(run, precision="fp32").generate(["3+1?"], chat=True, out_seq_length=6)
    assert list(ours.tokens) == theirs.tolist()


@extend.register_mlp("scaled")
class Scaled(extend.MLP):
    def __init__(self, arch, factor=1.0):
        super().__init__(arch)
        self.factor = factor

    def __call__(self, x):
        self.ctx.add_loss("size", 0.01 * (x**2).mean(-1))
        return self.factor * super().__call__(x)


def test_a_run_with_a_part_of_its_own_is_rolled_back_and_so_is_its_cooldown(yalm, tmp_path, monkeypatch):
    tokens, run, cooled = store_tokens(tmp_path / "tokens"), tmp_path / "run", tmp_path / "cooled"
    part = "model.mlp=scaled", "model.mlp_options.factor=2", "checkpoint.exact_every=10", "optimizer.warmup=0"
    yalm("train", *arguments(tokens, run), *part)
    yalm("rollback", run, "--to=10", "--skip=11:12", "--lr-factor=0.5")
    yalm("train", run / "config.yaml")
    yalm("cooldown", run, "--step=20", "--steps=8", "--out", cooled)
    faults = [math.nan]

    def spoil_once(trainer, *given, real=Trainer.run_step):
        if faults and trainer.state.progress.step == 22:
            arrays, fault = trainer.state.arrays, faults.pop()
            arrays["params"] = jax.tree.map(lambda leaf: leaf * fault, arrays["params"])
        return real(trainer, *given)

    monkeypatch.setattr(Trainer, "run_step", spoil_once)
    yalm("train", cooled / "config.yaml", "optimizer.final_lr_fraction=0")
    assert events(cooled, "rollback")[-1]["to_step"] == 20
    source, fork = values(run), values(cooled)
    rates = [row["lr"] for row in fork[20:]]
    np.testing.assert_allclose(rates, np.linspace(source[19]["lr"], 0, 9)[1:], rtol=1e-4, atol=1e-9)
    assert all(math.isfinite(row["loss/size"]) for row in fork)
    assert fork[20]["position"] > source[20]["position"]
    assert_same_bits(*(yalm_jax.load(folder, 20)([[1, 2]]) for folder in (run, cooled)))


def test_a_followed_history_is_thinned_rolled_back_and_published(yalm, start, output, out, tmp_path):  # noqa: F811
    train(follower := start(), output, 1, 2, 3, 4, 5, limit=1)
    yalm("ckpt", "thin", out, "--keep-every=2")
    yalm("ckpt", "copy", out, tmp_path / "first", "--portable")
    train(follower, output, 6, limit=1)
    train(follower, output, 5, 6, 7, run=OTHER_RUN, limit=1)
    yalm("ckpt", "thin", out, "--keep-every=2")
    yalm("ckpt", "copy", out, tmp_path / "second", "--portable")
    assert follower.stop() is None

    assert_holds(tmp_path / "first", of_run(2, 4, 5), tmp_path)
    assert_holds(tmp_path / "second", {2: RUN, 4: RUN, 6: OTHER_RUN, 7: OTHER_RUN}, tmp_path)
    assert not (tmp_path / "second/abandoned").exists()
    assert all(file.stat().st_nlink == 1 for file in (tmp_path / "second").rglob("*") if file.is_file())
