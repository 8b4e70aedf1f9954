"""The helpers for raw memory that NIXL's examples use."""

import ctypes

_libc = ctypes.CDLL(None)
_libc.malloc.argtypes, _libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
_libc.free.argtypes, _libc.free.restype = [ctypes.c_void_p], None


def malloc_passthru(size: int) -> int:
    return int(_libc.malloc(size) or 0)


def free_passthru(address: int) -> None:
    _libc.free(address)


def ba_buf(address: int, size: int) -> None:
    """Fills the memory with the byte 0xba."""
    ctypes.memset(address, 0xBA, size)


def verify_transfer(first: int, second: int, size: int) -> None:
    if ctypes.string_at(first, size) != ctypes.string_at(second, size):
        raise AssertionError(f"the {size} bytes at {first:#x} and at {second:#x} differ")
