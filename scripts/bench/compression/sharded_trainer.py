"""Trains a small Llama on several CPU processes, and saves and loads it through other trainers' libraries.

| Layout | Saved and loaded by |
|---|---|
| `plain` | `save_pretrained` and `torch.save`, as by a `Trainer` in one process |
| `torchtitan` | `torch.distributed.checkpoint`, with a state that has torchtitan's keys |
| `fsdp` | accelerate's functions, which a `Trainer` calls under FSDP |
| `olmo` | OLMo-core's `save_model_and_optim_state` |
| `megatron`, and its variants in `megatron_trainer` | Megatron Core, with its own model |
| `zero1`, `zero2`, `zero3` | DeepSpeed's engine |
"""

import importlib
import os
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import StateDictType, fully_shard

RATE = 2e-3
LIBRARIES = {
    "fsdp": "accelerate.utils",
    "olmo": "olmo_core.distributed.checkpoint",
    "mega": "scripts.bench.compression.megatron_trainer",
    "zero": "deepspeed",
}
"""By the start of a layout's name."""


class DataParallel:
    model: Any
    data_rank, data_ranks = property(lambda _: dist.get_rank()), property(lambda _: dist.get_world_size())

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=rows, labels=rows).loss


class Fsdp(DataParallel):
    """Saves one run in any of four layouts."""

    def __init__(self, model: Any) -> None:
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), RATE)

    def update(self, loss: torch.Tensor) -> None:
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, layout: str, folder: Path, step: int) -> None:
        if layout == "torchtitan":
            dcp.save(self._flat_state(), checkpoint_id=folder / f"step-{step}")
        elif layout == "fsdp":
            from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

            save_fsdp_model(*_accelerate(), self.model, folder / f"checkpoint-{step}")
            save_fsdp_optimizer(*_accelerate(), self.optimizer, self.model, folder / f"checkpoint-{step}")
        elif layout == "olmo":
            from olmo_core.distributed.checkpoint import save_model_and_optim_state

            save_model_and_optim_state(folder / f"step{step}/model_and_optim", self.model, self.optimizer)
        else:
            self._save_plain(folder / f"checkpoint-{step}")

    def load(self, layout: str, folder: Path, step: int) -> None:
        if layout == "torchtitan":
            dcp.load(state := self._flat_state(), checkpoint_id=folder / f"step-{step}")
            moments = state.pop("optimizer")
            states.set_model_state_dict(self.model, state)
            states.set_optimizer_state_dict(self.model, self.optimizer, moments, options=_FLAT)
        elif layout == "fsdp":
            from accelerate.utils import load_fsdp_model, load_fsdp_optimizer

            load_fsdp_model(*_accelerate(), self.model, str(folder / f"checkpoint-{step}"))
            load_fsdp_optimizer(
                *_accelerate(), self.optimizer, self.model, str(folder / f"checkpoint-{step}")
            )
        elif layout == "olmo":
            from olmo_core.distributed.checkpoint import load_model_and_optim_state

            load_model_and_optim_state(folder / f"step{step}/model_and_optim", self.model, self.optimizer)
        else:
            self._load_plain(folder / f"checkpoint-{step}")

    def tensors(self, weight: Any) -> list[torch.Tensor]:
        """A parameter's weight and moments, gathered by the library itself."""
        state = self.optimizer.state[weight]
        return [each.full_tensor() for each in (weight, state["exp_avg"], state["exp_avg_sq"])]

    def _flat_state(self) -> dict[str, Any]:
        """The weights at the top, and the optimizer's state by the weights' names."""
        moments = states.get_optimizer_state_dict(self.model, self.optimizer, options=_FLAT)
        return states.get_model_state_dict(self.model) | {"optimizer": moments}

    def _save_plain(self, folder: Path) -> None:
        """The two files of a `Trainer` in one process."""
        whole = transformers.LlamaForCausalLM(self.model.config)
        whole.load_state_dict(
            {name: weight.full_tensor() for name, weight in self.model.state_dict().items()}
        )
        moments = self.optimizer.state_dict()
        moments["state"] = {
            slot: {name: value if name == "step" else value.full_tensor() for name, value in state.items()}
            for slot, state in moments["state"].items()
        }
        if dist.get_rank() == 0:
            whole.save_pretrained(folder)
            torch.save(moments, folder / "optimizer.pt")

    def _load_plain(self, folder: Path) -> None:
        whole = transformers.LlamaForCausalLM.from_pretrained(folder)
        names, moments = [name for name, _ in whole.named_parameters()], torch.load(folder / "optimizer.pt")
        moments["state"] = {names[slot]: state for slot, state in moments["state"].items()}
        moments["param_groups"][0]["params"] = names
        states.set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=whole.state_dict(),
            optim_state_dict=moments,
            options=states.StateDictOptions(full_state_dict=True),
        )


