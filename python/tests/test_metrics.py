"""Metrics ports, read by Prometheus's own parsers."""

import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser

import polyrail
from store_support import COMPAT, Master
from support import MIB, eventually, free_port

HOSTILE = 'a"} 1\n\\\x1b[2J\u202ez'


def fetch(port, path):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}") as page:
        return page.read().decode()


def scrape(port):
    text = fetch(port, "/metrics")
    assert list(parser.text_string_to_metric_families(text))
    return [sample for family in strict_parser.text_string_to_metric_families(text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(it.value for it in samples if it.name == f"polyrail_{name}" and labels.items() <= it.labels.items())


def test_master_holder_and_engine_of_one_process_share_the_port_in_the_variable(monkeypatch):
    monkeypatch.setenv("POLYRAIL_METRICS", f"127.0.0.1:{(port := free_port())}")
    with polyrail.Store(name=HOSTILE, lend=MIB) as store, polyrail.Engine("127.0.0.1", name=HOSTILE) as engine:
        store.put("key", bytes(1000))
        assert store.get("key") == bytes(1000)
        engine.meet(engine.card).ping().wait()
        samples, shown = scrape(port), 'a"} 1\\n\\\\u{1b}[2J\\u{202e}z'
        assert total(samples, "mount_hits_total", holder=shown) == total(samples, "engine_up", engine=shown) == 1
        assert total(samples, "moved_bytes_total", side="target", op="write") == 1000
        assert total(samples, "transfer_seconds_count", peer=shown) == 1
        assert len(fetch(port, "/health").splitlines()) == 4


def test_an_engine_takes_the_address_as_an_argument():
    with polyrail.Engine("127.0.0.1", name="own", metrics=f"127.0.0.1:{(port := free_port())}"):
        assert total(scrape(port), "engine_up", engine="own") == 1
    with pytest.raises(polyrail.Error, match="host:port"):
        polyrail.Engine("127.0.0.1", metrics="9400")


def test_workers_on_the_drop_ins_take_a_port_each(monkeypatch):
    monkeypatch.setenv("POLYRAIL_METRICS", f"127.0.0.1:{(port := free_port())}-{port + 1}")
    starts = [
        "from nixl import nixl_agent; it = nixl_agent('worker')",
        "from mooncake.engine import TransferEngine as E; it = E()\n"
        "it.initialize('127.0.0.1', 'P2PHANDSHAKE', 'tcp', '')",
    ]
    commands = [[*COMPAT, sys.executable, "-c", f"{start}; print(flush=True); input()"] for start in starts]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for command in commands]
    try:
        assert [worker.stdout.readline() for worker in workers] == [b"\n"] * 2
        pages = [scrape(port), scrape(port + 1)]
    finally:
        for worker in workers:
            worker.communicate(b"\n")
    assert [total(page, "engine_up") for page in pages] == [1, 1]
    assert sum(total(page, "engine_up", engine="worker") for page in pages) == 1


def test_mooncake_master_serves_metrics_and_health_on_its_metrics_port(tmp_path):
    with Master(tmp_path, f"--metrics_port={(port := free_port())}"):
        # The master listens a moment before it has anything on its page.
        eventually(lambda: "master_leads" in fetch(port, "/metrics") and total(scrape(port), "master_leads") == 1)
        assert '"detail": "the master leads' in fetch(port, "/health")


def test_missed_lookups_and_refused_puts_are_counted(monkeypatch):
    monkeypatch.setenv("POLYRAIL_METRICS", f"127.0.0.1:{(port := free_port())}")
    with polyrail.Store(lend=MIB) as store:
        store.put("present", b"value")
        assert store.exists_many(["present", "absent", "missing"]) == [True, False, False]
        with pytest.raises(polyrail.TooLargeError):
            store.put("large", bytes(2 * MIB))
        samples = scrape(port)
        assert [total(samples, f"store_{it}_total") for it in ("lookup_hits", "lookup_misses", "refused_puts")] == [
            1,
            2,
            1,
        ]
