"""An engine with registered memory, for the Mooncake tests."""

from mooncake.engine import TransferEngine
from support import at, eventually, payload


class Side:
    def __init__(self, seed, host="127.0.0.1"):
        self.memory, self.engine = payload(seed), TransferEngine()
        assert self.engine.initialize(host, "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(at(self.memory), self.memory.nbytes) == 0
        self.name = f"127.0.0.1:{self.engine.get_rpc_port()}"

    def at(self, offset=0):
        return at(self.memory, offset)

    def status(self, batch_id):
        assert 0 < batch_id < 1 << 63
        return eventually(lambda: self.engine.transfer_check_status(batch_id))
