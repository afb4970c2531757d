"""Writes the frozen samples of other trainers' sharded formats, which the tests read.

    python -m scripts.bench.compression.sharded_samples FOLDER [--layouts fsdp,olmo,megatron,zero2]

Two processes save step 4 of a tiny Llama. Then three train it again, and save step 8.
`LAYOUT-STEP.json` has a digest of each weight and moment, as the library itself gathers them.
"""

import argparse
import functools
import hashlib
import io
import json
from pathlib import Path

import torch
import transformers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from scripts.bench.compression import sharded_trainer

RANKS_BY_STEP, TENSOR_RANKS_BY_STEP = {4: 2, 8: 3}, {4: 2, 8: 1}
SIZES = {
    "vocab_size": 37,
    "hidden_size": 10,
    "intermediate_size": 17,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
}
"""These leave shards uneven, and need padding."""
MEGATRON_SIZES = SIZES | {"vocab_size": 38, "hidden_size": 12, "intermediate_size": 18}
MEGATRON_SIZES |= {"num_attention_heads": 2, "num_hidden_layers": 2}
FROZEN = "model.layers.0.self_attn.k_proj.weight"


def save(folder: Path, layouts: list[str], step: int) -> None:
    for layout in layouts:
        sizes = MEGATRON_SIZES if layout.startswith("megatron") else SIZES
        config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
        trainer = sharded_trainer.trainer_for(layout, config, FROZEN, TENSOR_RANKS_BY_STEP[step])
        batches = torch.randint(config.vocab_size, (16, 6, 16), generator=torch.Generator().manual_seed(0))
        sharded_trainer.train(trainer, batches, range(1, step + 1), warmup=2)
        trainer.save(layout, folder / layout, step)
        if not layout.startswith("megatron"):
            trained = {name: w for name, w in trainer.model.named_parameters() if w.requires_grad}
            digests = {name: list(map(digest, trainer.tensors(w))) for name, w in trained.items()}
            if torch.distributed.get_rank() == 0:
                (folder / f"{layout}-{step}.json").write_text(json.dumps(digests))


def describe_megatron(folder: Path, step: int) -> None:
    """PyTorch's reader gathers the one layout that is not flat. The others come from the same training."""
    dcp_to_torch_save(folder / f"megatron-reshardable/iter_{step:07d}", whole := io.BytesIO())
    state = torch.load(io.BytesIO(whole.getvalue()), weights_only=False)
    digests = {
        name: [digest(state[f"optimizer.state.{key}.{name}"]) for key in ("param", "exp_avg", "exp_avg_sq")]
        for name in state
        if f"optimizer.state.param.{name}" in state
    }
    (folder / f"megatron-{step}.json").write_text(json.dumps(digests))


def digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()[:8]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    layouts = "fsdp,olmo,megatron,megatron-reshardable,zero1,zero2,zero3"
    parser.add_argument("--layouts", type=lambda text: text.split(","), default=layouts)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for step, ranks in RANKS_BY_STEP.items():
        work = functools.partial(save, arguments.folder, arguments.layouts, step)
        sharded_trainer.on_ranks(ranks, arguments.layouts, work)
        if "megatron-reshardable" in arguments.layouts:
            describe_megatron(arguments.folder, step)
    for script in arguments.folder.glob("*/*.py"):  # DeepSpeed's own code
        script.unlink()


if __name__ == "__main__":
    main()
