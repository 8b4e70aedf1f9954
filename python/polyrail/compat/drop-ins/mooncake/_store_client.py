"""What the groups of `MooncakeDistributedStore`'s calls share."""

from collections.abc import Iterable

import polyrail
from mooncake._mounts import Mounts
from mooncake._setup import log
from mooncake._store_types import ReplicateConfig
from polyrail import _native

FAILED, INVALID = -1, -600
PLAIN = ReplicateConfig()

Keys = Iterable[str]


class Client:
    def __init__(self, store: polyrail.Store) -> None:
        self.store, self.mounts = store, Mounts(store)
        self.calls = _native.MooncakeCalls(store, lambda message: log.error("%s", message))


class Connected:
    _client: Client | None = None

    @property
    def _ready(self) -> Client:
        if (client := self._client) is None:
            raise polyrail.ClosedError("the store is closed, or its setup has not succeeded")
        return client
