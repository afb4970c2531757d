"""The transformer of yalm-jax. The residual stream, the norms and any routers are fp32 in any precision."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

# Versions of `transformers` differ in what they call the cache, and in what they need to make a mask.
CACHE = (
    "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
)
MASK_ARGUMENTS = inspect.signature(create_causal_mask).parameters.keys()
ACTIVATIONS: dict[str, Any] = {
    "gelu": functional.gelu,
    "geglu": functional.gelu,
    "geglu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "swiglu": functional.silu,
}


class YalmConfig(PretrainedConfig):
    model_type = "yalm"
    keys_to_ignore_at_inference = [CACHE]  # noqa: RUF012


class Norm(nn.LayerNorm):
    """LayerNorm, or RMSNorm, which has no bias."""

    def __init__(self, config: Any, width: int, kind: str | None = None) -> None:
        super().__init__(width, config.layer_norm_eps, bias=(kind or config.norm) == "layer")
        self.offset = float(config.norm_offset)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        if self.bias is None:
            return functional.rms_norm(x.float(), x.shape[-1:], gain, self.eps)
        return functional.layer_norm(x.float(), x.shape[-1:], gain, self.bias.float(), self.eps)


def norm_if(is_wanted: bool, config: Any, width: int, kind: str | None = None) -> nn.Module:
    return Norm(config, width, kind) if is_wanted else nn.Identity()


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


def rotation(config: Any, positions: Tensor, has_window: bool) -> tuple[Tensor, Tensor]:
    """Maps positions [rows, length] to cosines and sines [rows, 1, length, channel pairs]."""
    base, scaling, scale = config.rotary_base, config.rotary_scaling, config.rotary_scale
    if has_window and config.window_rotary_base:
        base, scaling, scale = config.window_rotary_base, "linear", 1
    half = int(config.head_dim * config.rotary_share) // 2
    pairs, quickest = (
        torch.arange(half, device=positions.device),
        config.rotary_original_length / (2 * math.pi),
    )
    plain = base ** (-pairs / half)
    spared, gain = torch.zeros_like(plain), 1.0
    if scaling == "llama3":
        low = config.rotary_low_turns
        spared = (plain * quickest - low) / (config.rotary_high_turns - low)
    elif scaling == "yarn":
        first = max(math.floor(half * math.log(quickest / config.yarn_high_turns, base)), 0)
        last = min(math.ceil(half * math.log(quickest / config.yarn_low_turns, base)), 2 * half - 1)
        spared, gain = (
            1 - (pairs - first) / (last - first or 1),
            config.yarn_gain or 1 + 0.1 * math.log(scale),
        )
    angles = positions[:, None, :, None] * torch.lerp(plain / scale, plain, spared.clamp(0, 1))
    return gain * angles.cos(), gain * angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = x.float().tensor_split([half, 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def within_window(mask: Tensor | None, slots: Tensor, keys: int, window: int) -> Tensor:
    """A mask that also hides the keys that lie a window or more before the queries in these slots."""
    distances = slots[:, None] - torch.arange(keys, device=slots.device)
    near = (distances >= 0) & (distances < window)
    if mask is None:
        return near
    return mask & near if mask.dtype == torch.bool else mask.where(near, torch.finfo(mask.dtype).min)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_eager: bool) -> tuple[Tensor, Any]:
    """The attended values, and if eager the weights. Where there is no mask, it is the plain causal one."""
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    is_causal = mask is None and q.shape[2] > 1
    if not is_eager:
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal), None
    scores = (q * q.shape[-1] ** -0.5 @ k.mT).float()
    if is_causal:
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:  # finite, so that padding, which sees nothing, gives no NaN
        lowest = torch.finfo(scores.dtype).min
        scores = scores.where(mask, lowest) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).to(v.dtype)
    return weights @ v, weights


def feed_forward(config: Any, x: Tensor, hidden: Any, gate: Any, out: Any) -> Tensor:
    """Applies these three linear maps around the activation. `gate` may be None."""
    inner = ACTIVATIONS[config.activation](hidden(x))
    return out(inner if gate is None else inner * gate(x))


def dense_maps(config: Any, width: int) -> tuple[Linear, Linear | None, Linear]:
    hidden, bias = config.hidden_size, config.ffn_bias
    gate = None if config.activation == "gelu" else Linear(hidden, width, bias)
    return Linear(hidden, width, bias), gate, Linear(width, hidden, bias)


class SharedExperts(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.hidden, self.gate, self.out = dense_maps(config, config.shared_experts * config.expert_ffn)

    def forward(self, x: Tensor) -> Tensor:
        return feed_forward(self.config, x, self.hidden, self.gate, self.out)


class Experts(nn.Module):
    """A router, and the experts that it chooses from. Their matrices are [experts, inputs, outputs]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, count, hidden, width = config, config.experts, config.hidden_size, config.expert_ffn

        def noise(*shape: int) -> nn.Parameter:
            return nn.Parameter(0.02 * torch.randn(shape))

        self.router = noise(hidden, count)
        self.router_bias = nn.Parameter(torch.zeros(count), False) if config.router_bias else None
        self.expert_hidden = noise(count, hidden, width)
        self.expert_gate = None if config.activation == "gelu" else noise(count, hidden, width)
        self.expert_out = noise(count, width, hidden)
        self.shared = SharedExperts(config) if config.shared_experts else None

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The experts [tokens, active] that each token chooses, and their shares of its result."""
        config = self.config
        with torch.autocast(x.device.type, enabled=False):
            logits = x.float() @ self.router.float()
        log_scores = logits.log_softmax(-1) if config.router == "softmax" else functional.logsigmoid(logits)
        ranked = log_scores if self.router_bias is None else log_scores.exp() + self.router_bias
        # Of equal scores the first wins, as it did in training. `topk` makes no such promise.
        chosen = ranked.argsort(dim=-1, descending=True, stable=True)[:, : config.active_experts]
        log_shares = log_scores.gather(-1, chosen)
        shares = log_shares.softmax(-1) if config.router_normalised else log_shares.exp()
        return chosen, config.router_scale * shares

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2).to(self.expert_out.dtype)
        chosen, shares = self.route(tokens)
        # Indexing a stack would give each expert's gradient the size of them all.
        stacks = [
            one if one is None else one.unbind()
            for one in (self.expert_hidden, self.expert_gate, self.expert_out)
        ]
        total = torch.zeros_like(tokens, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            maps = (stack and functools.partial(torch.matmul, other=stack[expert]) for stack in stacks)
            result = feed_forward(self.config, tokens[rows], *maps)
            total.index_add_(0, rows, result * shares[rows, places, None])
        return (total if self.shared is None else total + self.shared(tokens)).view_as(x)


class YalmBlock(GradientCheckpointingLayer):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.config, self.index = config, index
        hidden, size = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.window = config.windows[index % len(config.windows)]
        self.is_rotary = config.rotary_layers[index % len(config.rotary_layers)]
        self.qkv = Linear(hidden, (heads + 2 * kv_heads) * size, config.attention_bias)
        self.q_norm, self.k_norm = (
            norm_if(config.qk_norm, config, size if config.qk_norm_span == "head" else count * size, "rms")
            for count in (heads, kv_heads)
        )
        self.attention_out = Linear(heads * size, hidden, config.attention_out_bias)
        self.attention_post_norm = norm_if(config.norm_place != "before", config, hidden)
        self.ffn_norm = norm_if(config.norm_place != "after", config, hidden)
        if config.experts:
            self.mlp = Experts(config)
        else:
            self.ffn_hidden, self.ffn_gate, self.ffn_out = dense_maps(config, config.intermediate_size)
        self.ffn_post_norm = norm_if(config.norm_place != "before", config, hidden)

    def forward(
        self,
        stream: Tensor,
        normed: Tensor,
        turn: tuple[Tensor, Tensor],
        slots: Tensor,
        mask: Tensor | None,
        update: Any,
        is_eager: bool,
    ) -> tuple[Tensor, Tensor | None]:
        config = self.config
        # Each key-value head has its queries, then its key, then its value.
        groups = self.qkv(normed).unflatten(-1, (config.num_key_value_heads, -1, config.head_dim))
        q, k, v = (x.flatten(2, 3) for x in groups.tensor_split([-2, -1], 3))
        first_normed = 3 if config.qk_norm_span == "head" else 2
        q, k = (norm(x.flatten(first_normed)).view_as(x) for norm, x in ((self.q_norm, q), (self.k_norm, k)))
        q, k, v = (x.transpose(1, 2) for x in (q * (config.head_dim / config.attention_scalar) ** 0.5, k, v))
        q, k = ((rotate(x, *turn) if self.is_rotary else x).to(v.dtype) for x in (q, k))
        if update:
            k, v = update(k, v, self.index)
        mask = within_window(mask, slots, k.shape[2], self.window) if self.window else mask
        mixed, weights = attend(q, k, v, mask, is_eager)
        middle = stream + self.attention_post_norm(self.attention_out(mixed.transpose(1, 2).flatten(2)))

        normed = self.ffn_norm(stream if config.parallel_residual else middle)
        if config.experts:
            fed = self.mlp(normed)
        else:
            fed = feed_forward(config, normed, self.ffn_hidden, self.ffn_gate, self.ffn_out)
        return middle + self.ffn_post_norm(fed), weights


class YalmModel(PreTrainedModel):
    """The model without its head. The last hidden state is the normalised output of the last block."""

    config_class = YalmConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["YalmBlock"]  # noqa: RUF012
    _keep_in_fp32_modules_strict = ["router", "router_bias"]  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = ["head", "output_layer", "vocab_bias"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        layers = range(config.num_hidden_layers)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        self.embedding_norm = norm_if(config.embedding_norm, config, config.embedding_size)
        self.blocks = nn.ModuleList(YalmBlock(config, index) for index in layers)
        # If the embedding's norm serves the first block, stream norm i reads the output of block i.
        # Otherwise attention norm i reads its input.
        is_before = config.norm_place != "after"
        is_shifted = is_before and config.embedding_norm
        self.stream_norms, self.attention_norms = (
            nn.ModuleList(norm_if(is_wanted, config, config.hidden_size) for _ in layers)
            for is_wanted in (is_shifted, is_before and not is_shifted)
        )
        self.final_norm = norm_if(not is_shifted, config, config.hidden_size)
        self._add_head(config)
        self.post_init()

    def _add_head(self, config: Any) -> None:
        """A head goes into this same module, so that the tensors have one name with it and without."""

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embedding = value

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        **_: Any,
    ) -> BaseModelOutputWithPast:
        config: Any = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give either input_ids or inputs_embeds.")
        embedded = self.embedding(input_ids) if inputs_embeds is None else inputs_embeds
        keeps_weights = config.output_attentions if output_attentions is None else output_attentions
        keeps_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states

        cache = past_key_values if cache is None else cache
        if self.training and self.blocks[0].gradient_checkpointing and torch.is_grad_enabled():
            cache = None  # a block that ran again would add its keys twice
        elif use_cache and cache is None:
            cache = DynamicCache()
        seen = 0 if cache is None else cache.get_seq_length()
        slots = torch.arange(embedded.shape[1], device=embedded.device) + seen
        positions = slots[None] if position_ids is None else position_ids
        given = {"config": config, "attention_mask": attention_mask, CACHE: cache, "cache_position": slots}
        given |= {"input_embeds": embedded, "inputs_embeds": embedded, "position_ids": positions}
        mask = create_causal_mask(**{name: given[name] for name in MASK_ARGUMENTS & given.keys()})

        def update(k: Tensor, v: Tensor, index: int) -> tuple[Tensor, Tensor]:
            """Adds a block's keys and values to the cache, and gives all that it holds for that block."""
            return cache.update(k, v, index, {"cache_position": slots})

        is_eager = keeps_weights or config._attn_implementation == "eager"
        kinds = {bool(window) for window in config.windows}
        turns = {has_window: rotation(config, positions, has_window) for has_window in kinds}
        shared = slots, mask, None if cache is None else update, is_eager
        added_channels = config.hidden_size - config.embedding_size
        scaled = embedded.float() * (math.sqrt(config.embedding_size) if config.scaled_embedding else 1)
        normed = stream = functional.pad(self.embedding_norm(scaled), (0, added_channels))
        states, attentions = [], []
        for block, before, after in zip(self.blocks, self.attention_norms, self.stream_norms, strict=True):
            states += [stream] if keeps_states else []
            stream, weights = block(stream, before(normed), turns[bool(block.window)], *shared)
            attentions += [weights] if keeps_weights else []
            normed = after(stream)
        last = self.final_norm(normed).to(embedded.dtype)
        return BaseModelOutputWithPast(
            last_hidden_state=last,
            hidden_states=(*(state.to(last.dtype) for state in states), last) if keeps_states else None,
            attentions=tuple(attentions) if keeps_weights else None,
            **{CACHE: cache},
        )


