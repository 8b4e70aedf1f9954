"""GPU memory through each front door. A process that touched a device pointer of the stand-in would crash."""

import numpy as np
import pytest

import polyrail
from gpu_support import IS_REAL, ROCM, Exported, download, driver, last_gpu, upload
from mooncake.store import MooncakeDistributedStore
from mooncake_support import Side as MooncakeSide
from nixl import _bindings as bindings
from nixl_support import Side, raises
from support import KIB, MIB, at, payload, run_python

ZEROS = np.zeros(MIB, np.uint8)


@pytest.fixture(autouse=True, scope="module")
def _driver():
    driver()


def test_dlpack_objects_are_registered_in_place(transport, near, far, peer):
    source, target = upload(payload(1)), upload(ZEROS, last_gpu())
    ours, theirs = near.register(source.part(KIB, 4 * KIB)), far.register(target)
    assert (ours.gpu, len(ours), theirs.gpu) == (0, 4 * KIB, last_gpu())
    peer.write(ours, theirs.descriptor, remote_offset=3).wait()
    assert target.part(0, 4 * KIB + 4).holds([0, 0, 0, *payload(1)[KIB : 5 * KIB], 0])
    peer.read(near.register(out := ZEROS.copy()), theirs.descriptor).wait()
    assert target.holds(out)


def test_another_process_shares_gpu_memory(transport, near, spawn):
    code = """
        import gpu_support, polyrail
        engine, memory = polyrail.Engine("127.0.0.1"), gpu_support.upload(payload(2))
        engine.register(memory, label="memory")
    """
    child, ours = spawn(code), upload(ZEROS)
    peer = near.connect(child("engine.address"))
    peer.read(near.register(ours), peer.region("memory")).wait()
    assert ours.holds(payload(2))
    peer.write(near.register(upload(payload(3))), peer.region("memory")).wait()
    assert child("memory.holds(payload(3))")


def test_allocated_gpu_memory_is_no_buffer_and_is_copied_with_files(far, tmp_path):
    (path := tmp_path / "file").write_bytes(payload(1, KIB))
    region, batch = far.allocate("2K", gpu=0), polyrail.Batch("read")
    with path.open("rb") as file:
        batch.add(region, KIB, far.register_file(file), 0, KIB)
    far.copy(batch).wait()
    region.close()
    interface = region.__cuda_array_interface__
    assert (interface["shape"], interface["typestr"]) == ((2 * KIB,), "|u1")
    assert download(interface["data"][0], 2 * KIB).tobytes() == bytes(KIB) + path.read_bytes()
    with pytest.raises(BufferError, match="GPU memory"):
        memoryview(region)
    assert not hasattr(far.allocate(8), "__cuda_array_interface__")


def test_memory_that_is_not_where_it_claims_is_refused(far):
    memory, host = upload(ZEROS), payload(1)
    wrong = {
        "there is no GPU 99": Exported(memory.address, MIB, 99),
        "is not GPU memory": Exported(at(host), MIB),
        "neither host nor CUDA": Exported(memory.address, MIB, device_type=ROCM),
    }
    with polyrail.Store(lend="4M") as store:
        for cause, claim in wrong.items():
            for use in far.register, store.register, store.mount, lambda value: store.put("key", value):
                with pytest.raises(polyrail.InvalidError, match=cause):
                    use(claim)
    with pytest.raises(polyrail.Error, match="there is no GPU 99"):
        far.allocate(8, gpu=99)


def test_each_front_door_names_a_missing_driver():
    code = """
        import gpu_support, logging, mooncake_support, nixl, polyrail, sys
        logging.basicConfig(stream=sys.stdout)
        for use in polyrail.Engine("127.0.0.1").register, lambda value: polyrail.Store(lend="1M").put("key", value):
            try:
                use(gpu_support.Exported(1 << 40, 8))
            except polyrail.InvalidError as error:
                print(error)
        try:
            nixl.nixl_agent("agent").register_memory([(1 << 40, 8, 0, "")], "VRAM")
        except nixl._bindings.nixlBackendError:
            assert mooncake_support.Side(1).engine.register_memory(1 << 40, 8) == -1
    """
    lines = run_python(code, CUDA_VISIBLE_DEVICES="").stdout.splitlines()
    assert ["CUDA driver" in line or "cuInit" in line for line in lines] == [True] * 4, lines


