"""Reads pickles without running anything that they name.

No class or function is ever imported. A pickle gets a stand-in for each, which only records what it is given. Once it
has been read, `meaning` turns the records of tensors, arrays and a few plain types into values.
"""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import torch

from samebits.torch_internals import storage_dtypes

#: Takes an offset and a size, and gives those bytes of a file in a buffer that can be written to.
Read = Callable[[int, int], Any]

#: The number with which `torch.save` began a file before it wrote archives, as protocol 2 and later spell it.
LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "pathlib._local": "pathlib"}
_PATHS = ("pathlib.Path", "pathlib.PosixPath", "pathlib.PurePosixPath")
#: A quantized storage is read as its integers, and any storage that is not listed as bytes.
_STORAGES = {name: dtype for name, dtype in storage_dtypes().items() if not name.startswith("Q")}
_STORAGES |= {"QInt32Storage": torch.int32, "QInt8Storage": torch.int8}


class Inert:
    """Stands for an object, or for the result of a call. Each subclass stands for the class or function of its name."""

    arguments: tuple[Any, ...]
    state: Any
    #: What was appended to it, and the keys and values that were set in it.
    items: list[Any]
    pairs: list[tuple[Any, Any]]

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Inert:
        self = super().__new__(cls)
        self.arguments, self.state, self.items, self.pairs = (*arguments, *filter(None, [keywords])), None, [], []
        return self

    def __call__(self, *arguments: Any) -> Inert:
        return _stand_in("call")(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def extend(self, items: Iterable[Any]) -> None:
        """This is how a pickle fills a subclass of list."""
        self.items += items


@dataclass(eq=False)
class Storage:
    """The bytes behind tensors, which stay in their file until they are needed."""

    dtype: torch.dtype
    read: Callable[[], Any] = field(repr=False)


@dataclass(frozen=True)
class StoredTensor:
    """Two are equal if they are one view of one storage, as tied weights are."""

    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugate: bool = False
    is_negated: bool = False

    def __call__(self) -> torch.Tensor:
        if not math.prod(self.shape):
            return torch.empty(self.shape, dtype=self.dtype)
        # A storage made from a buffer cannot grow, so a view that reaches past it is an error.
        flat = torch.frombuffer(self.storage.read(), dtype=self.dtype)
        tensor = flat.as_strided(self.shape, self.strides, self.offset)
        if self.is_conjugate:
            tensor = tensor.conj()
        return tensor.neg() if self.is_negated else tensor


@dataclass
class Annotated:
    """A tensor of a subclass, or one with attributes."""

    kind: str
    tensor: Any
    state: Any


def _stand_in(name: str) -> type[Inert]:
    return type(name, (Inert,), {})


def _is_stand_in(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Inert)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read_storage: Callable[[str], Any], storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="latin1")  # As Python 2's arrays need.
        self._read_storage, self._storages = read_storage, storages

    def find_class(self, module: str, name: str) -> Any:
        name = f"{_OLD_MODULES.get(module, module)}.{name}"
        if name != "builtins.getattr":
            return _stand_in(name)
        # This is how protocol 2 names a class within a class, and only a class can be given a new instance.
        return lambda owner, member: (
            _stand_in(f"{owner.__name__}.{member}") if _is_stand_in(owner) else _stand_in(name)(owner, member)
        )

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # The legacy format keeps the source of a class beside it.
            return reference[1]
        label, kind, key, _, _, *view = reference
        if label != "storage" or any(view):
            raise pickle.UnpicklingError("it refers to something outside itself")
        dtype = _STORAGES.get(kind.__name__.rpartition(".")[2], torch.uint8)
        return self._storages.setdefault(key, Storage(dtype, lambda: self._read_storage(key)))


def _no_storage(key: str) -> Any:
    raise ValueError("it lacks the data of a tensor")


def unpickled(file: IO[bytes], read_storage: Callable[[str], Any] = _no_storage) -> Any:
    """The next pickle in a file. `read_storage` gives the bytes that `torch.save` has put aside under a key."""
    return _Unpickler(file, read_storage, {}).load()


def unpickled_legacy(file: IO[bytes], read: Read) -> Any:
    """What `torch.save` wrote in its format from before archives."""
    storages: dict[str, Storage] = {}
    places: dict[str, tuple[int, int]] = {}
    _, _, system = (unpickled(file) for _ in range(3))
    if not system["little_endian"]:
        raise ValueError("it was written on a big-endian machine")
    value = _Unpickler(file, lambda key: read(*places[key]), storages).load()
    for key in unpickled(file):
        size = int.from_bytes(file.read(8), "little") * storages[key].dtype.itemsize
        places[key] = file.tell(), size
        file.seek(size, io.SEEK_CUR)
    return value


def in_memory(data: bytes | bytearray) -> tuple[IO[bytes], Read]:
    """The two arguments with which a reader takes these bytes for a file."""
    view = memoryview(bytearray(data))
    return io.BytesIO(data), lambda start, size: view[start : start + size]


