"""The ids of asynchronous transfers."""

import itertools
from threading import Lock

import polyrail
from mooncake._setup import log
from polyrail import _native

PENDING, DONE, FAILED, TIMED_OUT = 0, 1, -1, -2

# An id is freed when its end is reported. For callers that never ask, the oldest gives way.
MOST_IDS = 65536


class Jobs:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._jobs: dict[int, tuple[_native.StartedTransfer, Lock]] = {}

    def add(self, job: _native.StartedTransfer) -> int:
        batch_id = next(self._ids)
        self._jobs[batch_id] = job, Lock()
        if batch_id - MOST_IDS in self._jobs:
            self.status(batch_id - MOST_IDS, wait=True)
        return batch_id

    def status(self, batch_id: int, *, wait: bool) -> int:
        if (entry := self._jobs.get(batch_id)) is None:
            log.error("no transfer has the id %r: an id is freed once its end has been reported", batch_id)
            return FAILED
        job, lock = entry
        if not lock.acquire(blocking=wait):
            return PENDING
        try:
            if wait:
                job.wait()
            elif not job.poll():
                return PENDING
            status = DONE
        except polyrail.Error as error:
            log_failure("an asynchronous transfer", error)
            status = TIMED_OUT if isinstance(error, polyrail.TimedOutError) else FAILED
        finally:
            lock.release()
        self._jobs.pop(batch_id, None)
        return status


def log_failure(what: str, error: polyrail.Error) -> int:
    log.error("%s failed: %s%s", what, error, "; the write may still reach its target" * (error.effect == "unknown"))
    return FAILED
