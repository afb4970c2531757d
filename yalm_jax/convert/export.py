"""Writes a Hugging Face folder, a shard at a time and without PyTorch."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from yalm_jax.data.tokenizer import (
    TRAINED_BOS,
    TRAINED_EOS,
    HuggingFaceTokenizer,
    Tokenizer,
    without_sampling,
)
from yalm_jax.errors import require
from yalm_jax.model.precision import DTYPES
from yalm_jax.model.specs import named_specs
from yalm_jax.paths import Address, parse_address
from yalm_jax.run.model_source import ModelSource, Weights, choose_tokenizer
from yalm_jax.staging import building

SHARD_BYTES = 1 << 31
CODE = Path(__file__).with_name("hugging_face")

log = logging.getLogger(__name__)


def export(
    path: Address,
    out: Address,
    *,
    step: int | None = None,
    precision: str = "fp32",
    vocab_file: Address | None = None,
) -> None:
    """Writes a model as a Hugging Face folder, which `transformers` loads with trust_remote_code=True.

    Args:
      path: a run folder or a model folder.
      out: a folder that is new or empty.
      step: by default the newest.
      precision: of the stored weights: "fp32", "bf16" or "fp16".
      vocab_file: a tokenizer, for a model that has none.

    Example:
      >>> yalm_jax.export("runs/tiny", "tiny-bf16", precision="bf16")
    """
    require(precision in DTYPES, f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    target, source = parse_address(out), ModelSource(path)
    weights, tokenizer = source.weights(step), choose_tokenizer(source, vocab_file)
    dtype = np.dtype(DTYPES[precision])  # type: ignore[index]
    with building(target, "config.json") as folder:
        _write_shards(folder, _tensors(source, weights, dtype))
        _write_json(folder / "config.json", _model_config(source, tokenizer, dtype))
        (folder / "modeling_yalm.py").write_bytes((CODE / "modeling_yalm.py").read_bytes())
        if tokenizer:
            _write_tokenizer(folder, tokenizer, source.seq_len)
        else:
            log.warning("The export has no tokenizer. --vocab-file would add one.")
    log.info("Wrote step %d (%s) to %s.", weights.step, weights.kind, target)


def _tensors(source: ModelSource, weights: Weights, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each layer's tensors under PyTorch's names, with matrices as [outputs, inputs]."""
    for name, spec in named_specs(source.config).items():
        owner, *rest = ("embedding/weight" if name == "embedding" else name).split("/")
        rest = ["weight" if word in ("kernel", "scale") else word for word in rest]
        for layer, part in enumerate(weights.parts(name, spec)):
            with np.errstate(over="ignore"):
                values = (part.T if name.endswith("kernel") else part).astype(dtype, order="C")
            require(
                dtype != np.float16 or np.isfinite(values).all(),
                f"{name} overflows fp16. Use --precision bf16.",
            )
            yield ".".join([owner, str(layer), *rest] if spec.stacked else [owner, *rest]), values


def _write_shards(folder: Path, tensors: Iterator[tuple[str, np.ndarray]]) -> None:
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        try:
            safetensors.numpy.save_file(held, folder / str(len(shards)), {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write into {folder.parent}: {error}") from None
        shards.append(list(held))
        held.clear()

    for name, values in tensors:
        if held and sum(one.nbytes for one in held.values()) + values.nbytes > SHARD_BYTES:
            flush()
            log.info("Wrote %.1f GB.", total / 1e9)
        held[name], total = values, total + values.nbytes
    flush()
    files = [f"model-{number:05d}-of-{len(shards):05d}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files if len(files) > 1 else ["model.safetensors"]):
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
    if len(files) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        _write_json(folder / "model.safetensors.index.json", index)


def _model_config(source: ModelSource, tokenizer: Tokenizer | None, dtype: np.dtype) -> dict[str, Any]:
    config = source.config
    begin, end = (tokenizer.bos, tokenizer.eos) if tokenizer else (TRAINED_BOS, TRAINED_EOS)
    return {
        "model_type": "yalm",
        "architectures": ["YalmForCausalLM"],
        "auto_map": {
            "AutoConfig": "modeling_yalm.YalmConfig",
            "AutoModelForCausalLM": "modeling_yalm.YalmForCausalLM",
        },
        "num_hidden_layers": config.layers,
        "hidden_size": config.hidden,
        "embedding_size": config.embed,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": source.seq_len,
        "layer_norm_eps": config.norm_epsilon,
        "rotary_base": config.rotary_base,
        "bos_token_id": begin,
        "eos_token_id": end,
        "pad_token_id": end,
        "dtype": dtype.name,
    }


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, length: int) -> None:
    options: dict[str, Any] = {"model_max_length": length, "padding_side": "left"}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        begin, end = tokenizer.begin_name, tokenizer.end_name
        first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
        single = [{"SpecialToken": {"id": begin, "type_id": 0}}, first]
        special = {begin: {"id": begin, "ids": [tokenizer.bos], "tokens": [begin]}}
        template = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, second],
            "special_tokens": special,
        }
        ours = {"post_processor": template, "padding": None, "truncation": None}
        _write_json(folder / tokenizer.file_name, without_sampling(tokenizer.content) | ours)
        options |= {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}
        options |= {"bos_token": begin, "eos_token": end, "pad_token": end}
    else:
        (folder / tokenizer.file_name).write_bytes(tokenizer.content)
        (folder / "tokenization_yalm.py").write_bytes((CODE / "tokenization_yalm.py").read_bytes())
        options["tokenizer_class"] = "YalmTokenizer"
        options["auto_map"] = {"AutoTokenizer": ["tokenization_yalm.YalmTokenizer", None]}
        options["spelled_mark"] = getattr(tokenizer, "spelled_mark", None)
    _write_json(folder / "tokenizer_config.json", options)


def _write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")
