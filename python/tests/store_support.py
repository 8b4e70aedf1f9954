"""`mooncake_master` as a process: Polyrail's, or the original under --originals."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support import eventually, free_port

COMPAT = [sys.executable, "-m", "polyrail", "compat", "run", "--"]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Master:
    def __init__(self, folder, *flags, original=False, port=None):
        self.port, self.log = port or free_port(), folder / "master.log"
        self.address = f"127.0.0.1:{self.port}"
        program = [Path(sys.executable).with_name("mooncake_master")] if original else [*COMPAT, "mooncake_master"]
        where = [] if port else ["--rpc_address=127.0.0.1", f"--rpc_port={self.port}"]
        self.arguments, self.environment = [*program, *where, *flags], {**os.environ, "XDG_STATE_HOME": str(folder)}
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.arguments, env=self.environment, stdout=log, stderr=log, start_new_session=True
            )
        eventually(lambda: listens(self.port) or self.process.poll() is not None, seconds=30, pause=0.02)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
