"""Awaiting transfers and notifications."""

import asyncio
import gc
import os

import numpy as np
import pytest

import polyrail
from support import KIB, MIB, payload


def test_many_transfers_are_awaited_at_once(transport, near, far, peer):
    here, there = np.zeros(MIB, np.uint8), payload(2)
    local, remote = near.register(here), far.register(there).descriptor
    counter = far.allocate(8).descriptor

    async def main():
        offsets = range(0, MIB, KIB)
        await asyncio.gather(*(peer.read(local, remote, local_offset=o, remote_offset=o, length=KIB) for o in offsets))
        return await asyncio.gather(*(peer.atomic(counter, 0, "add", 1) for _ in range(100)))

    assert sorted(asyncio.run(main())) == list(range(100))
    assert np.array_equal(here, there)


def test_the_loop_runs_while_two_tasks_await_one_transfer(near, distant):
    child, peer, remote = distant
    child.pause()
    transfer = peer.read(near.allocate(MIB), remote, timeout=10)

    async def wait():
        return await transfer

    async def main():
        asyncio.get_running_loop().call_later(0.1, child.resume)
        return await asyncio.gather(wait(), wait())

    assert asyncio.run(main()) == [None, None]


def test_cancelling_the_task_cancels_the_transfer(near, distant):
    child, peer, remote = distant
    child.pause()
    transfer = peer.read(near.allocate(MIB), remote)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(transfer, 0.1))
    assert transfer.ended()
    with pytest.raises(polyrail.CancelledError):
        asyncio.run(asyncio.wait_for(transfer, 10))


def test_an_abandoned_wait_loses_no_notification(far, peer):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(far.notification(), 0.05)
        waiting = asyncio.gather(far.notification(), far.notification())
        await asyncio.sleep(0.05)
        for message in b"one", b"two":
            await peer.notify(message)
        return sorted(notification.message for notification in await waiting)

    assert asyncio.run(main()) == [b"one", b"two"]


def test_closing_wakes_a_waiter(far):
    async def main():
        asyncio.get_running_loop().call_later(0.05, far.close)
        await far.notification()

    with pytest.raises(polyrail.ClosedError):
        asyncio.run(main())


def test_finished_loops_keep_no_descriptor(peer):
    def descriptors_after_a_loop():
        asyncio.run(asyncio.wait_for(peer.ping(), 10))
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    counts = [descriptors_after_a_loop() for _ in range(20)]
    assert counts[-1] < counts[0] + 5
