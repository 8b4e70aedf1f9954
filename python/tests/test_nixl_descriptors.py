"""Descriptor lists, back ends and the shape of the package."""

import importlib
import pickle

import numpy as np
import pytest

from nixl import _bindings as bindings
from nixl import _utils
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t, nixlBind
from nixl_support import raises
from support import at, payload

TRIPLES = [(4096, 16, 0), (8192, 32, 1)]
REGIONS = [(4096, 16, 0, b"first"), (8192, 32, 1, b"")]


@pytest.fixture(scope="module")
def agent():
    return nixl_agent("agent")


def items(descs):
    return [descs[index] for index in range(descs.descCount())]


@pytest.mark.parametrize("given", [TRIPLES, np.array(TRIPLES, np.uint64), np.array(TRIPLES, np.int64)])
def test_transfer_descriptors_come_from_tuples_or_arrays(agent, given):
    descs = agent.get_xfer_descs(given, "DRAM")
    assert isinstance(descs, bindings.nixlXferDList)
    assert items(descs) == TRIPLES
    assert agent.get_xfer_descs(descs) is descs


def test_registration_descriptors_carry_a_note(agent):
    descs = agent.get_reg_descs([(4096, 16, 0, "first"), (8192, 32, 1, b"")], "DRAM")
    assert items(descs) == REGIONS
    assert descs.trim() == agent.get_xfer_descs(TRIPLES, "DRAM")
    assert agent.get_reg_descs(descs) is descs
    assert items(agent.get_reg_descs(np.array(TRIPLES), "DRAM")) == [(*triple, b"") for triple in TRIPLES]


@pytest.mark.parametrize(("name", "kind"), [("DRAM", "DRAM"), ("cpu", "DRAM"), ("VRAM", "VRAM"), ("cuda", "VRAM")])
def test_memory_types(agent, name, kind):
    assert agent.get_xfer_descs(TRIPLES, name).getType() == getattr(nixlBind, f"{kind}_SEG")


@pytest.mark.parametrize(("kind", "rows"), [(bindings.nixlXferDList, TRIPLES), (bindings.nixlRegDList, REGIONS)])
def test_lists_can_be_edited(kind, rows):
    descs = kind(bindings.DRAM_SEG)
    assert descs.isEmpty()
    descs.addDesc(rows[0])
    descs.append(rows[1])
    assert descs == kind(bindings.DRAM_SEG, rows)
    assert descs != kind(bindings.VRAM_SEG, rows)
    assert descs.index(rows[1]) == 1
    descs.remDesc(0)
    assert items(descs) == rows[1:]
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        descs.index(rows[0])
    with pytest.raises(IndexError):
        descs.remDesc(1)
    descs[0] = rows[0]
    assert items(descs) == rows[:1]
    descs.clear()
    assert descs.descCount() == 0
    assert kind(bindings.DRAM_SEG, 3).descCount() == 3


def test_input_of_the_wrong_form_gives_none(agent):
    assert agent.get_xfer_descs(TRIPLES) is None
    assert agent.get_xfer_descs(REGIONS, "DRAM") is None
    assert agent.get_reg_descs(TRIPLES, "DRAM") is None
    assert agent.get_xfer_descs(np.ones((2, 4), np.uint64), "DRAM") is None
    assert agent.get_xfer_descs(agent.get_reg_descs(REGIONS, "DRAM")) is None
    with pytest.raises(TypeError):
        agent.register_memory(TRIPLES, "DRAM")


@pytest.mark.parametrize("rows", [np.ones((4, 3), np.uint64)[::2], np.ones((2, 3), np.int32), np.ones((2, 3))])
def test_arrays_must_be_contiguous_64_bit_integers(agent, rows):
    with pytest.raises(ValueError, match=r"contiguous|uint64"):
        agent.get_xfer_descs(rows, "DRAM")


def test_serialized_descriptors_come_back_equal(agent):
    for descs in agent.get_xfer_descs(TRIPLES, "VRAM"), agent.get_reg_descs(REGIONS, "DRAM"):
        assert agent.deserialize_descs(agent.get_serialized_descs(descs)) == descs


