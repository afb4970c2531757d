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
from typing import IO, Any, NamedTuple, cast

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


def read_pickle(path: Path, max_bytes: int) -> Any:
    """The content of a plain pickle. Each object in it is a dictionary, whose `fields` are its attributes."""
    with _reading(path), path.open("rb") as file:
        return _unpickle(io.BytesIO(file.read(max_bytes)), path, {}, allows_objects=True)


def fields(stand_in: Any) -> dict[str, Any]:
    """The attributes of a pickled object."""
    state = stand_in["state"]
    return dict(state[1] if isinstance(state, tuple) else state)  # a class with slots pickles a pair


class Member(NamedTuple):
    """A storage's bytes in a file."""

    start: int
    stop: int
    crc: int = 0
    crc_places: tuple[int, ...] = ()
    """Where the file repeats their CRC-32, if it has one."""


class TorchFile:
    """A file in PyTorch's zip or legacy format. Opening it reads only the table of contents.

    Unless it `allows_objects`, it must be a mapping, and hold nothing but tensors and plain values. With a
    `span`, it is the archive between those offsets of a larger file.
    """

    def __init__(self, path: Path, allows_objects: bool = False, span: tuple[int, int] | None = None) -> None:
        self.path, self._storages, self._allows_objects = path, dict[str, Storage](), allows_objects
        self._span = span
        self.members: dict[str, Member] = {}
        """By key, the storages that are not compressed."""
        with _reading(path), self._open() as file:
            self.is_zip = span is not None or file.read(2) == b"PK"
            self.content = self._open_zip(file) if self.is_zip else self._open_legacy(file)
            if not (allows_objects or isinstance(self.content, dict)):
                raise UserError(f"{path} does not hold a mapping from names to tensors.")
            named = dict.items(self.content) if not allows_objects else ()
            self.values: dict[str, Any] = {str(key): value for key, value in named}

    def read(self, tensor: Tensor) -> np.ndarray:
        dtype = tensor.storage.dtype
        with _reading(self.path), self._open_storage(tensor.storage) as stream:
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

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as file:
            yield cast(IO[bytes], _Window(file, *self._span)) if self._span else file

    def _open_zip(self, file: IO[bytes]) -> Any:
        with _open_archive(file) as archive:
            self._root = archive.namelist()[0].partition("/")[0]
            if (order := f"{self._root}/byteorder") in archive.namelist():
                with archive.open(order) as stream:
                    if stream.read(3) == b"big":
                        raise UserError(f"{self.path} is big-endian. Save it again on an x86 or Arm machine.")
            with archive.open(f"{self._root}/data.pkl") as stream:
                content = self._unpickle(io.BytesIO(stream.read(MAX_PICKLE_BYTES)))
            entries = _directory_entries(archive)
            for key, storage in self._storages.items():
                info = archive.getinfo(f"{self._root}/data/{key}")
                if info.file_size != storage.bytes:
                    raise EOFError
                if not info.compress_type:
                    self.members[key] = _member(file, info, entries[info], self._span[0] if self._span else 0)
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
            self.members[key] = Member(position + 8, position + 8 + self._storages[key].bytes)
            position = self.members[key].stop
        if position > self.path.stat().st_size or self.members.keys() != self._storages.keys():
            raise EOFError
        return content

    @contextlib.contextmanager
    def _open_storage(self, storage: Storage) -> Iterator[IO[bytes]]:
        with self._open() as file:
            if self.is_zip:
                with (
                    _open_archive(file) as archive,
                    archive.open(f"{self._root}/data/{storage.key}") as member,
                ):
                    yield member
            else:
                file.seek(self.members[storage.key].start)
                yield file

    def _unpickle(self, stream: io.BytesIO) -> Any:
        return _unpickle(stream, self.path, self._storages, self._allows_objects)


class _Window(io.RawIOBase):
    """A stretch of a file, as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, stop: int) -> None:
        self._file, self._start, self._size, self._position = file, start, stop - start, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._position)
        self._file.seek(self._start + self._position)
        content = self._file.read(left if size < 0 else min(size, left))
        self._position += len(content)
        return content


def _unpickle(stream: io.BytesIO, path: Path, storages: dict[str, Storage], allows_objects: bool) -> Any:
    start = stream.tell()
    for opcode, argument, _ in pickletools.genops(stream):
        # The unpickler would allocate a table as long as any index that the file gives.
        if opcode.name.endswith("PUT") and argument > stream.tell():  # type: ignore[operator]
            raise EOFError
    pickled = io.BytesIO(stream.getbuffer()[start : stream.tell()])
    return _Unpickler(pickled, path, storages, allows_objects).load()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (UserError, PermissionError):
        raise
    except _SYMPTOMS:
        raise UserError(
            f"{path} is cut short or damaged, or is not a PyTorch file. Download it again."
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

    __slots__ = ()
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
            case "torch", "Size" if self._allows_objects:
                return lambda sizes: tuple(sizes)
        if self._allows_objects:
            return type("Object", (_Object,), {"__slots__": ()})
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


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    if not any(member.CRC for member in archive.infolist()):  # saved with compute_crc32=False
        for member in archive.infolist():
            del member.CRC
    return archive


def _directory_entries(archive: zipfile.ZipFile) -> dict[zipfile.ZipInfo, int]:
    """Where the central directory describes each member."""
    assert archive.fp
    entries, position = {}, archive.start_dir
    for info in archive.infolist():
        entries[info] = position
        archive.fp.seek(position + 28)
        position += 46 + sum(struct.unpack("<3H", archive.fp.read(6)))
    return entries


def _member(file: IO[bytes], info: zipfile.ZipInfo, entry: int, base: int) -> Member:
    """`entry` is its place in the central directory, and `base` that of the archive in its file."""
    file.seek(info.header_offset + 26)
    start = info.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
    stop = start + info.file_size
    if not hasattr(info, "CRC"):
        return Member(base + start, base + stop)
    file.seek(stop)
    after_data = stop + 4 * (file.read(4) == b"PK\x07\x08")
    local = after_data if info.flag_bits & 8 else info.header_offset + 14
    return Member(base + start, base + stop, info.CRC, (base + local, base + entry + 16))
