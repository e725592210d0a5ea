"""`--eviction reuse`. Hit ratios of seeded traces are exact, so these are not timed tests."""

import os
from types import SimpleNamespace

import pytest

from harness.engine import chain
from harness.pool_file import PoolFile
from harness.sidecar import BUILD
from report import eviction, traces, workloads

pytestmark = pytest.mark.usefixtures("patient")


@pytest.mark.parametrize("name", workloads.WORKLOADS)
@pytest.mark.long
def test_it_is_never_half_a_point_under_lru(folder, monkeypatch, name):
    monkeypatch.setenv("PATH", f"{BUILD}/bin:{os.environ['PATH']}")
    gains = eviction.gains(workloads.write(name, folder / "trace", seed=2), workloads.POOL_BLOCKS)
    assert min(gains) > -eviction.MAX_POINTS_LOST
    assert max(gains) > 2 or name == "shifting, even"


def test_on_agents_it_comes_a_good_part_of_the_way_to_the_optimum(folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{BUILD}/bin:{os.environ['PATH']}")
    trace = workloads.write("agents", folder / "trace", seed=3)
    (lru,), (reuse,) = (eviction.hit_percents(trace, name, [500]) for name in ("lru", "reuse"))
    best = traces.optimum_percent(traces.read(trace), 500)
    assert lru + (best - lru) / 2 < reuse < best


def test_the_optimum_keeps_what_is_needed_soonest():
    requests = [[1, 2], [3, 4], [1, 2], [3, 4], [1, 2, 5]]
    percents = [traces.optimum_percent(requests, blocks) for blocks in (1, 2, 3, 4)]
    assert percents == pytest.approx([100 * hits / 11 for hits in (2, 4, 5, 6)])


def visit(engine, keys):
    hit = engine.fetch(keys)
    engine.save(keys[hit:], parent=keys[hit - 1] if hit else None)
    return hit


def serve(engine, rounds):
    """Short prompts come back, but between them come more long ones than the pool holds."""
    hits = 0
    for number in rounds:
        hits += visit(engine, chain(("short", number % 8), 2))
        visit(engine, chain(("once", number), 20))
    return hits


@pytest.mark.parametrize(("policy", "hits"), [("lru", 0), ("reuse", 32)])
def test_it_learns_to_keep_what_comes_back(sidecars, engines, policy, hits):
    sidecar = sidecars("--pool-size", "400KiB", "--eviction", policy)
    engine = engines(sidecar)
    serve(engine, range(96))
    assert serve(engine, range(96, 112)) == hits
    assert (sidecar["declined_saves"] > 0) == (policy == "reuse")
    assert sidecar["dropped_saves"] == 0


@pytest.mark.parametrize("change", ["none", "size", "quota", "damage"])
def test_what_it_has_learnt_outlasts_a_kill(sidecars, engines, shm, folder, change):
    sidecar = sidecars("--pool-file", shm / "pool", "--pool-size", "400KiB")
    engine = engines(sidecar)
    serve(engine, range(96))
    sidecar.kill()
    if change == "size":
        sidecar.flags[-1] = "440KiB"
    elif change == "quota":
        sidecar.flags[-1:] = ["800KiB", "--tenant", f"other={folder}/other:400KiB"]
    elif change == "damage":
        pool = PoolFile(shm / "pool")
        pool.write(pool.section(4) + 1000, b"\xff" * 8)
    sidecar.start(), engine.await_attach(2)
    assert (serve(engine, range(96, 112)) == 32) == (change != "damage")
    serve(engine, range(112, 192))
    assert serve(engine, range(192, 208)) == 32


def test_a_quota_learns_by_itself(sidecars, engines, folder):
    sidecar = sidecars("--pool-size", "800KiB", "--tenant", f"other={folder}/other:400KiB")
    engine, other = engines(sidecar), engines(SimpleNamespace(socket=str(folder / "other")))
    for number in range(96):
        serve(engine, [number])
        visit(other, chain(("short", number), 2))  # here only the long ones come back
        visit(other, chain(("once", number % 4), 20))
    assert serve(engine, range(96, 112)) == 32
    assert [other.fetch(chain(("once", number), 20)) for number in range(4)] == [20] * 4


def test_a_prompt_that_was_declined_is_stored_once_its_kind_comes_back(sidecars, engines):
    sidecar = sidecars("--pool-size", "400KiB")
    engine = engines(sidecar)
    serve(engine, range(96))
    hits = [visit(engine, chain(("long", number % 4), 22)) for number in range(200)]
    assert hits[-4:] == [22] * 4


@pytest.mark.parametrize("saves_all", [False, True])
def test_an_engine_with_a_cache_of_its_own_keeps_its_chats(sidecars, engines, saves_all):
    """It looks up only the new keys, but for every fourth turn, and saves in chunks."""
    sidecar = sidecars("--pool-size", "600KiB")
    engine, hits = engines(sidecar), []
    for number in range(400):
        turn = number // 4 % 12
        keys = chain(("chat", number // 48, number % 4), 2 * turn + 2)
        first = 0 if turn % 4 == 3 else 2 * turn
        hit = first + engine.fetch(keys[first:])
        hits += [hit == 2 * turn] * (turn % 4 == 3)
        if saves_all and first:
            hit = engine.save(keys[:-1])
        for at in range(hit, len(keys)):
            engine.save(keys[at : at + 1], parent=keys[at - 1] if at else None)
        visit(engine, chain(("once", number), 40))
    assert all(hits[-24:])


def test_a_pool_file_opens_under_either_policy(sidecars, engines, shm):
    sidecar = sidecars("--pool-size", "400KiB", "--pool-file", shm / "pool", "--eviction", "reuse")
    engine = engines(sidecar)
    serve(engine, range(40))
    blocks = sidecar["blocks"]
    sidecar.flags[-1] = "lru"
    assert sidecar.restart().ctl("evict") == {"evicted_blocks": blocks, "blocks_in_use": 0}


def test_a_burst_waits_for_the_ssd_though_it_is_worth_nothing(sidecars, engines, folder):
    sidecar = sidecars("--pool-size", "4MiB", "--ssd-dir", folder, "--ssd-size", "64MiB")
    engine = engines(sidecar.await_recovery())
    for number in range(300):
        visit(engine, chain(("popular", number % 100), 12))
        visit(engine, chain(("once", number), 20))
        sidecar.ask("flush")
    with sidecar.stuck("ssd"):
        for number in range(12):
            visit(engine, chain(("burst", number), 20))
    sidecar.ask("flush")
    assert sidecar["ssd_dropped_writes"] == 0


def test_blocks_that_wait_for_a_shard_outlast_better_ones(sidecars, engines):
    sidecar = sidecars("--pool-size", "1600KiB")
    shards = [engines(sidecar, instance="e", shard=shard, shards=2) for shard in range(2)]
    for step in range(60):
        prompts = [chain(("once", step, number), 10) for number in range(6)]
        popular = [chain(("popular", (6 * step + number) % 18), 10) for number in range(6)]
        prompts += [keys for keys in popular if shards[0].fetch(keys) < len(keys)]
        for shard in shards:
            for keys in prompts:
                shard.save(keys)
    assert sidecar["published_blocks"] == sidecar["saved_blocks"] // 2 > 1000


def test_what_only_peers_come_back_for_is_kept(cluster, engines):
    owner, reader = cluster.host("--pool-size", "1600KiB"), cluster.host()
    other_model = engines(owner.sidecar, piece=4096, factors={"model": "other"})
    sources = []
    for number in range(96):
        keys = chain(("short", number % 8), 2)
        sources.append(reader.fetch(keys).peer_ram)
        if not sources[-1]:
            owner.save(keys)
        reader.evict()
        other_model.save(chain(("once", number), 20))
    assert sources[-32:] == [2] * 32
