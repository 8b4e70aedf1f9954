"""Turns the arguments of `MooncakeDistributedStore.setup` into a client."""

import ipaddress
import os
import re
import socket
from collections.abc import Mapping

import polyrail
from mooncake import _setup
from mooncake._setup import InnerTransferEngine, say_once
from polyrail._secrets import hide

# A master that is started along with its clients may be this late.
_MASTER_WAIT = 5.0
_DEFAULT_SEGMENT_BYTES = 16 << 20
# Mooncake reads the first spelling, and its clients' own files have the second.
_SPELLINGS = {"master_server_address": "master_server_addr", "device_name": "rdma_devices"}


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def connect(
    local_hostname: str,
    metadata_server: str,
    segment_size: int | str,
    protocol: str,
    devices: str,
    master: str,
    shared: InnerTransferEngine | None,
) -> polyrail.Store:
    if metadata_server not in ("", "P2PHANDSHAKE"):
        say_once(f"ignoring the metadata server {hide(metadata_server)!r}: the master introduces the clients")
    master, host = _in_cluster(master), _host_of(local_hostname)
    is_misnamed = shared is None and is_cut_off(host, master)
    if is_misnamed:
        say_once(f"listening on every interface, since {local_hostname!r} cannot reach the master {master!r}")
    engine = (shared or _setup.start("0.0.0.0" if is_misnamed else local_hostname, protocol, devices)).engine
    name = engine.address if is_misnamed else join_address(host, engine.address.rpartition(":")[2])
    try:
        return polyrail.Store(master, lend=segment_size, name=name, engine=engine, master_wait=_MASTER_WAIT)
    except BaseException:
        if shared is None:
            engine.close()
        raise


def connect_alone(master: str) -> polyrail.Store:
    return polyrail.Store(_in_cluster(master), master_wait=_MASTER_WAIT)


def connect_as_configured(config: Mapping[str, object]) -> polyrail.Store:
    settings: dict[str, str] = {}
    for key, value in config.items():
        name, text = _SPELLINGS.get(key, key), "" if value is None else str(value)
        if text and settings.setdefault(name, text) != text:
            both = f"{hide(settings[name])!r} and {hide(text)!r}"
            raise polyrail.InvalidError(f"{name} has two spellings, and they differ: {both}")
    if "local_hostname" not in settings:
        raise polyrail.InvalidError("the configuration has no local_hostname")
    if settings.pop("tenant_id", "default") != "default":
        raise polyrail.InvalidError("tenant_id is not supported: every client of a master sees the same keys")
    if settings.pop("enable_ssd_offload", "false").lower() not in ("false", "0"):
        raise polyrail.InvalidError("enable_ssd_offload and ssd_offload_path are not supported: objects stay in memory")
    settings.pop("local_buffer_size", None)
    arguments = (
        settings.pop("local_hostname"),
        settings.pop("metadata_server", ""),
        settings.pop("global_segment_size", _DEFAULT_SEGMENT_BYTES),
        settings.pop("protocol", ""),
        settings.pop("rdma_devices", ""),
        settings.pop("master_server_addr", "127.0.0.1"),
    )
    if settings:
        say_once(f"these settings have no meaning in Polyrail: {sorted(settings)}")
    return connect(*arguments, None)


def is_cut_off(host: str, master: str) -> bool:
    """Whether `host` is on loopback, as SGLang's default is, while a master is elsewhere."""
    masters = re.split("[,;]", master.removeprefix("etcd://").partition("/")[0])
    if not (own := _resolve(host)) or not all(address.is_loopback for address in own):
        return False
    theirs = (address for name in masters for address in _resolve(_host_of(name.strip())))
    return any(not (address.is_loopback or address.is_unspecified) for address in theirs)


def _host_of(address: str) -> str:
    host, colon, _ = address.rpartition(":")
    return host if colon and (host.endswith("]") or ":" not in host) else address


def _resolve(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Empty for a bad name, which the engine or the store then explains."""
    try:
        return [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host.strip("[]"), None)]
    except (OSError, ValueError):
        return []


def _in_cluster(master: str) -> str:
    if "://" in master and not master.startswith("etcd://"):
        raise polyrail.InvalidError(f"a master is found by its address or through etcd, not by {hide(master)!r}")
    if hide(master) != master:
        raise polyrail.InvalidError(f"a master is found without a user, password or query, unlike {hide(master)!r}")
    if master.startswith("etcd://") and "/" not in master.removeprefix("etcd://"):
        return f"{master}/{os.environ.get('MC_STORE_CLUSTER_ID') or 'mooncake_cluster'}"
    return master
