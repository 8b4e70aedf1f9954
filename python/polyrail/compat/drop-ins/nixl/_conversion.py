"""Descriptor lists from the tuples, arrays and tensors that callers pass."""

import sys
import weakref
from typing import Any, TypeVar

from nixl._descriptors import is_array, nixl_mem_t, nixlRegDList, nixlXferDList
from nixl._errors import log, nixlInvalidParamError, nixlNotSupportedError
from polyrail import _holds

List = TypeVar("List", nixlRegDList, nixlXferDList)

MEMORY_TYPES = {
    "DRAM": nixl_mem_t.DRAM_SEG,
    "cpu": nixl_mem_t.DRAM_SEG,
    "VRAM": nixl_mem_t.VRAM_SEG,
    "cuda": nixl_mem_t.VRAM_SEG,
    "BLOCK": nixl_mem_t.BLK_SEG,
    "OBJ": nixl_mem_t.OBJ_SEG,
    "FILE": nixl_mem_t.FILE_SEG,
}


class _Unusable(Exception):
    pass


def convert(kind: type[List], descs: Any, mem_type: str | None) -> List | None:
    """As in NIXL, input of the wrong form is logged and gives None."""
    try:
        return _convert(kind, descs, mem_type)
    except _Unusable as cause:
        log.error("cannot make a %s: %s", kind.__name__, cause)
        return None


def usable_list(kind: type[List], descs: object) -> List:
    """`descs`, if it is a list of this kind, and of memory that Polyrail can reach."""
    if not isinstance(descs, kind):
        log.error("expected a %s, not %s", kind.__name__, type(descs).__name__)
        raise TypeError(f"expected a {kind.__name__}, not {type(descs).__name__}")
    require_usable(descs.getType())
    return descs


def require_usable(memory_type: nixl_mem_t) -> None:
    if memory_type in (nixl_mem_t.BLK_SEG, nixl_mem_t.OBJ_SEG):
        raise nixlNotSupportedError.because(f"Polyrail moves DRAM, VRAM and FILE memory, not {memory_type.name}")


def _convert(kind: type[List], descs: Any, mem_type: str | None) -> List:
    if isinstance(descs, kind):
        return descs
    if isinstance(descs, nixlRegDList | nixlXferDList):
        raise _Unusable(f"got a {type(descs).__name__}")
    note: tuple[str, ...] = ("",) if kind is nixlRegDList else ()
    tensors = []
    if _is_tensor(descs):
        descs = [descs]
    if is_array(descs):
        if descs.ndim != 2 or descs.shape[1] != 3:
            raise _Unusable(f"an array of descriptors must be N x 3, not {descs.shape}")
    elif _is_tensor(descs[0]):
        mem_type = "DRAM" if descs[0].device.type == "cpu" else "VRAM"
        tensors = descs
        descs = [_triple(tensor, descs[0].device) + note for tensor in descs]
    elif not isinstance(descs[0], tuple) or len(descs[0]) != 3 + len(note):
        raise _Unusable(f"expected tensors, or tuples of {3 + len(note)} items")
    if mem_type is None:
        raise _Unusable("only tensors can do without a mem_type")
    converted = kind(MEMORY_TYPES[mem_type], descs)
    if isinstance(converted, nixlRegDList):
        converted._storages = [(weakref.ref(it.untyped_storage()), it.data_ptr(), it.nbytes) for it in tensors]
    return converted


def hold_tensors(descs: nixlRegDList) -> list[tuple[int, int, object]]:
    """For each tensor that the list was made from and still names: its range, and what keeps it in place."""
    ranges = set(zip(*descs._ranges(), strict=True))
    holds: list[tuple[int, int, object]] = []
    for reference, address, length in descs._storages:
        if length == 0 or (address, length) not in ranges:
            continue
        storage = reference()
        if storage is None or not 0 <= address - storage.data_ptr() <= storage.nbytes() - length:
            raise nixlInvalidParamError.because(f"the tensor at {address:#x} was moved or freed after get_reg_descs")
        holds.append((address, length, _holds.StorageHold(storage)))
    return holds


def _is_tensor(value: object) -> bool:
    # Nothing can be a tensor unless torch has been imported.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _triple(tensor: Any, device: Any) -> tuple[int, int, int]:
    if tensor.device != device:
        raise _Unusable(f"the tensors are on both {device} and {tensor.device}")
    if not tensor.is_contiguous():
        raise _Unusable("a tensor is not contiguous")
    return tensor.data_ptr(), tensor.nbytes, device.index or 0
