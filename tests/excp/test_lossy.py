"""What every lossy codec must bear."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.excp.helpers import NEAR, history, manifest_of, restore, save_all, weight_error
from tests.helpers import assert_same_bits
from yalm_jax import excp

BOTH = pytest.mark.parametrize(("codec", "near"), [("resume", NEAR), ("paper", 0.2)])


@BOTH
@pytest.mark.parametrize("poison", [np.nan, np.inf, -3e38])
@pytest.mark.parametrize("where", ["weight", "moment"])
def test_a_tensor_that_is_not_finite_is_exact_and_the_chain_recovers(tmp_path, codec, near, where, poison):
    states = history(4)
    (states[2]["params"] if where == "weight" else states[2]["opt_state"][0].nu)["stack"][1, 2, 3] = poison
    save_all(tmp_path, states, excp.Chain(codec, exact=0))
    restored = restore(tmp_path, 2, states[2])
    assert_same_bits(restored["params"]["stack"], states[2]["params"]["stack"])
    if where == "moment":
        assert_same_bits(restored["opt_state"][0].nu["stack"], states[2]["opt_state"][0].nu["stack"])
    assert weight_error(restore(tmp_path, 3), states[3]) < near
    assert manifest_of(tmp_path, 4).leaves["params", "stack"].is_residual


@BOTH
@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 13), max_size=4).map(tuple)
    | st.sampled_from([(129,), (1, 333), (3, 5, 7, 9), (17, 3, 6), (67, 16)]),
    st.sampled_from([np.float32, np.float16, jnp.bfloat16]),
)
def test_any_rank_size_and_float_type(tmp_path_factory, codec, near, shape, dtype):
    directory, states = (
        tmp_path_factory.mktemp("any"),
        history(2, shapes={"w": shape}, dtype=dtype, gradient=1e-2),
    )
    save_all(directory, states, excp.Chain(codec, exact=0))
    restored = restore(directory, 2, states[2])
    for ours, true in zip(jax.tree.leaves(restored)[:-1], jax.tree.leaves(states[2]), strict=False):
        assert (ours.shape, ours.dtype) == (true.shape, true.dtype)
    assert not restored["params"]["w"].size or weight_error(restored, states[2], "w") < near


def test_codecs_may_change_along_a_chain(tmp_path):
    states = history(5)
    for step, codec in zip(states, ["lossless", "resume", "paper", "archive", "resume"], strict=True):
        save_all(tmp_path, {step: states[step]}, excp.Chain(codec, exact=0))
    assert len(manifest_of(tmp_path, 5).ancestors) == 4
    assert weight_error(restore(tmp_path, 3), states[3]) < 0.2
    assert weight_error(restore(tmp_path, 5), states[5]) < 1
