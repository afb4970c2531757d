"""What a model computes: its sizes and options, with nothing left to a default."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from yalm_jax.errors import require, require_at_least
from yalm_jax.model.families import (
    FAMILIES,
    Activation,
    Ends,
    Family,
    NormKind,
    NormPlace,
    QkNormSpan,
    Router,
)

RotaryScaling = Literal["llama3", "linear", "yarn"]
Value = TypeVar("Value")

Options = dict[str, Any]
"""A part's own options, by name."""

INIT_STD = 0.02
PART_KEYS = ("mlp", "self_attention")
"""The keys that name a block's parts. Each has its options under the same key with `_options`."""
LAYER_KEYS = ("windows", "rotary_layers")
"""The keys that give each layer a value. A short list repeats."""
MAX_WINDOW = (1 << 31) - 1
MAX_EXPERTS, MAX_ACTIVE_EXPERTS = 1 << 14, 256


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that weights depend on for their shapes and meaning. `ModelConfig` describes each field."""

    family: Family
    layers: int
    hidden: int
    embed: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocab_size: int
    norm: NormKind
    norm_place: NormPlace
    norm_offset: bool
    norm_epsilon: float
    activation: Activation
    attention_bias: bool
    attention_out_bias: bool
    ffn_bias: bool
    tied_head: bool
    parallel_residual: bool
    qk_norm: bool
    qk_norm_span: QkNormSpan
    attention_scalar: int
    windows: tuple[int, ...]
    rotary_layers: tuple[bool, ...]
    rotary_base: float
    rotary_share: float
    rotary_scaling: RotaryScaling
    rotary_scale: float
    rotary_original_length: int
    rotary_low_turns: float
    rotary_high_turns: float
    yarn_low_turns: float
    yarn_high_turns: float
    yarn_gain: float
    window_rotary_base: float
    experts: int
    active_experts: int
    expert_ffn: int
    shared_experts: int
    router: Router
    router_normalised: bool
    router_scale: float
    router_bias: bool
    mlp: str
    mlp_options: Options = dataclasses.field(hash=False)
    self_attention: str
    self_attention_options: Options = dataclasses.field(hash=False)

    def __post_init__(self) -> None:
        require_at_least(1, self, "model.", "kv_heads", "head_size", "rotary_original_length")
        require_at_least(1, self, "model.", "rotary_base", "rotary_scale", "attention_scalar")
        require_at_least(0, self, "model.", "yarn_gain")
        require(self.norm_epsilon > 0, f"model.norm_epsilon must be positive, not {self.norm_epsilon}.")
        require(
            self.embed <= self.hidden,
            f"model.embed={self.embed} must not exceed model.hidden={self.hidden}. Lower model.embed.",
        )
        require(
            self.heads % self.kv_heads == 0,
            f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}.",
        )
        require(
            0 < self.rotary_share <= 1 and self.rotary_size in range(2, self.head_size + 1, 2),
            f"model.rotary_share={self.rotary_share} of a head's {self.head_size} channels must be an even "
            "number of them, because rotary attention pairs channels. Change it, or model.head_size.",
        )
        require(
            0 < self.rotary_low_turns < self.rotary_high_turns,
            "model.rotary_low_turns must be positive, and below model.rotary_high_turns.",
        )
        require(
            0 < self.yarn_low_turns < self.yarn_high_turns,
            "model.yarn_low_turns must be positive, and below model.yarn_high_turns.",
        )
        require(
            self.rotary_scaling != "yarn" or self.rotary_base > 1, "YaRN needs a model.rotary_base above 1."
        )
        require(
            self.window_rotary_base == 0 or self.window_rotary_base >= 1,
            f"model.window_rotary_base must be 0, or at least 1, not {self.window_rotary_base}.",
        )
        require(
            all(0 <= window <= MAX_WINDOW for window in self.windows),
            "Each of model.windows must be a number of tokens below 2^31, or 0 for a layer that sees all.",
        )
        if self.experts:
            self._require_sound_experts()
        for key, values in self._by_layer().items():
            require(
                0 < len(values) <= self.layers,
                f"model.{key} has {len(values)} values for model.layers={self.layers}. "
                "Give one for each layer, or fewer, which repeat.",
            )

    @property
    def ends(self) -> Ends:
        return FAMILIES[self.family].ends

    @property
    def cycle(self) -> tuple["Architecture", ...]:
        """The first layers' own architectures, which the later layers repeat.

        In each, a list has given way to that layer's value.
        """
        length = math.lcm(*map(len, self._by_layer().values()))
        return tuple(map(self._of_layer, range(min(length, self.layers))))

    @property
    def each_layer(self) -> list["Architecture"]:
        """Every layer's own architecture."""
        return repeated(self.cycle, self.layers)

    @property
    def window(self) -> int | None:
        """In a layer's own architecture, the tokens that each one sees, with itself. None is all."""
        (window,) = self.windows
        return window or None

    @property
    def is_rotary(self) -> bool:
        """In a layer's own architecture, whether its queries and keys are rotated."""
        (is_rotary,) = self.rotary_layers
        return is_rotary

    @property
    def shares_first_norm(self) -> bool:
        """Whether the embedding's norm takes the place of the one before block 0's attention."""
        return self.ends.embedding_norm and self.norm_place != "after"

    @property
    def residual_std(self) -> float:
        """The deviation with which a matrix starts if it writes to the residual stream."""
        return INIT_STD / math.sqrt(2 * self.layers)

    @property
    def is_gated(self) -> bool:
        return self.activation != "gelu"

    @property
    def rotary_size(self) -> int:
        """The channels of a head that are rotated."""
        return int(self.head_size * self.rotary_share)

    @property
    def qkv_parts(self) -> tuple[int, int, int]:
        """The widths of the queries, the key and the value of one key-value head."""
        return self.heads // self.kv_heads * self.head_size, self.head_size, self.head_size

    def _require_sound_experts(self) -> None:
        require(self.experts <= MAX_EXPERTS, f"model.experts must not exceed {MAX_EXPERTS:,}.")
        require_at_least(1, self, "model.", "active_experts", "expert_ffn")
        most = min(self.experts, MAX_ACTIVE_EXPERTS)
        require(
            self.active_experts <= most,
            f"model.active_experts={self.active_experts} must not exceed {most}, "
            f"with model.experts={self.experts}.",
        )
        require(
            0 < self.router_scale < math.inf, f"model.router_scale must be positive, not {self.router_scale}."
        )

    def _by_layer(self) -> dict[str, Sequence[Any]]:
        """The options that may differ by layer."""
        return {key: getattr(self, key) for key in LAYER_KEYS} | {
            f"{key}_options.{name}": value
            for key in PART_KEYS
            for name, value in getattr(self, f"{key}_options").items()
            if isinstance(value, list)
        }

    def _of_layer(self, index: int) -> "Architecture":
        def own(value: Any) -> Any:
            return value[index % len(value)] if isinstance(value, list | tuple) else value

        changes: dict[str, Any] = {
            f"{key}_options": {name: own(value) for name, value in getattr(self, f"{key}_options").items()}
            for key in PART_KEYS
        }
        changes |= {key: (own(getattr(self, key)),) for key in LAYER_KEYS}
        if own(self.windows) and self.window_rotary_base:
            changes |= {
                "rotary_base": self.window_rotary_base,
                "rotary_scaling": "linear",
                "rotary_scale": 1.0,
            }
        return dataclasses.replace(self, **changes)


def repeated(values: Sequence[Value], layers: int) -> list[Value]:
    """A value for each layer, from a list that repeats."""
    return [values[index % len(values)] for index in range(layers)]


def shortest_cycle(values: Sequence[Value], layers: int) -> tuple[Value, ...]:
    """The fewest values that repeat to the same for each layer."""
    # Two turns of a list show its shortest period, however many layers there are.
    each = tuple(repeated(values, min(layers, 2 * len(values))))
    return next(each[:count] for count in range(1, len(each) + 1) if each[count:] == each[:-count])
