"""ipcctl's views of a live sidecar."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from harness.engine import chain
from harness.sidecar import BUILD, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 5)


def test_every_command_shows_what_happened_as_text_and_as_json(sidecar, engines):
    engine = engines(sidecar, instance="engine-7", factors={"model": "m\x1b[2J"})
    engine.save(KEYS)
    with engine.cache.lookup(KEYS).wait() as hit:
        status, (client,), (namespace,), (ring,), entries = map(
            sidecar.ctl, ("status", "clients", "namespaces", "rings", "dump")
        )
    assert (status["blocks"], status["pins"], status["counters"]["hit_keys"]) == (5, 5, 5)
    assert (client["instance"], client["leases"], client["saved_bytes"]) == ("engine-7", 1, 20480)
    assert (namespace["namespace"], namespace["blocks"]) == (client["namespace"], 5)
    assert (ring["sq_tail"], ring["cq_head"], ring["oldest_seconds"]) == (2, 2, None)
    assert [(e["op"], e["count"], e["lease"]) for e in entries] == [
        ("save", 5, None),
        ("lookup", 5, hit.token.number),
    ]
    for command, expected in [
        ("status", "20KiB"),
        ("clients", "engine-7"),
        ("namespaces", "model=m?[2J"),
        ("rings", "SQ-DEPTH"),
        ("dump", "lookup"),
    ]:
        assert expected in run("ipcctl", command, env={"KVRING_SOCKET": sidecar.socket}).stdout


@pytest.mark.parametrize("stop", [lambda s: s.stuck("control"), lambda s: s.frozen()])
def test_the_rings_can_be_read_while_the_sidecar_is_stuck(sidecar, engines, stop):
    cache = engines(sidecar).cache
    with stop(sidecar):
        lookups = [cache.lookup(KEYS, timeout=60) for _ in range(3)]
        lookups[1].cancel()
        (ring,) = sidecar.ctl("rings")
        assert (ring["sq_head"], ring["sq_tail"], ring["sq_depth"]) == (0, 4, 4)
        assert 0 < ring["oldest_seconds"] < 60
        assert [entry["state"] for entry in sidecar.ctl("dump")] == [
            "queued",
            "cancelled",
            "queued",
            "queued",  # the word to the sidecar that one is cancelled
        ]


def test_status_says_that_the_control_thread_is_stuck(sidecar):
    with sidecar.stuck("control"):
        result = run("ipcctl", "status", "--socket", sidecar.socket)
    assert result.returncode == 1
    assert "the control thread has not answered" in result.stderr


def test_mistakes_are_explained(folder):
    assert "did you mean status?" in run("ipcctl", "stauts").stderr
    assert "start kvringd" in run("ipcctl", "status", "--socket", folder / "none").stderr
    for words in (["status", "now"], ["drop"], ["--json", "doctor"]):
        result = run("ipcctl", *words)
        assert (result.returncode, "write it as: ipcctl" in result.stderr) == (2, True)


def test_a_recording_goes_to_the_standard_output_for_a_dash(sidecar):
    result = run("ipcctl", "record", "-", "--duration", "1ms", "--socket", sidecar.socket)
    assert (result.returncode, "recorded 0 lookups" in result.stderr) == (0, True)


@contextlib.contextmanager
def running(*arguments):
    command = [BUILD / "bin/ipcctl", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as it:
        try:
            yield it
        finally:
            it.kill()


def test_trace_follows_a_tenants_operations_with_their_timings(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"a={folder}/a")
    ours, theirs = engines(f"{folder}/a", instance="ours"), engines(sidecar, instance="theirs")
    ours.save(chain("before", 1))
    with (
        running("trace", "--socket", f"{folder}/a", "--count", 3, "--json") as own,
        running("trace", "--socket", sidecar.socket, "--count", 4) as everything,
    ):
        assert "following" in own.stderr.readline()
        assert "TOTAL" in everything.stdout.readline()
        theirs.save(KEYS), ours.save(KEYS), ours.fetch(chain("a", 7))
        rows = [json.loads(line) for line in own.stdout]
        lines = everything.stdout.readlines()
    assert [(r["op"], r["keys"], r["count"], r.get("moved_bytes")) for r in rows] == [
        ("save", 5, 5, 20480),
        ("lookup", 7, 5, None),
        ("load", 5, 5, 20480),
    ]
    assert all(0 <= row.get("wait_seconds", 0) < row["total_seconds"] for row in rows)
    assert abs(rows[0]["time"] - time.time()) < 60
    assert ("theirs" in lines[0], lines[2].endswith("ours ram=5\n")) == (True, True)


def test_trace_says_when_it_fell_behind(sidecar, engines):
    cache = engines(sidecar).cache
    with running("trace", "--socket", sidecar.socket, "--slower-than", "1h") as trace:
        trace.stdout.readline()
        trace.send_signal(signal.SIGSTOP)
        for _ in range(9):
            [lookup.wait() for lookup in [cache.lookup(KEYS, timeout=60) for _ in range(990)]]
        trace.send_signal(signal.SIGCONT)
        assert "too fast to be followed" in trace.stderr.readline()


def test_top_without_a_terminal_prints_rates_and_outlasts_a_restart(sidecar, engines):
    engine = engines(sidecar)
    engine.save(KEYS)
    with running("top", "--socket", sidecar.socket, "--json", "--interval", "50ms") as top:
        samples = map(json.loads, top.stdout)
        assert next(samples)["used_bytes"] == 20480
        engine.fetch(chain("a", 10))
        assert next(s for s in samples if s["hit_ratio"] is not None)["hit_ratio"] == 0.5
        sidecar.restart()
        assert next(s for s in samples if s["used_bytes"] == 0)
        assert next(samples)["loaded_bytes_a_second"] == 0


@pytest.mark.parametrize(("columns", "rows_of_graphs"), [(30, 4), (80, 2), (200, 1)])
def test_top_fits_a_terminal_and_shows_names_as_plain_text(
    sidecar, engines, folder, columns, rows_of_graphs
):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    engine = engines(sidecar, instance="\u5f15\u64ce%s%n" + "x" * 200)

    def tmux(*arguments):
        command = ["tmux", "-u", "-f", "/dev/null", "-S", folder / "tmux", *map(str, arguments)]
        env = os.environ | {"LD_PRELOAD": ""}  # a sanitizer's runtime
        return subprocess.run(command, capture_output=True, text=True, check=False, env=env)

    def busy_screen():
        engine.save(KEYS), engine.fetch(KEYS)
        screen = tmux("capture-pane", "-p").stdout
        return "\u2588" in screen and "hit ratio 100.0%" in screen and screen

    top = f"env -u COLUMNS -u LINES LC_ALL=C.UTF-8 {BUILD}/bin/ipcctl top --interval 100ms"
    top += f" --socket {sidecar.socket}"
    tmux("new-session", "-d", "-x", columns, "-y", 24, top)
    try:
        screen = eventually(busy_screen)
        titles = [line for line in screen.splitlines() if " top " in line]
        assert len(titles) == rows_of_graphs
        assert columns < 80 or screen.count("test: \u5f15\u64ce%s%nx") == 1
        tmux("send-keys", "q")
        eventually(lambda: tmux("has-session").returncode != 0, "q quits")
    finally:
        tmux("kill-server")