@pytest.mark.parametrize("registered", [False, True])
def test_the_store_puts_and_gets_gpu_memory(transport, registered):
    source, target, header = upload(payload(1, 3 * MIB)), upload(payload(2, 3 * MIB)), bytearray(6)
    with polyrail.Store(lend="8M") as holder, polyrail.Store(holder.master) as store:
        if registered:
            store.register(source), store.register(target)
        values = [[b"header", source.part(5, 8), source.part(0, 0)], source, source]
        assert store.put_many(["small", "large", "again"], values) == [True] * 3
        assert holder.get("small") == b"header" + payload(1, 3 * MIB)[5:13].tobytes()
        assert store.get_into("large", target) == 3 * MIB and target.holds(source.values())
        assert store.get_into("small", [header, target.part(0, 8)]) == 14
        assert header == b"header" and target.part(0, 8).holds(source.values()[5:13])
        store.get_into("large", target.part(0, 8), offset=MIB)
        assert target.part(0, 8).holds(source.values()[MIB : MIB + 8])


def test_gpu_memory_can_be_mounted_and_drained(transport):
    lent, value = upload(ZEROS), payload(1, 300 * KIB).tobytes()
    with polyrail.Store(lend=0) as holder, polyrail.Store(holder.master) as store:
        mount = holder.mount(lent)
        store.put("key", value)
        assert value in lent.values().tobytes() and store.get("key") == value
        with store.mount(other := upload(ZEROS)):
            assert mount.unmount().moved == 1
            assert value in other.values().tobytes() and holder.get("key") == value


class GpuSide(Side):
    def __init__(self, name, seed, gpu):
        super().__init__(name, seed, backends=["UCX", "POSIX"])
        self.gpu = upload(payload(seed), gpu)
        self.agent.register_memory([(self.gpu.address, MIB, gpu, "")], "VRAM")

    def vram(self, offset, length, gpu=None):
        return self.agent.get_xfer_descs([(self.gpu.address + offset, length, gpu or self.gpu.gpu)], "VRAM")

    def blocks(self):
        return np.array([[self.gpu.address, KIB, self.gpu.gpu, 2 * KIB, 8]], np.uint64)


@pytest.fixture
def agents(transport):
    near, far = GpuSide("near", 1, 0), GpuSide("far", 2, last_gpu())
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    return near, far


def test_nixl_moves_vram(agents):
    near, far = agents
    assert "VRAM_SEG" in near.agent.get_backend_mem_types("UCX")
    near.run(near.agent.initialize_xfer("WRITE", near.vram(0, KIB), far.vram(MIB - KIB, KIB), "far", b"done"))
    assert far.receive("near", 1) == [b"done"] and far.gpu.part(MIB - KIB, KIB).holds(payload(1)[:KIB])
    near.run(near.agent.initialize_xfer("READ", near.ranges((0, MIB)), far.vram(0, MIB), "far"))
    assert far.gpu.holds(near.memory)
    ours = near.agent.prep_xfer_dlist("", near.blocks(), "VRAM")
    theirs = near.agent.prep_xfer_dlist("far", far.blocks(), "VRAM")
    near.run(near.agent.make_prepped_xfer("READ", ours, [1], theirs, [7]))
    assert near.gpu.part(2 * KIB, KIB).holds(payload(2)[14 * KIB : 15 * KIB])


def test_nixl_saves_vram_to_a_file(tmp_path):
    side, path = GpuSide("side", 1, 0), tmp_path / "file"
    file = side.agent.register_memory([(0, KIB, 1, f"rw,create:{path}")], "FILE").trim()
    side.run(side.agent.initialize_xfer("WRITE", side.vram(7, KIB), file, "side"))
    side.run(side.agent.initialize_xfer("READ", side.vram(4 * KIB, KIB), file, "side"))
    assert path.read_bytes() == payload(1)[7 : 7 + KIB].tobytes() == side.gpu.part(4 * KIB, KIB).values().tobytes()


