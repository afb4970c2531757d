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

    family: Family = "yalm"
    """`yalm`, `llama`, `neox`, `mistral`, `qwen2`, `qwen3`, `smollm3`, `olmo2`, `olmo3`, `olmoe` or `gemma3`.
    It sets [the options](#the-models-options) that you leave unset."""
    layers: int = 12
    """The number of blocks."""
    hidden: int = 768
    """The width of the residual stream."""
    embed: int = 768
    """Width of YaLM's embedding, at most `hidden`. In the other families it is `hidden`."""
    heads: int = 12
    """The number of query heads."""
    kv_heads: int | None = None
    """Heads of keys and values, each for an equal group of query heads. Unset, it is `heads`."""
    head_size: int | None = None
    """Channels of a head. Unset, it is `hidden / heads`."""
    ffn: int = 2048
    """Width of the feed-forward, or of each of its two branches."""
    vocab_size: int = 0
    """At least the tokenizer's. 0 takes that, rounded up to a multiple of 128. A run that has begun keeps its
    size."""
    planned_vocab_size: int = 0
    """Stands in for a `model.vocab_size` of 0 where no tokenizer gives one, as in `yalm plan` without
    data."""
    init_std: float = INIT_STD
    """The deviation of the matrices' initial values. Those that write to the stream get that over √(2 ×
    layers). The embeddings keep 0.02."""
    dropout: float = 0.0
    """The rate of dropout on the embedding, the attention weights and both branches. It rules out the fused
    kernels."""
    attention: AttentionKernel = "auto"
    """`cudnn`, `splash` or `xla` insists on that kernel."""
    scan: bool = True
    """False unrolls the layers, which takes longer to compile. ZeRO-3 and any `model.remat` ignore it, since
    XLA would undo what they save."""
    remat: Remat = "none"
    """What the backward pass recomputes: `matmuls` keeps only the projections' results, `full` only each
    block's input."""
    loss_chunk: int = 1024
    """Tokens whose logits a device holds at one time."""
    z_loss: float = 0.0
    """Adds this times the squared logarithm of the softmax's denominator to the training loss, but not to a
    validation loss."""
    norm: NormKind | None = None
    """`layer` for LayerNorm, or `rms` for RMSNorm, which has no bias."""
    norm_place: NormPlace | None = None
    """With `before`, a norm is on each branch's input. With `after` it is on the output, ahead of the
    addition. `both` has both."""
    norm_offset: bool | None = None
    """A norm multiplies by 1 + its weights, which then start at 0."""
    norm_epsilon: float = 1e-5
    """Added to the variance in every norm."""
    activation: Activation | None = None
    """The feed-forward: `geglu`, `swiglu`, `geglu_tanh`, or `gelu`, which has no gate. GELU is the exact one,
    except in `geglu_tanh`."""
    attention_bias: bool | None = None
    """Whether the projections to queries, keys and values have a bias."""
    attention_out_bias: bool | None = None
    """Whether the attention's output has a bias. Unset, it follows `attention_bias`, except in `qwen2`."""
    ffn_bias: bool | None = None
    """Whether the feed-forward's projections have a bias."""
    tied_head: bool | None = None
    """The embedding is also the output layer."""
    parallel_residual: bool | None = None
    """Attention and the feed-forward both read the block's input."""
    qk_norm: bool | None = None
    """An RMSNorm on the queries and one on the keys, before they are rotated. It bounds the attention's
    logits."""
    qk_norm_span: QkNormSpan | None = None
    """With `head`, that norm takes each head, with one gain for all. With `projection` it takes all heads as
    one vector."""
    attention_scalar: int | None = None
    """Scores are divided by its root. Unset, it is `head_size`."""
    windows: tuple[int, ...] | None = None
    """The [window](../explanation/recipe.md#sliding-windows) of each layer: the tokens that one sees, with
    itself. 0 is all."""
    rotary_layers: tuple[bool, ...] | None = None
    """Whether each layer rotates its queries and keys."""
    rotary_base: float | None = None
    """The base of the rotary frequencies."""
    rotary_share: float | None = None
    """The part of a head's channels that is rotated. It must give an even number."""
    rotary_scaling: RotaryScaling = "llama3"
    """`linear` lowers them all. `llama3` and `yarn` spare the quick ones."""
    rotary_scale: float = 1.0
    """The factor by which frequencies are lowered, to stretch them over a longer context."""
    rotary_original_length: int = 8192
    """For `llama3` and `yarn`, the length before the scaling."""
    rotary_low_turns: float = 1.0
    """With `llama3`, a frequency with fewer turns in that length is lowered in full."""
    rotary_high_turns: float = 4.0
    """With `llama3`, a frequency with more turns in that length stays as it is."""
    yarn_low_turns: float = 1.0
    """With `yarn`, a frequency with fewer turns is lowered in full. It is YaRN's `beta_slow`."""
    yarn_high_turns: float = 32.0
    """With `yarn`, a frequency with more turns stays as it is. It is YaRN's `beta_fast`."""
    yarn_gain: float = 0.0
    """YaRN multiplies the rotated channels by it. 0 takes 1 + 0.1 ln `rotary_scale`."""
    window_rotary_base: float | None = None
    """If it is not 0, layers with a window take this base, and no scaling."""
    experts: int = 0
    """The experts of each layer, at most 16,384. 0 is a dense model."""
    active_experts: int | None = None
    """The experts that each token chooses, at most 256. Unset, it is 2."""
    expert_ffn: int | None = None
    """An expert's width. Unset, a token's experts, with the shared ones, are together as wide as `ffn`."""
    shared_experts: int = 0
    """Further experts of the same width, which every token meets."""
    router: Router | None = None
    """The experts' scores are the `softmax` of the router's logits, or the `sigmoid` of each."""
    router_normalised: bool | None = None
    """Whether the chosen experts' scores are divided by their sum."""
    router_scale: float | None = None
    """Multiplies those scores. Unset, it is `active_experts` for a normalised sigmoid, and otherwise 1."""
    router_bias: bool | None = None
    """Whether a bias on the scores evens out the loads. It changes the choice, and not the weights."""
    balance_loss: float | None = None
    """The weight of a loss that evens out the loads. Unset, it is 0.01 without a bias and 0 with one."""
    balance_rate: float = 1e-3
    """How far the router's bias moves in a step."""
    mlp: str = "dense"
    """A block's feed-forward: ours, or [your own](../how-to/extend.md)."""
    mlp_options: Options = dataclasses.field(default_factory=dict, hash=False)
    """The feed-forward's own options, as in `model.mlp_options.power=3`. A list gives each layer its value in
    turn."""
    self_attention: str = "rotary"
    """A block's attention: ours, or your own."""
    self_attention_options: Options = dataclasses.field(default_factory=dict, hash=False)
    """The attention's own options."""
    loss: str = "cross_entropy"
    """Each token's training loss. A validation loss is always the cross-entropy."""
    loss_options: Options = dataclasses.field(default_factory=dict, hash=False)
    """The loss's own options."""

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
