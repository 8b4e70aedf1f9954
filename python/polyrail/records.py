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
