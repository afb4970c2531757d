"""The YaLM transformer for `transformers`. The residual stream and the norms are fp32 in any precision."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

# Versions of `transformers` differ in what they call the cache.
CACHE = (
    "cache" if "cache" in {f.name for f in dataclasses.fields(CausalLMOutputWithPast)} else "past_key_values"
)


class YalmConfig(PretrainedConfig):
    model_type = "yalm"


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(
            x.float(), x.shape[-1:], self.weight.float(), self.bias.float(), self.eps
        )


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class YalmBlock(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        hidden, ffn = config.hidden_size, config.intermediate_size
        self.heads, self.index = config.num_attention_heads, index
        self.qkv, self.attention_out = Linear(hidden, 3 * hidden), Linear(hidden, hidden)
        self.ffn_norm = Norm(hidden, config.layer_norm_eps)
        self.ffn_hidden, self.ffn_gate, self.ffn_out = (
            Linear(hidden, ffn),
            Linear(hidden, ffn),
            Linear(ffn, hidden),
        )

    def forward(self, stream: Tensor, normed: Tensor, angles: Tensor, visible: Tensor, cache: Any) -> Tensor:
        q, k, v = self.qkv(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2).chunk(3, -1)
        q, k = rotate(q, angles), rotate(k, angles)
        if cache is not None:
            k, v = cache.update(k, v, self.index)
        mixed = functional.scaled_dot_product_attention(q, k, v, visible)
        stream = stream + self.attention_out(mixed.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(stream)
        return stream + self.ffn_out(functional.gelu(self.ffn_hidden(normed)) * self.ffn_gate(normed))


class YalmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = YalmConfig
    accepts_loss_kwargs = False
    _no_split_modules = ["YalmBlock"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden, embed, layers = config.hidden_size, config.embedding_size, range(config.num_hidden_layers)
        self.embedding = nn.Embedding(config.vocab_size, embed)
        self.embedding_norm = Norm(embed, config.layer_norm_eps)
        self.blocks = nn.ModuleList(YalmBlock(config, index) for index in layers)
        # Norm i reads the output of block i. The first block has none: the embedding's serves.
        self.stream_norms = nn.ModuleList(Norm(hidden, config.layer_norm_eps) for _ in layers)
        self.head, self.head_norm = Linear(hidden, embed), Norm(embed, config.layer_norm_eps)
        self.vocab_bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **_: Any,
    ) -> CausalLMOutputWithPast:
        config: Any = self.config
        cache = past_key_values if cache is None else cache
        cache = DynamicCache() if use_cache and cache is None else cache
        seen, device = 0 if cache is None else int(cache.get_seq_length()), input_ids.device
        keys = torch.arange(seen + input_ids.shape[1], device=device)
        queries = keys[seen:, None]
        visible = keys <= queries
        if attention_mask is not None:  # padding sees itself, so that its softmax is not empty
            visible = visible & attention_mask[:, None, None].bool() | (keys == queries)
        half = config.hidden_size // config.num_attention_heads // 2
        positions = queries if position_ids is None else position_ids[:, None, :, None]
        angles = positions * config.rotary_base ** (-torch.arange(half, device=device) / half)

        embedded = self.embedding_norm(self.embedding(input_ids))
        normed = stream = functional.pad(embedded, (0, config.hidden_size - config.embedding_size))
        for block, norm in zip(self.blocks, self.stream_norms, strict=True):
            stream = block(stream, normed, angles, visible, cache)
            normed = norm(stream)
        table = self.embedding.weight
        features = self.head_norm(functional.gelu(self.head(normed))).to(table)
        logits = functional.linear(features, table, self.vocab_bias.to(table)).float()
        loss = None
        if labels is not None:
            loss = functional.cross_entropy(
                logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten().to(logits.device)
            )
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE: cache})
