"""`ipcctl record` and `ipcctl estimate`, and `kvring-bench size` on what was recorded."""

import json
import os
import random
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import kvring
from harness import web
from harness.engine import Engine, chain
from harness.sidecar import BUILD, Sidecar, eventually, run
from report import estimate

pytestmark = pytest.mark.usefixtures("patient")

PAGE = 4096
Json = dict[str, Any]


class Recorder:
    def __init__(self, socket: str, path: Path, *flags: object) -> None:
        self.path = path
        command = [BUILD / "bin/ipcctl", "record", path, "--socket", socket, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True)
        assert self.process.stderr
        assert self.process.stderr.readline() == "ipcctl: recording\n"

    def lines(self) -> list[Json]:
        return [json.loads(line) for line in self.path.read_text().splitlines()]

    def wait(self, status: int = 0) -> list[Json]:
        self.said = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == status, self.said
        return self.lines()

    def stop(self) -> list[Json]:
        self.process.send_signal(signal.SIGINT)
        return self.wait()


@pytest.fixture
def record(folder: Path, sidecars: Any) -> Iterator[Any]:
    made: list[Recorder] = []

    def start(socket: str, *flags: object) -> Recorder:
        made.append(Recorder(socket, folder / f"trace-{len(made)}", *flags))
        return made[-1]

    yield start
    for recorder in made:
        recorder.process.kill()
        recorder.process.wait()


@pytest.fixture
def with_lru(monkeypatch: pytest.MonkeyPatch) -> None:
    """For all programs. On so little traffic, chance moves a policy that learns by points."""
    monkeypatch.setenv("KVRING_EVICTION", "lru")


