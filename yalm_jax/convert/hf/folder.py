"""Finds the files of a Hugging Face model, on the disk or on the hub, and reads their tables of contents."""

import json
import re
from pathlib import Path
from typing import Any

from yalm_jax.convert.history.layout import safetensors_header
from yalm_jax.convert.history.tensors import FLOAT_TYPES, StoredTensor
from yalm_jax.data.carried import CONFIG
from yalm_jax.data.kinds import HEAD_BYTES, require_downloaded
from yalm_jax.errors import StorageError, UserError, require
from yalm_jax.storage import hub
from yalm_jax.storage.paths import Address, local_path

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 1 << 26


class SourceFolder:
    """A local folder, or else a name on the hub, whose files are downloaded only when they are asked for."""

    def __init__(self, source: Address) -> None:
        """`source` may also be hf://NAME, or hf://NAME@REVISION."""
        self.name, self._repository = str(source), None
        if hub.is_on_hub(self.name):
            self._repository = hub.Repository(self.name)
            return
        self._path = local_path(source, "the model")
        require(not self._path.is_file(), f"{source} is a file. Give the folder that holds it and {CONFIG}.")
        if not self._path.exists():
            require(
                re.fullmatch(hub.NAME, self.name),
                f"{source} does not exist. Give a folder, or a name on the Hugging Face hub.",
            )
            self._repository = hub.Repository(hub.SCHEME + self.name)

    def find(self, name: str) -> Path | None:
        if self._repository:
            try:
                return self._repository.download(name)
            except StorageError as error:
                raise UserError(f"{self.name} is not a folder, and {error}") from None
        file = self._path / name
        require(file.is_file() or not file.is_symlink(), f"{file} is a link to nothing. Download it again.")
        if not file.is_file():
            return None
        with file.open("rb") as stream:
            require_downloaded(str(file), stream.read(HEAD_BYTES))
        return file

    def fetch(self, subfolder: str) -> None:
        """Makes sure that the files of a subfolder lie beside those that were found."""
        try:
            paths = self._repository.children(subfolder) if self._repository else []
        except StorageError as error:
            raise UserError(f"{self.name} is not a folder, and {error}") from None
        for path in paths:
            self.find(path)

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (file := self.find(name)) is None:
            return None
        require(file.stat().st_size <= MAX_JSON_BYTES, f"{file} is too large to be a model's {name}.")
        try:
            values = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not JSON ({error}). Mend it, or download it again.") from None
        require(isinstance(values, dict), f"{file} is not a JSON object. Download it again.")
        return values

    def tensors(self) -> dict[str, StoredTensor | str]:
        """Every tensor of the model by its name. One that is not fp32, fp16 or bf16 has only its type."""
        found: dict[str, StoredTensor | str] = {}
        for file in self._weight_files():
            start, header = safetensors_header(file)
            for name, entry in header.items():
                require(name not in found, f"{self.name} has {name} in two files. Download it again.")
                dtype, place = FLOAT_TYPES.get(entry["dtype"]), start + entry["data_offsets"][0]
                shape = tuple(entry["shape"])
                found[name] = (
                    entry["dtype"] if dtype is None else StoredTensor.at(file, name, place, dtype, shape)
                )
        return found

    def _weight_files(self) -> list[Path]:
        if whole := self.find(WEIGHTS):  # transformers too prefers it to an index
            return [whole]
        index = self.read_json(INDEX)
        if index is None:
            raise UserError(
                f"{self.name} has neither {WEIGHTS} nor {INDEX}. Pickles, such as pytorch_model.bin, are "
                "not read: load the model in transformers, and write it with `save_pretrained`."
            )
        places = index.get("weight_map")
        names = list(places.values()) if isinstance(places, dict) else []
        require(
            names and all(isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,200}", name) for name in names),
            f"The weight_map of {self.name}/{INDEX} must name files that lie beside it. Download it again.",
        )
        files = {name: self.find(name) for name in sorted(set(names))}
        missing = [name for name, file in files.items() if file is None]
        require(not missing, f"{self.name} lacks {', '.join(missing[:5])}. Download it again.")
        return [file for file in files.values() if file]
