"""Registration, and the ways in which agents learn of each other."""

import numpy as np
import pytest

from nixl import _bindings as bindings
from nixl_support import Side, acquainted, raises
from support import KIB, at, eventually, free_port, payload


def read(near, array):
    near.run(
        near.agent.initialize_xfer("READ", near.ranges((0, array.size)), near.descs((at(array), array.size)), "far")
    )
    assert np.array_equal(near.memory[: array.size], array)


def test_adding_and_removing_an_agent():
    near, far = Side("near", 1), Side("far", 2)
    assert not near.agent.check_remote_metadata("far")
    assert near.agent.add_remote_agent(far.agent.get_agent_metadata()) == b"far"
    assert near.agent.check_remote_metadata(b"far")
    near.agent.make_connection("far")
    handle = near.agent.initialize_xfer("READ", near.ranges((0, 8)), far.ranges((0, 8)), "far")

    near.agent.remove_remote_agent(b"far")
    near.agent.remove_remote_agent("far")
    assert not near.agent.check_remote_metadata("far")
    for call in lambda: near.agent.transfer(handle), lambda: near.agent.send_notif("far", b"x"):
        with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
            call()
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        near.agent.make_connection("far")

    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    read(near, far.memory)


def test_grown_metadata_is_merged():
    near, far = acquainted()
    earlier, extra = far.agent.get_agent_metadata(), payload(3, KIB)
    registered = far.register(extra)
    assert not near.agent.check_remote_metadata("far", registered.trim())
    for metadata in far.agent.get_agent_metadata(), earlier:
        near.agent.add_remote_agent(metadata)
        read(near, extra)
        read(near, far.memory)


def test_partial_metadata_shows_just_its_regions():
    near, far, extra = Side("near", 1), Side("far", 2), payload(3, KIB)
    registered = far.register(extra)
    near.agent.add_remote_agent(far.agent.get_partial_agent_metadata(registered, inc_conn_info=True))
    assert near.agent.check_remote_metadata("far", registered.trim())
    assert not near.agent.check_remote_metadata("far", far.ranges((0, 8)))
    near.agent.add_remote_agent(far.agent.get_partial_agent_metadata(far.registered))
    read(near, extra)
    read(near, far.memory)
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        far.agent.get_partial_agent_metadata(far.agent.get_reg_descs([(4096, 8, 0, "")], "DRAM"))


def test_bad_metadata():
    near, far = Side("near", 1), Side("far", 2)
    for metadata in b"", b"junk", far.agent.get_agent_metadata()[:40]:
        with raises(bindings.nixlMismatchError, "MISMATCH"):
            near.agent.add_remote_agent(metadata)
    with raises(bindings.nixlInvalidParamError, "INVALID_PARAM"):
        near.agent.add_remote_agent(near.agent.get_agent_metadata())


@pytest.mark.ours
def test_metadata_cut_anywhere_is_refused(caplog):
    near, far = Side("near", 1), Side("far", 2)
    whole = far.agent.get_agent_metadata()
    for metadata in [whole + b"x", *(whole[:cut] for cut in range(len(whole)))]:
        with raises(bindings.nixlMismatchError, "MISMATCH"):
            near.agent.add_remote_agent(metadata)
    assert "truncated" in caplog.text
    assert not near.agent.check_remote_metadata("far")


def test_deregistered_memory_is_unknown():
    near, far = acquainted()
    near.agent.deregister_memory(near.registered)
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        near.agent.initialize_xfer("READ", near.ranges((0, 8)), far.ranges((0, 8)), "far")
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        near.agent.deregister_memory(near.registered)


def test_memory_registered_twice_outlives_one_deregistration():
    near, far = acquainted()
    near.agent.deregister_memory(near.register(near.memory))
    read(near, far.memory)


@pytest.mark.ours
@pytest.mark.parametrize("partial", [False, True])
def test_a_reused_address_means_its_newest_region(partial):
    near, far, pool = Side("near", 1), Side("far", 2), payload(3, 4 * KIB)
    for start, end in (0, 4 * KIB), (KIB, 2 * KIB), (0, 3 * KIB), (KIB, 2 * KIB):
        registered = far.register(pool[start:end])
        whole, part = far.agent.get_agent_metadata(), far.agent.get_partial_agent_metadata(registered)
        near.agent.add_remote_agent(part if partial else whole)
        read(near, pool[KIB : 2 * KIB])
        far.agent.deregister_memory(registered)


@pytest.fixture
def listening():
    sides = []
    for seed, name in enumerate(["near", "far"]):
        port = free_port()
        sides.append(Side(name, seed + 1, enable_listen_thread=True, listen_port=port))
        sides[-1].port = port
    return sides


def test_metadata_is_fetched_from_a_listener(listening):
    near, far = listening
    near.agent.fetch_remote_metadata("far", "127.0.0.1", far.port)
    eventually(lambda: near.agent.check_remote_metadata("far"))
    read(near, far.memory)


def test_metadata_is_sent_to_a_listener_and_withdrawn(listening):
    near, far = listening
    far.agent.send_local_metadata("127.0.0.1", near.port)
    eventually(lambda: near.agent.check_remote_metadata("far"))
    read(near, far.memory)

    extra = payload(3, KIB)
    registered = far.register(extra)
    far.agent.send_partial_agent_metadata(registered, ip_addr="127.0.0.1", port=near.port)
    eventually(lambda: near.agent.check_remote_metadata("far", registered.trim()))
    read(near, extra)

    far.agent.invalidate_local_metadata("127.0.0.1", near.port)
    eventually(lambda: not near.agent.check_remote_metadata("far"))
    assert near.agent.get_new_notifs() == {}


def test_an_absent_listener_raises_nothing(listening):
    near, _ = listening
    near.agent.send_local_metadata("127.0.0.1", free_port())
    near.agent.fetch_remote_metadata("nobody", "127.0.0.1", free_port())
    assert not near.agent.check_remote_metadata("nobody")


def test_there_is_no_metadata_server():
    agent = Side("near", 1).agent
    for call in agent.send_local_metadata, agent.invalidate_local_metadata, lambda: agent.fetch_remote_metadata("far"):
        with raises(bindings.nixlInvalidParamError, "INVALID_PARAM"):
            call()