class YalmForCausalLM(YalmModel, GenerationMixin):
    _tied_weights_keys = {"output_layer.weight": "embedding.weight"}  # noqa: RUF012
    _keys_to_ignore_on_load_unexpected = []  # noqa: RUF012

    def _add_head(self, config: Any) -> None:
        embed = config.embedding_size
        if config.head_layer:
            self.head, self.head_norm = Linear(config.hidden_size, embed), Norm(config, embed)
        # If this were `lm_head`, device_map="auto" would take `head` for it, and fail.
        self.output_layer = nn.Linear(embed, config.vocab_size, bias=False)
        self.vocab_bias = nn.Parameter(torch.zeros(config.vocab_size)) if config.vocab_bias else None

    def get_output_embeddings(self) -> nn.Linear:
        return self.output_layer

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.output_layer = new_embeddings

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **options: Any) -> Any:
        """Also resizes the vocabulary's bias, and lets `generate` sample the first `new_num_tokens` ids."""
        old, known = self.vocab_bias, self.config.vocab_size
        embedding = super().resize_token_embeddings(new_num_tokens, *args, **options)
        size, generation = self.config.vocab_size, self.generation_config
        if old is not None and size != known:
            values = torch.cat([old[:size], old.mean().expand(max(0, size - known))])
            self.vocab_bias = nn.Parameter(values.detach(), old.requires_grad)
        # The padding that was suppressed ran to the old end. New tokens take its ids.
        suppressed = set(generation.suppress_tokens or ())
        while known - 1 in suppressed:
            known -= 1
        own = [token for token in sorted(suppressed) if token < min(known, size)]
        generation.suppress_tokens = [*own, *range(new_num_tokens or known, size)] or None
        return embedding

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        inputs_embeds: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        inputs = input_ids, attention_mask, position_ids, cache, past_key_values, use_cache, inputs_embeds
        body = super().forward(*inputs, **options, return_dict=True)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        features = body.last_hidden_state[:, kept]
        if self.config.head_layer:
            projected = self.head(features)
            features = self.head_norm(functional.gelu(projected)).to(projected.dtype)
        logits = self.output_layer(features).float()
        if self.vocab_bias is not None:
            logits = logits + self.vocab_bias.to(logits)
        return CausalLMOutputWithPast(
            loss=None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **options),
            logits=logits,
            hidden_states=body.hidden_states,
            attentions=body.attentions,
            **{CACHE: body.get(CACHE)},
        )
