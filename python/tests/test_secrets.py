"""Who is admitted, and what is never printed."""

import os
import subprocess
import sys

import pytest

import polyrail
from manual import ALONE
from mooncake.engine import TransferEngine
from mooncake.store import MooncakeDistributedStore
from polyrail import _secrets
from support import MIB, run_python

SERVERS = """
import polyrail, subprocess, sys
from mooncake.engine import TransferEngine
from nixl._api import nixl_agent, nixl_agent_config

engine = polyrail.Engine("0.0.0.0:7001", **eval(sys.argv[1]))
agent = nixl_agent("agent", nixl_agent_config(enable_listen_thread=True, listen_port=7002))
transfer_engine = TransferEngine()
assert transfer_engine.initialize("10.9.0.1:7003", "P2PHANDSHAKE", "tcp", "") == 0
master = subprocess.Popen(["mooncake_master", "--rpc_port=7004"], stdout=subprocess.PIPE)
master.stdout.readline()
for machine in [], ["ip", "netns", "exec", "other"]:
    subprocess.run([*machine, sys.executable, "-c", sys.argv[2]], check=True)
"""

CALLER = """
import polyrail
engine = polyrail.Engine()
for port in 7001, 7002, 7003, 7004:
    try:
        (polyrail.Store if port == 7004 else engine.connect)(f"10.9.0.1:{port}")
        print("admitted", end=" ")
    except polyrail.UnauthorizedError as error:
        print("refused" if "POLYRAIL_TOKEN" in str(error) else error, end=" ")
"""

TWO_MACHINES = """
mount -t tmpfs none /run
ip netns add other
ip link add eth0 type veth peer name eth0 netns other
ip address add 10.9.0.1/24 dev eth0
ip -n other address add 10.9.0.2/24 dev eth0
for link in lo eth0; do ip link set $link up; ip -n other link set $link up; done
until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done
exec "$@"
"""


@pytest.mark.parametrize(
    ("flags", "keywords", "token", "from_elsewhere"),
    [
        ([], "{}", "", ["refused"] * 4),
        ([], "dict(no_token=True)", "", ["admitted", "refused", "refused", "refused"]),
        (["--no-token"], "{}", "", ["admitted"] * 4),
        (["--no-token"], "dict(no_token=False)", "", ["refused", "admitted", "admitted", "admitted"]),
        ([], "{}", "secret", ["admitted"] * 4),
    ],
)
def test_other_machines_need_a_token_or_the_opt_out(tmp_path, flags, keywords, token, from_elsewhere):
    if subprocess.run([*ALONE, "true"]).returncode != 0:
        pytest.skip("it needs namespaces of its own")
    environment = {
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        "XDG_STATE_HOME": str(tmp_path),
        "POLYRAIL_TOKEN": token,
    }
    compat = [sys.executable, "-m", "polyrail", "compat", "run", *flags, "--"]
    program = [*ALONE, "sh", "-ec", TWO_MACHINES, "sh", *compat, sys.executable, "-c", SERVERS, keywords, CALLER]
    result = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["admitted"] * 4 + from_elsewhere, result.stderr


@pytest.mark.parametrize("start", [lambda **keywords: polyrail.Engine("127.0.0.1", **keywords), polyrail.Store])
def test_a_token_that_is_blank_or_contradicted_is_refused(start):
    with pytest.raises(polyrail.InvalidError, match="empty"):
        start(token=" \n")
    with pytest.raises(polyrail.InvalidError, match="NO_TOKEN") as refusal:
        start(token="hunter2", no_token=True)
    assert "hunter2" not in str(refusal.value)


def test_a_token_is_trimmed_wherever_it_is_given(monkeypatch):
    with polyrail.Engine("127.0.0.1", token="secret\r\n") as engine, polyrail.Store(token=" secret\n", lend=MIB) as own:
        monkeypatch.setenv("POLYRAIL_TOKEN", "secret\t")
        with polyrail.Engine("127.0.0.1") as caller, polyrail.Store(own.master) as store:
            assert caller.connect(engine.address).name == engine.name
            assert store.put("key", b"value") and own.get("key") == b"value"


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("etcd://a:1,b:2/blue", "etcd://a:1,b:2/blue"),
        ("redis://:hunter2@host:6379/0", "redis://***@host:6379/0"),
        ("root:hun/ter@2@host", "***@host"),
        ("http://host/metadata?key=hunter2", "http://host/metadata?***"),
        ("http://root:hun?ter2@host", "http://***"),
    ],
)
def test_addresses_are_shown_without_their_secrets(address, shown):
    assert _secrets.hide(address) == shown


def test_the_drop_ins_log_no_password(caplog):
    url = "redis://root:hunter2@127.0.0.1:1"
    assert TransferEngine().initialize("127.0.0.1", url, "tcp", "") == -1
    for master in url, url.replace("redis", "etcd"), url.removeprefix("redis://"):
        assert MooncakeDistributedStore().setup("127.0.0.1", url, 0, 0, "tcp", "", master) == -600
    assert MooncakeDistributedStore().setup({"master_server_addr": url, "master_server_address": "other"}) == -600
    assert caplog.text.count("***@127.0.0.1:1") == 6 and "hunter2" not in caplog.text


def test_a_store_shows_no_password_of_its_master():
    with pytest.raises(polyrail.Error) as refusal:
        polyrail.Store("etcd://root:hunter2@127.0.0.1:1", master_wait=0)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("start", ["Engine('127.0.0.1')", "Store()"])
def test_a_wrong_log_level_is_an_error(start):
    assert run_python(f"import polyrail; polyrail.{start}", POLYRAIL_LOG="warning").returncode == 0
    complaint = run_python(f"import polyrail; polyrail.{start}", POLYRAIL_LOG="verbose").stderr
    assert "InvalidError: POLYRAIL_LOG" in complaint
