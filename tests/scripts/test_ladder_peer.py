import dataclasses

import pytest

from tests.train.small_runs import store_tokens

pytest.importorskip("torch", reason="the benchmark's peer needs the extra `bench`")


def test_the_peer_trains_to_our_loss_with_our_adamw(tmp_path, monkeypatch):
    from scripts.bench.ladder import peer, time_to_loss
    from scripts.bench.ladder.training import base_config

    monkeypatch.setattr(peer.Llama, "compile", lambda *_, **__: None)
    store_tokens(tmp_path / "tokens")
    settings = "steps=12", "optimizer.warmup=3", "optimizer.vector_lr_factor=0.5", "optimizer.weight_decay=1"
    config = base_config(tmp_path / "tokens", "adamw", *settings, "eval.tokens=512")
    ours = time_to_loss.train_ours(config).loss
    assert time_to_loss.train_peer(dataclasses.replace(config, micro_batch=6)).loss == pytest.approx(
        ours, 1e-4
    )
