"""`polyrail.Weights`. The tests of torch's tensors run only where that is installed."""

import gc
import json
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polyrail
from gpu_support import driver, upload
from polyrail import Shard, Weights
from support import MIB, payload, run_python

MATRIX = np.arange(96 * 2048, dtype=np.float32).reshape(96, 2048)


@pytest.fixture
def trainer():
    with Weights("127.0.0.1") as weights:
        yield weights


@pytest.fixture
def worker(trainer):
    with Weights(sources=trainer.address) as weights:
        yield weights


def test_shards_by_rows_fill_shards_by_columns(transport):
    with Weights("127.0.0.1") as first, Weights("127.0.0.1") as second:
        for rank, row in (first, 0), (second, 48):
            shards = [Shard("w", MATRIX[row : row + 48], MATRIX.shape, (row, 0)), ("step", np.int64(7))]
            rank.publish("policy", 1, shards)
        with Weights(sources=f"{first.address},{second.address}") as worker:
            columns, step = np.zeros((96, 512), np.float32), np.zeros((), np.int64)
            assert worker.fetch("policy", into=[Shard("w", columns, (96, 2048), (0, 1024)), ("step", step)]) == 1
            assert (columns == MATRIX[:, 1024:1536]).all() and step == 7
            assert worker.describe("policy") == (1, {"step": ("I64", ()), "w": ("F32", (96, 2048))})


def test_what_was_published_is_a_copy_in_any_layout(trainer, worker):
    source, into = MATRIX.copy(), np.zeros((2048, 96), np.float32)
    trainer.publish("policy", 1, {"w": source.T})
    source[:] = 0
    worker.fetch("policy", 1, into={"w": into})
    assert (into == MATRIX.T).all()


def test_memory_that_is_published_in_place_is_kept_until_it_is_withdrawn(trainer, worker):
    source, into = MATRIX.copy(), np.zeros_like(MATRIX)
    kept = weakref.ref(source)
    trainer.publish("policy", 1, {"w": source}, copy=False)
    del source
    gc.collect()
    worker.fetch("policy", 1, into={"w": into})
    assert (into == MATRIX).all() and kept() is not None
    trainer.withdraw("policy")
    assert kept() is None
    with pytest.raises(polyrail.TimedOutError, match="has no version"):
        worker.fetch("policy", 1, into={"w": into}, wait=0)


def test_a_fetch_waits_for_the_next_version_without_the_gil(trainer, worker):
    into = np.zeros(4)
    trainer.publish("policy", 1, {"w": np.full(4, 1.0)})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(worker.fetch, "policy", into={"w": into}, after=1, wait=float("inf"))
        trainer.publish("policy", 5, {"w": np.full(4, 5.0)})
        assert waiting.result() == 5 and (into == 5).all()


