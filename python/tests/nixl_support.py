"""An agent with registered memory, for the NIXL tests."""

import pytest

from nixl._api import nixl_agent, nixl_agent_config
from support import at, eventually, payload


class Side:
    def __init__(self, name, seed, **config):
        self.agent = nixl_agent(name, nixl_agent_config(capture_telemetry=True, **config))
        self.name, self.memory = name, payload(seed)
        self.registered = self.register(self.memory)

    def register(self, array):
        return self.agent.register_memory([(at(array), array.nbytes, 0, "")], "DRAM")

    def ranges(self, *ranges):
        """Descriptors for (offset, length) pairs of this side's memory."""
        return self.descs(*((at(self.memory, offset), length) for offset, length in ranges))

    def descs(self, *ranges):
        return self.agent.get_xfer_descs([(address, length, 0) for address, length in ranges], "DRAM")

    def finish(self, handle):
        eventually(lambda: self.agent.check_xfer_state(handle) != "PROC")
        assert self.agent.check_xfer_state(handle) == "DONE"

    def run(self, handle, *message):
        assert self.agent.transfer(handle, *message) in ("PROC", "DONE")
        self.finish(handle)
        return handle

    def receive(self, sender, count):
        messages = []

        def enough():
            messages.extend(self.agent.get_new_notifs().get(sender, []))
            return len(messages) >= count

        eventually(enough)
        return messages


def acquainted():
    near, far = Side("near", 1), Side("far", 2)
    near.agent.add_remote_agent(far.agent.get_agent_metadata())
    return near, far


def raises(error, status):
    """Clients match an error by its class or by its text."""
    return pytest.raises(error, match=f"NIXL_ERR_{status}")
