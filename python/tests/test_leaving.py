"""Every orderly way to take memory back moves its objects first."""

import contextlib
import select
import signal
from pathlib import Path

import pytest

import polyrail
from support import KIB, MIB, eventually, payload, run_python

KEYS = [f"key {index}" for index in range(8)]
VALUES = [bytes(payload(index, 64 * KIB)) for index in range(8)]

PRELUDE = """
import multiprocessing, os, signal, sys, threading, time, warnings
import polyrail
from mooncake.store import MooncakeDistributedStore
from test_leaving import fill
master = os.environ["MASTER"]
warnings.simplefilter("ignore")
"""


def fill(master, holder):
    """Puts the keys on one holder, from another client."""
    with polyrail.Store(master) as writer:
        assert all(writer.put_many(KEYS, VALUES, pin="hard", prefer=[holder]))
        assert used(writer, holder) >= 512 * KIB


def used(store, name):
    [holder] = [holder for holder in store.status()["holders"] if holder["name"] == name]
    return sum(mount["used"] for mount in holder["mounts"])


@pytest.fixture
def staying():
    with polyrail.Store(lend="4MiB", name="staying") as store:
        yield store


LENDING = "store = polyrail.Store(master, lend=MIB); fill(master, store.name)\n"
MOUNTING = "store = polyrail.Store(master); mount = store.mount(np.zeros(MIB, np.uint8)); fill(master, store.name)\n"
MOONCAKE = """
store = MooncakeDistributedStore()
store.setup("127.0.0.1", "P2PHANDSHAKE", MIB, 0, "tcp", "", master)
store.allocate_and_mount_segment(MIB)
fill(master, store.get_hostname())
"""
SHARING = """
engine = polyrail.Engine("127.0.0.1")
store = polyrail.Store(master, engine=engine, lend=MIB)
fill(master, store.name)
"""
IN_A_CHILD = f"""
def work():
    global store
    {LENDING}
    threading.Timer(0.2, lambda: store.put("late", b"value")).start()
child = multiprocessing.get_context("fork").Process(target=work)
child.start()
child.join()
assert polyrail.Store(master).get("late") == b"value"
"""
# Skips the exit handlers, so that only the statement before it can have moved anything.
VANISH = "\nos._exit(0)"

WAYS = {
    "close": LENDING + "assert store.close() == polyrail.Unmounted(8, 0, [], 0, 0)" + VANISH,
    "with": LENDING + "with store: pass" + VANISH,
    "drop": LENDING + "del store" + VANISH,
    "exit": LENDING,
    "exit with a mount": MOUNTING,
    "exit of two": LENDING + "other = polyrail.Store(master, lend='64MiB')",
    "exit of a child": IN_A_CHILD,
    "drop a mount": MOUNTING + "del mount" + VANISH,
    "drop a mount while raising": MOUNTING
    + "mounts = [mount]; del mount\ntry: [mounts.pop(), 1 / 0]\nexcept ZeroDivisionError: os._exit(0)\nos._exit(1)",
    "with a mount": MOUNTING + "with mount: pass" + VANISH,
    "close its engine": SHARING + "engine.close()" + VANISH,
    "mooncake close": MOONCAKE + "assert store.close() == 0" + VANISH,
    "mooncake exit": MOONCAKE,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_leaving_loses_nothing(staying, way):
    result = run_python(PRELUDE + way, MASTER=staying.master)
    assert (result.returncode, result.stderr) == (0, "")
    assert staying.get_many(KEYS) == VALUES
    assert {listed.pin for listed in staying.objects("key")} == {"hard"}


@pytest.mark.parametrize(
    "way",
    [
        LENDING + "store.close(drain=0)",
        MOUNTING + "mount.unmount(drain=0)",
        LENDING.replace("lend=MIB", "lend=MIB, drain=0"),
    ],
    ids=["close", "unmount", "exit"],
)
def test_leaving_without_draining_moves_nothing(staying, way):
    assert run_python(PRELUDE + way, MASTER=staying.master).returncode == 0
    eventually(lambda: not any(staying.exists_many(KEYS)))


def test_what_finds_no_room_is_counted():
    with polyrail.Store(lend=0) as empty:
        last = polyrail.Store(empty.master, lend=MIB)
        last.put("pinned", b"1", pin="hard")
        last.put("plain", b"2")
        left = last.close()
    assert (left.lost, sorted(left.lost_keys), left.lost_pinned, left.stranded_pinned) == (2, ["pinned", "plain"], 1, 0)


def test_a_forked_child_drains_nothing(staying):
    code = """
if os.fork() == 0:
    del mount
    assert store.close().moved == 0
    sys.exit()
from test_leaving import used
print(os.wait()[1], used(store, "staying"), used(store, store.name) > 0)
"""
    result = run_python(PRELUDE + MOUNTING + code, MASTER=staying.master)
    assert (result.stdout, result.stderr) == ("0 0 True\n", "")


def test_a_holder_is_emptied_from_outside(staying):
    with polyrail.Store(staying.master, lend=MIB, name="emptied"):
        fill(staying.master, "emptied")
        assert staying.drain_holder("emptied") == polyrail.Unmounted(8, 0, [], 0, 0)
        assert used(staying, "staying") >= 512 * KIB and staying.get_many(KEYS) == VALUES
    with pytest.raises(polyrail.Error, match="nobody"):
        staying.drain_holder("nobody")


@pytest.fixture
def stalled(spawn):
    """Starts a statement in a process that lends, and returns once that waits for a master that is paused."""

    def start(setup, statement):
        master = spawn("import polyrail; store = polyrail.Store(lend='4MiB')")
        code = f"""{PRELUDE}{setup}
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
def leave():
    global store, mount
    try:
        {statement}
        while True:
            time.sleep(0.01)
    except BaseException as error:
        return type(error).__name__
"""
        leaving = spawn(code, MASTER=master("store.master"))
        assert leaving("True")
        eventually(lambda: "polyrail-drain" not in thread_names(leaving.process))
        master.pause()
        print("leave()", file=leaving.process.stdin, flush=True)
        eventually(lambda: "polyrail-drain" in thread_names(leaving.process))
        return master, leaving

    return start


def thread_names(process):
    names = []
    for name in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(name.read_text().strip())
    return names


@pytest.mark.parametrize(
    ("setup", "statement"),
    [(LENDING, "store.close()"), (LENDING, "del store"), (MOUNTING, "mount.unmount()"), (MOUNTING, "del mount")],
    ids=["close", "drop", "unmount", "drop a mount"],
)
def test_ctrl_c_ends_the_wait(stalled, setup, statement):
    _, leaving = stalled(setup, statement)
    leaving.process.send_signal(signal.SIGINT)
    assert select.select([leaving.process.stdout], [], [], 4)[0], "it is still draining"
    assert leaving.process.stdout.readline() == "= 'KeyboardInterrupt'\n"


def test_a_handler_that_exits_lets_the_drain_finish(stalled):
    master, leaving = stalled(LENDING, "store.close()")
    leaving.process.send_signal(signal.SIGTERM)
    assert not select.select([leaving.process.stdout], [], [], 0.3)[0]
    master.resume()
    assert leaving.process.stdout.readline() == "= 'SystemExit'\n"
    assert master(f"store.get_many({KEYS})") == VALUES
