"""Descriptor lists, and their serialized form."""

import struct
import sys
import weakref
from abc import abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, Generic, TypeVar

from nixl._errors import log, nixlMismatchError, nixlNotFoundError
from polyrail import InvalidError, _native

Descriptor = TypeVar("Descriptor", bound=tuple[Any, ...])


class nixl_mem_t(IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


def is_array(value: object) -> bool:
    # Nothing can be an array unless NumPy has been imported.
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def bad_value(cause: object) -> ValueError:
    log.error("%s", cause)
    return ValueError(cause)


def check_rows(rows: Any, columns: int) -> None:
    if rows.ndim != 2 or rows.shape[1] != columns or rows.dtype not in ("uint64", "int64"):
        raise bad_value(f"descriptors must be N x {columns} of uint64 or int64, not {rows.shape} of {rows.dtype}")
    if not rows.flags.c_contiguous:
        raise bad_value("an array of descriptors must be C-contiguous")


def _pack(triples: Any) -> "array[int]":
    if is_array(triples):
        check_rows(triples, 3)
        return array("Q", triples.tobytes())
    try:
        return array("Q", _native.flatten_triples(triples))
    except InvalidError as error:
        raise bad_value(str(error)) from None


class _DescriptorList(Generic[Descriptor]):
    def __init__(self, type: nixl_mem_t, triples: "array[int]") -> None:
        self._type = nixl_mem_t(type)
        # (address, length, device) end to end, which Rust reads in one piece.
        self._triples = triples

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._triples) // 3

    def isEmpty(self) -> bool:
        return not self._triples

    @abstractmethod
    def __getitem__(self, index: int) -> Descriptor: ...

    @abstractmethod
    def addDesc(self, descriptor: Descriptor) -> None: ...

    def append(self, descriptor: Descriptor) -> None:
        self.addDesc(descriptor)

    def __iter__(self) -> Iterator[Descriptor]:
        return map(self.__getitem__, range(self.descCount()))

    def index(self, descriptor: Descriptor) -> int:
        for index, other in enumerate(self):
            if other[:3] == descriptor[:3]:
                return index
        raise nixlNotFoundError.because(f"{descriptor!r} is not in the list")

    def remDesc(self, index: int) -> None:
        del self._triples[self._place(index)]

    def clear(self) -> None:
        del self._triples[:]

    def print(self) -> None:
        print(f"{type(self).__name__} of {self._type.name}", *self, sep="\n")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.__getstate__() == self.__getstate__()

    def __getstate__(self) -> dict[str, object]:
        """What is compared and pickled, which leaves out the tensors that the list was made from."""
        return {name: value for name, value in vars(self).items() if name != "_storages"}

    def _place(self, index: int) -> slice:
        if not 0 <= index < self.descCount():
            raise IndexError(f"index {index} is outside a list of {self.descCount()} descriptors")
        return slice(3 * index, 3 * index + 3)


class nixlXferDList(_DescriptorList[tuple[int, int, int]]):
    """(address, length, device) ranges to transfer."""

    def __init__(self, type: nixl_mem_t, descs: Any = (), *, init_size: int = 0) -> None:
        size = descs if isinstance(descs, int) else init_size
        super().__init__(type, array("Q", bytes(24 * size)) if size or isinstance(descs, int) else _pack(descs))

    def __getitem__(self, index: int) -> tuple[int, int, int]:
        address, length, device = self._triples[self._place(index)]
        return address, length, device

    def __setitem__(self, index: int, descriptor: tuple[int, int, int]) -> None:
        self._triples[self._place(index)] = _pack([descriptor])

    def addDesc(self, descriptor: tuple[int, int, int]) -> None:
        self._triples += _pack([descriptor])


class nixlRegDList(_DescriptorList[tuple[int, int, int, Any]]):
    """(address, length, device, note) regions to register."""

    # For each tensor that the list was made from: its storage, and its address and length at that time.
    _storages: Sequence[tuple["weakref.ref[Any]", int, int]] = ()

    def __init__(self, type: nixl_mem_t, descs: Any = (), *, init_size: int = 0) -> None:
        given = isinstance(descs, list | tuple) and not init_size
        triples = nixlXferDList(type, [desc[:3] for desc in descs] if given else descs, init_size=init_size)._triples
        super().__init__(type, triples)
        self._notes = [_note(desc) for desc in descs] if given else [b""] * self.descCount()

    def __getitem__(self, index: int) -> tuple[int, int, int, bytes]:
        address, length, device = self._triples[self._place(index)]
        return address, length, device, self._notes[index]

    def __setitem__(self, index: int, descriptor: tuple[int, int, int, Any]) -> None:
        self._triples[self._place(index)], self._notes[index] = _pack([descriptor[:3]]), _note(descriptor)

    def addDesc(self, descriptor: tuple[int, int, int, Any]) -> None:
        triple, note = _pack([descriptor[:3]]), _note(descriptor)
        self._triples += triple
        self._notes.append(note)

    def remDesc(self, index: int) -> None:
        super().remDesc(index)
        del self._notes[index]

    def clear(self) -> None:
        super().clear()
        self._notes.clear()

    def trim(self) -> nixlXferDList:
        trimmed = nixlXferDList(self._type)
        trimmed._triples += self._triples
        return trimmed

    def _ranges(self) -> tuple["array[int]", "array[int]"]:
        return self._triples[0::3], self._triples[1::3]


def _note(descriptor: tuple[Any, ...]) -> bytes:
    if len(descriptor) != 4 or not isinstance(descriptor[3], str | bytes):
        raise bad_value(f"{descriptor!r} is not a tuple of address, length, device and text")
    note = descriptor[3]
    return note.encode() if isinstance(note, str) else note


# Then come the triples and, for a registration list, the notes' lengths and the notes. All little-endian.
_MAGIC = b"polyrail-descs-1"
_HEADER = struct.Struct("<16s?BQ")


def serialize(descs: nixlXferDList | nixlRegDList) -> bytes:
    if not isinstance(descs, _DescriptorList):
        raise TypeError(f"expected a descriptor list, not {type(descs).__name__}")
    notes = descs._notes if isinstance(descs, nixlRegDList) else []
    numbers = descs._triples + array("Q", map(len, notes))
    if sys.byteorder == "big":
        numbers.byteswap()
    header = _HEADER.pack(_MAGIC, isinstance(descs, nixlRegDList), descs.getType(), descs.descCount())
    return b"".join([header, numbers.tobytes(), *notes])


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList:
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise nixlMismatchError.because("these are not Polyrail's descriptors: both ends must run Polyrail")
    _, has_notes, memory_type, count = _HEADER.unpack_from(data)
    end = _HEADER.size + 8 * count * (3 + has_notes)
    numbers = array("Q", bytes(data[_HEADER.size : end]) if end <= len(data) else b"")
    if sys.byteorder == "big":
        numbers.byteswap()
    note_lengths = numbers[3 * count :]
    if end + sum(note_lengths) != len(data) or memory_type >= len(nixl_mem_t):
        raise nixlMismatchError.because("the serialized descriptors are truncated or damaged")
    descs = (nixlRegDList if has_notes else nixlXferDList)(memory_type)
    descs._triples = numbers[: 3 * count]
    if isinstance(descs, nixlRegDList):
        for length in note_lengths:
            descs._notes.append(bytes(data[end : end + length]))
            end += length
    return descs
