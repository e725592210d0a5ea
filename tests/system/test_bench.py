"""That the benchmarks run and count rightly. Their speeds are not judged here."""

import itertools
import json
import os
import random
from collections import OrderedDict
from xml.etree import ElementTree

import pytest

from harness.sidecar import BUILD, run
from report import contention, peers, standings
from report.contender import Case
from report.shapes import SHAPES


def bench(*arguments):
    result = run("kvring-bench", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def make_chats(count):
    generator, chats, fresh = random.Random(1), [], iter(range(1, 10**6))
    for _ in range(count):
        history = generator.choice(chats[-40:]) if chats and generator.random() < 0.6 else [0]
        chats.append(history[:30] + [next(fresh) for _ in range(generator.randint(1, 6))])
    return chats


def as_lines(chats):
    """The last id of each is a partial block."""
    return [json.dumps({"input_length": 512 * len(c) + 9, "hash_ids": [*c, -1]}) for c in chats]


def lru_hits(chats, capacity):
    cache, hits = OrderedDict(), 0
    for ids in chats:
        hits += next((i for i, block in enumerate(ids) if block not in cache), len(ids))
        for block in reversed(ids):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


SAVED_AS = {
    "clean": lambda lines: "\n".join(lines) + "\n",
    "on Windows": lambda lines: "\ufeff" + "\r\n".join(lines) + "\r\n",
    "by hand": lambda lines: "\n" + "\n  \n".join(lines),
}


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_replay_hits_exactly_as_a_model_of_lru_does(folder, saved):
    chats = make_chats(600)
    (folder / "trace").write_bytes(SAVED_AS[saved](as_lines(chats)).encode())
    report = bench("replay", "--trace", folder / "trace", "--blocks", 100, "--eviction", "lru")
    assert report["blocks_asked"] == sum(map(len, chats))
    assert report["blocks_hit"] == lru_hits(chats, 100)
    assert report["verified_bytes"] == report["blocks_hit"] * report["block_bytes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_length": 600', "not one JSON object"),
        ('{"hash_ids": [1]}', '"input_length" is missing'),
        ('{"input_length": 512, "hash_ids": ["a"]}', "hash_ids[0] is not a whole number"),
        ('{"input_length": 64, "hash_ids": [1, 2, 3, 4]}', "check --tokens-per-block"),
    ],
)
def test_a_bad_line_of_a_trace_is_named_by_number(folder, line, message):
    (folder / "trace").write_text("\n".join([*as_lines([[1]]), "", line]))
    result = run("kvring-bench", "replay", "--trace", folder / "trace")
    assert result.returncode == 1
    assert "line 3: " in result.stderr
    assert message in result.stderr


def test_a_replay_can_use_a_running_sidecar(folder, sidecar):
    (folder / "trace").write_text("\n".join(as_lines([[1, 2], [1, 2, 3]])))
    assert (
        bench("replay", "--trace", folder / "trace", "--socket", sidecar.socket)["blocks_hit"] == 2
    )
    assert sidecar["loaded_blocks"] == 2


@pytest.mark.parametrize(
    ("arguments", "figure"),
    [
        (["ipc"], "socket / polling"),
        (["copy", "--blocks", 8], "load / memcpy"),
        (["copy", "--blocks", 2, "--checksums"], "save with / without"),
        (["lookup", "--blocks", 10_240], "bytes a block at 10240"),
        (["index", "--blocks", 10_240], "ten times the blocks / usual"),
        (["crowd", "--blocks", 64, "--block-size", "64K"], "load, 64 / 1"),
        (["restart", "--blocks", 2048], "blocks found"),
    ],
)
def test_each_micro_benchmark_runs(arguments, figure):
    assert bench(*arguments, "--rounds", 1)[figure] > 0


def test_the_ssd_benchmark_runs_and_leaves_nothing_behind(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))  # without fio, which test_fio.py covers
    report = bench("ssd", "--rounds", 1, "--blocks", 64, "--block-size", "64K", "--ssd-dir", folder)
    assert report["blocks"][0]["kvring read, GB/s"][1] > 0
    assert not list(folder.iterdir())


TINY = ("--blocks", 2048, "--clients", 3, "--pool-size", "4MiB", "--block-size", "64K")


def test_a_bystander_is_timed_beside_each_disturbance(folder):
    report = bench("bystander", "--rounds", 2, *TINY, "--ssd-dir", folder)
    assert [part["requests beside it"] >= 2 for part in report.values()] == [True] * 3
    assert report["a drop"]["dropped blocks"] == 2048
    large_hit = report["an SSD hit of twice the pool"]
    assert 32 < large_hit["read blocks"] < 64 == large_hit["stored blocks"] / 2
    assert not list(folder.iterdir())


def test_an_absent_key_is_judged_by_the_worst_start(folder):
    report = bench("absent", "--rounds", 2, "--blocks", 2048, "--ssd-dir", folder)
    ratios = [start["with / without"] for start in report["starts"].values()]
    assert len(ratios) == 3
    assert report["with / without, at the worst start"] == max(ratios)
    assert not list(folder.iterdir())


