"""Health, metrics, logs and the service manager."""

import fcntl
import json
import os
import re
import socket
from pathlib import Path

import pytest

from harness import web
from harness.cluster import PATIENT
from harness.engine import chain
from harness.gpu import GpuMemory
from harness.meta import Meta
from harness.raw_client import RawClient
from harness.sidecar import ROOT, Sidecar, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 6)
HOSTILE = 'x"} 1\n\\\x1b[2J\u202e\u2028%n'
PLAIN = 'x"} 1?\\?[2J??????%n'


def test_no_port_is_open_unless_asked_for(sidecar):
    held = set(sidecar.descriptors().values())
    rows = (Path("/proc/net/tcp").read_text() + Path("/proc/net/tcp6").read_text()).splitlines()
    assert not held & {f"socket:[{row.split()[9]}]" for row in rows}


def test_the_port_is_read_only_and_a_bad_or_taken_one_is_refused(sidecars, folder):
    sidecar = sidecars(*web.FLAGS)
    assert web.get(sidecar, "/healthz") == web.get(sidecar, "/readyz") == (200, "ok\n")
    assert web.get(sidecar, "/metrics", "HEAD") == (200, "")
    assert web.get(sidecar, "/metrics", "POST")[0] == 405
    assert web.get(sidecar, "/../etc/passwd")[0] == 404
    for address, message in [
        ("9090", "not HOST:PORT"),
        (re.findall("//(.*)", sidecar.log)[0], "use"),
    ]:
        result = run("kvringd", "--socket", folder / "other", "--http", address)
        assert (result.returncode, "--http" in result.stderr, message in result.stderr) == (1, 1, 1)


def test_a_sidecar_that_is_starting_is_alive_and_not_ready(folder, shm):
    sidecar = Sidecar(folder, *web.FLAGS, "--pool-file", shm / "pool")
    try:
        with (shm / "pool").open("w") as predecessor:
            fcntl.flock(predecessor, fcntl.LOCK_EX)
            sidecar.launch()
            assert web.get(sidecar, "/readyz") == (503, "starting\n")
            assert web.get(sidecar, "/healthz")[0] == 200
        eventually(lambda: web.get(sidecar, "/readyz")[0] == 200)
    finally:
        sidecar.kill()


def test_a_large_pool_serves_before_it_is_ready_and_shows_how_far_it_is(sidecars, engines):
    sidecar = sidecars(*web.FLAGS, "--pool-size", "6GiB", "--huge-pages=off")
    if not sidecar.threads("prefault"):
        pytest.skip("the pool was ready before the test could stop its thread")
    with sidecar.stuck("prefault"):
        engine = engines(sidecar)
        assert engine.save(KEYS) == engine.fetch(KEYS) == 6
        assert 256 << 20 <= web.metrics(sidecar)["kvring_pool_ready_bytes"] < 6 << 30
        assert web.get(sidecar, "/readyz")[0] == 200


@pytest.mark.parametrize(("thread", "problem"), [("control", "control thread"), ("copy", "moved")])
def test_a_stuck_thread_fails_the_health_check(sidecars, engines, thread, problem):
    sidecar = sidecars(*web.FLAGS, "--copy-timeout", "200ms")
    engine = engines(sidecar)
    with sidecar.stuck(thread):
        save = engine.cache.save(KEYS, range(6), timeout=60)
        assert eventually(lambda: problem in web.get(sidecar, "/healthz")[1])
        assert run("ipcctl", "health", "--socket", sidecar.socket).returncode == 1
    assert save.wait() == 6
    assert web.get(sidecar, "/healthz")[0] == 200
    assert sidecar.ctl("health") == {"alive": True}


def test_the_metrics_count_what_happened_on_two_hosts(cluster):
    a, b = cluster.host(*web.FLAGS, ssd="4MiB"), cluster.host(*web.FLAGS)
    a.save(KEYS), a.evict()
    b.fetch(chain("a", 8)), b.fetch(KEYS[:2])
    owner, fetcher = web.metrics(a.sidecar), web.metrics(b.sidecar)
    block = owner['kvring_copied_bytes_total{tenant="default",op="save"}'] / 6
    assert (
        owner['kvring_lent_blocks_total{tier="ssd"}'] == owner["kvring_evicted_blocks_total"] == 6
    )
    assert owner['kvring_ssd_blocks{ring="0"}'] == 6
    assert owner['kvring_peers{role="borrower",state="up"}'] == 1
    for name, value in {
        'kvring_hit_blocks_total{tenant="default",source="peer_ssd"}': 6,
        'kvring_hit_blocks_total{tenant="default",source="ram"}': 2,
        'kvring_missed_keys_total{tenant="default",cause="never_saved"}': 2,
        'kvring_lookup_keys_total{tenant="default"}': 10,
        'kvring_copied_bytes_total{tenant="default",op="load"}': 8 * block,
        'kvring_operation_seconds_bucket{op="lookup",le="+Inf"}': 2,
        'kvring_operation_seconds_count{op="load"}': 2,
        'kvring_peers{role="owner",state="up"}': 1,
        "kvring_directory_up": 1,
    }.items():
        assert fetcher[name] == value, name


