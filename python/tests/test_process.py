"""Exit, signals and fork, with work in flight through each front door."""

import signal
import textwrap
from pathlib import Path

import pytest

from support import run_python

# Each defines `move()`, which moves a megabyte between two engines of this process.
FRONT_DOORS = {
    "polyrail": """
        import polyrail
        def setup():
            near, far = polyrail.Engine("127.0.0.1"), polyrail.Engine("127.0.0.1")
            peer, local, remote = near.connect(far.address), near.register(payload(1)), far.allocate(MIB)
            return lambda: peer.write(local, remote.descriptor).wait() is None
    """,
    "nixl": """
        from nixl_support import acquainted
        def setup():
            near, far = acquainted()
            handle = near.agent.initialize_xfer("WRITE", near.ranges((0, MIB)), far.ranges((0, MIB)), "far")
            return lambda far=far: near.run(handle) is handle
    """,
    "mooncake": """
        from mooncake_support import Side
        def setup():
            near, far = Side(1), Side(2)
            return lambda: near.engine.transfer_sync_write(far.name, near.at(), far.at(), MIB) == 0
    """,
}

LOAD = """
import contextlib, os, signal, sys, threading
def load(move):
    with contextlib.suppress(Exception):
        while move():
            busy.set()
busy = threading.Event()
for _ in range(2):
    threading.Thread(target=load, args=[setup()], daemon=True).start()
busy.wait()
"""


@pytest.fixture(params=FRONT_DOORS)
def under_load(request, transport):
    return lambda code: run_python(textwrap.dedent(FRONT_DOORS[request.param]) + LOAD + textwrap.dedent(code))


def test_exit_with_work_in_flight(under_load):
    shared = set(Path("/dev/shm").glob("*polyrail*"))
    result = under_load("held = setup(); held(); sys.exit(7)")
    assert result.returncode == 7, result.stderr
    assert "panicked" not in result.stderr
    assert set(Path("/dev/shm").glob("*polyrail*")) <= shared


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_process(under_load, ending):
    result = under_load(f"""
        move = setup()
        threading.Timer(0.1, os.kill, [os.getpid(), {ending:d}]).start()
        while move():
            pass
    """)
    assert result.returncode == -ending, result.stderr


def test_a_forked_child_is_refused_the_old_engine_and_makes_its_own(under_load):
    result = under_load("""
        inherited = setup()
        for _ in range(5):
            assert inherited()
            if (child := os.fork()) == 0:
                with contextlib.suppress(Exception):
                    if inherited():
                        os._exit(3)
                del inherited
                sys.exit(0 if setup()() else 4)
            assert os.waitpid(child, 0)[1] == 0
        assert inherited()
    """)
    assert result.returncode == 0, result.stderr
    assert "panicked" not in result.stderr


def test_a_peer_keeps_writing_while_its_target_exits(transport, near, spawn):
    child = spawn("from mooncake_support import Side; far = Side(2)")
    peer = near.connect(child("far.name"))
    local, [remote] = near.allocate("1MiB"), peer.regions()
    child.process.stdin.close()
    while child.process.poll() is None:
        peer.write(local, remote, timeout=0.5).ended(timeout=10)
    child.process.stdout.close()
    assert child.process.returncode == 0


def test_a_forked_child_can_read_a_view_of_allocated_memory():
    result = run_python("""
        import os, sys, polyrail
        view = np.frombuffer(polyrail.Engine("127.0.0.1").allocate(MIB), np.uint8)
        view[-1] = 5
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else int(view[-1]))
    """)
    assert result.returncode == 5, result.stderr
