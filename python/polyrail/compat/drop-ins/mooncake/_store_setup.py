"""Turns the arguments of `MooncakeDistributedStore.setup` into a client."""

import os
from collections.abc import Mapping

import polyrail
from mooncake import _setup
from mooncake._setup import InnerTransferEngine, say_once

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
        say_once(f"ignoring the metadata server {metadata_server!r}: the master introduces the clients")
    engine = (shared or _setup.start(local_hostname, protocol, devices)).engine
    host, colon, _ = local_hostname.rpartition(":")
    has_port = colon and (host.endswith("]") or ":" not in host)
    name = join_address(host if has_port else local_hostname, engine.address.rpartition(":")[2])
    try:
        return polyrail.Store(
            _in_cluster(master), lend=segment_size, name=name, engine=engine, master_wait=_MASTER_WAIT
        )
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
            raise polyrail.InvalidError(f"{name} has two spellings, and they differ: {settings[name]!r} and {text!r}")
    if "local_hostname" not in settings:
        raise polyrail.InvalidError("the configuration has no local_hostname")
    if settings.pop("tenant_id", "default") != "default":
        raise polyrail.InvalidError("tenant_id is not supported: every client of a master sees the same keys")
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


def _in_cluster(master: str) -> str:
    if master.startswith("etcd://") and "/" not in master.removeprefix("etcd://"):
        return f"{master}/{os.environ.get('MC_STORE_CLUSTER_ID') or 'mooncake_cluster'}"
    return master
