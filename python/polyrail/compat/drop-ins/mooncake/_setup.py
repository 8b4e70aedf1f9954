"""Turns Mooncake's arguments and environment variables into an engine."""

import contextlib
import functools
import logging
import os
from dataclasses import dataclass, field
from threading import Lock

import polyrail
from polyrail import _native

log = logging.getLogger("polyrail.compat.mooncake")

# Peers that restart on new ports leave their old names behind, so the one used least recently gives way.
MOST_PEERS = 1024


@dataclass
class InnerTransferEngine:
    """What `TransferEngine.get_engine` gives: a started engine and its registered memory."""

    engine: polyrail.Engine
    local: _native.LocalMap
    directory: _native.Directory
    registering: Lock = field(default_factory=Lock)


def start(local_hostname: str, protocol: str, device_name: str) -> InnerTransferEngine:
    timeout = _transfer_timeout()
    engine = _listen(local_hostname, timeout)
    if protocol not in ("", "tcp"):
        transports = sorted({rail.transport for rail in engine.rails() if rail.unused is None})
        say_once(f"the protocol {protocol!r} is not available; using {' and '.join(transports)}")
    if device_name:
        say_once(f"ignoring the devices {device_name!r}: POLYRAIL_RAILS chooses the interfaces")
    local = _native.LocalMap(engine)
    return InnerTransferEngine(engine, local, _native.Directory(local, timeout, MOST_PEERS))


@functools.cache
def say_once(notice: str) -> None:
    log.warning("%s", notice)


def _listen(address: str, timeout: float) -> polyrail.Engine:
    """A port in `address` is only a wish: Mooncake ignores it, so several engines may be given the same one."""
    host, colon, port = address.rpartition(":")
    if colon and (host.endswith("]") or ":" not in host):
        wished = [address] if port != "0" else []
    else:
        host, wished = f"[{address}]" if colon and not address.startswith("[") else address, []
    *others, last = wished + [f"{host}:{port}" for port in _allowed_ports()]
    for choice in others:
        with contextlib.suppress(polyrail.BadAddressError):
            return polyrail.Engine(choice, timeout=timeout)
    return polyrail.Engine(last, timeout=timeout)


def _allowed_ports() -> range:
    bounds = os.environ.get("MC_MIN_RPC_PORT"), os.environ.get("MC_MAX_RPC_PORT")
    if not any(bounds):
        return range(1)
    low, high = bounds[0] or "15000", bounds[1] or "17000"
    if not (low.isdecimal() and high.isdecimal() and 0 < int(low) <= int(high) < 65536):
        raise polyrail.InvalidError(f"MC_MIN_RPC_PORT and MC_MAX_RPC_PORT give no ports: {low!r} to {high!r}")
    return range(int(low), int(high) + 1)


def _transfer_timeout() -> float:
    for variable in ("MC_TRANSFER_TIMEOUT", "POLYRAIL_TIMEOUT"):
        if text := os.environ.get(variable):
            try:
                if (seconds := float(text)) > 0:
                    return seconds
            except ValueError:
                pass
            raise polyrail.InvalidError(f"{variable} must be a positive number of seconds, not {text!r}")
    return 30.0
