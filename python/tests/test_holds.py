"""Registered memory stays where it is, whatever its objects are asked to do."""

import gc
import mmap
import pickle
import weakref

import numpy as np
import pytest

import polyrail
from nixl import _bindings as bindings
from nixl._api import nixl_agent
from support import MIB, payload, run_python


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="opt-in: install torch")


@pytest.fixture(params=["engine", "store", "mount"])
def register(request, far):
    """Registers memory in one of the lasting ways, and gives the call that ends the registration."""
    with polyrail.Store(lend=0) as store:

        def in_store(memory):
            store.register(memory)
            return lambda: store.deregister(memory)

        yield {
            "engine": lambda memory: far.register(memory).close,
            "store": in_store,
            "mount": lambda memory: store.mount(memory).unmount,
        }[request.param]


@pytest.mark.parametrize("view", [lambda values: values, lambda values: values[8:], memoryview])
def test_an_array_cannot_be_resized(register, view):
    values = np.zeros(MIB, np.uint8)
    end = register(view(values))
    with pytest.raises(ValueError, match="cannot resize"):
        values.resize(64 * MIB, refcheck=False)
    end()
    values.resize(2 * MIB, refcheck=False)
    assert len(values) == 2 * MIB


def test_the_buffer_under_an_array_cannot_be_closed_or_grown(register):
    mapping = mmap.mmap(-1, MIB)
    growing = bytearray(MIB)
    ends = [register(np.ndarray(MIB, np.uint8, buffer)) for buffer in (mapping, growing)]
    for move in mapping.close, lambda: mapping.resize(64 * MIB), lambda: growing.extend(bytes(MIB)):
        with pytest.raises(BufferError):
            move()
    for end in ends:
        end()
    mapping.close()


MOVES = {
    "share_memory_": lambda torch, tensor: tensor.share_memory_(),
    "through a view": lambda torch, tensor: tensor[1:].share_memory_(),
    "queue": lambda torch, tensor: torch.multiprocessing.reductions.reduce_storage(tensor.untyped_storage()),
    "resize_": lambda torch, tensor: tensor.detach().resize_(4 * MIB),
    "out": lambda torch, tensor: torch.ones(4 * MIB, out=tensor[:0]),
    "free": lambda torch, tensor: tensor.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
@pytest.mark.parametrize("view", [lambda tensor: tensor, lambda tensor: tensor.numpy()[8:]], ids=["tensor", "array"])
def test_a_storage_cannot_move(torch, register, move, view):
    tensor = torch.full((MIB,), 3.0)
    address = tensor.data_ptr()
    end = register(view(tensor))
    with pytest.raises(RuntimeError, match=r"registered with Polyrail|not resizable"):
        move(torch, tensor)
    assert tensor.data_ptr() == address
    end()
    assert tensor.share_memory_().is_shared() and (tensor == 3).all()


def test_a_storage_is_free_again_when_its_last_region_closes(torch, far):
    tensor = torch.arange(8.0)
    first = far.register(tensor[:4])
    second = far.register(tensor[4:])
    first.close()
    with pytest.raises(RuntimeError, match="registered with Polyrail"):
        tensor.share_memory_()
    second.close()
    assert tensor.resize_(MIB)[:8].tolist() == list(range(8))


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_shared_tensor_can_be_shared_again_only_in_the_same_way(torch, strategy):
    code = f"""
        import polyrail, pytest, torch
        [other] = torch.multiprocessing.get_all_sharing_strategies() - {{{strategy!r}}}
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        tensor = torch.ones(MIB).share_memory_()
        address = tensor.data_ptr()
        engine = polyrail.Engine("127.0.0.1")
        engine.register(tensor)
        assert tensor.share_memory_().is_shared()
        torch.multiprocessing.set_sharing_strategy(other)
        pytest.raises(RuntimeError, tensor.share_memory_)
        pytest.raises(RuntimeError, tensor.detach().resize_, 4 * MIB)
        print(tensor.data_ptr() == address)
        mount = polyrail.Store(lend=0).mount(torch.ones(MIB))
    """
    result = run_python(code)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


@pytest.mark.parametrize("replace", [lambda old, new: old.set_(new), lambda old, new: setattr(old, "data", new)])
def test_a_region_keeps_the_storage_that_its_tensor_gives_up(torch, near, far, peer, replace):
    tensor = torch.from_numpy(payload(1)).clone()
    storage = weakref.ref(tensor.untyped_storage())
    region = far.register(tensor)
    replace(tensor, torch.zeros_like(tensor))
    gc.collect()
    copy = np.zeros(MIB, np.uint8)
    peer.read(near.register(copy), region.descriptor).wait()
    assert storage() is not None and np.array_equal(copy, payload(1))
    region.close()
    assert storage() is None


def test_nixl_holds_the_tensors_that_it_registers(torch):
    agent = nixl_agent("agent")
    tensor = torch.zeros(MIB)
    descs = agent.register_memory(agent.get_reg_descs([tensor[:8], tensor[8:]]))
    assert pickle.loads(pickle.dumps(descs)) == descs
    with pytest.raises(RuntimeError, match="registered with Polyrail"):
        tensor.share_memory_()
    agent.deregister_memory(descs)
    tensor.share_memory_()
    with pytest.raises(bindings.nixlInvalidParamError, match="moved or freed"):
        agent.register_memory(descs)
