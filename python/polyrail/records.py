"""Plain data that an engine hands out."""

from typing import NamedTuple


class Notification(NamedTuple):
    sender: str
    """The sending engine's name."""
    incarnation: int
    message: bytes


class Rail(NamedTuple):
    """One local way out."""

    transport: str
    name: str
    address: str | None
    mbits: int | None
    """The speed that the link claims."""
    unused: str | None
    """Why it is not used."""


class Lane(NamedTuple):
    """A local rail and a remote one."""

    transport: str
    local: str
    remote: str
    up: int
    """How many connections it has now."""
    nbytes: int
    failures: int
    note: str


class Listed(NamedTuple):
    """One object of a store."""

    key: str
    size: int
    replicas: int
    pin: str | None


class Unmounted(NamedTuple):
    """What became of a mount's objects."""

    moved: int
    """How many pieces went to other mounts."""
    lost: int
    """How many objects found no room."""
    lost_keys: list[str]
    """The first 4096 of them."""
