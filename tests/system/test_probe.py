"""Probe, prefetch, RAM-only lookups, cancel and retire, through the real sidecar."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

import kvring
from harness import relay as frames
from harness.engine import chain
from harness.sidecar import BUILD, eventually
from kvring import Estimate, Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
PIECE = 4096
BLOCK = 4 * PIECE
LONG = 600  # a timeout that no test waits out


@pytest.fixture
def on_ssd(sidecars, engines, folder):
    """The first four of KEYS are in RAM, and the rest only on the SSD."""
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "3MiB").await_recovery()
    engine = engines(sidecar, piece=PIECE, instance="engine")
    engine.save(KEYS)
    sidecar.ctl("evict")
    assert engine.fetch(KEYS[:4], timeout=60) == 4
    eventually(lambda: sidecar["pins"] == 0)
    return sidecar, engine


def traces(sidecar):
    """What a lookup would have changed."""
    names = ("lookups", "lookup_keys", "hit_keys", "leases", "pins", "blocks", "used_bytes")
    return {name: sidecar[name] for name in names}


def answered(search, keys):
    """With a short timeout. On a busy machine the client may give up first, so it asks again."""

    def attempt():
        operation = search(keys, timeout=0.05)
        operation.wait()
        return not operation.error and operation

    return eventually(attempt)


def test_the_sidecar_has_every_feature(sidecar, engines):
    status = engines(sidecar).cache.status()
    assert status.features == {
        "probe",
        "prefetch",
        "ram_only",
        "cancel",
        "retire",
        "erase",
        "hint",
        "subscribe",
    }


def test_without_a_sidecar_nothing_is_known_and_nothing_fails(folder):
    with kvring.attach(socket=folder / "none", instance="e") as cache:
        assert cache.probe(KEYS).wait() == Estimate(known=False)
        assert cache.prefetch(KEYS).wait() == cache.lookup(KEYS, ram_only=True).wait().count == 0
        cache.retire()


def test_a_probe_tells_where_the_hit_is_and_reads_and_pins_nothing(on_ssd):
    sidecar, engine = on_ssd
    before, reads = traces(sidecar), sidecar.ring()["read_records"]
    with kvring.attach(socket=sidecar.socket, instance="engine") as scheduler:
        for cache in (engine.cache, scheduler):
            estimate = cache.probe(KEYS + chain("b", 3), timeout=60).wait()
            assert (estimate.known, estimate.count, estimate.ram_count) == (True, 12, 4)
            assert estimate.bytes == Sources(ram=4 * BLOCK, ssd=8 * BLOCK)
            assert estimate.seconds > 0
    probe = engine.cache.probe
    assert probe(KEYS[:3], timeout=60).wait() == Estimate(True, 3, 3, Sources(ram=3 * BLOCK), 0)
    assert probe(chain("b", 3), timeout=60).wait() == probe([], timeout=60).wait() == Estimate(True)
    assert (traces(sidecar), sidecar.ring()["read_records"]) == (before, reads)


@pytest.mark.parametrize(("verb", "kept"), [("probe", "b"), ("prefetch", "b"), ("lookup", "a")])
def test_only_a_lookup_counts_as_a_use(sidecars, engines, verb, kept):
    sidecar = sidecars("--pool-size", 16 * BLOCK, "--eviction", "lru")
    engine = engines(sidecar, piece=PIECE)
    assert engine.save(chain("a", 8)) == engine.save(chain("b", 8)) == 8
    getattr(engine.cache, verb)(chain("a", 8), timeout=60).wait()
    eventually(lambda: sidecar["pins"] == 0)
    assert engine.save(chain("c", 8)) == 8
    assert [name for name in "ab" if engine.fetch(chain(name, 8))] == [kept]


def test_a_ram_only_lookup_reads_nothing(on_ssd):
    sidecar, engine = on_ssd
    with sidecar.stuck("ssd"):
        assert engine.fetch(KEYS, timeout=LONG, ram_only=True) == 4
        assert sidecar["ssd_pending_reads"] == 0


def test_after_a_prefetch_the_lookup_needs_no_read(on_ssd):
    sidecar, engine = on_ssd
    lookups = sidecar["lookups"]
    prefetch = engine.cache.prefetch(KEYS + chain("b", 3), timeout=60)
    assert (prefetch.wait(), prefetch.found, prefetch.error) == (12, 12, None)
    assert (sidecar["lookups"], sidecar["leases"], sidecar["pins"]) == (lookups, 0, 0)
    with sidecar.stuck("ssd"):
        assert engine.fetch(KEYS, timeout=LONG) == 12
        assert engine.sources == Sources(ram=4, ssd=8)  # the first hit credits the source
        assert (engine.fetch(KEYS, timeout=LONG), engine.sources) == (12, Sources(ram=12))


def test_a_prefetch_that_nobody_holds_goes_on(on_ssd):
    sidecar, engine = on_ssd
    with sidecar.stuck("ssd"):
        engine.cache.prefetch(KEYS, timeout=LONG)
    eventually(lambda: engine.cache.probe(KEYS).wait().ram_count == 12)


def test_a_late_prefetch_says_how_far_it_came(on_ssd):
    sidecar, engine = on_ssd
    with sidecar.stuck("ssd"):
        prefetch = answered(engine.cache.prefetch, KEYS)
        assert (prefetch.wait(), prefetch.found) == (4, 12)


@pytest.mark.parametrize("verb", ["prefetch", "lookup"])
def test_a_cancel_ends_a_waiting_search_and_its_reads(sidecars, engines, folder, verb):
    """The hit is too large for the reads that may be under way at once."""
    ssd = ("--ssd-dir", folder / "ssd", "--ssd-size", "16MiB")
    sidecar = sidecars("--pool-size", 256 * BLOCK, *ssd).await_recovery()
    engine, keys = engines(sidecar, blocks=240, piece=PIECE), chain("a", 240)
    assert engine.save(keys) == 240
    sidecar.ctl("evict")
    with sidecar.stuck("ssd"):
        search = getattr(engine.cache, verb)(keys, timeout=LONG)
        started = eventually(lambda: sidecar["ssd_pending_reads"])
        assert (search.cancel(), search.cancel()) == (True, False)
        assert (bool(search.wait()), search.error.errno) == (False, errno.ECANCELED)
        eventually(lambda: sidecar.ask("clients")[0]["in_flight"] == 0, "the sidecar ends it")
        started = max(started, sidecar["ssd_pending_reads"])
    eventually(lambda: (sidecar["ssd_pending_reads"], sidecar["pins"]) == (0, 0))
    assert sidecar.ring()["read_records"] <= started < 240
    assert (sidecar["leases"], sidecar["cancelled_operations"]) == (0, 1)


def test_more_cancels_than_the_ring_has_room_for_all_arrive(on_ssd):
    sidecar, engine = on_ssd
    with sidecar.stuck("ssd"):
        lookups = [engine.cache.lookup(KEYS, timeout=LONG) for _ in range(1000)]
        eventually(lambda: sidecar.ask("clients")[0]["in_flight"] == 1000)
        assert all(lookup.cancel() for lookup in lookups)
        eventually(lambda: sidecar["cancelled_operations"] == 1000)
    assert engine.fetch(KEYS, timeout=60) == 12
    eventually(lambda: (sidecar["leases"], sidecar["pins"]) == (0, 0))


def test_a_peers_blocks_are_probed_without_the_peer_and_prefetched_from_it(cluster):
    owner, requester = cluster.host(ssd="3MiB"), cluster.host()
    owner.save(KEYS)
    owner.evict()
    owner.fetch(KEYS[:8])
    owner.sidecar.ask("flush")
    requester.save(KEYS[:2])
    cache, before = requester.engine.cache, traces(requester.sidecar)

    estimate = cache.probe(KEYS, timeout=60).wait()
    assert (estimate.count, estimate.ram_count) == (12, 2)
    assert estimate.bytes == Sources(ram=2 * BLOCK, peer_ram=6 * BLOCK, peer_ssd=4 * BLOCK)
    assert (traces(requester.sidecar), requester.owner()["transport"]) == (before, None)
    assert requester.engine.fetch(KEYS, timeout=60, ram_only=True) == 2
    assert (owner["lent_ram_blocks"], owner["lent_ssd_blocks"]) == (0, 0)

    assert cache.prefetch(KEYS, timeout=60).wait() == 12
    with owner.sidecar.frozen():
        assert requester.fetch(KEYS) == Sources(ram=2, peer_ram=6, peer_ssd=4)


def test_a_probe_that_waits_for_the_directory_ends_by_its_timeout_or_a_cancel(cluster):
    host = cluster.host()
    host.save(KEYS[:2])
    with cluster.directory.frozen():
        estimate = answered(host.engine.cache.probe, KEYS).wait()
        assert (estimate.known, estimate.count) == (True, 2)
        eventually(lambda: host.sidecar.ask("clients")[0]["in_flight"] == 0)
        cancelled = host["cancelled_operations"]
        probe = host.engine.cache.probe(KEYS, timeout=LONG)
        eventually(lambda: host.sidecar.ask("clients")[0]["in_flight"] == 1)
        assert probe.cancel()
        assert not probe.wait().known
        eventually(lambda: host["cancelled_operations"] == cancelled + 1, timeout=10)


def test_a_cancel_ends_a_lookup_that_waits_for_a_peer(cluster, relay):
    owner, requester = cluster.host_behind(relay), cluster.host()
    owner.save(KEYS)
    requester.save(KEYS[:2])
    relay.hold(frames.BYTES)
    lookup = requester.engine.cache.lookup(KEYS, timeout=LONG)
    eventually(lambda: relay.held)
    assert lookup.cancel()
    eventually(lambda: requester["cancelled_operations"] == 1, timeout=10)
    relay.release()
    eventually(lambda: (requester["pins"], requester["leases"], owner["loans"]) == (0, 0, 0))


@pytest.mark.parametrize(
    ("story", "kept"),
    [
        ("left", "newer"),
        ("retired", "older"),
        ("entered again", "newer"),
        ("still served", "newer"),
    ],
)
def test_a_retired_namespace_goes_first(sidecars, engines, story, kept):
    sidecar = sidecars("--pool-size", 16 * BLOCK, "--eviction", "lru")

    def engine(weights):
        return engines(sidecar, piece=PIECE, factors={"weights": weights})

    older, newer = engine("older"), engine("newer")
    assert older.save(KEYS[:8]) == newer.save(KEYS[:8]) == 8
    others = [engine("newer")] if story == "still served" else []
    if story != "left":
        newer.cache.retire()
    newer.cache.close()
    for other in others:
        other.cache.close()
    if story == "entered again":
        engine("newer").cache.close()
    assert engine("newest").save(KEYS[:8]) == 8
    assert [name for name in ("older", "newer") if engine(name).fetch(KEYS)] == [kept]


def test_a_close_waits_for_a_slow_sidecar_to_take_a_retire(sidecar, engines):
    cache = engines(sidecar).cache
    with sidecar.stuck("control"):
        cache.retire()
        assert not cache._handle.try_to_close(50_000_000)
    cache.close()
    assert sidecar["operations"] == 1


def test_a_c_program_probes_and_prefetches(on_ssd, folder):
    sidecar, _ = on_ssd
    source, library = Path(__file__).with_name("probe.c"), BUILD / "lib"
    flags = ["-I", BUILD / "include", "-L", library, f"-Wl,-rpath,{library}", "-lkvring"]
    subprocess.run(["cc", source, *flags, "-o", folder / "probe"], check=True)
    output = subprocess.check_output(
        folder / "probe", input=b"".join(KEYS), env={**os.environ, "KVRING_SOCKET": sidecar.socket}
    )
    # Status, count, ram_count, found, the SSD's share; whether it has a time, and a lease.
    assert [tuple(map(int, line.split())) for line in output.splitlines()] == [
        (0, 12, 4, 0, 8 * BLOCK // 4096, 1, 0),
        (0, 4, 0, 12, 0, 0, 1),
        (0, 12, 0, 12, 0, 0, 0),
        (0, 12, 0, 12, 8, 0, 1),
    ]