@pytest.mark.long
def test_the_table_of_contention_has_a_row_for_each_measure(folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{BUILD}/bin:{os.environ['PATH']}")
    rows = contention.latencies(1, *TINY, "--ssd-dir", folder).splitlines()[2:]
    assert [row.count("µs") for row in rows] == [2] * 7


@pytest.mark.long
def test_a_ring_large_enough_for_a_trace_hits_as_an_endless_cache_does(folder):
    chats = make_chats(300)
    (folder / "trace").write_text("\n".join(as_lines(chats)))
    sizes = ("--eviction", "lru", "--blocks", 50, "--ssd-blocks", 2000, "--ssd-dir", folder)
    report = bench("replay", "--trace", folder / "trace", *sizes)
    assert report["blocks_hit"] == lru_hits(chats, 10**6)
    assert report["blocks_hit_on_ssd"] == report["blocks_hit"] - lru_hits(chats, 50)


@pytest.mark.long
def test_hosts_with_ssd_owners_hit_as_an_endless_cache_does(folder):
    chats = make_chats(250)
    (folder / "trace").write_text("\n".join(as_lines(chats)))
    sizes = ("--hosts", 2, "--blocks", 80, "--ssd-blocks", 2000, "--ssd-dir", folder)
    report = bench("cluster", "--trace", folder / "trace", *sizes)
    without, with_ssd = report["with_ram_owners"], report["with_ram_and_ssd_owners"]
    assert without["blocks_hit_on_peer_ssd"] == 0 < with_ssd["blocks_hit_on_peer_ssd"]
    assert without["blocks_hit"] < with_ssd["blocks_hit"] == lru_hits(chats, 10**6)


def test_the_modelled_engine_reads_no_ssd_when_computing_is_quicker(folder):
    """`owners` plays one chat in four, and lets the disks catch up after 100 requests. So the
    first few chats are on SSD however slow that is, before others push them out of RAM."""
    fresh = (list(range(first, first + 6)) for first in itertools.count(0, 6))
    first_few = list(itertools.islice(fresh, 12))
    chats = first_few * 34
    for _ in range(8):
        chats += [*itertools.islice(fresh, 64), *first_few]
    (folder / "trace").write_text("\n".join(as_lines(chats)))
    flags = ("--trace", folder / "trace", "--ssd-dir", folder, "--block-size", "16KiB")
    flags += ("--hosts", 2, "--blocks", 30, "--concurrency", 3, "--eviction", "lru")
    (report,) = bench("owners", *flags, "--recompute-time", "1us").values()
    arm = report["with_ram_and_ssd_owners"]
    assert arm["blocks_hit_on_ssd"] == arm["blocks_hit_on_peer_ssd"] == 0
    # Four of the first few are played. All that is found beyond their 34 rounds was on an SSD.
    assert arm["requests"] == 296
    assert arm["blocks_hit"] + arm["blocks_declined"] > 34 * 4 * 6


def test_the_peer_and_directory_benchmarks_run(folder):
    peer = bench("peer", "--rounds", 1, "--blocks", 32, "--block-size", "64K", "--ssd-dir", folder)
    assert peer["peer_ram_to_socket_copy"] > 0
    assert peer["encrypted"]["peer_ram_to_tls_stream"] > 0
    assert bench("meta", "--rounds", 1, "--blocks", 20_480)


def test_the_benchmark_of_many_peers_keeps_them_all_connected():
    report = bench("many-peers", "--clients", 10, "--block-size", "64K")
    for side in ("requester", "owner"):
        assert (report[side]["few"]["peers"], report[side]["many"]["peers"]) == (2, 10)


@pytest.mark.parametrize(
    ("policy", "writes"), [("lru", "at-once"), ("reuse", "at-once"), ("lru", "on-evict")]
)
@pytest.mark.long
def test_sizing_agrees_with_a_real_sidecar_and_draws_a_plot(folder, sidecars, policy, writes):
    (folder / "trace").write_text("\n".join(as_lines(make_chats(600))))
    common = ("--trace", folder / "trace", "--block-size", "16KiB", "--eviction", policy)
    common += ("--ssd-write", writes)
    sizes = ("--pool-sizes", "1600KiB,800KiB", "--ssd-sizes", "0,4MiB", "--plot", folder / "plot")
    small, large, with_ssd, _ = bench("size", *common, *sizes)["sizes"]
    assert (small["ram_blocks"], large["ram_blocks"], with_ssd["ssd_bytes"]) == (50, 100, 4 << 20)
    assert large["hit_percent"] == bench("replay", *common, "--blocks", 100)["hit_percent"]
    sizes = ("--pool-size", "800KiB", "--ssd-dir", folder, "--ssd-size", "4MiB")
    sizes += ("--ssd-write", writes)
    real = bench("replay", *common, "--socket", sidecars(*sizes, "--eviction", policy).socket)
    assert (
        small["hit_percent"] + 10
        < with_ssd["hit_percent"]
        == pytest.approx(real["hit_percent"], abs=1 if writes == "at-once" else 3)
    )
    assert "SSD: 4MiB" in ElementTree.parse(folder / "plot").getroot().itertext()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pool-sizes", "30"], "did you mean 30GiB?"),
        (["--pool-sizes", "1G,5T"], "is not from 4KiB to 4TiB"),
        (["--plot", "/nonexistent/plot"], "cannot write /nonexistent/plot"),
    ],
)
def test_bad_sizing_options_are_named(folder, flags, message):
    (folder / "trace").write_text("\n".join(as_lines([[1]])))
    assert message in run("kvring-bench", "size", "--trace", folder / "trace", *flags).stderr


@pytest.mark.long
def test_the_comparison_checks_bytes_and_keeps_the_row_of_a_store_that_fails(monkeypatch):
    monkeypatch.setenv("PATH", f"{BUILD}/bin:{os.environ['PATH']}")
    setups = {
        "Mooncake": "report.store_kvring:Kvring",
        "LMCache": "harness.muddled_store:Muddled",
        "Redis": "absent:Store",
    }
    pairings = peers.measure(2, setups, [Case(SHAPES[-1], 16, clients=2)])
    assert (len(pairings[0].ours), len(pairings[0].theirs)) == (2, 2)
    assert standings.leads(pairings).count("failed / failed") == 2
    assert "wrong bytes" in standings.rates(pairings)
    assert "No module named 'absent'" in standings.rates(pairings)
