"""The frozen schemas of the JSON files in run folders, model folders and ladders.

A released schema never changes. To store another field, add a version and a sample in tests/data/frozen.
"""

import sys
from typing import Annotated, Any, TypedDict

from msgspec import UNSET, Meta, Struct, UnsetType

MAX_POSITION, MAX_LAYERS = 1 << 62, 10_000

Count = Annotated[int, Meta(ge=0, le=MAX_POSITION)]
Size = Annotated[int, Meta(ge=1, le=MAX_POSITION)]
Rate = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
Factor = Annotated[float, Meta(gt=0, le=sys.float_info.max)]


class ModelV1(Struct, kw_only=True):
    """model.json, for a YaLM with no options."""

    version: int
    seq_len: Size
    max_length: Size | None = None
    prepend_begin: bool | None = None
    mask_documents: bool = False
    learn_starts: bool = False
    layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    hidden: Size
    embed: Size
    heads: Size
    ffn: Size
    vocab_size: Size


class ModelV2(ModelV1, kw_only=True):
    """Adds the families and their options."""

    family: str
    kv_heads: Size
    head_size: Size
    norm: str
    norm_epsilon: float
    activation: str
    attention_bias: bool
    ffn_bias: bool
    tied_head: bool
    parallel_residual: bool
    qk_norm: bool
    rotary_base: float
    rotary_share: float
    rotary_scale: float
    rotary_original_length: Size
    rotary_low_turns: float
    rotary_high_turns: float


class ModelV3(ModelV2, kw_only=True):
    """Adds the options of the families after GPT-NeoX, experts, and a user's own parts with their options."""

    norm_place: str
    norm_offset: bool
    attention_out_bias: bool
    qk_norm_span: str
    attention_scalar: Size
    windows: Annotated[list[Count], Meta(max_length=MAX_LAYERS)]
    rotary_layers: Annotated[list[bool], Meta(max_length=MAX_LAYERS)]
    rotary_scaling: str
    yarn_low_turns: float
    yarn_high_turns: float
    yarn_gain: float
    window_rotary_base: float
    experts: Count
    active_experts: Count
    expert_ffn: Count
    shared_experts: Count
    router: str
    router_normalised: bool
    router_scale: float
    router_bias: bool
    mlp: str
    mlp_options: dict[str, Any]
    self_attention: str
    self_attention_options: dict[str, Any]


class PrecisionV1(Struct):
    """precision.json."""

    needs_fp32: bool


class _Strict(Struct, forbid_unknown_fields=True):
    """People edit these files, and a mistyped key must not pass for one that is left out."""


class TrialV2(_Strict):
    skips: list[tuple[Count, Count]]
    lr_factor: Factor
    step: Count
    excess: float | None


class RollbacksV2(_Strict):
    """rollbacks.json. Version 1 only lacks `trial`."""

    version: int
    skips: list[tuple[Count, Count]] = []
    lr_factor: Factor = 1.0
    rollbacks: Count = 0
    tries: Count = 0
    trouble_step: Count = 0
    target: Count = 0
    pending: bool = False
    decision: dict[str, Any] | None = None
    trial: TrialV2 | None = None


class RollbacksV3(RollbacksV2):
    skipped_steps: list[tuple[Count, Count]] = []
    forked_from: str | None = None


class StageV1(TypedDict):
    until: int
    batch_size: int
    seq_len: int


class OptimizerV1(TypedDict, total=False):
    name: str
    lr: float
    warmup: int
    decay: str
    decay_steps: int | None
    final_lr_fraction: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip: float


class OptimizerV3(OptimizerV1, total=False):
    embedding_lr_factor: float
    vector_lr_factor: float


class WeightedSourceV1(TypedDict):
    path: str
    weight: float
    name: str | None


class MixtureStageV1(TypedDict):
    after: int
    weights: list[float]


class DataV1(TypedDict, total=False):
    path: str | None
    sources: list[WeightedSourceV1]
    tokenizer: str | None
    stdlib_chars: int
    stdlib_vocab: int
    mask_documents: bool
    schedule: list[MixtureStageV1]


class CheckpointV1(TypedDict, total=False):
    exact_every: int | None


class _Config(TypedDict, total=False):
    """The keys of a config that a phase holds, beside the optimizer's. Any other is dropped."""

    steps: int
    batch_size: int
    seq_len: int
    curriculum: list[StageV1]
    data: DataV1
    checkpoint: CheckpointV1


class ConfigV1(_Config, total=False):
    optimizer: OptimizerV1


class ConfigV3(_Config, total=False):
    optimizer: OptimizerV3


class PhaseV1(_Strict):
    """From version 2 on, it leaves out all that is as in the phase before."""

    step: Count
    config: ConfigV1 = {}
    fingerprints: tuple[str, ...] | UnsetType = UNSET
    warm_from: Rate | UnsetType | None = UNSET
    warm_after: Count | UnsetType = UNSET


class PhaseV3(PhaseV1):
    config: ConfigV3 = {}  # type: ignore[assignment]


class DataPhaseV1(_Strict):
    step: Count
    position: Count
    window: Size
    weights: Annotated[tuple[tuple[str, Factor], ...], Meta(min_length=1)]
    repeats: bool = False


class SourceV1(_Strict):
    name: str
    path: str


class PhasesV2(_Strict):
    """phases.json. In version 1, each phase is whole and no data has `repeats`."""

    version: int
    settings: Annotated[list[PhaseV1], Meta(min_length=1)]
    data: list[DataPhaseV1]
    sources: dict[str, SourceV1]
    known_after: Count


class FactsV3(_Strict):
    learns_starts: bool
    start_location: str | None
    start_needs_fp32: bool | None
    own_optimizer: str | None


class PhasesV3(PhasesV2):
    settings: Annotated[list[PhaseV3], Meta(min_length=1)]  # type: ignore[assignment]
    batches: list[tuple[Count, Count, Size, Size, Factor]]
    facts: FactsV3


class LadderRunV1(Struct):
    run_dir: str
    lr: Factor
    seed: Count
    loss: Factor | None
    diverged: bool


class _LadderSizeV1(Struct):
    width: Size
    layers: Size
    parameters: Size
    active_parameters: Size
    batch_size: Size
    steps: Size
    tokens: Size
    flops: Factor
    lr: Factor
    run_dir: str


class RungV1(_LadderSizeV1):
    loss: Factor | None
    diverged: bool
    runs: list[LadderRunV1]


class FitV1(Struct):
    floor: float
    scale: float
    exponent: Annotated[float, Meta(gt=0, le=10)]
    error: Rate


class ForecastV1(_LadderSizeV1):
    loss: Rate
    low: Rate
    high: Rate
    config: str
    epochs: Rate
    target: str | None
    days: Rate | None


class LadderV1(Struct):
    """ladder.json."""

    version: int
    sweep: Annotated[list[LadderRunV1], Meta(min_length=1, max_length=100)]
    rungs: Annotated[list[RungV1], Meta(max_length=100)]
    fit: FitV1 | None
    forecast: ForecastV1 | None
    pending: list[str]
    problem: str | None


MODEL: dict[int, type[ModelV1]] = {1: ModelV1, 2: ModelV2, 3: ModelV3}
PRECISION = {1: PrecisionV1}
ROLLBACKS: dict[int, type[RollbacksV2]] = {1: RollbacksV2, 2: RollbacksV2, 3: RollbacksV3}
PHASES: dict[int, type[PhasesV2]] = {1: PhasesV2, 2: PhasesV2, 3: PhasesV3}
LADDER = {1: LadderV1}
