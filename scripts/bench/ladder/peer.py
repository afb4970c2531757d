"""A Llama in PyTorch, with `torch.compile`, SDPA and fused AdamW, which trains from our initial weights."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from yalm_jax.config.schema import Config
from yalm_jax.optim.schedules import scheduled_rate


def parameter(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(torch.tensor(np.ascontiguousarray(values)))


def norm(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, scale.shape, scale, 1e-5)


class Block(nn.Module):
    def __init__(self, weights: dict[str, np.ndarray], layer: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = parameter(weights["attention_norms/scale"][layer])
        self.ffn_norm = parameter(weights["blocks/ffn_norm/scale"][layer])
        self.qkv, self.attention_out, self.ffn_hidden, self.ffn_gate, self.ffn_out = (
            parameter(weights[f"blocks/{name}/kernel"][layer].T)
            for name in ("qkv", "attention_out", "ffn_hidden", "ffn_gate", "ffn_out")
        )

    def forward(self, stream: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rotate(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

        projected = functional.linear(norm(stream, self.attention_norm), self.qkv)
        q, k, v = projected.unflatten(-1, (self.heads, 3, -1)).unbind(3)
        heads_first = (x.transpose(1, 2) for x in (rotate(q), rotate(k), v))
        mixed = functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        stream = stream + functional.linear(mixed.transpose(1, 2).flatten(2), self.attention_out)
        normed = norm(stream, self.ffn_norm)
        hidden, gate = functional.linear(normed, self.ffn_hidden), functional.linear(normed, self.ffn_gate)
        return stream + functional.linear(functional.silu(hidden) * gate, self.ffn_out)


class Llama(nn.Module):
    """`weights` are keyed as in our checkpoints. The head is untied, and no queries are grouped."""

    def __init__(self, weights: dict[str, np.ndarray], config: Config) -> None:
        super().__init__()
        arch = config.model.architecture
        self.blocks = nn.ModuleList(Block(weights, layer, arch.heads) for layer in range(arch.layers))
        self.embedding, self.output_embedding, self.final_norm = (
            parameter(weights[name]) for name in ("embedding", "output_embedding", "final_norm/scale")
        )
        half = arch.head_size // 2
        angles = np.arange(config.seq_len)[:, None, None] * arch.rotary_base ** (-np.arange(half) / half)
        self.register_buffer("cos", torch.tensor(np.cos(angles)).float())
        self.register_buffer("sin", torch.tensor(np.sin(angles)).float())

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        stream = functional.embedding(inputs, self.embedding)
        for block in self.blocks:
            stream = block(stream, self.cos, self.sin)
        logits = functional.linear(norm(stream, self.final_norm), self.output_embedding)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model: Llama, config: Config, batches: Iterable[torch.Tensor], on_step: Callable[[], None]) -> None:
    """Trains with the config's AdamW and schedule. A batch is [inputs and targets, rows, length]."""
    settings, tables = config.optimizer, [model.embedding, model.output_embedding]
    matrices = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    optimizer = torch.optim.AdamW(
        [
            {"params": matrices, "factor": 1.0},
            {"params": tables, "factor": settings.embedding_lr_factor},
            {"params": vectors, "factor": settings.vector_lr_factor, "weight_decay": 0.0},
        ],
        betas=(settings.beta1, settings.beta2),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
        fused=True,
    )
    for step, batch in enumerate(batches, 1):
        rate = float(scheduled_rate(settings, config.steps, step, np))
        for group in optimizer.param_groups:
            group["lr"] = rate * group["factor"]
        parts = batch.split(config.micro_batch, dim=1)
        for inputs, targets in parts:
            (model(inputs, targets) * (len(inputs) / batch.shape[1])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), settings.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        on_step()
