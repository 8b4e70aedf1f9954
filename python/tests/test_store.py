"""`polyrail.Store`."""

import gc
import io
import signal
import socket
import threading
import weakref

import numpy as np
import pytest

import polyrail
from store_support import Master
from support import KIB, MIB, eventually, free_port, payload, run_python


@pytest.fixture
def holder(transport):
    with polyrail.Store(lend="8MiB", name="holder") as holder:
        yield holder


@pytest.fixture
def store(holder):
    with polyrail.Store(holder.master) as store:
        yield store


@pytest.fixture
def empty():
    with polyrail.Store(lend=0) as store:
        yield store


def test_bytes(store):
    assert [store.put("key", b"first"), store.put("key", b"second")] == [True, False]
    assert (store.get("key"), store.size("key"), store.get_range("key", 1, 3)) == (b"first", 5, b"irs")
    assert store.put("key", [b"thi", bytearray(), memoryview(b"rd")], replace=True) and store.get("key") == b"third"
    assert store.put("", b"") and store.get("") == b"" and "" in store
    assert [store.remove("key"), store.remove("key"), "key" in store] == [True, False, False]
    for call in store.get, store.size, store.get_array:
        with pytest.raises(polyrail.NotFoundError):
            call("key")


def test_batches_answer_for_each_key(store):
    assert store.put_many(["a", "模型", "a"], [b"1", b"22", b"3"]) == [True, True, False]
    keys = ["模型", "no", "a"]
    assert store.get_many(keys) == [b"22", None, b"1"]
    assert (store.size_many(iter(keys)), store.exists_many(tuple(keys))) == ([2, None, 1], [True, False, True])
    outs = [bytearray(1), bytearray(1), bytearray(1)]
    short, missing, read = store.get_many_into(keys, outs, return_exceptions=True)
    assert (type(short), missing, read, outs[2]) == (polyrail.ShortBufferError, None, 1, b"1")
    with pytest.raises(polyrail.InvalidError, match="4096"):
        store.put_many(["k" * 5000, "b"], [b"x", b"y"])
    assert store.remove_many(["b", "no"]) == [True, False]


@pytest.mark.parametrize("registered", [False, True])
def test_views_are_gathered_and_scattered(store, registered):
    source, out = payload(1, 4 * MIB).reshape(4, -1), np.zeros((4, MIB), np.uint8)
    if registered:
        store.register(source)
        store.register(out)
    assert store.put_many(["a", "b"], [[source[2], source[0]], source[3]]) == [True, True]
    assert store.get_many_into(["a", "b"], [[out[2], out[0]], out[3]]) == [2 * MIB, MIB]
    assert (out[[0, 2, 3]] == source[[0, 2, 3]]).all() and not out[1].any()
    assert store.get_into("a", [out[1, 9:12], out[1, :5]], offset=MIB - 1) == 8
    assert bytes(out[1, 9:12]) + bytes(out[1, :5]) == bytes(source[2, -1:]) + bytes(source[0, :7])


def test_registered_memory_lives_until_it_is_deregistered(empty):
    memory = payload(1)
    alive = weakref.ref(memory)
    empty.register(memory)
    with pytest.raises(polyrail.InvalidError, match="overlaps"):
        empty.register(memory[5:])
    del memory
    empty.deregister(alive())
    assert alive() is None


ARRAYS = [
    np.arange(24, dtype=">f4").reshape(2, 3, 4),
    np.arange(24).reshape(4, 6).T[::2],
    np.array(7),
    np.zeros((0, 3)),
    np.array(["a", "模型"]),
    np.array(["2001-02-03"], "datetime64[D]"),
    np.array([(1, 2.5)], [("id", "u2"), ("score", "f8")]),
]


@pytest.mark.parametrize("array", ARRAYS, ids=range(len(ARRAYS)))
def test_arrays_keep_their_type_and_shape(store, array):
    file = io.BytesIO()
    np.save(file, np.array(array, order="F"))
    assert store.put_array("put", array) and store.put("saved", file.getvalue())
    for copy in store.get_array("put"), store.get_array("saved"), np.load(io.BytesIO(store.get("put"))):
        np.testing.assert_array_equal(copy, array, strict=True)
        assert copy.flags.writeable


