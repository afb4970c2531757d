"""Reads the tensors of a `torch.save` file one at a time, without PyTorch and without running its code.

Whatever the pickle names, be it a mapping, a tensor or anything else, it gets an inert stand-in.
"""

import contextlib
import io
import pickle
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from yalm_jax.errors import UserError

MAX_PICKLE_BYTES = 1 << 24
BLOCK_BYTES = 1 << 24
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class Storage(NamedTuple):
    key: str
    kind: str
    entries: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(STORAGE_TYPES[self.kind])

    @property
    def bytes(self) -> int:
        return self.entries * self.dtype.itemsize


class Tensor(NamedTuple):
    """A view of a storage, counted in entries."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    return start.startswith(b"PK") or LEGACY_MAGIC.to_bytes(10, "little") in start


def data_start(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where the content of a zip file's member begins."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))


class TorchFile:
    """A file in PyTorch's zip or legacy format. Opening it reads only the table of contents.

    Unless it `allows_objects`, it must be a mapping, and hold nothing but tensors and plain values.
    """

    def __init__(self, path: Path, allows_objects: bool = False) -> None:
        self.path, self._storages, self._allows_objects = path, dict[str, Storage](), allows_objects
        self._starts: dict[str, int] = {}
        with self._reading(), path.open("rb") as file:
            self.is_zip = file.read(2) == b"PK"
            self.content = self._open_zip() if self.is_zip else self._open_legacy(file)
            if not (allows_objects or isinstance(self.content, dict)):
                raise UserError(f"{path} does not hold a mapping from names to tensors.")
            named = dict.items(self.content) if not allows_objects else ()
            self.values: dict[str, Any] = {str(key): value for key, value in named}

    def storage_starts(self) -> dict[str, int]:
        """Where in the file each storage's bytes begin, unless they are compressed."""
        if not self.is_zip:
            return self._starts
        with self._reading(), zipfile.ZipFile(self.path) as archive, self.path.open("rb") as file:
            members = {key: archive.getinfo(f"{self._root}/data/{key}") for key in self._storages}
            return {key: data_start(file, one) for key, one in members.items() if not one.compress_type}

    def read(self, tensor: Tensor) -> np.ndarray:
        dtype = tensor.storage.dtype
        with self._reading(), self._open_storage(tensor.storage) as stream:
            buffer = np.empty(tensor.span * dtype.itemsize, np.uint8)
            before = tensor.offset * dtype.itemsize
            for start in range(0, before, BLOCK_BYTES):  # `zipfile` would give up the checksum at a seek
                stream.read(min(BLOCK_BYTES, before - start))
            for start in range(0, buffer.size, BLOCK_BYTES):
                block = buffer[start : start + BLOCK_BYTES]
                block[:] = np.frombuffer(stream.read(block.size), np.uint8).reshape(block.size)
            while self.is_zip and stream.read(BLOCK_BYTES):
                pass  # the checksum is compared at the member's end
            return np.ndarray(tensor.shape, dtype, buffer, 0, [n * dtype.itemsize for n in tensor.strides])

    def _open_zip(self) -> Any:
        with _open_archive(self.path) as archive:
            self._root = archive.namelist()[0].partition("/")[0]
            if (order := f"{self._root}/byteorder") in archive.namelist():
                with archive.open(order) as stream:
                    if stream.read(3) == b"big":
                        raise UserError(f"{self.path} is big-endian. Save it again on an x86 or Arm machine.")
            with archive.open(f"{self._root}/data.pkl") as stream:
                content = self._unpickle(io.BytesIO(stream.read(MAX_PICKLE_BYTES)))
            for key, storage in self._storages.items():
                if archive.getinfo(f"{self._root}/data/{key}").file_size != storage.bytes:
                    raise EOFError
        return content

    def _open_legacy(self, file: IO[bytes]) -> Any:
        file.seek(0)
        head = io.BytesIO(file.read(MAX_PICKLE_BYTES))
        if self._unpickle(head) != LEGACY_MAGIC:
            raise UserError(f"{self.path} was not written by torch.save.")
        _protocol, _machine, content, keys = (self._unpickle(head) for _ in range(4))
        position = head.tell()
        for key in keys:
            file.seek(position)
            if struct.unpack("<q", file.read(8)) != (self._storages[key].entries,):
                raise EOFError
            self._starts[key] = position + 8
            position += 8 + self._storages[key].bytes
        if position > self.path.stat().st_size or self._starts.keys() != self._storages.keys():
            raise EOFError
        return content

    @contextlib.contextmanager
    def _open_storage(self, storage: Storage) -> Iterator[IO[bytes]]:
        if self.is_zip:
            with (
                _open_archive(self.path) as archive,
                archive.open(f"{self._root}/data/{storage.key}") as member,
            ):
                yield member
        else:
            with self.path.open("rb") as file:
                file.seek(self._starts[storage.key])
                yield file

    def _unpickle(self, stream: io.BytesIO) -> Any:
        start = stream.tell()
        for opcode, argument, _ in pickletools.genops(stream):
            # The unpickler would allocate a table as long as any index that the file gives.
            if opcode.name.endswith("PUT") and argument > MAX_PICKLE_BYTES:  # type: ignore[operator]
                raise EOFError
        end = stream.tell()
        return _Unpickler(
            io.BytesIO(stream.getbuffer()[start:end]), self.path, self._storages, self._allows_objects
        ).load()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (UserError, PermissionError):
            raise
        except _SYMPTOMS:
            raise UserError(
                f"{self.path} is cut short or damaged, or is not a PyTorch file. Download it again."
            ) from None


