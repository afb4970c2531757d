"""Megatron Core's own GPT, distributed optimizer and checkpoints, made to run on CPU processes."""

import contextlib
import functools
import types
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from torch.distributed.checkpoint.filesystem import SerializationFormat

SHARDINGS = {
    "megatron": "dp_reshardable",
    "megatron-reshardable": "fully_reshardable",
    "megatron-0.12": "fully_sharded_model_space",
}
"""How the optimizer's state is saved. The last needs that release."""


class Megatron:
    def __init__(self, layout: str, sizes: Any, rate: float, tensor_ranks: int) -> None:
        _take_cpu_for_gpu()
        if layout == "megatron-0.12":
            _mend_old_release()
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tensor_ranks)
        config = TransformerConfig(
            num_layers=sizes.num_hidden_layers,
            hidden_size=sizes.hidden_size,
            ffn_hidden_size=sizes.intermediate_size,
            num_attention_heads=sizes.num_attention_heads,
            tensor_model_parallel_size=tensor_ranks,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            hidden_dropout=0,
            attention_dropout=0,
            use_cpu_initialization=True,
            bf16=True,
            params_dtype=torch.bfloat16,
        )
        self.gpt = GPTModel(
            config,
            get_gpt_layer_local_spec(normalization="RMSNorm"),
            sizes.vocab_size,
            max_sequence_length=1024,
            position_embedding_type="rope",
            share_embeddings_and_output_weights=True,
        ).bfloat16()
        buffers = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.parallel = DistributedDataParallel(config, buffers, self.gpt)
        options = OptimizerConfig(lr=rate, bf16=True, use_distributed_optimizer=True, clip_grad=0)
        self.optimizer = get_megatron_optimizer(options, [self.parallel])
        self._sharding = SHARDINGS[layout]
        self.data_rank = parallel_state.get_data_parallel_rank()
        self.data_ranks = parallel_state.get_data_parallel_world_size()

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        return self.parallel(rows[:, :-1], None, None, labels=rows[:, 1:]).mean()

    def update(self, loss: torch.Tensor) -> None:
        loss.backward()
        self.parallel.finish_grad_sync()
        self.optimizer.step()
        self.parallel.zero_grad_buffer()
        self.optimizer.zero_grad()

    def save(self, layout: str, folder: Path, step: int) -> None:
        (folder := folder / f"iter_{step:07d}").mkdir(parents=True, exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self._state(is_loading=False), str(folder))

    def load(self, layout: str, folder: Path, step: int) -> None:
        self.optimizer.step()  # PyTorch's Adam has no state to load into before that
        state = dist_checkpointing.load(self._state(is_loading=True), str(folder / f"iter_{step:07d}"))
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def _state(self, is_loading: bool) -> dict[str, Any]:
        model = self.gpt.sharded_state_dict()
        options: dict[str, Any] = {"metadata": {"distrib_optim_sharding_type": self._sharding}}
        if self._sharding == "fully_sharded_model_space":
            options = {"sharding_type": self._sharding}
        return {"model": model, "optimizer": self.optimizer.sharded_state_dict(model, is_loading, **options)}


@functools.cache
def _take_cpu_for_gpu() -> None:
    """Megatron asks for CUDA by name, although what runs here needs none."""

    def on_cpu(make: Any, *arguments: Any, **options: Any) -> torch.Tensor:
        return make(*arguments, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, functools.partial(on_cpu, getattr(torch, name)))
    kind = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: kind(self, *to) if to else kind(self).replace(".", ".cuda.")
    torch.Tensor.cuda = lambda self: self
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    tensor_parallel.get_cuda_rng_tracker = lambda: types.SimpleNamespace(fork=contextlib.nullcontext)


def _mend_old_release() -> None:
    """It predates today's NumPy and PyTorch, and calls Transformer Engine even without fp8 weights."""
    np.product = np.prod
    filesystem_async._write_item = functools.partial(
        filesystem_async._write_item, serialization_format=SerializationFormat.TORCH_SAVE
    )
    distrib_optimizer.quantize_param_shard = lambda *_: None
