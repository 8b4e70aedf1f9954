"""The ids by which Mooncake's callers name mounts, and memory that they allocate themselves."""

import ctypes
import mmap
import os
import uuid
from collections.abc import Iterable
from threading import Lock
from typing import NamedTuple

import polyrail
from mooncake._setup import log


class _FileRange(NamedTuple):
    file: tuple[int, int]
    start: int
    end: int


class Mounts:
    def __init__(self, store: polyrail.Store) -> None:
        self._store, self._changing = store, Lock()
        self._mounts: dict[str, tuple[polyrail.Mount, _FileRange | None]] = {}

    def allocate(self, size: int) -> str:
        return self._keep(self._store.mount(size), None)

    def lend_address(self, address: int, size: int) -> str:
        return self._keep(self._store.mount((ctypes.c_char * size).from_address(address)), None)

    def lend_file(self, path: str, size: int, offset: int) -> str:
        with open(path, "r+b") as file, self._changing:
            status = os.fstat(file.fileno())
            wanted = _FileRange((status.st_dev, status.st_ino), offset, offset + size)
            # Two mappings of a file have different addresses, so the store cannot see that they overlap.
            for _, other in list(self._mounts.values()):
                if other and other.file == wanted.file and other.start < wanted.end and wanted.start < other.end:
                    raise polyrail.InvalidError(f"that part of {path!r} is mounted already")
            return self._keep(self._store.mount(mmap.mmap(file.fileno(), size, offset=offset)), wanted)

    def unmount(self, ids: Iterable[str]) -> None:
        """Unmounts all of them, or none if one is unknown."""
        with self._changing:
            ids = list(dict.fromkeys(ids))
            if unknown := [name for name in ids if name not in self._mounts]:
                raise polyrail.InvalidError(f"these segments are not mounted: {unknown}")
            unmounted = self._store.unmount([self._mounts.pop(name)[0] for name in ids])
        if unmounted.lost:
            log.warning("%d objects found no room elsewhere, such as %r", unmounted.lost, unmounted.lost_keys[:3])

    def clear(self) -> None:
        self._mounts.clear()

    def _keep(self, mount: polyrail.Mount, file: _FileRange | None) -> str:
        name = str(uuid.uuid4())
        self._mounts[name] = mount, file
        return name


class MooncakeHostMemAllocator:
    """Page-aligned memory that stays until it is freed, even if the allocator goes."""

    def alloc(self, size: int) -> int:
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError, ValueError) as error:
            log.error("allocating %d bytes failed: %s", size, error)
            return 0
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        _allocated[address] = memory
        return address

    def free(self, address: int) -> int:
        return -1 if _allocated.pop(address, None) is None else 0


_allocated: dict[int, mmap.mmap] = {}
