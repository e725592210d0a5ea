"""When blocks go to the SSD: on eviction, by their worth, and within a daily limit."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.engine import chain
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

BLOCK, RAM_BLOCKS, SSD_BLOCKS = 16384, 256, 400
PIECE, RECORD = BLOCK // 4, BLOCK + 4096


@pytest.fixture
def host(sidecars, engines, shm, folder):
    def start(*flags, ssd_blocks=SSD_BLOCKS, pool_file=True):
        sizes = ("--pool-size", RAM_BLOCKS * BLOCK, "--ssd-size", ssd_blocks * RECORD)
        sizes += ("--pool-file", shm / "pool") if pool_file else ()
        sidecar = sidecars(*sizes, "--ssd-dir", folder, *flags).await_recovery()
        return sidecar, engines(sidecar, piece=PIECE)

    return start


def settle(sidecar):
    eventually(lambda: not sidecar["ssd_pending_writes"], "the writes end")


def written(sidecar):
    settle(sidecar)
    return sidecar["ssd_daily_rate_bytes"] // 24 // RECORD


def visit(sidecar, engine, name, count=16):
    keys = chain(name, count)
    hit = engine.fetch(keys)
    if hit < count:
        settle(sidecar)  # as while an engine computes
        engine.save(keys[hit:], parent=keys[hit - 1] if hit else None)
    settle(sidecar)
    return hit


def fill(sidecar, engine, prompts=48):
    for number in range(prompts):
        visit(sidecar, engine, ("filler", number))


@pytest.mark.parametrize(
    ("flags", "pool_file", "adds_up"),
    [
        ((), True, True),
        ((), False, False),
        (("--ssd-write", "at-once"), True, False),
        (("--ssd-write", "on-evict"), False, True),
    ],
)
def test_with_a_pool_file_ram_and_ssd_add_up(host, flags, pool_file, adds_up):
    sidecar, engine = host(*flags, pool_file=pool_file)
    fill(sidecar, engine, 80)
    held = sum(engine.cache.probe(chain(("filler", n), 16)).wait().count for n in range(80))
    assert held > SSD_BLOCKS + RAM_BLOCKS / 2 if adds_up else held <= SSD_BLOCKS
    assert sidecar["ssd_dropped_writes"] == 0
    assert engine.fetch(chain(("filler", 60), 16)) == engine.sources.ssd == 16


def test_blocks_are_written_at_once_while_the_ring_has_unused_room(host):
    sidecar, engine = host()
    visit(sidecar, engine, "first")
    assert written(sidecar) == 16
    fill(sidecar, engine)
    visit(sidecar, engine, "later")
    sidecar.kill()
    (sidecar.flags[sidecar.flags.index("--pool-file") + 1]) += ".new"
    sidecar.start().await_recovery(), engine.await_attach(2)
    assert engine.fetch(chain("later", 16)) == 0


@pytest.mark.parametrize("limit", [(), ("--ssd-daily-writes", "1MiB")])
@pytest.mark.parametrize("way", ["flush", "evict", "drain", "stop"])
def test_what_only_ram_holds_is_written_when_the_operator_asks(host, shm, way, limit):
    sidecar, engine = host(*limit, ssd_blocks=1000)
    fill(sidecar, engine, 72)
    if way == "stop":
        sidecar.stop()
    else:
        assert run("ipcctl", way, "--socket", sidecar.socket).returncode == 0
        sidecar.kill()
    (shm / "pool").unlink()
    sidecar.start().await_recovery(), engine.await_attach(2)
    assert [engine.fetch(chain(("filler", n), 16), timeout=60) for n in range(56, 72)] == [16] * 16


def test_a_flush_also_writes_what_is_saved_while_it_waits(host):
    sidecar, engine = host(ssd_blocks=1000)
    fill(sidecar, engine, 72)
    with ThreadPoolExecutor() as threads:
        with sidecar.stuck("ssd"):
            evicting = threads.submit(sidecar.ctl, "evict")
            eventually(lambda: sidecar["ssd_pending_writes"] > 16)
            assert engine.save(chain("meanwhile", 4)) == 4
        assert evicting.result()["blocks_in_use"] == 0
    assert engine.fetch(chain("meanwhile", 4)) == engine.sources.ssd == 4


@pytest.mark.long
def test_a_busy_neighbour_does_not_make_a_tenants_blocks_look_worthless(host, engines, folder):
    other = SimpleNamespace(socket=str(folder / "other"))
    quota = ("--tenant", f"other={other.socket}:2MiB", "--tenant-ssd", "other=2MiB")
    sidecar, engine = host(*quota, ssd_blocks=700)
    busy, hits = engines(other, piece=PIECE), []
    for number in range(100):
        hits.append(serve(sidecar, engine, [number], gap=12))
        for part in range(2):
            visit(sidecar, busy, ("flood", number, part), 64)
    assert all(hits[-30:])


def test_blocks_of_an_earlier_process_are_written_when_they_are_evicted(host):
    sidecar, engine = host()
    fill(sidecar, engine)
    visit(sidecar, engine, "earlier")
    sidecar.restart().await_recovery(), engine.await_attach(2)
    for number in range(18):
        visit(sidecar, engine, ("later", number))
    assert engine.fetch(chain("earlier", 16)) == engine.sources.ssd == 16


def test_no_save_waits_for_a_disk_that_hangs(host):
    sidecar, engine = host()
    fill(sidecar, engine)
    with sidecar.stuck("ssd"):
        assert [engine.save(chain(("burst", n), 16)) for n in range(40)] == [16] * 40
        assert sidecar["ssd_dropped_writes"] > 0
    assert engine.fetch(chain(("burst", 39), 16)) == 16


def serve(sidecar, engine, rounds, gap=40):
    """Long prompts never come back. Short ones do once, later than RAM alone could hold them."""
    hits = 0
    for number in rounds:
        visit(sidecar, engine, ("once", number), 32)
        visit(sidecar, engine, ("twice", number), 8)
        hits += number >= gap and visit(sidecar, engine, ("twice", number - gap), 8) == 8
    return hits


@pytest.mark.long
def test_what_is_unlikely_to_come_back_is_not_written(host):
    sidecar, engine = host(ssd_blocks=600)
    serve(sidecar, engine, range(200))
    before = written(sidecar)
    assert serve(sidecar, engine, range(200, 240)) == 40
    assert written(sidecar) - before < 40 * (32 + 8) / 2
    assert sidecar["ssd_skipped_writes"] > 40 * 32


def test_a_conversation_that_is_over_is_not_written(host):
    sidecar, engine = host()
    fill(sidecar, engine)
    for name in ("over", "open"):
        visit(sidecar, engine, name)
    engine.cache.hint(chain("over", 16), over=True).wait()
    for number in range(20):
        visit(sidecar, engine, ("later", number))
    assert [engine.fetch(chain(name, 16)) for name in ("over", "open")] == [0, 16]


@pytest.mark.parametrize("mode", ["at-once", "on-evict"])
def test_the_daily_limit_holds_and_shows(host, mode):
    sidecar, engine = host("--ssd-write", mode, "--ssd-daily-writes", 24 * 100 * RECORD)
    fill(sidecar, engine)
    assert 50 <= written(sidecar) <= 102  # an hour's worth, and what has refilled
    assert sidecar.ring()["written_bytes"] <= 110 * RECORD
    assert sidecar["ssd_daily_limit_bytes"] == 24 * 100 * RECORD
    assert sidecar["ssd_limited_writes"] > 400
    assert engine.fetch(chain(("filler", 0), 16)) == engine.sources.ssd == 16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--ssd-write", "later"), "on-evict"),
        (("--ssd-daily-writes", "3"), "--ssd-daily-writes"),
        (("--ssd-daily-writes", "1TB/day"), "--ssd-daily-writes"),
    ],
)
def test_a_wrong_flag_is_named(folder, flags, message):
    answer = run("kvringd", "--socket", folder / "socket", *flags)
    assert answer.returncode == 2
    assert message in answer.stderr
