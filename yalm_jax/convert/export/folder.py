"""Writes a model as a Hugging Face folder."""

import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy

from yalm_jax.convert.export.choice import is_native, native_form
from yalm_jax.convert.export.custom import KEPT_IN_FP32, custom_tensors
from yalm_jax.convert.export.settings import generation_config, model_config
from yalm_jax.convert.export.tokenizer import Files, code_file, tokenizer_files
from yalm_jax.convert.hf.tensors import native_tensors
from yalm_jax.convert.hf.vocabulary import FILE_FOR_CODE
from yalm_jax.convert.history.model import open_model
from yalm_jax.data.carried import GENERATION, OTHER_VOCABULARIES
from yalm_jax.data.tokenizer import Tokenizer
from yalm_jax.errors import require
from yalm_jax.excp.tools.export import warn_of_loss
from yalm_jax.model.ops.precision import DTYPES
from yalm_jax.run.model_source import ModelSource, choose_tokenizer
from yalm_jax.storage.paths import Address, parse_address
from yalm_jax.storage.staging import building

SHARD_BYTES = 1 << 31

log = logging.getLogger(__name__)


def export(
    path: Address,
    out: Address,
    *,
    step: int | None = None,
    precision: str = "fp32",
    vocab_file: Address | None = None,
) -> None:
    """Writes a model as a Hugging Face folder.

    A model becomes the class that `transformers` has for it. A YaLM, or a mixture of experts that no class
    computes, carries its own code, and is loaded with trust_remote_code=True.
    An imported model gets back its config, tokenizer and generation settings.

    Args:
      path: a run folder, a model folder or a history, as `load` takes it.
      out: a folder that is new or empty.
      step: by default the newest.
      precision: of the stored weights: "fp32", "bf16" or "fp16".
      vocab_file: a tokenizer, for a model that has none.

    Example:
      >>> yalm_jax.export("runs/tiny", "tiny-bf16", precision="bf16")
    """
    require(precision in DTYPES, f"precision must be one of {', '.join(DTYPES)}, not {precision!r}.")
    target, source = parse_address(out), open_model(path, step)
    require(
        not source.config.own_parts,  # a user's loss is no obstacle, since an export holds none
        f"transformers cannot express {' and '.join(source.config.own_parts)}, so this model cannot be "
        "exported. Run it with `yalm generate --plugin`, or with yalm_jax.load.",
    )
    weights, tokenizer = source.weights(step), choose_tokenizer(source, vocab_file)
    dtype = np.dtype(DTYPES[precision])  # type: ignore[index]
    files = _small_files(source, tokenizer, dtype)  # first, since it may refuse
    native = native_form(architecture := source.config.architecture)
    tensors = native_tensors(native, weights) if native else custom_tensors(architecture, weights)
    with building(target, "config.json") as folder:
        _write_shards(folder, _cast(tensors, dtype))
        for name, content in files.items():
            data = content if isinstance(content, bytes) else json.dumps(content, indent=2).encode() + b"\n"
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
    if not tokenizer and files.keys().isdisjoint(OTHER_VOCABULARIES):
        log.warning("The export has no tokenizer. --vocab-file would add one.")
    if not native and architecture.family != "yalm":
        log.info("No class of transformers computes this model. Load it with trust_remote_code=True.")
    if FILE_FOR_CODE in files:
        log.info("Only SentencePiece itself encodes as this model does. Load it with trust_remote_code=True.")
    warn_of_loss({weights.step: weights.loss})
    log.info("Wrote step %d (%s) to %s.", weights.step, weights.kind, target)


def _small_files(source: ModelSource, tokenizer: Tokenizer | None, dtype: np.dtype) -> Files:
    """Every file but the weights."""
    carried = tokenizer.carried if tokenizer else source.carried
    files: Files = {"config.json": model_config(source, tokenizer, carried, dtype.name)}
    if (generation := generation_config(source, tokenizer, carried)) is not None:
        files[GENERATION] = generation
    if not is_native(source.config.architecture):
        files |= code_file("modeling_yalm.py")
    return files | tokenizer_files(source, tokenizer, carried, (generation or {}).get("suppress_tokens"))


def _cast(tensors: Iterable[tuple[str, np.ndarray]], dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    for name, exact in tensors:
        with np.errstate(over="ignore"):
            values = exact.astype(np.float32 if name.endswith(KEPT_IN_FP32) else dtype, order="C")
        require(
            dtype != np.float16 or np.isfinite(values).all(), f"{name} overflows fp16. Use --precision bf16."
        )
        yield name, values


def _write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes one safetensors file, or several and their index. It holds one shard at a time."""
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
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
