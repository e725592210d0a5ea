"""Large hits, stalled copies and full pools, while other clients go on with their work."""

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.sidecar import eventually

pytestmark = pytest.mark.usefixtures("patient")

PIECE = 4096
BLOCK = 4 * PIECE
POOL = 128  # blocks
LARGE = chain("large", 2 * POOL)
LONG = 600  # a timeout that no test waits out


@pytest.fixture
def sidecar(sidecars, folder):
    ssd = ("--ssd-dir", folder / "ssd", "--ssd-size", "32MiB")
    return sidecars("--pool-size", POOL * BLOCK, *ssd).await_recovery()


@pytest.fixture
def model(sidecar, engines):
    return lambda name: engines(sidecar, blocks=2 * POOL, piece=PIECE, factors={"model": name})


def put_on_ssd(sidecar, engine, keys):
    for first in range(0, len(keys), 32):
        part = keys[first : first + 32]
        assert engine.save(part, keys[first - 1] if first else None) == len(part)
        sidecar.ask("evict")


def test_a_hit_of_twice_the_pool_gets_a_leading_part_and_leaves_room_for_others(sidecar, model):
    large, other = model("large"), model("other")
    put_on_ssd(sidecar, large, LARGE)
    put_on_ssd(sidecar, other, chain("small", 8))
    with sidecar.stuck("ssd"):
        lookup = large.cache.lookup(LARGE, timeout=LONG)
        eventually(lambda: sidecar["ssd_pending_reads"])
        assert other.save(chain("while it reads", 16)) == 16
        small = other.cache.lookup(chain("small", 8), timeout=LONG)
    with lookup.wait() as hit:
        with small.wait() as small_hit:
            assert small_hit.count == 8
        assert (hit.count >= POOL // 2, hit.found) == (True, 2 * POOL)
        eventually(lambda: sidecar["leases"] == 1)
        sidecar.ask("evict")
        assert (other.fetch(chain("small", 8), timeout=LONG), other.sources.ssd) == (8, 8)
        assert other.save(chain("while it is leased", 16)) == 16
        large.clear()
        large.cache.load(hit, range(hit.count)).wait()
        assert large.holds(LARGE[: hit.count], range(hit.count))
    assert sidecar["dropped_saves"] == 0


def test_callers_that_give_up_on_large_hits_leave_the_pool_to_saves(sidecar, model):
    large, other = model("large"), model("other")
    put_on_ssd(sidecar, large, LARGE)
    with sidecar.stuck("ssd"):
        for timeout in (0, 0.01) * 5:
            assert large.fetch(LARGE, timeout=timeout) == 0
        assert other.save(chain("b", POOL // 2)) == POOL // 2
    eventually(lambda: sidecar["pins"] == 0)
    assert sidecar.ring()["read_records"] <= POOL // 4


def test_a_large_hit_with_a_window_group_gets_a_leading_part(sidecar):
    kv = np.frombuffer(kvring.alloc(2 * len(LARGE) * BLOCK), np.uint8).reshape(2, -1, BLOCK)
    kv[:] = saved = np.random.default_rng(1).integers(1, 256, kv.shape, np.uint8)
    groups = [kvring.Group(kv[0]), kvring.Group(kv[1], window=4)]
    with kvring.attach(groups, socket=sidecar.socket) as cache:
        for first in range(0, len(LARGE), 16):
            blocks, parent = range(first, first + 16), LARGE[first - 1] if first else None
            assert cache.save(LARGE[first : first + 16], [blocks, blocks], parent).wait() == 16
            sidecar.ask("evict")
        kv[:] = 0
        with cache.lookup(LARGE, timeout=LONG).wait() as hit:
            cache.load(hit, [range(hit.count)] * 2).wait()
    assert hit.count >= POOL // 2
    assert np.array_equal(kv[0, : hit.count], saved[0, : hit.count])
    assert np.array_equal(kv[1, hit.count - 4 : hit.count], saved[1, hit.count - 4 : hit.count])


@pytest.mark.parametrize("first", ["the save", "the read"])
@pytest.mark.parametrize("place", [5, 70])
def test_a_block_that_is_saved_while_its_prefix_is_read_leaves_the_hit_whole(
    sidecar, model, first, place
):
    reader, saver, keys = model("one"), model("one"), LARGE[:80]
    put_on_ssd(sidecar, reader, keys)
    saver.compute(keys[place : place + 1], [0])

    def save():
        return saver.cache.save(keys[place : place + 1], [0], keys[place - 1], timeout=LONG)

    if first == "the save":
        with sidecar.stuck("copy"):
            saving = save()
            eventually(lambda: sidecar["incomplete_blocks"] == 1)
            hit = reader.cache.lookup(keys, timeout=LONG).wait()
    else:
        with sidecar.stuck("ssd"):
            lookup = reader.cache.lookup(keys, timeout=LONG)
            eventually(lambda: sidecar["ssd_pending_reads"])
            (saving := save()).wait()
        hit = lookup.wait()
    with hit:
        assert (hit.count, saving.wait()) == (80, 1)
        reader.clear()
        reader.cache.load(hit, range(80)).wait()
    assert reader.holds(keys, range(80))


def test_a_save_that_meets_a_stalled_copy_of_its_key_ends_by_its_deadline(sidecar, model):
    stalled, hurried, keys = model("one"), model("one"), LARGE[:4]
    stalled.compute(keys, range(4))
    with sidecar.stuck("copy"):
        slow = stalled.cache.save(keys, range(4), timeout=LONG)
        eventually(lambda: sidecar["incomplete_blocks"] == 4)
        assert hurried.cache.save(keys, range(4), timeout=0.05).wait() == 0
        eventually(lambda: sorted(c["in_flight"] for c in sidecar.ask("clients")) == [0, 1])
    assert slow.wait() == hurried.fetch(keys) == 4


@pytest.mark.parametrize("eviction", ["reuse", "lru"])
def test_a_peers_preamble_that_every_request_uses_stays_in_a_full_pool(cluster, eviction):
    owner, host = cluster.host(), cluster.host("--pool-size", 64 * BLOCK, "--eviction", eviction)
    preamble = chain("preamble", 8)
    owner.save(preamble)
    host.save(chain("filler", 64))
    for request in range(30):
        assert sum(host.fetch(preamble)) == 8
        eventually(lambda: not host["pins"])
        host.save(chain(request, 12), parent=preamble[-1] if request % 2 else None)
    assert owner["lent_ram_blocks"] <= 2 * 8


@pytest.mark.parametrize("eviction", ["reuse", "lru"])
def test_the_namespaces_of_past_weights_go_before_another_models_blocks(
    sidecars, engines, eviction
):
    sidecar = sidecars("--pool-size", POOL * BLOCK, "--eviction", eviction)
    served = engines(sidecar, piece=PIECE, factors={"model": "served"})
    assert served.save(LARGE[:60]) == 60
    for step in range(10):
        trained = engines(sidecar, piece=PIECE, factors={"weights": str(step)})
        assert trained.save(LARGE[:40]) == trained.fetch(LARGE[:40]) == 40
        trained.cache.retire()
        trained.cache.close()
    assert served.fetch(LARGE[:60]) == 60
