"""The SSD tier over a file system that stalls, fails and forgets."""

import errno
import time

import pytest

from harness.engine import chain
from harness.ring_file import PAGE, SUMMARIES
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
RECORD = 5 * PAGE
DATA = SUMMARIES + 5 * PAGE  # in a ring of 3 MiB, which holds 126 records


@pytest.fixture(params=["uring", "threads"])
def io(request):
    return request.param


@pytest.fixture
def start(sidecars, engines, disk):
    def start(*flags, io="uring"):
        ssd = ("--ssd-dir", disk.path, "--ssd-size", "3MiB")
        sidecar = sidecars(*ssd, "--ssd-io", "auto" if io == "uring" else io, *flags)
        if sidecar.ring()["io"] == "threads" != io:
            pytest.skip("io_uring is not allowed here")
        return sidecar, engines(sidecar, piece=4096)

    return start


def write_others(sidecar, engine, name, count):
    """Until they are committed, without waiting for a write that is held."""
    for first in range(0, count, 10):
        commits = sidecar.ring()["commits"]
        engine.save(chain((name, first), 10))
        eventually(lambda commits=commits: sidecar.ring()["commits"] >= commits + 10)


def test_a_write_is_invisible_until_it_commits_and_small_ones_are_gathered(start, disk, io):
    sidecar, engine = start(io=io)
    disk.hold("write", DATA)
    with sidecar.stuck("ssd"):
        engine.save(KEYS)
        eventually(lambda: sidecar["pins"] == 12)
    eventually(disk.holding)
    assert sidecar.ring()["generations"] == 0
    disk.release()
    sidecar.ask("flush")
    assert (sidecar.ring()["generations"], sidecar.ring()["write_batches"]) == (12, 1)


def test_lookups_share_a_read_and_answer_by_their_deadline_with_what_is_ready(start, disk, io):
    sidecar, engine = start(io=io)
    engine.save(KEYS[:4])
    engine.save(chain("between", 1))
    engine.save(KEYS[4:], parent=KEYS[3])
    sidecar.ctl("evict")
    disk.hold("read", DATA + 5 * RECORD, count=100)
    waiting = [engine.cache.lookup(KEYS, timeout=60) for _ in range(2)]
    eventually(lambda: disk.holding() and sidecar["blocks"] == 4)
    assert sidecar["late_lookups"] == 0
    assert engine.look_up_within(KEYS, 0.05)[0] == 4
    assert (sidecar["late_lookups"] > 0, waiting[0].done()) == (True, False)
    disk.release()
    assert [lookup.wait().count for lookup in waiting] == [12, 12]
    assert sidecar.ring()["read_records"] == 12


def test_a_stalled_read_holds_up_neither_a_save_of_its_keys_nor_later_lookups(start, disk, io):
    sidecar, engine = start(io=io)
    engine.save(KEYS + chain("b", 3))
    sidecar.ctl("evict")
    disk.hold("read", DATA, count=100)
    with sidecar.stuck("ssd"):  # so that all twelve go in one request
        lookup = engine.cache.lookup(KEYS)
        eventually(lambda: sidecar["ssd_pending_reads"] == 12)
    eventually(disk.holding)
    assert lookup.cancel()
    assert engine.save(KEYS) == engine.fetch(KEYS) == 12
    eventually(lambda: engine.cache.probe(chain("b", 3)).wait().count == 0, "reads are refused")
    assert (engine.fetch(chain("b", 3)), sidecar["ssd_pending_reads"]) == (0, 12)
    disk.release()
    eventually(lambda: engine.fetch(chain("b", 3)) == 3)


def test_a_hung_ring_keeps_no_key_from_another_ring_and_no_command_waiting(start, disk, shm):
    sidecar, engine = start("--ssd-dir", shm / "good", "--ssd-size", "6MiB", "--ssd-timeout", "1s")
    engine.save(KEYS)
    sidecar.ctl("evict")
    disk.hold("write", count=1000)
    engine.save(chain("stuck", 1))
    sidecar.ctl("evict")
    assert [ring["generations"] for ring in sidecar.ctl("ssd")] == [12, 0]
    assert (engine.fetch(KEYS), engine.save(KEYS)) == (0, 12)
    sidecar.ctl("evict")
    assert engine.fetch(KEYS) == 12

    name = sidecar.ctl("clients")[0]["namespace"]
    assert "not confirmed" in run("ipcctl", "drop", name, "--socket", sidecar.socket).stderr
    assert engine.fetch(KEYS) == 0


def test_a_summary_that_cannot_be_read_costs_only_its_own_records(start, disk):
    sidecar, engine = start()
    write_others(sidecar, engine, "a", 60)
    sidecar.stop()
    disk.fail("read", start=SUMMARIES, end=SUMMARIES + PAGE)
    assert sidecar.start().await_recovery().ring()["generations"] == 60 - 26


