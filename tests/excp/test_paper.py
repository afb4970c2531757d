import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import cluster, stats

from tests.excp.helpers import INITIAL, history, kinds, manifest_of, restore, save_all, sharded, weight_error
from tests.helpers import assert_same_bits
from yalm_jax import excp
from yalm_jax.excp.arrays import tiles
from yalm_jax.excp.arrays.seeded import initial_values
from yalm_jax.excp.codecs.paper import histogram
from yalm_jax.excp.format import entropy


@pytest.mark.parametrize("gradient", [1e-6, 5e-5, 1e-3])
def test_pruning_follows_the_papers_rule(tmp_path, gradient):
    states = history(2, gradient=gradient)
    states[2]["params"]["stack"][1] += 0.005 * np.random.default_rng(5).normal(size=(128, 128))
    save_all(tmp_path, states, excp.Chain("paper", exact=0))
    restored, (adam, _) = restore(tmp_path, 2, states[2]), states[2]["opt_state"]

    for layer in range(2):
        before, m, v = (tree["stack"][layer] for tree in (states[1]["params"], adam.mu, adam.nu))
        residual = states[2]["params"]["stack"][layer] - before
        threshold = np.median(abs(residual)) * min(2.5, 5e-5 / np.sqrt(v.mean()))
        kept = restored["params"]["stack"][layer] != before
        # A threshold is known to the width of two histogram bins.
        assert kept[abs(residual) > 1.04 * threshold].all()
        assert not kept[abs(residual) < 0.96 * threshold].any()

        new_m, new_v = (
            restored["opt_state"][0].mu["stack"][layer],
            restored["opt_state"][0].nu["stack"][layer],
        )
        assert np.mean((new_m != 0) != (kept & (abs(m) > 2 * abs(m).mean()))) < 5e-4
        np.testing.assert_array_equal(new_m != 0, new_v > 0)  # also where v is below fp16's range
        for new, old in ((new_m, m), (new_v, v)):
            assert len(np.unique(new)) <= 16
            assert np.linalg.norm((new - old)[new != 0]) < 0.15 * np.linalg.norm(old[new != 0])


@pytest.mark.parametrize("draw", ["normal", "laplace", "lognormal"])
def test_codebooks_are_as_good_as_scipys_k_means(draw):
    values = getattr(np.random.default_rng(0), draw)(size=20_000).astype(np.float32)
    centres, symbols = histogram.codebook(histogram.count(values))
    ours = np.mean((centres.astype(np.float32)[symbols[histogram.bin_of(values)] - 1] - values) ** 2)
    reference, labels = cluster.vq.kmeans2(values, 15, iter=100, minit="++", seed=0)
    assert ours < 1.15 * np.mean((reference[labels] - values) ** 2)


def test_errors_do_not_add_up_along_a_chain(tmp_path):
    states = history(25)
    save_all(tmp_path, states, excp.Chain("paper", initial=INITIAL, exact=0))
    assert set(kinds(tmp_path).values()) == {"delta"}
    errors = [weight_error(restore(tmp_path, step), states[step]) for step in (1, 5, 25)]
    assert 0.05 < min(errors) < max(errors) < 1.1 * min(errors) < 0.2


def test_the_seed_stands_in_for_the_first_weights(tmp_path):
    save_all(tmp_path, history(1), excp.Chain("paper", initial=INITIAL, exact=0))
    assert (tmp_path / "1/default/weights.0").stat().st_size < 0.5 * 38_000  # under 4 bits a weight


def test_neither_the_mesh_nor_the_tiles_change_a_bit(tmp_path, monkeypatch):
    states, meshes = history(3), {1: (2, 4), 2: (8, 1), 3: (1, 1)}
    save_all(tmp_path / "plain", states, excp.Chain("paper", initial=INITIAL, exact=0))
    monkeypatch.setattr(tiles, "MAX_TILE", 999)
    with jax.set_mesh(jax.make_mesh((8,), ("ambient",))):
        save_all(
            tmp_path / "sharded",
            {n: sharded(states[n], *meshes[n]) for n in states},
            excp.Chain("paper", initial=INITIAL, exact=0),
        )
    for step in states:
        assert_same_bits(
            restore(tmp_path / "sharded", step, states[step]), restore(tmp_path / "plain", step, states[step])
        )


