"""Files as regions, and copies between an engine's own regions."""

import os

import numpy as np
import pytest

import polyrail
from support import KIB, MIB, payload


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "file").write_bytes(payload(1))
    return path


def copy(engine, direction, *ranges):
    batch = polyrail.Batch(direction)
    batch.add(*ranges)
    return engine.copy(batch)


def test_a_peer_reads_and_writes_a_file_that_was_closed_since(transport, near, far, peer, path):
    with path.open("r+b") as file:
        region = far.register_file(file, offset=KIB, label="file")
    assert (len(region), region.rights, region.gpu) == (MIB - KIB, "rw", None)
    out = np.zeros(MIB - KIB, np.uint8)
    peer.read(near.register(out), peer.region("file")).wait()
    assert np.array_equal(out, payload(1)[KIB:])
    peer.write(near.register(b"changed"), region.descriptor, remote_offset=5).wait()
    assert path.read_bytes()[KIB + 5 : KIB + 12] == b"changed"
    with pytest.raises(BufferError):
        memoryview(region)


@pytest.mark.parametrize(("flags", "rights"), [(os.O_RDONLY, "r"), (os.O_WRONLY, "w"), (os.O_RDWR, "rw")])
def test_rights_follow_how_the_file_is_open(far, path, flags, rights):
    descriptor = os.open(path, flags)
    assert far.register_file(descriptor).rights == rights
    assert far.register_file(descriptor, rights="none").rights == "none"
    os.close(descriptor)


def test_pages_are_saved_and_loaded_with_no_rights_for_peers(near, far, peer, tmp_path):
    pages, path = payload(2, 16 * KIB).reshape(4, -1), tmp_path / "new"
    memory = far.register(pages, rights="none")
    with path.open("w+b") as file:
        stored = far.register_file(file, length=MIB, rights="none")
    copy(far, "write", memory, [0, 12 * KIB], stored, [4 * KIB, 0], 4 * KIB).wait()
    assert path.read_bytes() == pages[[3, 0]].tobytes()
    copy(far, "read", memory, 4 * KIB, stored, 0, 8 * KIB).wait()
    assert np.array_equal(pages[1:3], pages[[3, 0]])

    batch = polyrail.Batch("read")
    batch.add(near.allocate(8), 0, stored, 0, 8)
    with pytest.raises(polyrail.DeniedError):
        peer.submit(batch).wait()
    with pytest.raises(polyrail.InvalidError, match="only this engine's"):
        near.copy(batch)


def test_a_copy_changes_nothing_that_is_read_only(far, path):
    with path.open("rb") as file:
        targets = far.register_file(file), far.register(bytes(8))
    for target in targets:
        with pytest.raises(polyrail.DeniedError):
            copy(far, "write", far.allocate(8), 0, target, 0, 8)
        with pytest.raises(polyrail.DeniedError):
            copy(far, "read", target, 0, far.allocate(8), 0, 8)


def test_a_file_that_shrank_or_a_full_disk_is_named(far, path):
    with path.open("rb") as file, open("/dev/full", "wb") as full:
        short, no_room = far.register_file(file), far.register_file(full, length=MIB)
    os.truncate(path, KIB)
    with pytest.raises(polyrail.FaultError, match="no byte 1024"):
        copy(far, "read", far.allocate(MIB), 0, short, 0, 2 * KIB).wait()
    with pytest.raises(polyrail.FaultError, match="No space"):
        copy(far, "write", far.allocate(MIB), 0, no_room, 0, KIB).wait()


def test_what_is_no_file_is_refused(far, path):
    reader, writer = os.pipe()
    with pytest.raises(polyrail.InvalidError, match="pipe"):
        far.register_file(reader, length=1)
    os.close(reader), os.close(writer)
    with pytest.raises(polyrail.InvalidError, match="not an open file"):
        far.register_file(1 << 30)
    with pytest.raises(TypeError, match="fileno"):
        far.register_file(str(path))
    with path.open("rb") as file:
        with pytest.raises(polyrail.InvalidError, match="no file has such a range"):
            far.register_file(file, offset=2 * MIB)
        with pytest.raises(polyrail.DeniedError, match="not open for writing"):
            far.register_file(file, rights="rw")
