"""Closes the stores of a `multiprocessing` child, which may end without running `atexit`'s handlers."""

import functools
import os
import sys
import threading

from polyrail import _native


def arrange() -> None:
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        _register(os.getpid())


@functools.cache
def _register(_process: int) -> None:
    import multiprocessing.util

    multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def _at_exit() -> None:
    # The child waits for its threads only after this call, and they may still be using a store.
    if _working_threads():
        threading.Thread(target=_close_after_threads).start()
    else:
        _native.close_stores()


def _close_after_threads() -> None:
    while threads := _working_threads():
        threads[0].join()
    _native.close_stores()


def _working_threads() -> list[threading.Thread]:
    exiting = threading.main_thread(), threading.current_thread()
    return [thread for thread in threading.enumerate() if not thread.daemon and thread not in exiting]