def meaning(value: Any) -> Any:
    """What a record stands for, if that is known and harmless, or else the record. Members are left as they are."""
    if _is_stand_in(value):
        module, _, name = value.__name__.partition(".")
        return vars(torch)[name] if module == "torch" and isinstance(vars(torch).get(name), torch.dtype) else value
    if isinstance(value, Storage):
        return lambda: torch.from_numpy(np.array(value.read(), np.uint8)).view(value.dtype)
    if not isinstance(value, Inert):
        return value
    name = type(value).__name__
    if name.startswith(("numpy.core.", "numpy._core.", "torch._utils.", "torch._tensor.", "torch.storage.")):
        name = name.rpartition(".")[2]
    build = _BUILDERS.get(name)
    return build(value, *value.arguments) if build else value


def _inline_storage(record: Any) -> Any:
    """Outside `torch.save`, a storage is a little file of its own."""
    return unpickled_legacy(*in_memory(_bytes(record)))


def _tensor(storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, flags: Any) -> StoredTensor:
    if isinstance(storage, Inert):
        storage = _inline_storage(*storage.arguments)
    view = offset, tuple(meaning(shape)), tuple(strides)
    return StoredTensor(storage, meaning(dtype) or storage.dtype, *view, "conj" in flags, "neg" in flags)


def _subclass(record: Inert, function: Any, kind: Any, arguments: Any, state: Any) -> Annotated:
    return Annotated(kind.__name__, function(*arguments), state)


def _dtype(record: Inert, code: str, *_: Any) -> Any:
    _, order, within, names, fields, size, *rest = record.state
    if within:
        return np.dtype((meaning(within[0]), within[1]))
    if names:
        formats, offsets = [meaning(fields[name][0]) for name in names], [fields[name][1] for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
    if code[0] in "mM":
        unit, count, *_ = rest[2][1]
        code += f"[{count}{_bytes(unit).decode()}]"
    return np.dtype(code).newbyteorder(order)


def _bytes(data: Any) -> bytes | bytearray:
    data = meaning(data)
    if not isinstance(data, str | bytes | bytearray):
        raise TypeError("it has something else in the place of bytes")
    return data.encode("latin1") if isinstance(data, str) else data


def _array(record: Inert, data: Any, dtype: Any, shape: Any, order: Any, *axes: Any) -> Any:
    dtype = meaning(dtype)
    if not isinstance(dtype, np.dtype) or any(axes) or (dtype.hasobject and dtype.names):
        return record
    if dtype.hasobject:
        return np.fromiter(data, object, math.prod(shape)).reshape(shape)
    return np.ndarray(shape, dtype, _bytes(data), order=order)


def _reconstructed(record: Inert, *_: Any) -> Any:
    if not (isinstance(record.state, tuple) and len(record.state) == 5):  # A subclass has added to it.
        return record
    _, shape, dtype, is_fortran, data = record.state
    return _array(record, data, dtype, shape, "F" if is_fortran else "C")


def _scalar(record: Inert, dtype: Any, data: Any) -> Any:
    array = _array(record, data, dtype, (), "C")
    return array[()] if isinstance(array, np.ndarray) else record


def _dict(record: Inert, pairs: Any = (), *_: Any) -> dict[Any, Any]:
    """The attribute of a `state_dict` holds the versions of its layers, which other formats lack."""
    attributes = {f"({name})": value for name, value in (record.state or {}).items() if name != "_metadata"}
    return dict(pairs) | dict(record.pairs) | attributes


_BUILDERS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda record, text, codec: _bytes(text) if codec == "latin1" else record,
    "builtins.bytes": lambda record, *given: record if given else b"",
    "builtins.bytearray": lambda _, data=b"", *codec: bytearray(_bytes(data)),
    "builtins.complex": lambda _, real, imaginary: complex(real, imaginary),
    "builtins.set": lambda _, members=(): set(members),
    "builtins.frozenset": lambda _, members=(): frozenset(members),
    "collections.Counter": _dict,
    "collections.OrderedDict": _dict,
    "collections.defaultdict": lambda record, *factory: _dict(record),
    **dict.fromkeys(_PATHS, lambda _, *parts: PurePosixPath(*parts)),
    "numpy.dtype": _dtype,
    "_reconstruct": _reconstructed,
    "_frombuffer": _array,
    "scalar": _scalar,
    "torch.Size": lambda _, sizes: tuple(sizes),
    "torch.device": lambda _, *where: torch.device(*where),
    "_load_from_bytes": lambda _, data: meaning(_inline_storage(data)),
    "_rebuild_tensor": lambda _, storage, *view: _tensor(storage, None, *view, ()),  # type: ignore[call-arg]
    "_rebuild_tensor_v2": lambda _, storage, offset, shape, strides, grad, hooks, flags=None: _tensor(
        storage, None, offset, shape, strides, flags or ()
    ),
    "_rebuild_tensor_v3": lambda _, storage, offset, shape, strides, grad, hooks, dtype, flags=None: _tensor(
        storage, dtype, offset, shape, strides, flags or ()
    ),
    "_rebuild_meta_tensor_no_storage": lambda _, dtype, shape, *rest: torch.empty(
        tuple(meaning(shape)), dtype=meaning(dtype), device="meta"
    ),
    "_rebuild_parameter": lambda _, tensor, grad, hooks: meaning(tensor),
    "_rebuild_parameter_with_state": lambda _, tensor, grad, hooks, state: Annotated(
        "torch.nn.Parameter", tensor, state
    ),
    "_rebuild_from_type_v2": _subclass,
}
