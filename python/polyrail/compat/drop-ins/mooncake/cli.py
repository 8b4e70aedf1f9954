"""`mooncake_master`, as `polyrail master`. The original package's script of that name also ends up in `main`."""

import fcntl
import re
import socket
import struct
import sys

from mooncake import _flag_reader
from mooncake._flag_reader import FlagError
from mooncake._master_flags import UNSUPPORTED
from mooncake._store_setup import join_address
from polyrail import __main__ as command
from polyrail import _secrets

HELP = """\
mooncake_master [FLAG...] runs `polyrail master`. These flags count:

  --rpc_address=0.0.0.0 or --rpc_interface=NAME   where to listen
  --rpc_port=50051 or --port
  --enable_ha --etcd_endpoints=HOST:PORT;...      elect a leader through etcd; also --ha_backend_connstring
  --cluster_id=NAME                               tells stores in one etcd apart
  --client_ttl=SECONDS                            silence after which a holder is no longer read from
  --default_kv_lease_ttl=MILLISECONDS             how long a key that was looked up is kept from eviction
  --default_kv_soft_pin_ttl=MILLISECONDS          both also take a unit: ms, s, m or h
  --metrics_port=PORT --metrics_host=ADDRESS      serve /metrics, /health and /get_all_segments
  --flagfile=FILE,...                             more flags, one on each line; also --fromenv and --tryfromenv
  --config_path=FILE                              the same names, in JSON or flat YAML

Mooncake's flags for disks, snapshots, tenants and events are refused, as is any flag that it does not have. Its
other flags get a notice.

Only this machine is admitted, unless POLYRAIL_TOKEN is the same secret on every machine, or the master is started
by `polyrail compat run --no-token`."""

_SIOCGIFADDR = 0x8915
_DEFAULT_PORT = 50051
_DEFAULT_METRICS_PORT = 9003
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}


def main() -> int:
    try:
        flags = _flag_reader.read(sys.argv[1:])
        if "true" in [flags.pop(name, "false") for name in ("help", "helpfull", "helpshort")]:
            print(HELP)
            return 0
        sys.argv[1:] = ["--version"] if flags.pop("version", "false") == "true" else _arguments(flags)
    except FlagError as error:
        sys.exit(f"mooncake_master: {error}")
    return command.main()


def _arguments(flags: dict[str, str]) -> list[str]:
    """Those of `polyrail`. Each step takes the flags that it acts on out of `flags`."""
    _refuse_unsupported(flags)
    arguments = ["master", *_addresses(flags), *_election(flags), *_timeouts(flags)]
    if flags:
        print(f"mooncake_master: these flags have no meaning in Polyrail: {sorted(flags)}", file=sys.stderr)
    return arguments


def _refuse_unsupported(flags: dict[str, str]) -> None:
    for name, flag in UNSUPPORTED.items():
        default = str(flag.default).lower()
        if flags.pop(name, default) != default:
            raise FlagError(f"--{name} is supported only as {default or 'empty'}: {flag.reason}")


def _addresses(flags: dict[str, str]) -> list[str]:
    host = flags.pop("rpc_address", "") or "0.0.0.0"
    if interface := flags.pop("rpc_interface", ""):
        host = _address_of(interface)
    rpc_port = _port(flags, "rpc_port")
    port = _port(flags, "port")
    arguments = [f"--listen={join_address(host, rpc_port or port or _DEFAULT_PORT)}"]
    metrics_host = flags.pop("metrics_host", "")
    metrics_port = _port(flags, "metrics_port")
    if metrics_host or metrics_port:
        arguments.append(f"--metrics={join_address(metrics_host or host, metrics_port or _DEFAULT_METRICS_PORT)}")
    return arguments


def _port(flags: dict[str, str], name: str) -> int:
    text = flags.pop(name, "0")
    if not (text.isdecimal() and int(text) < 65536):
        raise FlagError(f"--{name} must be a number up to 65535, not {text!r}")
    return int(text)


def _address_of(interface: str) -> str:
    try:
        with socket.socket() as control:
            return socket.inet_ntoa(fcntl.ioctl(control, _SIOCGIFADDR, struct.pack("40s", interface.encode()))[20:24])
    except OSError as error:
        raise FlagError(f"the interface {interface!r} has no IPv4 address: {error.strerror}") from None


def _election(flags: dict[str, str]) -> list[str]:
    if flags.pop("enable_ha", "false") == "false":
        return []
    if (backend := flags.pop("ha_backend_type", "etcd")) != "etcd":
        raise FlagError(f"masters elect a leader through etcd, not {_secrets.hide(backend)!r}")
    connection_string = flags.pop("ha_backend_connstring", "")
    etcd_endpoints = flags.pop("etcd_endpoints", "")
    if not (endpoints := (connection_string or etcd_endpoints).removeprefix("etcd://")):
        raise FlagError("--enable_ha needs --etcd_endpoints")
    if _secrets.hide(endpoints) != endpoints:
        raise FlagError(f"etcd is reached without a user, password or query, unlike {_secrets.hide(endpoints)!r}")
    cluster = flags.pop("cluster_id", "") or "mooncake_cluster"
    return [f"--etcd={endpoints.strip(';').replace(';', ',')}", f"--cluster={cluster}"]


def _timeouts(flags: dict[str, str]) -> list[str]:
    arguments = []
    if (seconds := flags.pop("client_ttl", None)) is not None:
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", seconds):
            raise FlagError(f"--client_ttl must be a number of seconds, not {seconds!r}")
        arguments.append(f"--holder-timeout={seconds}")
    for name, option in ("default_kv_lease_ttl", "--lease"), ("default_kv_soft_pin_ttl", "--soft-pin"):
        if (text := flags.pop(name, None)) is not None:
            arguments.append(f"{option}={_seconds(name, text)}")
    return arguments


def _seconds(name: str, text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*(ms|s|m|h|)", text.lower())):
        raise FlagError(f"--{name} must be milliseconds, or a time such as 30m, not {text!r}")
    return float(match[1]) * _MILLISECONDS[match[2]] / 1000


if __name__ == "__main__":
    sys.exit(main())
