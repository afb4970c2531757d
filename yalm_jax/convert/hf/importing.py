"""Converts a Hugging Face model into a model folder, a tensor at a time."""

import logging
from collections.abc import Iterable

import numpy as np

from yalm_jax import storage
from yalm_jax.convert.hf.config import read_config
from yalm_jax.convert.hf.folder import SourceFolder
from yalm_jax.convert.hf.tensors import (
    Link,
    has_fused_experts,
    links,
    listed,
    native_shapes,
    require_shapes,
    table_names,
)
from yalm_jax.convert.hf.vocabulary import prepends_begin, read_settings, read_tokenizer
from yalm_jax.convert.history.tensors import StoredTensor
from yalm_jax.data.carried import CONFIG
from yalm_jax.data.tokenizer import files_of
from yalm_jax.errors import UserError, require
from yalm_jax.model.architecture import Architecture
from yalm_jax.run import model_folder
from yalm_jax.storage.paths import Address, parse_address
from yalm_jax.storage.staging import building, require_vacant

ROWS_AT_ONCE = 1024

log = logging.getLogger(__name__)


def import_model(source: Address, out: Address) -> None:
    """Writes a model folder from a Hugging Face folder or hub name. No code of the model's is run."""
    folder, target = SourceFolder(source), storage.absolute(parse_address(out))
    require_vacant(target, model_folder.DESCRIPTION)  # before a long download
    values = folder.read_json(CONFIG)
    if values is None:
        raise UserError(
            f"{folder.name} has no {CONFIG}, so it is no Hugging Face model. "
            "For Yandex's release, use `yalm import-yalm`."
        )
    config, length = read_config(values, f"{folder.name}/{CONFIG}")
    tokenizer = read_tokenizer(folder, values, config.vocab_size)
    description = model_folder.describe(config, length)
    if tokenizer:
        description["prepend_begin"] = prepends_begin(folder, tokenizer)
    files = files_of(tokenizer) if tokenizer else read_settings(folder, values).stored_files()
    tensors = _match(config.architecture, folder.tensors(), folder.name)
    with building(target, model_folder.DESCRIPTION) as scratch:
        for link in links(config.architecture, has_fused_experts(tensors)):
            _write(str(scratch), link, tensors)
        for name, content in files.items():
            storage.write(f"{scratch}/{name}", content)
        model_folder.record_precision(str(scratch), config)
        model_folder.finish(str(scratch), description)
    count = sum(np.prod(tensor.shape) for tensor in tensors.values())
    log.info("%s holds the model: %s, %s parameters.", target, config.family, f"{count:,}")


def _match(
    architecture: Architecture, found: dict[str, StoredTensor | str], source: str
) -> dict[str, StoredTensor]:
    """The tensors that the architecture needs. It refuses any that is missing, extra or of another shape."""
    shapes = native_shapes(architecture, has_fused_experts(found))
    others = [f"{name} ({kind})" for name, kind in found.items() if isinstance(kind, str) and name in shapes]
    require(not others, f"{source} has weights that are not fp32, fp16 or bf16: {listed(others)}.")
    if architecture.tied_head:
        found = _without_tied_head(architecture, found, source)
    require_shapes(shapes, {name: getattr(one, "shape", ()) for name, one in found.items()}, source)
    return {name: one for name in shapes if isinstance(one := found[name], StoredTensor)}


def _without_tied_head(
    architecture: Architecture, found: dict[str, StoredTensor | str], source: str
) -> dict[str, StoredTensor | str]:
    """A tied table may be saved under either of its names, or under both."""
    (table_name, head_name), rest = table_names(architecture), dict(found)
    if head := rest.pop(head_name, None):
        table = rest.setdefault(table_name, head)
        require(
            table is head or _are_equal(table, head),
            f"{source} has tie_word_embeddings=true, but its {head_name} differs from {table_name}. "
            f"To use both, set that to false in {CONFIG}.",
        )
    return rest


def _are_equal(first: StoredTensor | str, second: StoredTensor | str) -> bool:
    if isinstance(first, str) or isinstance(second, str) or first.shape != second.shape:
        return False
    return all(map(np.array_equal, _in_blocks(first.map()), _in_blocks(second.map())))


def _write(folder: str, link: Link, tensors: dict[str, StoredTensor]) -> None:
    layers = {layer: [tensors[name] for name in link.names(layer)] for layer in link.layers}
    dtypes = {tensor.dtype.name for parts in layers.values() for tensor in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"  # which holds the others without loss
    for layer, parts in layers.items():
        for index, piece in link.pieces(_finite(tensor).astype(dtype, copy=False) for tensor in parts):
            place = None if layer is None else (layer, *index)
            model_folder.write_weights(folder, link.name, link.spec, place, piece, dtype)
    if link.spec.is_matrix:
        log.info("Wrote %s.", link.name)


def _finite(tensor: StoredTensor) -> np.ndarray:
    array = tensor.map()
    require(
        all(np.isfinite(block).all() for block in _in_blocks(array)),
        f"{tensor.name} in {tensor.file} is not finite. It is damaged, or its training failed.",
    )
    return array


def _in_blocks(array: np.ndarray) -> Iterable[np.ndarray]:
    rows = array.reshape(-1, array.shape[-1])
    return (rows[first : first + ROWS_AT_ONCE] for first in range(0, len(rows), ROWS_AT_ONCE))
