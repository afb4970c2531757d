"""Stores the blocks' weights stacked by layer, and runs a block for each layer, scanned or unrolled."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import unflatten_dict

from yalm_jax.errors import require
from yalm_jax.model.architecture import Architecture
from yalm_jax.model.config import ModelConfig
from yalm_jax.model.layers import Norm, ParamSpec, Part, Path, attach, parameter, parameters, set_name
from yalm_jax.model.ops.context import Context, Rows, ends_context
from yalm_jax.model.ops.precision import STREAM_AXES, ComputeContext
from yalm_jax.model.ops.scan import Span, scan_layers
from yalm_jax.model.ops.tape import NO_TAPE, Tape
from yalm_jax.model.thermometers import ATTENTION_LOGIT, Readings, read_block
from yalm_jax.parallel.layout import PADDED_AXIS

STORED_PATHS = {
    ("norm1",): ("attention_norms",),
    ("attention", "qkv"): ("blocks", "qkv"),
    ("attention", "q_norm"): ("blocks", "q_norm"),
    ("attention", "k_norm"): ("blocks", "k_norm"),
    ("attention", "out"): ("blocks", "attention_out"),
    ("norm2",): ("blocks", "ffn_norm"),
    ("mlp", "hidden"): ("blocks", "ffn_hidden"),
    ("mlp", "gate"): ("blocks", "ffn_gate"),
    ("mlp", "out"): ("blocks", "ffn_out"),
}
"""Where the model, and so a checkpoint, holds a block's modules. Any other lies under `blocks` as it is."""
STREAM_NORMS = "stream_norms"
"""Holds the first norms where block 0 has none. Row i is block i + 1's, and the last is the final norm."""

Weights = dict[Path, Any]
"""By their paths in a block: one layer's, or the stacks. An unrolled working copy has a list for a stack."""