def test_nothing_is_pickled(store):
    objects, file = np.array([{}]), io.BytesIO()
    np.save(file, objects)
    store.put_many(["pickle", "text"], [file.getvalue(), b"text"])
    for key in "pickle", "text":
        with pytest.raises(polyrail.InvalidError, match="does not hold an array"):
            store.get_array(key)
    with pytest.raises(polyrail.InvalidError, match="Python objects"):
        store.put_array("objects", objects)


def test_torch_tensors(store):
    torch = pytest.importorskip("torch", reason="opt-in: install torch")
    matrix = torch.arange(24).reshape(4, 6)
    tensors = [matrix.bfloat16().T, matrix[:1, 2], matrix > 9, torch.tensor(1.5, requires_grad=True), matrix[:0]]
    for tensor in tensors:
        assert store.put_tensor("key", tensor, replace=True)
        torch.testing.assert_close(store.get_tensor("key"), tensor, rtol=0, atol=0)
    out = torch.zeros_like(matrix)
    assert store.put("raw", matrix) and store.get_into("raw", out) == 24 * 8 and out.equal(matrix)
    with pytest.raises(polyrail.InvalidError, match="does not hold a tensor"):
        store.get_tensor("raw")


def test_listing_replicas_and_preferences(holder, store):
    with polyrail.Store(holder.master, lend=MIB, name="second"):
        store.put("b/1", b"12", replicas=2, pin="hard")
        store.put("a/1", bytes(512 * KIB), prefer=["second"], pin="soft")
        store.put("b/2", b"")
        expected = ("a/1", 512 * KIB, 1, "soft"), ("b/1", 2, 2, "hard"), ("b/2", 0, 1, None)
        assert store.objects() == [polyrail.Listed(*fields) for fields in expected]
        used = {holder["name"]: holder["mounts"][0]["used"] for holder in store.status()["holders"]}
        assert used["holder"] < 512 * KIB <= used["second"]
        assert (store.remove_matching("^b/"), [listed.key for listed in store.objects("1$")]) == (2, ["a/1"])


def test_an_upsert_keeps_the_pin_unless_it_is_given_one(store):
    pins = []
    for pin in "hard", None, "soft", None, "none", None:
        store.put("key", b"value", replace=True, pin=pin)
        pins.append(store.objects()[0].pin)
    assert pins == ["hard", "hard", "soft", "soft", None, None]


@pytest.mark.parametrize(("lease", "is_kept"), [(None, True), (0, False)])
def test_a_key_that_was_looked_up_is_kept_for_the_lease(lease, is_kept):
    with polyrail.Store(lend=MIB, lease=lease) as store:
        store.put("wanted", bytes(64 * KIB))
        assert "wanted" in store
        for index in range(256):
            store.put(f"other {index}", bytes(64 * KIB))
            for _ in range(4):
                store.get(f"other {index}")
        assert ("wanted" in store) == is_kept
        with pytest.raises(polyrail.InvalidError, match="--lease"):
            polyrail.Store(store.master, lease=1)


def test_an_unmount_moves_what_fits_and_names_the_rest(empty):
    mounts, value = [empty.mount("1MiB"), empty.mount(np.int64(MIB))], payload(1, 600 * KIB)
    assert empty.put_many(["a", "b"], [value, value]) == [True, True]
    with empty.mount(memory := np.zeros(MIB, np.uint8)) as last:
        [lost] = empty.unmount(mounts).lost_keys
        assert empty.get_many([lost, {"a": "b", "b": "a"}[lost]]) == [None, bytes(value)]
        assert len(last) == MIB and bytes(value[:KIB]) in bytes(memory)
        with pytest.raises(polyrail.InvalidError, match="overlap"):
            empty.mount(memory[KIB:])
    assert (last.unmount(), empty.status()["capacity"]) == (polyrail.Unmounted(0, 0, []), 0)


