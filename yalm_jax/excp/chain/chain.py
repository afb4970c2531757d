"""`Chain`, which holds the options of a series of checkpoints."""

import numbers
import os

from yalm_jax import storage
from yalm_jax.errors import CheckpointError
from yalm_jax.excp.arrays import trees
from yalm_jax.excp.arrays.roles import Roles
from yalm_jax.excp.arrays.seeded import Initial, Normal
from yalm_jax.excp.arrays.trees import Leaf, PyTree
from yalm_jax.excp.chain.probing import Probe
from yalm_jax.excp.chain.writer import KEYFRAME_EVERY, ChainWriter
from yalm_jax.excp.codecs.protocol import Limits
from yalm_jax.excp.codecs.table import choose_codec
from yalm_jax.excp.format.schemas import MAX_ANCESTORS


class Chain:
    """A series of checkpoints, each stored as its difference from an earlier one. Give it to every `Save`.

    Each save decodes what it builds on from the storage, in the background, and keeps that in host memory
    only to spare the next one work. So a new chain goes on as the old would have: after a restart, a failed
    save, a deletion or a rollback.

    Args:
      codec: "resume" is for states that training may go on from, and "archive" for a history that is only
        looked at. "paper" is ExCP as published. "lossless" stores every step exactly and on its own.
      bits: the bits for each parameter of a delta, in place of all the codec's bounds but `max_error`.
      probe: maps a state to the loss of each token or example of a fixed batch. Each save then takes the
        fewest bits that keep a restore near the true model. Without a probe, or if it gives one loss, each
        tensor is kept to within 1.5%, which takes more. Every process calls it inside `save`, which then
        blocks until the state is encoded.
      max_loss_rise: the bound on the probe's loss, as a share of the true one.
      max_divergence: the bound on half the mean squared change in the probe's losses, which estimates KL.
      max_error: the bound on each tensor's error, as a share of its norm. By default it is 0.25.
      keyframe_every: one checkpoint in this many needs no other. With 32 or more, there is no new one while
        part of the state is frozen, so that this part is stored once.
      initial: a part of the state's tree with a `Normal` or a number in the place of each weight. The
        first save into an empty folder is then a delta against those values.
      base: the directory of another ExCP checkpoint, such as "run/checkpoints/1000/default", against
        which the first save into an empty folder is a delta. That save takes in what it needs of the base.
      roles: where the weights and moments are, if their structure does not show it.
      exact: the newest so many steps are also kept losslessly, and a restore prefers that copy. So
        training goes on after a preemption as if there had been none. 0 keeps none.

    Example:
      >>> chain = excp.Chain("archive")
      >>> with ocp.CheckpointManager(folder / "history") as manager:
      ...     [manager.save(step, args=excp.Save(state, chain)) for step in (1, 2)]
      [True, True]
    """

    def __init__(
        self,
        codec: str = "resume",
        *,
        bits: float | None = None,
        probe: Probe | None = None,
        max_loss_rise: float | None = None,
        max_divergence: float | None = None,
        max_error: float | None = None,
        keyframe_every: int = KEYFRAME_EVERY,
        initial: PyTree = None,
        base: str | os.PathLike[str] | None = None,
        roles: Roles | None = None,
        exact: int = 1,
    ) -> None:
        if not (isinstance(exact, numbers.Integral) and exact >= 0):
            raise CheckpointError(f"`exact` counts steps, so it must be 0 or more, not {exact!r}.")
        if roles is not None and not isinstance(roles, Roles):
            raise CheckpointError(f"`roles` must be an excp.Roles, not a {type(roles).__name__}.")
        if not (isinstance(keyframe_every, numbers.Real) and 1 <= keyframe_every <= MAX_ANCESTORS):
            raise CheckpointError(f"keyframe_every must be from 1 to {MAX_ANCESTORS}, not {keyframe_every}.")
        if initial is not None and base is not None:
            raise CheckpointError("A chain has one root. Give either `initial` or `base`.")
        if probe is not None and not callable(probe):
            raise CheckpointError("`probe` must be a function that maps a state to its losses.")
        for name, bound in (("max_loss_rise", max_loss_rise), ("max_divergence", max_divergence)):
            if bound is not None and probe is None:
                raise CheckpointError(f"{name} needs a probe, which measures the loss.")
        chosen = choose_codec(codec, Limits(bits, max_loss_rise, max_divergence, max_error))
        self._series: ChainWriter = ChainWriter(
            codec_name=codec,
            codec=chosen,
            probe=probe if chosen.uses_probe else None,
            needs_each_loss=max_divergence is not None,
            keyframe_every=keyframe_every,
            initial={path: _as_initial(path, leaf) for path, leaf in trees.flatten(initial).leaves.items()},
            base=None if base is None else storage.absolute(base),
            roles=roles,
            max_links=chosen.max_links,
            exact=exact if chosen.is_lossy else 0,
        )


def writer_of(chain: Chain) -> ChainWriter:
    """What saves a chain's checkpoints. It is no part of the public surface."""
    return chain._series


def _as_initial(path: trees.Path, leaf: Leaf) -> Initial:
    if isinstance(leaf, Normal):
        return leaf
    if isinstance(leaf, int | float) and abs(leaf) <= 1e20:
        return float(leaf)
    raise CheckpointError(
        f"`initial` must hold an excp.Normal or a finite number at {trees.path_name(path)}. "
        "For weights that came from elsewhere, leave it out or use `base`."
    )