@dataclasses.dataclass(frozen=True)
class Stack:
    """A model's blocks. Each is built when its layer is traced, from that layer's options and weights."""

    make_block: Callable[[Architecture], Part]
    config: ModelConfig
    compute: ComputeContext

    def add_parameters(self, model: Any) -> None:
        """Gives a model the stacks and the final norm, under their stored paths."""
        arch, specs = self.config.architecture, self._specs()
        _require_experts_as_set(arch, specs)
        stacks = {
            self._stored_path(path): parameter(
                (arch.layers, *spec.shape), ("layers", *spec.axes), spec.kind, spec.std, spec.fill, spec.parts
            )
            for path, spec in specs.items()
        }
        for name, group in unflatten_dict(stacks).items():
            setattr(model, name, _as_module(group))
        if not arch.shares_first_norm:
            model.final_norm = Norm(arch, arch.hidden, "hidden")

    def final_norm(self, model: Any) -> Norm:
        arch = self.config.architecture
        if not arch.shares_first_norm:
            return model.final_norm
        norm = Norm(arch, arch.hidden, "hidden")
        for (name,), param in parameters(norm).items():
            set_name(param, (STREAM_NORMS, name))
            param.set_value(getattr(model, STREAM_NORMS)[name].get_value()[-1])
        attach(norm, ends_context(self.config, self.compute))
        return norm

    def run(
        self,
        model: nnx.Module,
        x: jax.Array,
        rows: Rows,
        make_context: Callable[..., Context] = Context,
        cache: Sequence[Any] | None = None,
    ) -> tuple[jax.Array, Readings, list[Any]]:
        """The stream after the last layer, what the layers report, stacked, and each one's new cache.

        Only unrolled layers take a cache.
        """
        stacks = self._weights(model)
        if self.config.architecture.shares_first_norm:
            stacks |= {path: _one_later(stack) for path, stack in stacks.items() if path[0] == "norm1"}
        compute = dataclasses.replace(
            self.compute, scanned=self.config.is_scanned, rematerialized=self.config.remat != "none"
        )
        run_layer = functools.partial(self._run_layer, functools.partial(make_context, self.config, compute))
        if self.config.is_scanned:
            return *self._scanned(run_layer, x, stacks, rows), []
        return self._unrolled(run_layer, x, stacks, rows, cache or [None] * self.config.layers)

    def run_one(
        self, model: nnx.Module, x: jax.Array, index: jax.Array, arch: Architecture
    ) -> tuple[jax.Array, Readings]:
        """One layer's result and report, in a model that holds its `stored_row` in place of each stack."""
        make_context, weights = functools.partial(Context, self.config, self.compute), self._weights(model)
        return self._run_layer(make_context, arch, index == 0, NO_TAPE, x, weights, Rows(), index, None)[:2]

    def run_one_cached(
        self,
        model: nnx.Module,
        x: jax.Array,
        index: jax.Array,
        arch: Architecture,
        rows: Rows,
        make_context: Callable[..., Context],
        cache: Any = None,
    ) -> tuple[jax.Array, Any]:
        """As `run_one`, in a context that keeps a cache. It gives the result and the layer's new cache."""
        make_context = functools.partial(make_context, self.config, self.compute)
        weights = self._weights(model)
        x, _, cache = self._run_layer(make_context, arch, index == 0, NO_TAPE, x, weights, rows, index, cache)
        return x, cache

    def _unrolled(
        self, run_layer: Callable[..., Any], x: jax.Array, stacks: Weights, rows: Rows, cache: Sequence[Any]
    ) -> tuple[jax.Array, Readings, list[Any]]:
        run_layer = jax.jit(run_layer, static_argnums=(0, 1, 2))  # so that it is not traced for each layer
        reports, new_cache = [], []
        for index, arch in enumerate(self.config.architecture.each_layer):
            weights = {path: stack[index] for path, stack in stacks.items()}
            x, report, kept = run_layer(arch, index == 0, NO_TAPE, x, weights, rows, index, cache[index])
            reports.append(report)
            new_cache.append(kept)
        return x, _join(reports, jnp.stack), new_cache

    def _scanned(
        self, run_layer: Callable[..., Any], x: jax.Array, stacks: Weights, rows: Rows
    ) -> tuple[jax.Array, Readings]:
        def run(
            arch: Architecture, tape: Tape, x: jax.Array, weights: Weights, rows: Rows, index: Any
        ) -> Any:
            return run_layer(arch, index == 0, tape, x, weights, rows, index)[:2]

        start, spans = 0, []
        for turns, cycle in loops(self.config.architecture):
            spans.append(Span(start, turns, tuple(functools.partial(run, arch) for arch in cycle)))
            start += turns * len(cycle)
        x, by_span = scan_layers(tuple(spans), self.config.remat, self.compute.layout, x, stacks, rows)
        return x, _join([_join(by_place, _interleave) for by_place in by_span], jnp.concatenate)

    def _run_layer(
        self,
        make_context: Callable[..., Context],
        arch: Architecture,
        is_first: Any,
        tape: Tape,
        x: jax.Array,
        weights: Weights,
        rows: Rows,
        index: Any,
        cache: Any = None,
    ) -> tuple[jax.Array, Readings, Any]:
        ctx = make_context(arch, rows, x.shape[:2], index, is_first, tape, cache)
        block = self.make_block(arch)
        for path, param in parameters(block).items():
            set_name(param, self._stored_path(path))
            part = getattr(block, path[0])
            takes_padding = vars(type(part)).get("takes_padding")  # `getattr` would inherit it
            param.set_value(weights[path] if takes_padding else _unpadded(weights[path], param.spec))
        attach(block, ctx)
        x = ctx.compute.constrain(x, STREAM_AXES)
        output = _call_checked(block, x) if self.config.own_parts else block(x)
        logits = jnp.zeros((len(x), arch.heads)) if ctx.largest_logits is None else ctx.largest_logits
        thermometers = read_block(ctx.compute.thermometer_stride, x, *ctx.sums) | {ATTENTION_LOGIT: logits}
        return output, thermometers | ctx.reported, ctx.new_cache

    def _specs(self) -> dict[Path, ParamSpec]:
        """Those of one block."""
        first, *others = (
            {path: param.spec for path, param in parameters(self.make_block(arch)).items()}
            for arch in self.config.architecture.cycle
        )
        require(
            all(specs == first for specs in others),
            "An option that differs by layer must not change a part's parameters, which are stored as "
            "stacks. Give it one value, and not a list.",
        )
        return first

    def _weights(self, model: nnx.Module) -> Weights:
        stored = parameters(model)
        return {path: stored[self._stored_path(path)].get_value() for path in self._specs()}

    def _stored_path(self, path: Path) -> Path:
        if path[0] == "norm1" and self.config.architecture.shares_first_norm:
            return STREAM_NORMS, *path[1:]
        for start, stored in STORED_PATHS.items():
            if path[: len(start)] == start:
                return *stored, *path[len(start) :]
        return "blocks", *path