def test_dropping_a_mount_lets_its_memory_go(empty):
    memory = np.zeros(MIB, np.uint8)
    mount, alive = empty.mount(memory), weakref.ref(memory)
    del memory
    gc.collect()
    assert empty.put("key", b"value") and alive() is not None
    del mount
    assert alive() is None
    eventually(lambda: "key" not in empty)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda s: s.put("key", bytes(9 * MIB)), polyrail.TooLargeError, "pool"),
        (lambda s: s.put("key", bytes(4 * MIB)), polyrail.NoSpaceError, "pin"),
        (lambda s: s.put("key", b"x", pin="firm"), polyrail.InvalidError, "firm"),
        (lambda s: s.put("key", b"x", replicas=0), polyrail.InvalidError, "replica"),
        (lambda s: s.put("key", "text"), TypeError, "not str"),
        (lambda s: s.put("key", np.zeros((4, 4))[:, :2]), polyrail.InvalidError, "not contiguous"),
        (lambda s: s.put("key", np.zeros((2, 3)).T), polyrail.InvalidError, "transposed"),
        (lambda s: s.put_many(["key"], [[b"x", np.zeros((2, 3), order="F")]]), polyrail.InvalidError, "Fortran"),
        (lambda s: s.get_into("kept", np.zeros((KIB, KIB)).T), polyrail.InvalidError, "transposed"),
        (lambda s: s.register(np.zeros((2, 3)).T), polyrail.InvalidError, "transposed"),
        (lambda s: s.put_many(["a", "b"], [b"x"]), polyrail.InvalidError, "2 keys, but 1"),
        (lambda s: s.get_many("key"), TypeError, "single string"),
        (lambda s: s.get_many([7]), TypeError, "not int"),
        (lambda s: s.get_into("kept", b"frozen"), polyrail.DeniedError, "read-only"),
        (lambda s: s.get_into("kept", [bytearray(4)] * 2), polyrail.InvalidError, "overlap"),
        (lambda s: s.get_range("kept", 1, 1 << 60), polyrail.InvalidError, None),
        (lambda s: s.objects("("), polyrail.InvalidError, None),
        (lambda s: s.mount(bytes(MIB)), polyrail.DeniedError, "read-only"),
        (lambda s: s.mount("50%"), polyrail.InvalidError, "50%"),
        (lambda s: polyrail.Store(s.master, lend=MIB, name=s.name), polyrail.NameTakenError, "holder"),
        (lambda s: polyrail.Store(s.master, token="other"), polyrail.UnauthorizedError, "token"),
        (lambda s: polyrail.Store(f"127.0.0.1:{free_port()}", master_wait=0.1), polyrail.NoMasterError, "127.0.0.1"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(call, error, cause):
    with polyrail.Store(lend="8MiB", name="holder") as store:
        store.put("kept", value := payload(1, 6 * MIB), pin="hard")
        with pytest.raises(error, match=cause):
            call(store)
        assert store.get("kept") == bytes(value)


def test_a_store_leaves_a_shared_engine_running(near, peer):
    with polyrail.Store(engine=near, lend=MIB) as store:
        assert store.put("key", b"value") and store.name == near.name
    with pytest.raises(polyrail.ClosedError):
        store.get("key")
    assert peer.ping().wait() is None


def test_other_threads_run_while_a_call_waits(tmp_path):
    with Master(tmp_path) as master, polyrail.Store(master.address, lend=MIB) as store:
        master.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.2, master.process.send_signal, [signal.SIGCONT]).start()
        assert store.put_many(["key"], [b"value"]) == [True]


def test_ctrl_c_interrupts_connecting():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        code = f"""
            import os, polyrail, signal, threading
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            polyrail.Store("127.0.0.1:{mute.getsockname()[1]}", master_wait=100)
        """
        assert "KeyboardInterrupt" in run_python(code).stderr


def test_a_fork_and_an_exit_with_work_in_flight():
    code = """
        import os, polyrail, sys, threading, warnings
        store = polyrail.Store(lend="8MiB")
        mount, value = store.mount(np.zeros(MIB, np.uint8)), payload(1)
        store.register(value)
        def churn():
            try:
                while store.put("churn", value, replace=True): pass
            except polyrail.Error: pass
        threading.Thread(target=churn, daemon=True).start()
        store.put("key", b"value", pin="hard")
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            try:
                store.get("key")
            except polyrail.ForkedError:
                print(polyrail.Store(store.master).get("key"))
            sys.exit()
        print(os.wait()[1], store.get("key"))
    """
    result = run_python(code)
    assert (result.returncode, result.stdout) == (0, "b'value'\n0 b'value'\n")
    # The only holder has nowhere to move its objects, and nothing else goes wrong.
    assert {"1 of them pinned" in line for line in result.stderr.splitlines()} == {True}, result.stderr
