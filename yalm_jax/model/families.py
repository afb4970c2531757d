"""The families of models. Each is a row of options for the one transformer."""

from typing import Literal, NamedTuple

Family = Literal[
    "yalm", "llama", "neox", "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "olmo3", "olmoe", "gemma3"
]
NormKind = Literal["layer", "rms"]
NormPlace = Literal["before", "after", "both"]
Activation = Literal["geglu", "geglu_tanh", "swiglu", "gelu"]
QkNormSpan = Literal["head", "projection"]
Router = Literal["softmax", "sigmoid"]


class Routing(NamedTuple):
    """How a family's models with experts choose and weigh them, unless a config says otherwise."""

    router: Router = "softmax"
    router_normalised: bool = False
    router_bias: bool = False


class Ends(NamedTuple):
    """The options of what comes before and after the blocks. They have no config keys."""

    embedding_norm: bool = False
    """A norm follows the embedding, in place of block 0's first."""
    head_layer: bool = False
    """A linear map, GELU and a norm precede the output layer. So `embed` may be below `hidden`."""
    vocab_bias: bool = False
    """The logits have a bias."""
    scaled_embedding: bool = False
    """The embedding's rows are multiplied by the root of their width, but not in the output layer."""


class FamilyOptions(NamedTuple):
    """A family's `ends`, and its value for each key that a config leaves unset. The defaults are Llama's."""

    norm: NormKind = "rms"
    norm_place: NormPlace = "before"
    norm_offset: bool = False
    activation: Activation = "swiglu"
    attention_bias: bool = False
    attention_out_bias: bool | None = None
    """None follows `attention_bias`."""
    ffn_bias: bool = False
    tied_head: bool = False
    parallel_residual: bool = False
    qk_norm: bool = False
    qk_norm_span: QkNormSpan = "head"
    windows: tuple[int, ...] = (0,)
    rotary_layers: tuple[bool, ...] = (True,)
    rotary_share: float = 1.0
    rotary_base: float = 1e4
    window_rotary_base: float = 0.0
    routing: Routing = Routing("sigmoid", router_normalised=True, router_bias=True)
    """DeepSeek-V3's, for the families that have no sparse models of their own."""
    ends: Ends = Ends()


FAMILY_KEYS = FamilyOptions._fields[:-2]
_OLMO2 = FamilyOptions(norm_place="after", qk_norm=True, qk_norm_span="projection", rotary_base=5e5)
FAMILIES: dict[Family, FamilyOptions] = {
    "yalm": FamilyOptions(
        norm="layer",
        activation="geglu",
        attention_bias=True,
        ffn_bias=True,
        tied_head=True,
        ends=Ends(embedding_norm=True, head_layer=True, vocab_bias=True),
    ),
    "llama": FamilyOptions(),
    "neox": FamilyOptions(
        norm="layer",
        activation="gelu",
        attention_bias=True,
        ffn_bias=True,
        parallel_residual=True,
        rotary_share=0.25,
    ),
    "mistral": FamilyOptions(rotary_base=1e6, routing=Routing(router_normalised=True)),
    "qwen2": FamilyOptions(attention_bias=True, attention_out_bias=False, rotary_base=1e6),
    "qwen3": FamilyOptions(qk_norm=True, rotary_base=1e6, routing=Routing(router_normalised=True)),
    "smollm3": FamilyOptions(tied_head=True, rotary_layers=(True, True, True, False), rotary_base=5e6),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2._replace(windows=(4096, 4096, 4096, 0), window_rotary_base=5e5),
    "olmoe": FamilyOptions(qk_norm=True, qk_norm_span="projection", routing=Routing()),
    "gemma3": FamilyOptions(
        norm_place="both",
        norm_offset=True,
        activation="geglu_tanh",
        tied_head=True,
        qk_norm=True,
        windows=(1024, 1024, 1024, 1024, 1024, 0),
        rotary_base=1e6,
        window_rotary_base=1e4,
        ends=Ends(scaled_embedding=True),
    ),
}