def test_a_client_can_leave_while_its_lookup_waits_for_the_disk(start, disk):
    sidecar, engine = start()
    engine.save(KEYS)
    sidecar.ctl("evict")
    disk.hold("read", DATA)
    engine.cache.lookup(KEYS, timeout=600)
    eventually(disk.holding)
    engine.cache.close()
    eventually(lambda: not sidecar.client_resources())


def test_a_read_that_the_ring_laps_is_a_miss(start, disk):
    sidecar, engine = start()
    engine.save(KEYS[:1])
    sidecar.ctl("evict")
    disk.hold("read", DATA)
    lookup = engine.cache.lookup(KEYS, timeout=60)
    eventually(disk.holding)
    write_others(sidecar, engine, "lap", 130)
    disk.release()
    assert lookup.wait().count == 0
    assert (sidecar.ring()["stale_reads"], sidecar.ring()["checksum_failures"]) == (1, 0)


@pytest.mark.parametrize("error", [0, errno.EIO])
def test_a_stalled_write_harms_no_newer_record_and_no_newer_generation(start, disk, error):
    sidecar, engine = start()
    disk.hold("write", DATA)
    engine.save(KEYS[:1])
    eventually(disk.holding)
    write_others(sidecar, engine, "before", 60)
    assert engine.fetch(KEYS) == 1  # and its next use writes it again
    eventually(lambda: sidecar.ring()["commits"] == 61)

    write_others(sidecar, engine, "after", 60)
    engine.save(chain("waiting", 20))
    eventually(lambda: sidecar.ring()["commits"] == 125)
    time.sleep(0.1)
    assert sidecar.ring()["head"] == sidecar.ring()["size_bytes"]
    disk.release(error)
    sidecar.ctl("evict")
    ring = sidecar.ring()
    assert ring["tail"] > 0  # the old write's extent has been retired too
    assert ring["late_completions_discarded"] == (error == 0)
    assert (engine.fetch(KEYS), engine.fetch(chain("waiting", 20))) == (1, 20)


@pytest.mark.parametrize(
    ("kind", "error"), [("write", errno.EIO), ("write", 0), ("read", errno.EIO)]
)
def test_every_seventh_request_failing_costs_only_counted_misses(start, disk, io, kind, error):
    sidecar, engine = start(io=io)
    keys = chain("many", 70)
    disk.fail(kind, every=7, error=error, start=DATA)
    for key in keys:
        engine.save([key])
        sidecar.ask("flush")
    sidecar.ctl("evict")
    hits = [key for key in keys if engine.fetch([key])]
    sidecar.ask("flush")
    ring = sidecar.ring()
    assert (len(hits), ring[f"{kind}_errors"], ring["generations"]) == (60, 10, 60)
    disk.take_requests()
    assert [key for key in keys if engine.fetch([key])] == hits
    assert disk.take_requests() == []


@pytest.mark.parametrize("kind", ["read", "write"])
def test_one_bad_place_costs_no_neighbour_in_its_batch(start, disk, io, kind):
    sidecar, engine = start(io=io)
    disk.fail(kind, start=DATA + 5 * RECORD, end=DATA + 6 * RECORD)
    engine.save(KEYS)
    sidecar.ctl("evict")
    assert (engine.fetch(KEYS), engine.fetch(KEYS[6:])) == (5, 6)


def test_where_direct_writes_fail_the_page_cache_is_used_aloud(start, disk, io):
    disk.refuse_direct()
    sidecar, engine = start(io=io)
    engine.save(KEYS)
    sidecar.ctl("evict")
    assert (engine.fetch(KEYS), sidecar.ring()["direct"]) == (12, False)
    assert "O_DIRECT does not work there" in sidecar.log


@pytest.mark.parametrize("fault", ["No space left", "timed out"])
def test_a_failing_disk_takes_down_only_its_ring_and_comes_back(start, disk, shm, io, fault):
    sidecar, engine = start(  # the good ring is in memory, since a real disk can take a second
        "--ssd-dir", shm / "good", "--ssd-size", "64MiB", "--ssd-timeout", "1s", io=io
    )
    if fault == "timed out":
        disk.hold("write", count=1000)
    else:
        disk.fail("write", error=errno.ENOSPC)
    engine.save(chain("first", 60))
    eventually(lambda: fault in (sidecar.ring()["problem"] or ""))
    commits = sidecar.ring(1)["commits"]
    assert engine.save(KEYS) == engine.fetch(KEYS) == 12
    eventually(lambda: sidecar.ring(1)["commits"] >= commits + 12)

    disk.fail("write", every=0)
    disk.release()
    eventually(lambda: sidecar.ring()["state"] == "up")
    for number in range(3):
        engine.save(chain(number, 60))
    sidecar.ask("flush")
    assert sidecar.ring()["generations"] > 0


