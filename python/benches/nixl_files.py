"""Memory to a file and back through NIXL's POSIX back end, in GB/s. Run it as it is for NIXL, and under
`polyrail compat run --` for Polyrail. The file is in TMPDIR, and stays in the page cache."""

import os
import statistics
import tempfile
import time
from typing import Any

import numpy as np

from nixl import nixl_agent, nixl_agent_config

POOL, BATCH, ROUNDS = 256 << 20, 8 << 20, 5


def rate(agent: nixl_agent, operation: str, batches: list[tuple[Any, Any]]) -> float:
    """Each batch is described, posted, polled and released, as a cache does for each request."""
    started = time.perf_counter()
    for memory, file in batches:
        handle = agent.initialize_xfer(operation, memory, file, agent.name)
        state = agent.transfer(handle)
        while state != "DONE":
            state = agent.check_xfer_state(handle)
        agent.release_xfer_handle(handle)
    return POOL / (time.perf_counter() - started) / 1e9


def measure(agent: nixl_agent, size: int) -> list[float]:
    pattern = np.arange(POOL // 8, dtype=np.uint64)
    memory, slots = pattern.copy(), np.arange(POOL // size)
    with tempfile.TemporaryFile() as file:
        ends = [("DRAM", memory.ctypes.data, 0, 40_503), ("FILE", 0, file.fileno(), 27_145)]
        registered, sides = [], []
        for kind, base, device, leap in ends:
            registered.append(agent.register_memory([(base, POOL, device, "")], kind))
            rows = np.array([(base + slot * size, size, device) for slot in slots * leap % len(slots)])
            sides.append([agent.get_xfer_descs(part, kind) for part in np.split(rows, POOL // BATCH)])
        batches, rounds = list(zip(*sides, strict=True)), []
        for _ in range(1 + ROUNDS):
            written = rate(agent, "WRITE", batches)
            memory[:] = 0
            rounds.append((written, rate(agent, "READ", batches)))
            assert np.array_equal(memory, pattern)
        for descs in registered:
            agent.deregister_memory(descs)
    return [statistics.median(figures) for figures in zip(*rounds[1:], strict=True)]


if __name__ == "__main__":
    agent = nixl_agent("bench", nixl_agent_config(backends=["POSIX"]))
    for name, size in ("4 KiB", 4 << 10), ("1 MiB", 1 << 20):
        print("{}: write {:.2f}, read {:.2f}".format(name, *measure(agent, size)), flush=True)
    # The original NIXL crashes in a destructor at exit.
    os._exit(0)
