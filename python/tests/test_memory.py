"""What can be registered, and how long it lives."""

import array
import ctypes
import gc
import mmap
import pickle
import weakref

import numpy as np
import pytest

import polyrail
from support import KIB, MIB, payload


class DlpackOnly:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class OldDlpack(DlpackOnly):
    def __dlpack__(self):
        return self.values.__dlpack__()


def fill(near, peer, region):
    """Writes a payload over a region of the peer, and returns it."""
    source = payload(1, len(region))
    peer.write(near.register(source), region.descriptor).wait()
    return source.tobytes()


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros((4, 8), np.float32),
        lambda: np.zeros((1, 8), np.float32).T,
        lambda: np.zeros((), np.int64),
        lambda: np.zeros(4, "datetime64[s]"),
        lambda: np.zeros(4, [("Offset", "u4")]),
    ],
)
@pytest.mark.parametrize("wrap", [lambda values: values, DlpackOnly, OldDlpack])
def test_arrays_are_registered_in_place(near, far, peer, make, wrap):
    values = make()
    if values.dtype.kind in "MV" and wrap(values) is not values:
        values = values.view(np.uint8)
    region = far.register(wrap(values))
    assert (len(region), region.rights) == (values.nbytes, "rw")
    assert fill(near, peer, region) == values.tobytes()


@pytest.mark.parametrize(
    "make", [lambda: bytearray(64), lambda: array.array("d", [0] * 8), lambda: mmap.mmap(-1, 64), ctypes.c_int * 16]
)
def test_buffers_are_registered_in_place(near, far, peer, make):
    buffer = make()
    assert fill(near, peer, far.register(buffer)) == bytes(buffer)


def test_torch_tensors_are_registered_in_place(near, far, peer):
    torch = pytest.importorskip("torch", reason="opt-in: install torch")
    for tensor in torch.zeros(4, 8, dtype=torch.bfloat16)[1:], torch.nn.Parameter(torch.zeros(8)):
        assert fill(near, peer, far.register(tensor)) == tensor.detach().view(torch.uint8).numpy().tobytes()
    with pytest.raises(polyrail.InvalidError, match="not contiguous"):
        far.register(torch.zeros(4, 8)[:, :2])
    for permuted in torch.zeros(4, 8).t(), torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last):
        with pytest.raises(polyrail.InvalidError, match="transposed"):
            far.register(permuted)


@pytest.mark.parametrize("wrap", [lambda values: values, DlpackOnly])
@pytest.mark.parametrize("end", ["region", "engine"])
def test_memory_lives_just_as_long_as_it_is_registered(far, wrap, end):
    values = payload(1)
    alive, region = weakref.ref(values), far.register(wrap(values))
    del values
    gc.collect()
    assert alive() is not None
    (region if end == "region" else far).close()
    assert alive() is None
    region.close()


def test_a_region_stays_registered_without_its_object(near, far, peer):
    far.register(payload(2), label="kept")
    gc.collect()
    copy = np.zeros(MIB, np.uint8)
    peer.read(near.register(copy), peer.region("kept")).wait()
    assert np.array_equal(copy, payload(2))


def test_a_registered_buffer_cannot_move(far):
    buffer = bytearray(64)
    with far.register(buffer), pytest.raises(BufferError):
        buffer.extend(bytes(MIB))
    buffer.extend(bytes(MIB))


@pytest.mark.parametrize("wrap", [lambda values: values, DlpackOnly])
def test_scattered_memory_is_refused(far, wrap):
    for values in np.zeros(8)[::2], np.zeros(8)[::-1], np.zeros((4, 4))[:, :2], np.broadcast_to(np.zeros(1), 8):
        with pytest.raises(polyrail.InvalidError, match="not contiguous"):
            far.register(wrap(values))


@pytest.mark.parametrize("wrap", [lambda values: values, DlpackOnly, OldDlpack])
def test_permuted_memory_is_refused(far, wrap):
    for values in np.zeros((2, 3)).T, np.zeros((3, 3), order="F"), np.zeros((2, 3, 4)).T:
        with pytest.raises(polyrail.InvalidError, match="transposed or in Fortran order"):
            far.register(wrap(values))
    with pytest.raises(polyrail.InvalidError, match=r"transposed|not contiguous"):
        far.register(wrap(np.zeros((2, 3, 4)).swapaxes(0, 1)))


def test_other_objects_are_refused(far):
    with pytest.raises(TypeError, match="not list"):
        far.register([1, 2, 3])
    with pytest.raises(polyrail.InvalidError, match="Python objects"):
        far.register(np.array([object()]))
    with pytest.raises(polyrail.InvalidError, match="rights"):
        far.register(bytearray(8), rights="all")


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DlpackOnly(np.frombuffer(data, np.uint8))])
def test_read_only_memory_is_never_written(near, far, peer, wrap):
    data, other = payload(1, KIB).tobytes(), far.allocate(KIB)
    region = near.register(wrap(data))
    assert region.rights == "r"
    with pytest.raises(polyrail.DeniedError, match="read-only"):
        peer.read(region, other.descriptor)
    with pytest.raises(polyrail.DeniedError, match="read-only"):
        polyrail.Batch("read").add(region, 0, other.descriptor, 0, 8)
    with pytest.raises(polyrail.DeniedError, match="read-only"):
        near.register(wrap(data), rights="rw")
    with pytest.raises(polyrail.DeniedError):
        far.meet(near.card).write(other, region.descriptor).wait()
    peer.write(region, other.descriptor).wait()
    assert bytes(other) == data == payload(1, KIB).tobytes()


def test_a_view_of_allocated_memory_outlives_its_engine(near, far, peer):
    region = far.allocate("1MiB")
    view = np.frombuffer(region, np.uint8)
    assert not view.any()
    expected = fill(near, peer, region)
    far.close()
    region.close()
    del region
    gc.collect()
    assert view.tobytes() == expected
    with pytest.raises(BufferError, match="allocated"):
        memoryview(near.register(bytearray(8)))


@pytest.mark.parametrize(
    ("size", "length"), [(100, 100), ("1.5M", 3 * MIB // 2), ("16 KB", 16 * KIB), ("2mb", 2 * MIB)]
)
def test_sizes(far, size, length):
    assert len(far.allocate(size)) == length


@pytest.mark.parametrize("size", [-5, "-5", "50%", "", "99999999999999999999G", 1 << 64])
def test_bad_sizes(far, size):
    with pytest.raises(polyrail.InvalidError):
        far.allocate(size)


def test_the_last_byte_of_a_region_beyond_4_gib(near, far, peer):
    size = (1 << 32) + 1
    sparse = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    remote = far.register(sparse).descriptor
    assert len(remote) == size
    peer.write(near.register(b"z"), remote, remote_offset=size - 1).wait()
    assert (sparse[0], sparse[size - 1]) == (0, ord("z"))


def test_a_descriptor_travels_as_bytes(far):
    descriptor = far.allocate(100, rights="r", label="weights").descriptor
    for copy in polyrail.RemoteRegion(bytes(descriptor)), pickle.loads(pickle.dumps(descriptor)):
        assert (bytes(copy), len(copy), copy.rights) == (bytes(descriptor), 100, "r")
    for cut in range(len(bytes(descriptor))):
        with pytest.raises(polyrail.InvalidError):
            polyrail.RemoteRegion(bytes(descriptor)[:cut])
