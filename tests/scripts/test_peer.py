import importlib.util

import jax
import numpy as np
import pytest

from tests.helpers import ROOT
from tests.model.helpers import build, next_token_loss, random_params, random_tokens
from yalm_jax.model.specs import tensor_name

torch = pytest.importorskip("torch", reason="the benchmark's peer needs the extra `bench`")


def test_the_peer_has_our_loss_and_gradient():
    spec = importlib.util.spec_from_file_location("peer", ROOT / "scripts/bench/peer.py")
    spec.loader.exec_module(peer := importlib.util.module_from_spec(spec))
    model, tokens = build(), random_tokens((2, 13))
    params = random_params(model)
    loss, gradients = jax.jit(jax.value_and_grad(lambda p: next_token_loss(model, p, tokens)))(params)

    weights = {tensor_name(path): torch.tensor(x) for path, x in jax.tree.leaves_with_path(params)}
    theirs, rows = peer.Peer(weights, heads=4, length=12), torch.tensor(tokens).long()
    their_loss = theirs(rows[:, :-1], rows[:, 1:])
    their_loss.backward()
    assert their_loss.item() == pytest.approx(float(loss), rel=1e-6)
    np.testing.assert_allclose(theirs.embedding.grad, gradients["embedding"], atol=1e-6)
    assert sum(weight.numel() for weight in theirs.parameters()) == model.count_parameters()