def size(trace: Path, *flags: object) -> Json:
    result = run("kvring-bench", "size", "--trace", trace, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return {**json.loads(result.stdout), "said": result.stderr}


def estimates(socket: str) -> dict[str, Json]:
    result = run("ipcctl", "estimate", "--json", "--socket", socket)
    assert result.returncode == 0, result.stderr
    return {tenant["tenant"]: tenant for tenant in json.loads(result.stdout)["tenants"]}


def percents(sizes: list[Json]) -> list[float]:
    return [row["hit_percent"] for row in sizes]


def visit(engine: Engine, keys: list[bytes]) -> None:
    with engine.cache.lookup(keys).wait() as hit:
        known = hit.count
    if known < len(keys):
        parent = keys[known - 1] if known else None
        engine.cache.save(keys[known:], [0] * (len(keys) - known), parent).wait()


def chats(count: int, unit: int = 1) -> Iterator[tuple[list[bytes], list[bytes]]]:
    """Prompts after a common preamble, each with its answer, which the next turn contains."""
    generator, preamble = random.Random(1), chain("preamble", 2 * unit)
    histories: list[list[bytes]] = []
    for number in range(count):
        goes_on = len(histories) > 25 and generator.random() < 0.8
        history = histories.pop(-generator.randint(1, 25)) if goes_on else preamble
        prompt = history + chain(("asked", number), generator.randint(unit, 5 * unit))
        answer = chain(("answered", number), generator.randint(1, 3 * unit))
        if len(prompt) < 30 * unit:
            histories.append(prompt + answer)
        yield prompt, answer


class LikeVllm:
    """A scheduler and its workers, of which the first two are the same shard."""

    def __init__(self, sidecar: Sidecar, engines: Any) -> None:
        self.workers = [
            engines(sidecar, instance="e", shard=shard, shards=2, blocks=1, layers=1, piece=2048)
            for shard in (0, 0, 1)
        ]
        self.scheduler = kvring.attach(None, {"model": "test"}, socket=sidecar.socket, instance="e")
        self.random = random.Random(2)
        self.requests = self.asked = self.hit = 0

    def serve(self, prompt: list[bytes], answer: list[bytes], chunk: int) -> None:
        own = self.random.choice([0, 0, 0, 0, 2, len(prompt)])  # in the engine's own cache
        stored = self._load(prompt[own:]) if own < len(prompt) else 0
        keys = prompt + answer
        if self.random.random() < 0.1:  # it was aborted
            return
        for first in range(0 if own else stored, len(keys), chunk):
            part, parent = keys[first : first + chunk], keys[first - 1] if first else None
            for save in [w.cache.save(part, [0] * len(part), parent) for w in self.workers]:
                save.wait()

    def _load(self, keys: list[bytes]) -> int:
        self.scheduler.probe(keys).wait()
        self.scheduler.prefetch(keys).wait()
        if self.random.random() < 0.3:  # it had no room
            self.scheduler.lookup(keys, ram_only=True).wait().release()
        with self.scheduler.lookup(keys, ram_only=True).wait() as hit:
            if hit.count:
                for worker in self.workers[1:]:
                    worker.cache.load(hit.token, [0] * hit.count).wait()
            self.requests += 1
            self.asked += len(keys)
            self.hit += hit.count
            return int(hit.count)

    def serve_chats(self, count: int, unit: int) -> float:
        for prompt, answer in chats(count, unit):
            self.serve(prompt, answer, 4 * unit)
        self.scheduler.close()
        return 100 * self.hit / self.asked


@pytest.mark.usefixtures("with_lru")
def test_the_estimate_and_a_recording_foretell_real_sidecars_under_an_engines_traffic(
    sidecars: Any, engines: Any, record: Any
) -> None:
    half, whole, twice = (sidecars("--pool-size", blocks * PAGE) for blocks in (100, 200, 400))
    recorder, engine = record(whole.socket), LikeVllm(whole, engines)
    real = [
        e.serve_chats(300, 1) for e in (LikeVllm(half, engines), engine, LikeVllm(twice, engines))
    ]
    assert real[0] + 10 < real[1] < real[2] - 10

    live = estimates(whole.socket)["default"]
    assert whole["lookups"] > engine.requests == live["lookups"]
    assert live["sampled_keys"] == live["lookup_keys"] == engine.asked
    assert live["measured_hit_percent"] == pytest.approx(real[1])
    assert percents(live["sizes"])[:3] == pytest.approx(real, abs=1.5)
    assert [row["has_filled"] for row in live["sizes"]] == [True] * 4

    saves = [line for line in recorder.stop() if "saved_ids" in line]
    assert len(saves) == whole["saves"] / 3
    report = size(recorder.path, "--pool-sizes", "400KiB,800KiB,1600KiB", "--ssd-sizes", 0)
    assert (report["requests"], report["block_bytes"]) == (engine.requests, PAGE)
    assert report["hit_percent_as_recorded"] == pytest.approx(real[1])
    assert percents(report["sizes"]) == pytest.approx(real, abs=1.5)


@pytest.mark.usefixtures("with_lru")
def test_a_sample_of_the_keys_of_two_models_gives_what_a_replay_of_all_does(
    sidecars: Any, engines: Any, record: Any
) -> None:
    sidecar = sidecars("--pool-size", "256MiB", "--huge-pages=off")
    recorder, large = record(sidecar.socket), engines(sidecar, blocks=1, layers=1, piece=3 * PAGE)
    engine = LikeVllm(sidecar, engines)
    for number, (prompt, answer) in enumerate(chats(150, 200)):
        engine.serve(prompt, answer, 800)
        visit(large, chain(number % 40, 60))
    engine.scheduler.close()
    live = estimates(sidecar.socket)["default"]
    assert live["sampled_keys"] < live["lookup_keys"] / 3
    recorder.stop()
    replayed = percents(
        size(recorder.path, "--pool-sizes=128M,256M,512M,1G", "--ssd-sizes=0")["sizes"]
    )
    assert replayed[0] + 10 < replayed[3]
    assert percents(live["sizes"]) == pytest.approx(replayed, abs=estimate.MAX_POINTS_OFF)


def write_chats(path: Path, count: int) -> Path:
    numbers: dict[bytes, int] = {}
    requests = ([numbers.setdefault(key, len(numbers)) for key in p + a] for p, a in chats(count))
    lines = (json.dumps({"input_length": 512 * len(ids), "hash_ids": ids}) for ids in requests)
    path.write_text("".join(line + "\n" for line in lines))
    return path


@pytest.mark.usefixtures("with_lru")
@pytest.mark.long
def test_the_report_finds_the_estimate_near_replays_with_an_ssd_too(
    folder: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("PATH", f"{BUILD}/bin:{os.environ['PATH']}")
    cases = [estimate.Case(200, 520, parts=2)]
    (row,) = estimate.beside_replays([write_chats(folder / "t", 300)], cases).splitlines()[2:]
    assert row.count(" / ") == 4
    assert "missed" not in row


def test_a_trace_has_no_key_and_matches_no_other_namespace_or_recording(
    sidecar: Sidecar, engines: Any, record: Any
) -> None:
    keys = [number.to_bytes(8, "little") for number in range(1, 5)]
    models = [engines(sidecar), engines(sidecar, piece=2048, factors={"model": "secret"})]
    traces = []
    for _ in range(2):
        recorder = record(sidecar.socket, "--count", 4)
        for engine in models * 3:
            visit(engine, keys)
        traces.append([line for line in recorder.wait() if "hash_ids" in line])
        assert "secret" not in recorder.path.read_text()
        assert "recorded 4 lookups" in recorder.said
    assert [(line["block_bytes"], line["hit"]) for line in traces[0]] == [
        (PAGE, 0),
        (2 * PAGE, 0),
        (PAGE, 4),
        (2 * PAGE, 4),
    ]
    assert traces[0][0]["hash_ids"] == traces[0][2]["hash_ids"]
    lines = [line for trace in traces for line in trace]
    assert len({number for line in lines for number in line["hash_ids"]} - {1, 2, 3, 4}) == 16
    assert len({line["namespace"] for line in lines}) == 4
    report = size(recorder.path, "--pool-sizes", "1MiB", "--ssd-sizes", 0)
    assert (report["distinct_bytes"], percents(report["sizes"])) == (12 * PAGE, [50])


def test_a_tenant_records_and_is_told_only_its_own_and_its_quota_is_what_is_scaled(
    sidecars: Any, engines: Any, record: Any, folder: Path
) -> None:
    own = str(folder / "a" / "socket")
    sidecar = sidecars(*web.FLAGS, "--eviction", "lru", "--tenant", f"a={own}:{150 * PAGE}")
    of_tenant, of_all = record(own), record(sidecar.socket)
    refused = run("ipcctl", "record", of_tenant.path, "--socket", own)
    assert (refused.returncode, "is being recorded" in refused.stderr) == (1, True)
    ours, theirs = engines(own), engines(sidecar)
    for number in range(100):
        visit(ours, chain(number % 10, 20))
    visit(theirs, chain(0, 20))
    assert [sum("hash_ids" in line for line in r.stop()) for r in (of_tenant, of_all)] == [100, 101]

    assert list(estimates(own)) == ["a"]
    seen = estimates(sidecar.socket)
    assert [row["ram_bytes"] // PAGE for row in seen["a"]["sizes"]] == [75, 150, 300, 600]
    assert percents(seen["a"]["sizes"]) == [0, 0, 90, 90]
    assert [row["has_filled"] for row in seen["a"]["sizes"]] == [True, True, False, False]
    assert percents(seen["default"]["sizes"]) == [None] * 4
    text = run("ipcctl", "estimate", "--socket", sidecar.socket).stdout
    assert "too little traffic to tell" in text.split("tenant a")[0]
    assert "(2x) none 90.0% no" in " ".join(text.split())
    metrics = web.metrics(sidecar)
    assert metrics['kvring_estimate_keys_total{tenant="a"}'] == 2000
    assert metrics['kvring_estimate_missed_keys_total{tenant="a",ram="2",ssd="0"}'] == 200


def test_the_estimate_follows_the_policy_on_traffic_that_lru_cannot_hit(
    sidecars: Any, engines: Any
) -> None:
    sidecar = sidecars("--eviction", "reuse", "--pool-size", 180 * PAGE)
    engine = engines(sidecar)
    for number in range(400):
        visit(engine, chain(number % 8, 10))
        visit(engine, chain(("once", number), 20))
    live = estimates(sidecar.socket)["default"]
    assert live["measured_hit_percent"] > 20
    assert live["sizes"][1]["hit_percent"] == pytest.approx(
        live["measured_hit_percent"], abs=estimate.MAX_POINTS_OFF
    )


def test_namespaces_may_come_and_go_without_end(sidecars: Any, engines: Any, folder: Path) -> None:
    tenants = ",".join(f"t{number}={folder}/t{number}" for number in range(31))
    sidecar = sidecars("--tenant", tenants)  # which leaves each 32 namespaces
    lasting = engines(sidecar)
    for number in range(50):
        passing = engines(sidecar, factors={"model": number})
        visit(passing, chain(0, 20)), visit(lasting, chain(0, 20))
        passing.cache.close()
    assert percents(estimates(sidecar.socket)["default"]["sizes"]) == [49] * 4


def table(first: int, count: int) -> memoryview:
    return np.arange(first, first + count, dtype=np.uint64).view(np.uint8).reshape(count, 8).data


def flood(engine: Engine, lookups: int) -> None:
    keys = table(0, 20_000)
    for _ in range(lookups):
        assert engine.cache.lookup(keys).wait().count == 0


def test_a_frozen_reader_loses_requests_and_says_so_and_holds_nobody_up(
    sidecars: Any, engines: Any, record: Any
) -> None:
    sidecar = sidecars("--estimate=off")
    engine, recorder = engines(sidecar), record(sidecar.socket, "--count", 200)
    recorder.process.send_signal(signal.SIGSTOP)
    os.waitpid(recorder.process.pid, os.WUNTRACED)
    flood(engine, 110)
    recorder.process.send_signal(signal.SIGCONT)
    recorder.process.send_signal(signal.SIGINT)
    lines = recorder.wait()
    # An answer that was on its way makes room in the middle, so there may be several gaps.
    lookups = [line for line in lines if "hash_ids" in line]
    gaps = [line for line in lines if "lost" in line]
    lost = sum(gap["lost"] for gap in gaps)
    assert 0 < lost == 110 - len(lookups)
    assert f"{lost} requests were lost" in recorder.said
    recorder.path.write_text("".join(f"{json.dumps(line)}\n" for line in [lookups[0], *gaps]))
    report = size(recorder.path, "--pool-sizes", "1MiB", "--ssd-sizes", 0)
    assert report["lost_requests"] == lost
    assert f"lost {lost} of" in report["said"]


def test_an_estimate_that_falls_behind_thins_its_sample(sidecar: Sidecar, engines: Any) -> None:
    engine, prompts = engines(sidecar), [table(3000 * number, 3000) for number in range(4)]
    with sidecar.stuck("estimate"):
        for keys in prompts:
            engine.cache.save(keys, [0] * 3000).wait()
        for keys in prompts * 280:
            engine.cache.lookup(keys).wait().release()
    live = estimates(sidecar.socket)["default"]
    assert (live["lookups"], live["lost_requests"]) == (1120, 0)
    assert live["sampled_keys"] == pytest.approx(live["lookup_keys"] / 4, rel=0.1)
    half, *others = percents(live["sizes"])
    assert (half < 75, others) == (True, [100] * 3)


def test_an_estimate_that_loses_requests_says_so_and_holds_nobody_up(
    sidecar: Sidecar, engines: Any
) -> None:
    with sidecar.stuck("estimate"):
        flood(engines(sidecar), 250)
    live = estimates(sidecar.socket)["default"]
    assert (live["state"], live["lookups"] + live["lost_requests"]) == ("overloaded", 250)
    assert percents(live["sizes"]) == [None] * 4
    assert "could not keep up" in run("ipcctl", "estimate", "--socket", sidecar.socket).stdout


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_restart_leaves_a_whole_trace_and_begins_the_estimate_anew(
    sidecar: Sidecar, engines: Any, record: Any, ending: str
) -> None:
    engine, recorder = engines(sidecar), record(sidecar.socket)
    visit(engine, chain(0, 4))
    eventually(lambda: recorder.path.read_text().count("\n") == 2)
    getattr(sidecar, ending)()
    assert len(recorder.wait(1)) == 2
    assert "whole up to here" in recorder.said
    sidecar.restart(), engine.await_attach(2)
    assert estimates(sidecar.socket)["default"]["lookups"] == 0
    assert record(sidecar.socket, "--duration", "10ms").wait() == []


def test_a_recorder_that_was_killed_or_cannot_write_makes_way_for_the_next(
    sidecar: Sidecar, engines: Any, record: Any
) -> None:
    record(sidecar.socket).process.kill()
    eventually(lambda: not sidecar.threads("connection"))
    result = run("ipcctl", "record", "/nonexistent/trace", "--socket", sidecar.socket)
    assert (result.returncode, "cannot write the trace" in result.stderr) == (1, True)
    eventually(lambda: not sidecar.threads("connection"))
    recorder = record(sidecar.socket, "--count", 1)
    visit(engines(sidecar), chain(0, 4))
    assert len(recorder.wait()) == 1


def test_the_estimate_can_be_switched_off(sidecars: Any) -> None:
    sidecar = sidecars(*web.FLAGS, "--estimate=off")
    assert "--estimate=on" in run("ipcctl", "estimate", "--socket", sidecar.socket).stderr
    assert not sidecar.threads("estimate")
    assert not [name for name in web.metrics(sidecar) if "estimate" in name]


def size_of_input(data: bytes) -> subprocess.CompletedProcess[bytes]:
    command = [str(BUILD / "bin/kvring-bench"), "size", "--trace=-", "--json"]
    command += ["--block-size=4KiB", "--pool-sizes=400KiB", "--ssd-sizes=0"]
    return subprocess.run(command, input=data, capture_output=True, check=False)


@pytest.mark.parametrize("program", ["gzip", "xz", "zstd", "bzip2"])
def test_a_compressed_trace_reads_as_the_plain_one_unless_it_is_cut_short(
    folder: Path, program: str
) -> None:
    plain = write_chats(folder / "plain", 200).read_bytes()
    packed = subprocess.check_output([program, "-c"], input=plain)
    expected = json.loads(size_of_input(plain).stdout)
    assert json.loads(size_of_input(packed).stdout) == expected
    assert json.loads(size_of_input(packed * 2).stdout)["requests"] == 400
    (folder / "packed").write_bytes(packed)
    assert size(folder / "packed")["requests"] == expected["requests"] == 200
    for kept in (len(packed) // 2, len(packed) - 1):
        result = size_of_input(packed[:kept])
        assert (result.returncode, b"cut short" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kvring": 2}, "version 2 of the format"),
        ({"block_bytes": 0}, '"block_bytes" is missing or is not a whole number from 1'),
        ({"hit": 3}, '"hit" is missing or is not a whole number from 0 to 2'),
        ({"saved_ids": [1], "parent_id": "a"}, '"parent_id" is missing or is not'),
        ({"saved_ids": [0.5]}, "saved_ids[0] is not a whole number"),
    ],
)
def test_a_bad_line_of_a_recording_is_named(changes: Json, message: str) -> None:
    line = {"kvring": 1, "namespace": 1, "block_bytes": PAGE, "hit": 0, "hash_ids": [1, 2]}
    result = size_of_input(f"{json.dumps(line)}\n{json.dumps(line | changes)}\n".encode())
    assert result.returncode == 1
    assert "the standard input, line 2: " in result.stderr.decode()
    assert message in result.stderr.decode()