def stored_row(name: str, layer: int, layers: int) -> int:
    """The row that a layer reads of the stack with this name."""
    return (layer - 1) % layers if name.startswith(STREAM_NORMS) else layer


def loops(arch: Architecture) -> Sequence[tuple[int, tuple[Architecture, ...]]]:
    """The loops that scan the layers: the turns of each, and the layers that one turn runs.

    Each of those is compiled apart. So it takes the shorter of two forms: one loop over the cycle and one
    for what is left, or a loop for each run of like layers.
    """
    cycle = arch.cycle
    turns, rest = divmod(arch.layers, len(cycle))
    runs = [(len(list(run)), (layer,)) for layer, run in itertools.groupby(arch.each_layer)]
    if len(runs) < len(cycle) + rest:
        return runs
    return [(turns, cycle), (1, cycle[:rest])] if rest else [(turns, cycle)]


def _require_experts_as_set(arch: Architecture, specs: dict[Path, ParamSpec]) -> None:
    """A user's feed-forward may ignore `model.experts`, or be a mixture that was given none."""
    counts = [spec.shape[spec.axes.index("experts")] for spec in specs.values() if "experts" in spec.axes]
    require(all(counts), f"model.mlp={arch.mlp} needs experts. Set model.experts.")
    require(
        counts or not arch.experts,
        f"model.experts={arch.experts} would do nothing, since no parameter of model.mlp={arch.mlp} has the "
        "axis `experts`. Make that a subclass of extend.Experts, or leave out model.experts.",
    )


def _call_checked(block: Part, x: jax.Array) -> jax.Array:
    """Calls a block that has a user's part. Each trace builds it anew, so any state would be lost."""

    def arrays() -> dict[Any, Any]:
        kinds = jax.Array, nnx.Variable
        held = {str(path): node for path, node in nnx.iter_graph(block) if isinstance(node, kinds)}
        return dict(jax.tree.leaves_with_path(held))

    before = arrays()
    try:
        output = block(x)
    except (AttributeError, TypeError) as error:
        error.add_note("A part makes its modules in __init__, and reads a matrix by ctx.read or ctx.einsum.")
        raise
    after = arrays()
    require(
        all(after.get(path) is array for path, array in before.items()),
        "A part has changed one of its own arrays, but it can keep no state from one call to the next. "
        "To log a value, use ctx.add_metric.",
    )
    return output


def _as_module(group: Any) -> Any:
    if isinstance(group, nnx.Param):
        return group
    return nnx.Dict({name: _as_module(inner) for name, inner in group.items()})


def _one_later(stack: Any) -> Any:
    return stack[-1:] + stack[:-1] if isinstance(stack, list) else jnp.roll(stack, 1, axis=0)


def _unpadded(weight: Any, spec: ParamSpec) -> Any:
    """A working copy's zeros would change the result of a part that, say, splits or normalises that axis."""
    if PADDED_AXIS not in spec.axes:
        return weight
    return jax.tree.map(lambda array: array[tuple(map(slice, spec.shape))], weight)


def _join(reports: list[Readings], join: Callable[[list[jax.Array]], jax.Array]) -> Readings:
    """Joins each reading of those layers that have it."""
    names = dict.fromkeys(name for report in reports for name in report)
    return {name: join([report[name] for report in reports if name in report]) for name in names}


def _interleave(stacks: list[jax.Array]) -> jax.Array:
    return jnp.stack(stacks, 1).reshape(-1, *stacks[0].shape[1:])
