"""What the NIXL drop-in promises when peers pause, die and restart, and when callers give up."""

import gc
import mmap
import os
import random
import time

import numpy as np
import pytest

from nixl import _bindings as bindings
from nixl_support import Side, acquainted, raises
from support import KIB, MIB, at, eventually, payload

FAR = "from nixl_support import Side; far = Side('far', 2)"


def meet(near, child):
    near.agent.add_remote_agent(child("far.agent.get_agent_metadata()"))
    remote = near.descs((child("at(far.memory)"), MIB))
    near.run(near.agent.initialize_xfer("READ", near.ranges((0, MIB)), remote, "far"))
    assert np.array_equal(near.memory, payload(2))
    return remote


@pytest.fixture
def tcp(monkeypatch):
    """On one host a read needs nothing of its peer, so a pause would not hold it up."""
    monkeypatch.setenv("POLYRAIL_TRANSPORTS", "tcp")


@pytest.mark.parametrize("give_up", ["release", "drop"])
def test_nothing_lands_after_a_pending_read_is_given_up(tcp, spawn, give_up):
    near, child = Side("near", 1), spawn(FAR)
    remote = meet(near, child)
    child.pause()
    handle = near.agent.initialize_xfer("READ", near.ranges((0, MIB)), remote, "far")
    near.agent.transfer(handle)
    assert near.agent.check_xfer_state(handle) == "PROC"
    with raises(bindings.nixlRepostActiveError, "REPOST_ACTIVE"):
        near.agent.transfer(handle)
    if give_up == "release":
        near.agent.release_xfer_handle(handle)
    else:
        del handle
    near.memory[:] = 0
    child.resume()

    near.agent.make_connection("far")
    time.sleep(0.2)
    assert not near.memory.any()
    meet(near, child)


def test_a_write_of_unknown_outcome_is_not_a_disconnect(tcp, spawn, monkeypatch, caplog):
    monkeypatch.setenv("POLYRAIL_TIMEOUT", "1")
    near, child = Side("near", 1), spawn(FAR)
    handle = near.agent.initialize_xfer("WRITE", near.ranges((0, MIB)), meet(near, child), "far")
    child.pause()
    near.agent.transfer(handle)
    for _ in range(2):
        with pytest.raises(bindings.nixlBackendError, match="may still reach") as raised:
            near.finish(handle)
    assert "DISCONNECT" not in str(raised.value)
    assert caplog.messages == [str(raised.value)]
    child.resume()
    near.run(handle)


def test_a_dead_peer_is_a_disconnect_and_its_successor_works(transport, spawn):
    near, child = Side("near", 1), spawn(FAR)
    handle = near.agent.initialize_xfer("READ", near.ranges((0, MIB)), meet(near, child), "far")
    child.kill()
    with raises(bindings.nixlRemoteDisconnectError, "REMOTE_DISCONNECT"):
        near.run(handle)
    assert not near.agent.check_remote_metadata("far")
    meet(near, spawn(FAR))
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        near.agent.transfer(handle)


def test_an_old_handle_touches_nothing_after_registration_anew(transport):
    near, far = acquainted()
    handle = near.agent.initialize_xfer("WRITE", near.ranges((0, MIB)), far.ranges((0, MIB)), "far")
    far.agent.deregister_memory(far.registered)
    far.register(far.memory)
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        near.run(handle)
    assert np.array_equal(far.memory, payload(2))
    assert near.agent.check_remote_metadata("far")


def test_each_repost_sends_its_own_tag_after_its_data(transport):
    near, far = acquainted()
    handle = near.agent.initialize_xfer("WRITE", near.ranges((0, 4 * KIB)), far.ranges((0, 4 * KIB)), "far")
    for number in range(300):
        near.memory[: 4 * KIB] = payload(number, 4 * KIB)
        near.agent.transfer(handle, b"%d" % number)
        assert far.receive("near", 1) == [b"%d" % number]
        assert np.array_equal(far.memory[: 4 * KIB], near.memory[: 4 * KIB])
        near.finish(handle)


def test_dropped_handles_and_agents_leave_nothing_behind(transport):
    def usage():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    before = usage()
    near, far = acquainted()
    chance, kept = random.Random(1), {}
    for _ in range(2000):
        ranges = (0, chance.choice([8, 64 * KIB]))
        handle = near.agent.initialize_xfer(
            chance.choice(["READ", "WRITE"]), near.ranges(ranges), far.ranges(ranges), "far"
        )
        near.agent.transfer(handle)
        kept[chance.randrange(16)] = handle
    for handle in kept.values():
        near.finish(handle)
    del kept, handle, near.agent, far.agent
    eventually(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))


def test_scattered_pages_do_not_merge_across_regions(transport):
    near, far = acquainted()
    pages, size = 100_000, 64
    source, destination = payload(3, pages * size), np.zeros(pages * size, np.uint8)
    near.register(destination)
    for half in np.split(source, 2):
        far.register(half)
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    local = near.agent.prep_xfer_dlist("", np.array([[at(destination), size, 0, size, pages]]), "DRAM")
    halves = [[at(half), size, 0, size, pages // 2] for half in np.split(source, 2)]
    remote = near.agent.prep_xfer_dlist("far", np.array(halves), "DRAM")

    for order, ranges in (np.arange(pages), 2), (np.arange(pages)[::-1], pages):
        handle = near.run(near.agent.make_prepped_xfer("READ", local, np.arange(pages), remote, order))
        assert near.agent.get_xfer_telemetry(handle).descCount == ranges
        assert np.array_equal(destination.reshape(pages, size), source.reshape(pages, size)[order])


def test_read_only_memory_is_a_source_but_no_destination(transport):
    near, far = acquainted()
    frozen = np.frombuffer(mmap.mmap(-1, 4 * KIB, prot=mmap.PROT_READ), np.uint8)
    local = near.register(frozen).trim()
    with raises(bindings.nixlNotAllowedError, "NOT_ALLOWED"):
        near.agent.initialize_xfer("READ", local, far.ranges((0, 4 * KIB)), "far")
    near.run(near.agent.initialize_xfer("WRITE", local, far.ranges((0, 4 * KIB)), "far"))
    assert not far.memory[: 4 * KIB].any()
    near.agent.deregister_memory(near.agent.get_reg_descs([(at(frozen), 4 * KIB, 0, "")], "DRAM"))


def test_a_failed_registration_registers_nothing():
    near, extra = Side("near", 1), payload(3, KIB)
    with pytest.raises(Exception, match=r"NIXL_ERR_.*0x1000"):
        near.agent.register_memory([(at(extra), KIB, 0, ""), (4096, KIB, 0, "")], "DRAM")
    assert not near.agent.check_remote_metadata("near", near.descs((at(extra), KIB)))


def test_a_notification_sent_just_before_exit_arrives(transport, spawn):
    near, child = Side("near", 1), spawn(FAR)
    child(f"far.agent.add_remote_agent({near.agent.get_agent_metadata()!r})")
    child.process.communicate("far.agent.send_notif('near', b'last words') or sys.exit()\n")
    assert near.receive("far", 1) == [b"last words"]