def test_every_metric_has_a_sample_and_is_documented_and_the_dashboard_and_rules_use_no_other(
    cluster, folder, engines
):
    a, b = cluster.host(), cluster.host(*web.FLAGS, ssd="4MiB")
    a.save(KEYS), b.fetch(KEYS), engines(b.sidecar, memory=GpuMemory)
    with Meta(folder / "meta", *web.FLAGS) as meta:
        assert web.get(meta, "/healthz") == web.get(meta, "/readyz") == (200, "ok\n")
        text = web.get(b.sidecar, "/metrics")[1] + web.get(meta, "/metrics")[1]
    samples = [name for name, _ in web.SAMPLE.findall(text)]
    names = {sample.split("{")[0] for sample in samples}
    for name, kind in re.findall(r"# TYPE (\S+) (\S+)", text):
        assert name + "_count" * (kind == "histogram") in names
    documented = re.findall(r"`(kvring_[a-z_]+)`", (ROOT / "docs/monitoring.md").read_text())
    assert set(documented) == set(re.findall(r"# TYPE (\S+)", text))
    for path in (ROOT / "packaging/monitoring").iterdir():
        used = re.findall(r"(kvring_[a-z_]+)(\{[^}]*\})?", path.read_text().replace("\\", ""))
        assert len(used) > 10
        for name, selector in used:
            labels = re.findall(r'\w+="\w+"', selector)
            assert any(
                sample.split("{")[0] == name and all(label in sample for label in labels)
                for sample in samples
            ), (path.name, name, labels)


def test_the_directory_counts_its_entries_and_requests(folder, sidecars, engines):
    with Meta(folder / "meta", *web.FLAGS) as meta:
        sidecar = sidecars("--meta", meta.url, "--listen", "127.0.0.1:0", env=PATIENT)
        eventually(lambda: sidecar["cluster"]["asks_directory"])
        engine = engines(sidecar)
        engine.save(KEYS), engine.fetch(chain("b", 2), timeout=60), sidecar.ctl("flush")
        found = web.metrics(meta)
    assert (found["kvring_meta_entries"], found["kvring_meta_epochs_total"]) == (6, 1)
    assert found['kvring_meta_request_seconds_count{request="plan"}'] >= 1


def test_names_that_clients_chose_stay_plain_text(sidecars, engines):
    sidecar = sidecars(*web.FLAGS, "--log-format", "json", env={"KVRING_SOCKT": "x"})
    engines(sidecar, factors={"model": HOSTILE}, instance='e"\\%n').save(KEYS)
    engines(sidecar, factors={"model": "m"}).fetch(KEYS)
    label = PLAIN.replace("\\", "\\\\").replace('"', '\\"').replace(" ", "_")
    assert any(f'model="{label}"' in name for name in web.metrics(sidecar))
    assert f"m here, {PLAIN} there" in run("ipcctl", "why", "--socket", sidecar.socket).stdout
    assert PLAIN in run("ipcctl", "why", HOSTILE, "--socket", sidecar.socket).stderr
    eventually(lambda: "no instance" in sidecar.log)
    messages = [json.loads(line)["message"] for line in sidecar.log.splitlines()]
    assert any("instance 'e\"\\%n'" in message for message in messages)
    assert any(PLAIN in message for message in messages)


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_repeated_error_is_logged_once_and_then_counted(sidecars, form):
    sidecar = sidecars("--log-format", form)
    for command in ["nonsense"] * 20 + ["other"]:
        with RawClient(sidecar.socket) as client:
            client.command(command)
    eventually(lambda: "'other'" in sidecar.log)
    assert sidecar.log.count("nonsense") == 1
    sidecar.stop()
    first, last = (line for line in sidecar.log.splitlines() if "nonsense" in line)
    assert "repeats" not in first
    assert last.endswith("(repeats: 19)") if form == "text" else json.loads(last)["repeats"] == 19


def test_the_service_manager_hears_of_readiness_health_and_the_stop(sidecars, folder):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.settimeout(20)
        env = {"NOTIFY_SOCKET": str(folder / "notify"), "WATCHDOG_USEC": "900000"}
        with Meta(folder / "meta", env=env):
            assert manager.recv(64) == b"READY=1"
        assert manager.recv(64) == b"STOPPING=1"
        sidecar = sidecars(env=env)
        assert (manager.recv(64), manager.recv(64)) == (b"READY=1", b"WATCHDOG=1")
        with sidecar.stuck("control"):
            eventually(lambda: "the health check fails" in sidecar.log)
        sidecar.stop()
        assert b"STOPPING=1" in iter(lambda: manager.recv(64), None)


def test_a_stuck_sidecar_that_nobody_restarts_exits_and_frees_its_engine(sidecars, engines):
    sidecar = sidecars("--copy-timeout", "100ms", "--stuck-timeout", "300ms")
    engine = engines(sidecar)
    with sidecar.stuck("copy"):
        save = engine.cache.save(KEYS, range(len(KEYS)))
        eventually(lambda: "exiting after --stuck-timeout" in sidecar.log)
        eventually(lambda: len(os.listdir(f"/proc/{sidecar.process.pid}/fdinfo")) == 0)
    assert (sidecar.process.wait(20), save.wait()) == (1, 0)