@pytest.mark.ours
def test_damaged_descriptors_are_refused_and_nothing_is_unpickled(agent, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    whole = agent.get_serialized_descs(agent.get_reg_descs(REGIONS, "DRAM"))
    damaged = [whole[:cut] for cut in range(len(whole))]
    for data in [*damaged, whole + b"x", whole[:18] + b"\xff" * 8, payload(1, 99).tobytes(), pickle.dumps(Trap())]:
        with raises(bindings.nixlMismatchError, "MISMATCH"):
            agent.deserialize_descs(data)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.ours
@pytest.mark.parametrize("rows", [[(1, 2, 0), (1, 2)], [(1, 2, 0), (-1, 2, 0)], [(1 << 64, 2, 0)]])
def test_a_bad_tuple_is_named(agent, rows, caplog):
    with pytest.raises(ValueError, match=r"descriptor 1|not a valid address") as raised:
        agent.get_xfer_descs(rows, "DRAM")
    assert str(raised.value) in caplog.text


def test_back_ends():
    config = nixl_agent_config(backends=[], num_threads=2, sync_mode=nixl_thread_sync_t.NIXL_THREAD_SYNC_RW)
    config.sync_mode = nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
    agent = nixl_agent("agent", config)
    assert agent.name == "agent"
    assert {"UCX", "LIBFABRIC"} <= set(agent.get_plugin_list())
    assert "DRAM_SEG" in agent.get_plugin_mem_types("UCX")
    assert isinstance(agent.get_plugin_params("UCX"), dict)
    assert agent.get_backend_mem_types("UCX") == []
    agent.create_backend("UCX", {"num_threads": "1"})
    assert list(agent.backends) == ["UCX"]
    assert "DRAM_SEG" in agent.get_backend_mem_types("UCX")
    assert agent.get_backend_params("UCX") == {"num_threads": "1"}
    with raises(bindings.nixlInvalidParamError, "INVALID_PARAM"):
        agent.create_backend("UCX")
    with raises(bindings.nixlNotFoundError, "NOT_FOUND"):
        agent.create_backend("NO_SUCH_PLUGIN")
    with pytest.raises(KeyError):
        agent.register_memory(REGIONS, "DRAM", backends=["LIBFABRIC"])


def test_bad_configuration():
    with pytest.raises(ValueError, match="name"):
        nixl_agent("")
    with pytest.raises(TypeError, match="sync_mode"):
        nixl_agent_config(sync_mode="RW")


def test_query_memory_is_for_storage(agent):
    with raises(bindings.nixlNotSupportedError, "NOT_SUPPORTED"):
        agent.query_memory(REGIONS, "UCX", "DRAM")


@pytest.mark.ours
@pytest.mark.parametrize("memory_type", ["OBJ", "BLOCK"])
def test_other_memory_is_refused(agent, memory_type):
    memory = payload(1)
    with raises(bindings.nixlNotSupportedError, "NOT_SUPPORTED.*DRAM, VRAM and FILE"):
        agent.register_memory([(at(memory), 16, 0, "")], memory_type)


@pytest.mark.ours
@pytest.mark.parametrize("package", ["nixl_cu12", "nixl_cu13", "nixl_rocm"])
def test_other_names_of_the_package(package):
    assert importlib.import_module(f"{package}._api").nixl_agent is nixl_agent
    assert importlib.import_module(f"{package}._bindings") is bindings


def test_raw_memory_helpers():
    address, expected = _utils.malloc_passthru(64), np.full(64, 0xBA, np.uint8)
    _utils.ba_buf(address, 64)
    _utils.verify_transfer(address, at(expected), 64)
    assert bytes((np.ctypeslib.as_ctypes_type(np.uint8) * 64).from_address(address)) == expected.tobytes()
    _utils.free_passthru(address)


def test_torch_tensors_describe_themselves(agent):
    torch = pytest.importorskip("torch", reason="opt-in: install torch")
    first, second = torch.zeros(4, 8, dtype=torch.bfloat16), torch.zeros(3)
    triples = [(first.data_ptr(), 64, 0), (second.data_ptr(), 12, 0)]
    assert agent.get_xfer_descs(first) == agent.get_xfer_descs(triples[:1], "DRAM")
    registered = agent.register_memory([first, second])
    assert registered.trim() == agent.get_xfer_descs([first, second]) == agent.get_xfer_descs(triples, "DRAM")
    agent.deregister_memory(registered)
    assert agent.get_reg_descs(first[:, :2]) is None