_FLAT = states.StateDictOptions(flatten_optimizer_state_dict=True)


def _accelerate() -> tuple[Any, Any]:
    """What accelerate's functions need of a plugin and an accelerator, which offer no FSDP on a CPU."""
    import accelerate

    accelerate.PartialState(cpu=True)
    plugin = types.SimpleNamespace(
        fsdp_version=2,
        state_dict_type=StateDictType.SHARDED_STATE_DICT,
        state_dict_config=None,
        optim_state_dict_config=None,
    )
    accelerator = types.SimpleNamespace(
        is_fsdp2=True,
        process_index=dist.get_rank(),
        num_processes=dist.get_world_size(),
        wait_for_everyone=dist.barrier,
    )
    return plugin, accelerator


class Zero(DataParallel):
    def __init__(self, model: Any, stage: int) -> None:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo will do, and needs no compiler
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 20, "sub_group_size": 500},
        }
        # A Trainer too has the norms in a group of their own.
        groups = [[w for w in model.parameters() if w.ndim == n and w.requires_grad] for n in (2, 1)]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups], RATE)
        self.model, self.optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def update(self, loss: torch.Tensor) -> None:
        self.model.backward(loss)
        self.model.step()

    def save(self, layout: str, folder: Path, step: int) -> None:
        self.model.save_checkpoint(folder, f"global_step{step}")

    def load(self, layout: str, folder: Path, step: int) -> None:
        loaded, _ = self.model.load_checkpoint(folder, f"global_step{step}")
        assert loaded

    def tensors(self, weight: Any) -> list[torch.Tensor]:
        from deepspeed import utils

        if getattr(self.optimizer, "_hp_optimizer_states_linked", False):  # it has linked only one group
            self.optimizer._hp_optimizer_states_linked = False
            self.optimizer._lazy_init_hp_params_optimizer_state()
        moments = [utils.safe_get_full_optimizer_state(weight, key) for key in ("exp_avg", "exp_avg_sq")]
        return [utils.safe_get_full_fp32_param(weight), *moments]


def trainer_for(layout: str, config: Any, frozen: str | None = None, tensor_ranks: int = 1) -> Any:
    """Only Megatron takes `tensor_ranks`, and only DeepSpeed the name of a `frozen` parameter."""
    torch.manual_seed(0)
    if layout.startswith("megatron"):
        from scripts.bench.compression.megatron_trainer import Megatron

        return Megatron(layout, config, RATE, tensor_ranks)
    model = transformers.LlamaForCausalLM(config)
    if not layout.startswith("zero"):
        return Fsdp(model)
    if frozen:
        model.get_parameter(frozen).requires_grad_(False)
    return Zero(model, int(layout[-1]))


def train(trainer: Any, batches: torch.Tensor, steps: range, warmup: int) -> None:
    for step in steps:
        for group in trainer.optimizer.param_groups:
            group["lr"] = RATE * min(step / warmup, 1 - (step - 1) / len(batches))
        trainer.update(trainer.loss(batches[step - 1].chunk(trainer.data_ranks)[trainer.data_rank]))


def on_ranks(ranks: int, layouts: list[str], work: Callable[[], None]) -> None:
    """Calls `work` in so many processes, which gloo joins on the loopback interface."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", WORLD_SIZE=str(ranks))
    os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
    for module in {LIBRARIES[layout[:4]] for layout in layouts if layout[:4] in LIBRARIES}:
        importlib.import_module(module)  # once, before the fork

    def rank_main(rank: int, store: str) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        torch.set_num_threads(1)
        kernels = torch.library.Library("aten", "IMPL")
        kernels.impl("mm", _in_fp32, "CPU")
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        work()
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(rank_main, (f"{scratch}/store",), ranks, start_method="fork")


def _in_fp32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A matrix product. PyTorch's own in bf16 is 70 times slower, on a CPU without instructions for that."""
    return torch.mm(left.float(), right.float(), out=torch.empty(0)).to(left.dtype)
