"""Polyrail moves memory between machines, over every NIC that each one has."""

import atexit

from polyrail import _native
from polyrail._native import Batch, Engine, Peer, Region, RemoteRegion, Transfer
from polyrail.errors import (
    BadAddressError,
    CancelledError,
    ClosedError,
    DeniedError,
    EarlierFailedError,
    Error,
    FaultError,
    ForkedError,
    InvalidError,
    LimitError,
    OutOfBoundsError,
    StaleError,
    TimedOutError,
    UnauthorizedError,
    UnknownRegionError,
    UnreachableError,
    VersionError,
)
from polyrail.records import Lane, Notification, Rail

__version__ = _native.VERSION

__all__ = [
    "BadAddressError",
    "Batch",
    "CancelledError",
    "ClosedError",
    "DeniedError",
    "EarlierFailedError",
    "Engine",
    "Error",
    "FaultError",
    "ForkedError",
    "InvalidError",
    "Lane",
    "LimitError",
    "Notification",
    "OutOfBoundsError",
    "Peer",
    "Rail",
    "Region",
    "RemoteRegion",
    "StaleError",
    "TimedOutError",
    "Transfer",
    "UnauthorizedError",
    "UnknownRegionError",
    "UnreachableError",
    "VersionError",
]

atexit.register(_native.close_all)
