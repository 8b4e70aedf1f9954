"""Plain data that engines and stores hand out. None is a tuple, so each can gain fields."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Notification:
    sender: str
    """The sending engine's name."""
    incarnation: int
    message: bytes


@dataclass(frozen=True, slots=True)
class Rail:
    """One local way out."""

    transport: str
    name: str
    address: str | None
    mbits: int | None
    """The speed that the link claims."""
    unused: str | None
    """Why it is not used."""


@dataclass(frozen=True, slots=True)
class Lane:
    """A local rail and a remote one."""

    transport: str
    local: str
    remote: str
    up: int
    """How many connections it has now."""
    nbytes: int
    failures: int
    note: str


@dataclass(frozen=True, slots=True)
class Listed:
    """One object of a store."""

    key: str
    size: int
    replicas: int
    pin: str | None


@dataclass(frozen=True, slots=True)
class Unmounted:
    """What became of a mount's objects."""

    moved: int
    """How many pieces went to other mounts."""
    lost: int
    """How many objects were lost, for lack of room or of time."""
    lost_keys: list[str]
    """The first 4096 of them."""
    lost_pinned: int = 0
    """How many of them were pinned."""
    stranded_pinned: int = 0
    """How many of the pinned ones there was room for."""