@pytest.mark.parametrize(
    ("shard", "error", "cause"),
    [
        (("other", np.zeros(3)), polyrail.InvalidError, 'no source has a tensor named "other"'),
        (("w", np.zeros(3, np.float32)), polyrail.InvalidError, r"shape \[96, 2048\] at the source, and \[3\] here"),
        (("w", np.zeros((96, 2048), np.int32)), polyrail.InvalidError, "type F32 at the source, and I32 here"),
        (("w", np.zeros((96, 2048), ">f4")), polyrail.InvalidError, "type F32 at the source, and >f4 here"),
        (("w", np.zeros((2048, 96), np.float32).T), polyrail.InvalidError, '"w": the array is transposed'),
        (("w", np.frombuffer(bytes(8), np.float32)), polyrail.DeniedError, "read-only"),
        (("w", [1.0]), TypeError, "expected an array or a tensor for 'w'"),
        (Shard("w", np.zeros((2, 2), np.float32), (96, 2048)), polyrail.InvalidError, "needs an offset"),
        (Shard("w", np.zeros((2, 2), np.float32), (96, 2048), (95, 0)), polyrail.InvalidError, "does not lie within"),
        (Shard("w", np.zeros((2, 2), np.float32), (96, 2048), (-1, 0)), polyrail.InvalidError, "negative"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_written(trainer, worker, shard, error, cause):
    trainer.publish("policy", 1, {"a": np.ones(3), "w": MATRIX})
    innocent = np.zeros(3)
    with pytest.raises(error, match=cause) as raised:
        worker.fetch("policy", 1, into=[("a", innocent), shard])
    assert not innocent.any() and getattr(raised.value, "effect", "untouched") == "untouched"


def test_bad_calls_are_named(trainer, worker):
    with pytest.raises(polyrail.InvalidError, match="not -1"):
        trainer.publish("policy", -1, {})
    with pytest.raises(polyrail.InvalidError, match="not both"):
        worker.fetch("policy", 1, after=0, into={})
    with pytest.raises(polyrail.InvalidError, match="sources"):
        trainer.fetch("policy", into={})
    worker.close()
    with pytest.raises(polyrail.ClosedError):
        worker.fetch("policy", into={})


def test_tied_weights_need_only_one_of_their_names(trainer, worker):
    trainer.publish("policy", 1, {"tokens": MATRIX})
    tied = np.zeros_like(MATRIX)
    worker.fetch("policy", into={"head": tied, "tokens": tied})
    assert (tied == MATRIX).all()
    with pytest.raises(polyrail.InvalidError, match="overlap in memory"):
        worker.fetch("policy", into={"head": tied[1:], "tokens": tied})


def test_a_served_safetensors_folder_is_a_publisher(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [96, 2048], "data_offsets": [0, MATRIX.nbytes]}}).encode()
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + MATRIX.tobytes())
    command = [sys.executable, "-m", "polyrail", "serve", "--listen=127.0.0.1:0", "--json", tmp_path / "llama"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            into = np.zeros((96, 1024), np.float32)
            with Weights(sources=json.loads(server.stdout.readline())["address"]) as worker:
                assert worker.fetch("llama", into=[Shard("w", into, MATRIX.shape, (0, 1024))]) == 0
            assert (into == MATRIX[:, 1024:]).all()
        finally:
            server.kill()


@pytest.mark.parametrize("copy", [True, False])
def test_gpu_memory_is_published_and_fetched_into(transport, trainer, worker, copy):
    driver()
    source, into = upload(payload(1)), upload(np.zeros(MIB // 2, np.uint8))
    source.dtype, source.shape, into.dtype, into.shape = "uint8", (1024, 1024), "uint8", (1024, 512)
    trainer.publish("policy", 1, {"w": source, "norm": np.ones(3)}, copy=copy)
    norm = np.zeros(3)
    worker.fetch("policy", into=[Shard("w", into, (1024, 1024), (0, 512)), ("norm", norm)])
    assert into.holds(payload(1).reshape(1024, 1024)[:, 512:].ravel()) and norm.all()


def test_a_signal_ends_a_wait():
    result = run_python("""
        import polyrail, signal
        trainer = polyrail.Weights("127.0.0.1")
        worker = polyrail.Weights(sources=trainer.address)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        worker.fetch("policy", into={"w": np.zeros(1)}, wait=float("inf"))
    """)
    assert result.stderr.endswith("KeyboardInterrupt\n"), result.stderr


def test_a_fork_and_an_exit_leave_each_other_alone():
    result = run_python("""
        import os, sys, threading, polyrail
        trainer = polyrail.Weights("127.0.0.1")
        trainer.publish("policy", 1, {"w": payload(1)}, copy=False)
        worker, into = polyrail.Weights(sources=trainer.address), np.zeros(MIB, np.uint8)
        if os.fork() == 0:
            try:
                worker.fetch("policy", into={"w": into})
            except polyrail.ForkedError:
                sys.exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        worker.fetch("policy", into={"w": into})
        assert (into == payload(1)).all()
        waiting = dict(into={"w": into}, after=1, wait=float("inf"))
        threading.Thread(target=worker.fetch, args=["policy"], kwargs=waiting, daemon=True).start()
    """)
    assert result.returncode == 0, result.stderr


def test_a_torch_state_dict_of_any_types_arrives(trainer, worker):
    torch = pytest.importorskip("torch", reason="opt-in: install torch")

    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32)).to(torch.bfloat16)
        layers.register_buffer("scales", torch.rand(5).to(torch.float8_e4m3fn))
        layers.register_buffer("mask", torch.rand(40) > 0.5)
        return layers

    source, target = model(), model()
    trainer.publish("policy", 1, source.state_dict())
    worker.fetch("policy", into=[*target.named_parameters(), *target.named_buffers()])
    for name, tensor in source.state_dict().items():
        assert torch.equal(tensor.float(), target.state_dict()[name].float()), name


DTENSOR_RANK = """
import os, polyrail, torch, torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=int(os.environ["RANK"]), world_size=4)
line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
wholes = {"even": torch.arange(64.0).reshape(8, 8), "uneven": torch.arange(15.0).reshape(3, 5)}
place = lambda all, mesh, *how: {name: distribute_tensor(it, mesh, how, src_data_rank=None) for name, it in all.items()}
layouts = [(line, Shard(0)), (line, Shard(1)), (grid, Replicate(), Shard(1)), (grid, Shard(0), Shard(1))]
layouts.append((grid, _StridedShard(0, split_factor=2), Shard(0)))

trainer, sources = polyrail.Weights("127.0.0.1"), [None] * 4
dist.all_gather_object(sources, trainer.address)
with polyrail.Weights(sources=sources) as worker:
    for version, source in enumerate(layouts):
        trainer.publish("policy", version, place(wholes, *source))
        for target in layouts:
            into = place({name: torch.zeros_like(it) for name, it in wholes.items()}, *target)
            worker.fetch("policy", version, into=into)
            for name, expected in place(wholes, *target).items():
                assert torch.equal(into[name].to_local(), expected.to_local()), (name, source, target)
for placement in Partial(), _StridedShard(0, split_factor=2):
    try:
        trainer.publish("policy", 9, {"w": DTensor.from_local(torch.ones(2, 2), line, [placement])})
        raise AssertionError(placement)
    except polyrail.InvalidError as error:
        assert "redistribute" in str(error)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.timeout(300)
def test_torch_dtensors_of_any_placement_fill_those_of_any_other(tmp_path, spawn):
    pytest.importorskip("torch", reason="opt-in: install torch")
    environment = {"STORE": f"file://{tmp_path}/store", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [spawn(DTENSOR_RANK, RANK=str(rank), **environment) for rank in range(4)]
    assert [rank("True") for rank in ranks] == [True] * 4
