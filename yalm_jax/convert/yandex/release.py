"""The layout of Yandex's release: which file and key holds each of our tensors."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from yalm_jax.convert.torch_file import Tensor, TorchFile
from yalm_jax.errors import UserError, require
from yalm_jax.model.config import ModelConfig

FILE_NAME = "layer_{:02d}-model_00-model_states.pt"
FIRST_BLOCK = 3
WIDTH_OF_100B, HEADS_OF_100B, SEQ_LEN = 10_240, 128, 1024
BLOCK_LINEARS = {
    "attention.query_key_value": ("qkv", "3*hidden", "hidden"),
    "attention.dense": ("attention_out", "hidden", "hidden"),
    "mlp.dense_ffn_hidden": ("ffn_hidden", "ffn", "hidden"),
    "mlp.dense_ffn_gate": ("ffn_gate", "ffn", "hidden"),
    "mlp.dense_ffn_output": ("ffn_out", "hidden", "ffn"),
}


class Entry(NamedTuple):
    """Where one of our tensors, or one layer of it, lies in the release."""

    file: int
    key: str
    sizes: tuple[str, ...]
    """Of each dimension in the release, where a matrix is [outputs, inputs]."""
    name: str
    layer: int | None = None


class Release:
    """The release's files. Opening it checks their keys and shapes, and reads no weights."""

    def __init__(self, source: Path, heads: int | None) -> None:
        self.folder = source / "weights" if (source / "weights").is_dir() else source
        paths = _numbered_files(self.folder)
        self.files = {number: TorchFile(path) for number, path in paths.items()}
        layers = self._count_layers()
        self.entries = list(layout(layers))
        wanted = {entry.file for entry in self.entries}
        missing = ", ".join(FILE_NAME.format(number) for number in sorted(wanted - paths.keys()))
        require(not missing, f"{self.folder} lacks {missing}. Finish the download.")
        sizes = self._sizes()
        require(
            heads or sizes["hidden"] == WIDTH_OF_100B,
            "The files do not say how many attention heads there are, and this is not the 100B model. "
            "Give --heads.",
        )
        heads = heads or HEADS_OF_100B
        require(
            heads > 0 and sizes["hidden"] % (2 * heads) == 0,
            f"--heads {heads} does not cut the width of {sizes['hidden']} into heads of an even size.",
        )
        self.config = ModelConfig(layers=layers, heads=heads, **sizes)  # type: ignore[arg-type]
        self.ignored = [
            f"{file.path.name}: {key!r}"
            for number, file in self.files.items()
            for key in sorted(file.values.keys() - {e.key for e in self.entries if e.file == number})
        ]

    def tensor(self, entry: Entry) -> Tensor:
        file = self.files[entry.file]
        tensor = file.values.get(entry.key)
        if not isinstance(tensor, Tensor) or tensor.storage.dtype.kind in "iub":
            raise UserError(f"{file.path} has no floating-point tensor {entry.key}. Download it again.")
        return tensor

    def _count_layers(self) -> int:
        last = max(self.files)
        if last > FIRST_BLOCK + 1 and not self.files[last].values.keys() & {
            f"{k}.weight" for k in BLOCK_LINEARS
        }:
            return last - FIRST_BLOCK - 1
        raise UserError(
            f"{self.folder} lacks the head's file, which is {FILE_NAME.format(max(last, FIRST_BLOCK) + 2)} "
            f"if no block follows {FILE_NAME.format(last)}. Finish the download."
        )

    def _sizes(self) -> dict[str, int]:
        """Each size is the one that most tensors give, so that the odd one out gets the blame."""
        votes: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        for entry in self.entries:
            for symbol, size in zip(entry.sizes, self.tensor(entry).shape, strict=False):
                votes[symbol][size] += 1
        sizes = {symbol: count.most_common(1)[0][0] for symbol, count in votes.items()}
        sizes["3*hidden"] = 3 * sizes["hidden"]
        for entry in self.entries:
            shape, expected = list(self.tensor(entry).shape), [sizes.get(symbol) for symbol in entry.sizes]
            rival = f", going by {FILE_NAME.format(0)}" if entry.sizes == ("vocab_size",) else ""
            require(
                shape == expected,
                f"{self.files[entry.file].path}: {entry.key} has the shape {shape}, not {expected}{rival}. "
                "All files must be of one model, and not split for tensor parallelism.",
            )
        del sizes["3*hidden"]
        return sizes


def _numbered_files(folder: Path) -> dict[int, Path]:
    require(folder.is_dir(), f"{folder} is not a folder. Give the one that holds {FILE_NAME.format(0)}.")
    pattern = re.compile(r"layer_([0-9]{2}|[1-9][0-9]{2,3})-model_00-model_states\.pt", re.IGNORECASE)
    files = {int(match[1]): path for path in folder.iterdir() if (match := pattern.fullmatch(path.name))}
    require(files, f"{folder} holds no file like {FILE_NAME.format(0)}. Give the release's `weights` folder.")
    return dict(sorted(files.items()))


def layout(layers: int) -> Iterator[Entry]:
    def norm(file: int, key: str, size: str, name: str, layer: int | None = None) -> Iterator[Entry]:
        yield Entry(file, f"{key}.weight", (size,), f"{name}/scale", layer)
        yield Entry(file, f"{key}.bias", (size,), f"{name}/bias", layer)

    def linear(file: int, key: str, sizes: tuple[str, ...], name: str, layer: int | None) -> Iterator[Entry]:
        yield Entry(file, f"{key}.weight", sizes, f"{name}/kernel", layer)
        yield Entry(file, f"{key}.bias", sizes[:1], f"{name}/bias", layer)

    yield Entry(0, "word_embeddings.weight", ("vocab_size", "embed"), "embedding")
    yield from norm(1, "input_layernorm", "embed", "embedding_norm")
    for layer in range(layers):
        file = FIRST_BLOCK + layer
        if layer:
            yield from norm(file, "input_layernorm", "hidden", "stream_norms", layer - 1)
        yield from norm(file, "post_attention_layernorm", "hidden", "blocks/ffn_norm", layer)
        for key, (name, *sizes) in BLOCK_LINEARS.items():
            yield from linear(file, key, tuple(sizes), f"blocks/{name}", layer)
    file = FIRST_BLOCK + layers + 1
    yield from norm(file, "input_layer_norm", "hidden", "stream_norms", layers - 1)
    yield from linear(file, "dense", ("embed", "hidden"), "head", None)
    yield from norm(file, "output_layer_norm", "embed", "head_norm")
    yield Entry(file, "output_bias", ("vocab_size",), "vocab_bias")