def test_moments_sharded_finer_than_their_weights(tmp_path):
    states = history(2)
    save_all(tmp_path / "plain", states, excp.Chain("paper", exact=0))
    mixed = {
        n: {**sharded(state, 4, 2), "params": sharded(state["params"], 1, 1)} for n, state in states.items()
    }
    save_all(tmp_path / "mixed", mixed, excp.Chain("paper", exact=0))
    assert_same_bits(restore(tmp_path / "mixed", 2), restore(tmp_path / "plain", 2))


def test_weights_unrelated_to_their_parent_are_stored_exactly(tmp_path):
    states = history(2)
    states[2]["params"] = jax.tree.map(lambda weight: weight[..., ::-1].copy(), states[2]["params"])
    save_all(tmp_path, states, excp.Chain("paper", exact=0))
    assert_same_bits(restore(tmp_path, 2)["params"], states[2]["params"])
    assert "too far" in manifest_of(tmp_path, 2).note
    assert not (tmp_path / "2/default/ancestors").exists()


def test_a_residual_that_is_pruned_away_earns_a_warning(tmp_path, caplog):
    states = history(2, gradient=1e-6)
    states[2]["params"]["matrix"] = states[1]["params"]["matrix"] + np.float32(1e-3)
    save_all(tmp_path, states, excp.Chain("paper", exact=0))
    (warning,) = (message for message in caplog.messages if "pruning" in message)
    assert "params/matrix" in warning


@given(st.integers(1, 3000), st.sampled_from([0, 0.001, 0.02, 0.3, 0.9, 1]), st.integers(0, 99))
def test_the_byte_coder_round_trips(size, density, seed):
    rng = np.random.default_rng(seed)
    symbols = (rng.integers(1, 256, size) * (rng.random(size) < density)).astype(np.uint8)
    positions, values = entropy.unpack_bytes(entropy.pack_bytes(symbols), size)
    decoded = np.zeros(size, np.uint8)
    decoded[positions] = values
    np.testing.assert_array_equal(decoded, symbols)


@pytest.mark.parametrize("density", [0.02, 0.15, 0.45, 0.9])
def test_the_byte_coder_is_near_the_entropy(density):
    rng = np.random.default_rng(0)
    symbols = (rng.integers(1, 31, 1 << 18) * (rng.random(1 << 18) < density)).astype(np.uint8)
    assert 8 * len(entropy.pack_bytes(symbols)) < 1.04 * symbols.size * stats.entropy(
        np.bincount(symbols), base=2
    )


@given(arrays.arrays(st.sampled_from(["?", "i1", "<u2", "<f4", "<i8", "<c16"]), st.integers(1, 50)))
def test_the_exact_coder_round_trips(values):
    assert (
        entropy.unpack_exact(entropy.pack_exact(values), values.dtype, values.size).tobytes()
        == values.tobytes()
    )


def test_seeded_noise_is_nearly_normal_and_the_same_in_xla_and_numpy():
    normal, shape = excp.Normal(3, 0.5), (4, 300, 500)
    drawn = np.asarray(jax.jit(normal, static_argnums=0)(shape))
    assert_same_bits(initial_values(normal, shape, ((1, 3), (7, 99), (400, 500))), drawn[1:3, 7:99, 400:])
    assert stats.kstest(drawn.ravel() / 0.5, "norm").statistic < 0.007
    # Structure between rows or columns would show as a singular value above the random matrix's edge.
    assert np.linalg.norm(drawn.reshape(1200, 500), 2) < 1.02 * 0.5 * (1200**0.5 + 500**0.5)