def test_a_stalled_disk_drops_writes_and_leaves_the_pool_to_the_engines(start, disk, io):
    sidecar, engine = start("--pool-size", "1MiB", io=io)
    disk.hold("write", DATA, count=1000)
    for number in range(20):
        assert engine.save(chain(number, 12)) == engine.fetch(chain(number, 12)) == 12
    eventually(lambda: sidecar["leases"] == 0)
    assert sidecar["pins"] <= 8
    assert sidecar["ssd_dropped_writes"] == sidecar["evicted_blocks"] == 240 - 64


def test_a_drop_holds_against_saves_and_writes_in_flight(start, disk):
    sidecar, engine = start()
    name = sidecar.ctl("clients")[0]["namespace"]
    disk.hold("write", DATA)
    engine.save(KEYS[:1])
    eventually(disk.holding)
    with sidecar.stuck("copy"):
        save = engine.cache.save(KEYS[1:], range(11), timeout=60)
        eventually(lambda: sidecar["incomplete_blocks"] == 11)
        sidecar.ctl("drop", name)
    assert save.wait() == 0
    disk.release()
    sidecar.ask("flush")
    assert (engine.fetch(KEYS), engine.fetch(KEYS[1:])) == (0, 0)
    assert sidecar.restart().await_recovery().ring()["generations"] == 0


def test_a_drop_survives_a_power_cut_or_says_that_it_may_not(start, disk):
    sidecar, engine = start()
    engine.save(KEYS)
    sidecar.stop()
    name = sidecar.start().await_recovery().ctl("namespaces")[0]["namespace"]
    disk.fail("write")
    assert "not confirmed" in run("ipcctl", "drop", name, "--socket", sidecar.socket).stderr
    disk.fail("write", every=0)
    sidecar.ctl("drop", name)
    sidecar.kill()
    disk.cut_power(seed=None, keep=[0])
    assert sidecar.start().await_recovery().ring()["generations"] == 0


def test_after_a_power_cut_each_record_is_exact_or_a_miss(start, disk, io):
    sidecar, engine = start(io=io)
    engine.save(KEYS)
    sidecar.stop()
    sidecar.start().await_recovery()
    engine.await_attach(2)
    hits = 0
    for seed in range(6):
        keys = chain(seed, 40)
        for key in keys:  # one at a time, so that each run has the same writes to lose
            engine.save([key])
            sidecar.ask("flush")
        attaches = engine.cache.status().attaches
        sidecar.kill()
        disk.cut_power(seed)
        sidecar.start().await_recovery()
        engine.await_attach(attaches + 1)
        hits += sum(engine.fetch([key]) for key in keys)
        assert seed > 0 or engine.fetch(KEYS) == 12  # what was synced stays
    assert 60 < hits < 240


@pytest.mark.parametrize("error", [0, errno.EIO])
def test_a_kill_in_mid_write_costs_only_the_records_being_written(start, disk, error):
    sidecar, engine = start()
    engine.save(KEYS[:6])
    sidecar.ask("flush")
    disk.hold("write", DATA + 6 * RECORD)
    engine.save(KEYS[6:7], parent=KEYS[5])
    eventually(disk.holding)
    sidecar.process.kill()
    disk.release(error)
    sidecar.restart().await_recovery()
    engine.await_attach(2)
    assert (sidecar.ring()["recovered_records"], engine.fetch(KEYS)) == (6, 6)
    assert engine.save(KEYS) == 12
    sidecar.ctl("evict")
    assert (engine.fetch(KEYS), sidecar.ring()["checksum_failures"]) == (12, 0)


def test_the_sidecar_serves_while_a_ring_recovers(start, disk, io):
    sidecar, engine = start(io=io)
    engine.save(KEYS)
    sidecar.stop()
    disk.hold("read", SUMMARIES)
    sidecar.start()
    engine.await_attach(2)
    assert sidecar.ring()["state"] == "recovering"
    assert engine.save(chain("b", 5)) == engine.fetch(chain("b", 5)) == 5
    disk.release()
    sidecar.ctl("evict")
    assert (engine.fetch(KEYS), engine.fetch(chain("b", 5))) == (12, 5)


def test_no_page_is_reused_while_a_dead_sidecars_reads_can_still_land(start, disk, shm):
    sidecar, engine = start("--pool-file", shm / "pool", "--pool-size", 12 * 16384)
    engine.save(KEYS)
    sidecar.ctl("evict")
    disk.hold("read", DATA, count=100)
    lookup = engine.cache.lookup(KEYS, timeout=60)
    eventually(disk.holding)
    sidecar.kill()
    assert (lookup.wait().count, lookup.error.errno) == (0, errno.ENOTCONN)
    sidecar.launch()
    time.sleep(0.5)
    assert not sidecar.answers()
    disk.release()
    sidecar.await_start().await_recovery()
    engine.await_attach(2)
    assert engine.save(chain("b", 12)) == engine.fetch(chain("b", 12)) == 12