def test_nixl_names_a_wrong_device(agents):
    near, far = agents
    claims = [(near.gpu.address, 99, "no GPU 99"), (near.gpu.address, 1 << 32, "no GPU 4294967296")]
    claims += [(at(near.memory), 0, "not GPU memory"), *[(near.gpu.address, 1, "is on GPU 0")][: last_gpu()]]
    for address, gpu, cause in claims:
        with raises(bindings.nixlBackendError, f"BACKEND.*{cause}"):
            near.agent.register_memory([(address, MIB, gpu, "")], "VRAM")
    host = near.agent.get_xfer_descs([(at(far.memory), 8, 0)], "VRAM")
    for ours, theirs, cause in [
        (near.vram(0, 8, 7), far.vram(0, 8), "is on GPU 0, not on GPU 7"),
        (near.vram(0, 8), far.vram(0, 8, 7), f"is on GPU {last_gpu()}, not on GPU 7"),
        (near.vram(0, 8), host, "is host memory"),
    ]:
        with raises(bindings.nixlNotFoundError, f"NOT_FOUND.*{cause}"):
            near.agent.initialize_xfer("WRITE", ours, theirs, "far")
    for name, descs in ("", near.vram(0, 8, 7)), ("far", far.vram(0, 8, 7)):
        with raises(bindings.nixlNotFoundError, "NOT_FOUND.*not on GPU 7"):
            near.agent.prep_xfer_dlist(name, descs)
    known = [near.agent.check_remote_metadata("far", descs) for descs in (far.vram(0, 8), far.vram(0, 8, 7), host)]
    assert known == [True, False, False]


def test_mooncakes_engine_takes_device_pointers(transport):
    near, far, source, target = MooncakeSide(1), MooncakeSide(2), upload(payload(3)), upload(ZEROS, last_gpu())
    assert near.engine.register_memory(source.address, MIB) == far.engine.register_memory(target.address, MIB) == 0
    assert near.engine.transfer_sync_write(far.name, source.address, target.address, MIB) == 0
    assert near.engine.transfer_sync_read(far.name, near.at(), target.address, MIB) == 0
    assert target.holds(payload(3)) and target.holds(near.memory)
    assert near.engine.write_bytes_to_buffer(source.address + 1, b"text", 4) == 0
    assert near.engine.read_bytes_from_buffer(source.address + 1, 4) == source.part(1, 4).values().tobytes() == b"text"
    assert near.engine.unregister_memory(source.address) == 0


@pytest.mark.parametrize("registered", [False, True])
def test_mooncakes_store_takes_device_pointers(registered):
    source, target, lent, store = upload(payload(1)), upload(ZEROS), upload(ZEROS), MooncakeDistributedStore()
    with polyrail.Store(lend=0) as master:
        assert store.setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, "tcp", "", master.master) == 0
        assert store.mount_segment(lent.address, MIB, "tcp", "cuda:99")["ret"] == -1
        assert store.mount_segment(lent.address, MIB, "tcp", "cuda:0" if registered else "")["ret"] == 0
        if registered:
            assert store.register_buffer(source.address, MIB) == store.register_buffer(target.address, MIB) == 0
        parts = [[source.address, source.address + 8 * KIB]], [[KIB, KIB]]
        assert store.batch_put_from_multi_buffers(["key"], *parts) == [0]
        assert store.get_into("key", target.address, MIB) == 2 * KIB
        expected = np.concatenate([payload(1)[:KIB], payload(1)[8 * KIB : 9 * KIB]])
        assert target.part(0, 2 * KIB).holds(expected) and master.get("key") == expected.tobytes()
        assert store.close() == 0


@pytest.mark.skipif(not IS_REAL, reason="needs a GPU: scripts/test-gpu")
def test_torch_cuda_tensors(near, far, peer):
    import torch

    device = torch.device("cuda", last_gpu())
    source = torch.randn(4, MIB, device=device, dtype=torch.bfloat16)
    landing = far.allocate(source.nbytes, gpu=0)
    peer.write(near.register(source), landing.descriptor).wait()
    assert torch.equal(torch.as_tensor(landing, device="cuda:0").view(torch.bfloat16).cpu(), source.cpu().flatten())

    with polyrail.Store(lend="64M") as store:
        # The put must wait for these kernels.
        store.put("key", sum(source for _ in range(200)))
        store.get_into("key", out := torch.zeros_like(source))
        assert torch.equal(out, sum(source for _ in range(200)))

    ours, theirs = Side("near", 1), Side("far", 2)
    local, remote = ours.agent.register_memory(source).trim(), theirs.agent.register_memory(out).trim()
    ours.agent.add_remote_agent(theirs.agent.get_agent_metadata())
    ours.run(ours.agent.initialize_xfer("WRITE", local, remote, "far"))
    assert torch.equal(out, source)