_SYMPTOMS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, pickle.UnpicklingError, EOFError, OSError, LookupError),
    *(ValueError, TypeError, AttributeError, OverflowError, RuntimeError),
)


class _Mapping(dict[Any, Any]):
    """An `OrderedDict`, without the attributes that PyTorch hangs on it."""

    def __setstate__(self, state: Any) -> None:
        pass


class _Object(dict[Any, Any]):
    """Stands for an object of any class. It only keeps what it is given, in which tensors may be."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any) -> None:
        self.extend(arguments)

    def __call__(self, *arguments: Any) -> "_Object":
        return _Object(*arguments)

    def __setstate__(self, state: Any) -> None:
        self["state"] = state

    def extend(self, items: Any) -> None:
        for item in items:
            self[len(self)] = item


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, stream: IO[bytes], path: Path, storages: dict[str, Storage], allows_objects: bool
    ) -> None:
        super().__init__(stream)
        self._path, self._storages, self._allows_objects = path, storages, allows_objects

    def find_class(self, module: str, name: str) -> Any:
        # New functions each time, since a pickle can set attributes on what it is given.
        match module, name:
            case "torch._tensor", "_rebuild_from_type_v2":  # a tensor with attributes, which are dropped
                return lambda rebuild, _, arguments, *state: rebuild(*arguments)
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch", "Tensor":
                return lambda: None
            case "collections", "OrderedDict":
                return lambda *items: _Mapping(*items)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _tensor(*arguments[:4]) if arguments[0] else None
            case "torch" | "torch.cuda", _ if name in STORAGE_TYPES:
                return name
        if self._allows_objects:
            return type("Object", (_Object,), {})
        raise UserError(
            f"{self._path} asks to run {module + '.' + name!r}, which is never done. "
            "A release's files hold only tensors, so download it again from a source that you trust."
        )

    def persistent_load(self, identity: Any) -> Storage | None:
        _, kind, key, _, entries, *view = identity
        if self._allows_objects and not isinstance(kind, str):  # of a type that NumPy lacks
            return None
        storage = Storage(str(key), kind, entries)
        if any(view) or kind not in STORAGE_TYPES or type(entries) is not int:
            raise pickle.UnpicklingError
        if self._storages.setdefault(storage.key, storage) != storage:
            raise pickle.UnpicklingError
        return storage


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any) -> Tensor:
    tensor = Tensor(storage, offset, tuple(shape), tuple(strides))
    whole_numbers = all(type(n) is int and n >= 0 for n in (offset, *tensor.shape, *tensor.strides))
    if not (isinstance(storage, Storage) and whole_numbers and offset + tensor.span <= storage.entries):
        raise pickle.UnpicklingError
    return tensor


def _open_archive(path: Path) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(path)
    if not any(member.CRC for member in archive.infolist()):  # saved with compute_crc32=False
        for member in archive.infolist():
            del member.CRC
    return archive
