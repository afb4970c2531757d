"""The config keys under `model`: an architecture, and the choices of how to run it."""

import dataclasses
from typing import Any, Literal

from yalm_jax.errors import require, require_at_least
from yalm_jax.model.architecture import (
    INIT_STD,
    LAYER_KEYS,
    PART_KEYS,
    Architecture,
    Options,
    RotaryScaling,
    shortest_cycle,
)
from yalm_jax.model.families import (
    FAMILIES,
    FAMILY_KEYS,
    Activation,
    Family,
    NormKind,
    NormPlace,
    QkNormSpan,
    Router,
    Routing,
)

AttentionKernel = Literal["auto", "cudnn", "splash", "xla"]
Remat = Literal["none", "matmuls", "full"]

ARCHITECTURE_KEYS = tuple(field.name for field in dataclasses.fields(Architecture))
OUR_PARTS = {"mlp": ("dense", "experts"), "self_attention": ("rotary",)}
NO_EXPERTS = {
    "active_experts": 0,
    "expert_ffn": 0,
    "shared_experts": 0,
    "router_scale": 1.0,
    **Routing()._asdict(),
}
"""What every dense model's architecture says of experts."""
BALANCE_LOSS = 0.01


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The keys as they were given. Read the model's shape from `architecture`, which fills in the rest."""

    layers: int = 12
    hidden: int = 768
    embed: int = 768
    heads: int = 12
    ffn: int = 2048
    vocab_size: int = 0
    """0 takes the tokenizer's size, rounded up to a multiple of 128."""
    planned_vocab_size: int = 0
    """Stands in for that size where there is no tokenizer to ask, as in a plan without data."""
    init_std: float = INIT_STD
    """Of the matrices' initial values. Those that add to the residual stream get less, by the depth."""
    dropout: float = 0.0
    attention: AttentionKernel = "auto"
    scan: bool = True
    remat: Remat = "none"
    loss_chunk: int = 1024
    """Tokens whose logits a device holds at one time."""
    z_loss: float = 0.0
    family: Family = "yalm"
    kv_heads: int | None = None
    head_size: int | None = None
    norm: NormKind | None = None
    norm_place: NormPlace | None = None
    norm_offset: bool | None = None
    norm_epsilon: float = 1e-5
    activation: Activation | None = None
    attention_bias: bool | None = None
    attention_out_bias: bool | None = None
    ffn_bias: bool | None = None
    tied_head: bool | None = None
    parallel_residual: bool | None = None
    qk_norm: bool | None = None
    qk_norm_span: QkNormSpan | None = None
    attention_scalar: int | None = None
    windows: tuple[int, ...] | None = None
    rotary_layers: tuple[bool, ...] | None = None
    rotary_base: float | None = None
    rotary_share: float | None = None
    rotary_scaling: RotaryScaling = "llama3"
    rotary_scale: float = 1.0
    rotary_original_length: int = 8192
    rotary_low_turns: float = 1.0
    rotary_high_turns: float = 4.0
    yarn_low_turns: float = 1.0
    yarn_high_turns: float = 32.0
    yarn_gain: float = 0.0
    window_rotary_base: float | None = None
    experts: int = 0
    """0 is a dense model."""
    active_experts: int | None = None
    expert_ffn: int | None = None
    """By default a token's experts, with the shared ones, are together as wide as `ffn`."""
    shared_experts: int = 0
    router: Router | None = None
    router_normalised: bool | None = None
    router_scale: float | None = None
    router_bias: bool | None = None
    balance_loss: float | None = None
    """By default, only a router with no bias has one."""
    balance_rate: float = 1e-3
    """The step of the router's bias."""
    mlp: str = "dense"
    """With `experts`, dense stands for experts."""
    mlp_options: Options = dataclasses.field(default_factory=dict, hash=False)
    self_attention: str = "rotary"
    self_attention_options: Options = dataclasses.field(default_factory=dict, hash=False)
    loss: str = "cross_entropy"
    loss_options: Options = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        require_at_least(1, self, "model.", "layers", "hidden", "embed", "heads", "ffn", "loss_chunk")
        require_at_least(0, self, "model.", "vocab_size", "planned_vocab_size", "z_loss")
        require_at_least(0, self, "model.", "experts", "shared_experts", "balance_loss", "balance_rate")
        require(
            self.head_size is not None or self.hidden % (2 * self.heads) == 0,
            f"model.hidden={self.hidden} must be a multiple of twice model.heads={self.heads}, "
            "because rotary attention pairs the channels of each head. Or set model.head_size.",
        )
        require(0 <= self.dropout < 1, f"model.dropout must be at least 0 and below 1, not {self.dropout}.")
        require(1e-6 <= self.init_std <= 10, f"model.init_std must be from 1e-6 to 10, not {self.init_std}.")
        self.architecture  # noqa: B018 (it refuses what cannot be built)

    @property
    def architecture(self) -> Architecture:
        family = FAMILIES[self.family]
        values: dict[str, Any] = {key: getattr(family, key) for key in FAMILY_KEYS}
        values |= {key: values[key][: self.layers] for key in LAYER_KEYS}
        values |= {"kv_heads": self.heads, "head_size": self.hidden // self.heads}
        values |= {key: value for key in ARCHITECTURE_KEYS if (value := getattr(self, key)) is not None}
        values.setdefault("attention_scalar", values["head_size"])
        if values["attention_out_bias"] is None:
            values["attention_out_bias"] = values["attention_bias"]
        for key in LAYER_KEYS:
            if 0 < len(values[key]) <= self.layers:  # any other is refused below
                values[key] = shortest_cycle(values[key], self.layers)
        values["vocab_size"] = self.vocab_size or self.planned_vocab_size
        if not family.ends.head_layer:
            values["embed"] = self.hidden
        return Architecture(**values | self._expert_keys())

    @property
    def is_scanned(self) -> bool:
        """Given unrolled layers, XLA would keep what they all have computed again until the end."""
        return self.scan or self.remat != "none"

    @property
    def balance_weight(self) -> float:
        """The weight of the loss that evens out the experts' loads."""
        if self.balance_loss is not None:
            return self.balance_loss
        return 0.0 if self.architecture.router_bias else BALANCE_LOSS

    @property
    def own_parts(self) -> list[str]:
        """The settings that choose a user's part for the blocks, such as model.mlp=mine."""
        chosen = {key: getattr(self, key) for key in PART_KEYS}
        return [f"model.{key}={name}" for key, name in chosen.items() if name not in OUR_PARTS[key]]

    def with_architecture(self, architecture: Architecture) -> "ModelConfig":
        return dataclasses.replace(self, **dataclasses.asdict(architecture))

    def _expert_keys(self) -> dict[str, Any]:
        given = {key: value for key in NO_EXPERTS if (value := getattr(self, key)) is not None}
        if not self.experts:
            idle = " or ".join(f"model.{key}" for key, value in given.items() if value != NO_EXPERTS[key])
            require(not idle, f"A dense model takes no {idle}. Set model.experts, or set that to null.")
            return NO_EXPERTS
        active = given.get("active_experts", min(2, self.experts))
        values = FAMILIES[self.family].routing._asdict() | {
            "active_experts": active,
            "expert_ffn": max(1, self.ffn // max(1, active + self.shared_experts)),
            "mlp": "experts" if self.mlp == "dense" else self.mlp,
        }
        if active == 1:  # whose normalised weight would be 1, and teach the router nothing
            values["router_normalised"] = False
        values |= given
        # Shares that average 1 start a mixture as its dense model starts. The softmax routers of
        # transformers' classes have no scale.
        is_scaled = values["router"] == "sigmoid" and values["router_normalised"]
        return {"router_scale": float(active) if is_scaled else 1.0} | values
