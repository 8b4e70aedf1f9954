"""`FILE` memory. A descriptor is (offset, length, device), and its device is a file descriptor or stands for a path."""

import os
from contextlib import ExitStack

from nixl._descriptors import nixlRegDList
from nixl._errors import nixlBackendError
from polyrail import _native

_ACCESS = {b"ro": os.O_RDONLY, b"rw": os.O_RDWR}
_OPTIONS = {b"create": os.O_CREAT, b"direct": os.O_DIRECT, b"noatime": os.O_NOATIME, b"sync": os.O_SYNC}


def register(files: _native.FileMap, descs: nixlRegDList) -> None:
    """A note such as `rw,create:/some/path` has the file opened here, and makes its device only a name."""
    opened: dict[int, int] = {}
    with ExitStack() as cleanup:
        for _, _, device, note in descs:
            if (named := _path_and_flags(note)) is None:
                continue
            if device in opened or device in files:
                raise nixlBackendError.because(f"each path needs a device number of its own, and {device} is taken")
            try:
                opened[device] = os.open(*named, 0o644)
            except (OSError, ValueError) as error:
                raise nixlBackendError.because(f"cannot open the file: {error}") from error
            cleanup.callback(os.close, opened[device])
        files.register(descs._triples, opened)


def query(descs: nixlRegDList) -> list[dict[str, str] | None]:
    """What is known of the file that each note names."""
    return list(map(_describe, descs._notes))


def _path_and_flags(note: bytes) -> tuple[bytes, int] | None:
    modes, _, path = note.partition(b":")
    access, *options = modes.split(b",")
    if not path or access not in _ACCESS or not set(options) <= _OPTIONS.keys():
        return None
    return path, _ACCESS[access] + sum(_OPTIONS[option] for option in set(options))


def _describe(path: bytes) -> dict[str, str] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return {"size": str(status.st_size), "mode": str(status.st_mode), "mtime": str(int(status.st_mtime))}
