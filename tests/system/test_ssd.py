"""The SSD tier on a real file system, in each of its modes."""

import errno
import time

import numpy as np
import pytest

import kvring
from harness.engine import chain
from harness.ring_file import PAGE, RingFile
from harness.sidecar import WITHOUT_IO_URING, WITHOUT_MEMLOCK, eventually, run

pytestmark = pytest.mark.usefixtures("patient")

BLOCK = 16384
KEYS = chain("a", 20)
MODES = {
    "io_uring": ([], []),
    "io_uring blocked": ([], WITHOUT_IO_URING),
    "no O_DIRECT": (["--ssd-direct=off"], []),
    "no memlock": ([], WITHOUT_MEMLOCK),
}


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def start(sidecars, engines, folder, mode):
    def start(blocks=64, size="8MiB", piece=BLOCK // 4):
        flags, launcher = MODES[mode]
        ssd = ("--ssd-dir", folder / "ssd", "--ssd-size", size)
        sidecar = sidecars("--pool-size", blocks * 4 * piece, *ssd, *flags, launcher=launcher)
        return sidecar, engines(sidecar, piece=piece)

    return start


def restart(sidecar, engine, how="kill"):
    attaches = engine.cache.status().attaches
    getattr(sidecar, how)()
    sidecar.start().await_recovery()
    engine.await_attach(attaches + 1)


def test_the_mode_is_logged_and_shown(start, mode):
    sidecar, engine = start()
    engine.save(KEYS)
    sidecar.ctl("flush")
    ring = sidecar.ring()
    if mode != "io_uring blocked" and ring["io"] == "threads":
        pytest.skip("io_uring is not allowed here")
    assert ring["io"] == ("threads" if mode == "io_uring blocked" else "io_uring")
    assert ring["direct"] == (mode != "no O_DIRECT" and "O_DIRECT does not" not in sidecar.log)
    assert (ring["registered_bytes"] == 0) == (mode in ("io_uring blocked", "no memlock"))
    assert f"by {ring['io']}" in sidecar.log
    assert ring["io"] in run("ipcctl", "ssd", "--socket", sidecar.socket).stdout


@pytest.mark.parametrize("piece", [250, BLOCK // 4, 80_000])
def test_a_prefix_continues_across_ram_and_ssd_in_any_mix(start, piece):
    sidecar, engine = start(blocks=128, size="32MiB", piece=piece)
    engine.save(KEYS)
    assert sidecar.ctl("evict") == {"evicted_blocks": 20, "blocks_in_use": 0}
    for key in KEYS[1::3]:
        assert engine.fetch([key]) == 1
    assert engine.fetch([*KEYS, b"never saved"]) == 20
    assert (sidecar["ram_hit_blocks"], sidecar["ssd_hit_blocks"]) == (7, 20)
    sidecar.ask("flush")
    ring = sidecar.ring()
    assert (ring["commits"], ring["read_records"]) == (20, 20)


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_records_are_found_again_by_reading_a_hundredth_of_the_ring(start, how):
    sidecar, engine = start()
    engine.save(KEYS)
    if how == "kill":
        sidecar.ask("flush")
    restart(sidecar, engine, how)
    ring = sidecar.ring()
    assert ring["recovered_records"] == 20
    assert 0 < ring["recovery_read_bytes"] < ring["size_bytes"] / 100
    assert engine.fetch(KEYS) == 20


def test_ten_laps_across_restarts_keep_the_newest_and_stay_within_the_size(start, folder):
    sidecar, engine = start(size="3MiB")
    heads = []
    for number in range(80):
        engine.save(chain(number, 20))
        sidecar.ask("flush")
        if number % 17 == 16:
            restart(sidecar, engine)
            heads.append(sidecar.ring()["head"])
        assert sum(file.stat().st_blocks for file in (folder / "ssd").iterdir()) * 512 <= 3 << 20
    ring = sidecar.ring()
    assert heads == sorted(heads)
    assert ring["head"] > 10 * ring["size_bytes"]
    restart(sidecar, engine)
    hits = [engine.fetch(chain(number, 20)) for number in (79, 78, 77, 76, 70, 0)]
    assert hits == [20, 20, 20, 20, 0, 0]
    assert sidecar.ring()["checksum_failures"] == 0


def test_a_prefix_that_stays_in_use_is_written_again_before_the_ring_passes_it(start):
    sidecar, engine = start(size="3MiB")
    engine.save(KEYS[:4])
    for number in range(30):
        engine.save(chain(number, 10))
        assert engine.fetch(KEYS) == 4
        sidecar.ask("flush")
    sidecar.ctl("evict")
    assert engine.fetch(KEYS) == 4
    assert 300 + 4 < sidecar.ring()["commits"] <= 300 + 4 * 5


def test_reads_into_a_small_pool_end_whole_or_shorter(start):
    sidecar, engine = start(blocks=16)
    chains = [*(chain(number, 12) for number in range(8)), chain("long", 40)]
    for keys in chains:
        for first in range(0, len(keys), 4):
            engine.save(keys[first : first + 4], keys[first - 1] if first else None)
            sidecar.ctl("evict")
    lookups = [engine.cache.lookup(keys, timeout=10) for keys in chains]
    hits = [lookup.wait() for lookup in lookups]
    assert [lookup.error for lookup in lookups] == [None] * 9
    assert 11 <= sum(hit.count for hit in hits) <= 14, "an eighth of the pool is kept for saves"
    for hit, keys in zip(hits, chains, strict=True):
        with hit:
            engine.cache.load(hit, range(hit.count)).wait()
        assert engine.holds(keys[: hit.count], range(hit.count))
    assert engine.fetch(chains[-1]) == 11


def test_damaged_swapped_and_forged_records_miss_once_and_their_neighbours_hit(start, folder):
    sidecar, engine = start()
    engine.save(KEYS)
    sidecar.stop()
    ring = RingFile(folder / "ssd")
    records = ring.records()
    ring.flip_bit(records[1].offset + 30)
    ring.flip_bit(records[3].offset + records[3].size - 1)
    first, second = (ring.read(records[i].offset, records[i].size) for i in (5, 6))
    ring.write(records[5].offset, second)
    ring.write(records[6].offset, first)
    ring.write(records[8].offset, ring.sealed(ring.read(records[8].offset, PAGE), seed=0))
    ring.forge_segments(records[10], [(4096, 3), (4095, 1)])
    ring.forge_segments(records[12], [(16384, 1), (4096, 1)])
    ring.forge_segments(records[14], [(4096, 4)])  # as it was: forging alone spoils nothing
    restart(sidecar, engine)

    assert engine.fetch(KEYS) == 1
    for _ in range(2):
        missed = [i for i, key in enumerate(KEYS) if engine.fetch([key]) == 0]
        assert missed == [1, 3, 5, 6, 8, 10, 12]
    ring = sidecar.ring()
    assert (ring["checksum_failures"], ring["shape_mismatches"], ring["generations"]) == (5, 2, 13)
    assert engine.save(KEYS) == 20
    sidecar.ctl("evict")
    assert engine.fetch(KEYS) == 20


def test_a_fetch_that_loses_a_window_falls_back_to_an_earlier_one(start, folder):
    sidecar, _ = start()
    kv = np.frombuffer(kvring.alloc(2 * 12 * 4096), np.uint8).reshape(2, 12, 4096)
    kv[:] = saved = np.random.default_rng(1).integers(1, 256, kv.shape, np.uint8)
    groups = [kvring.Group(kv[0], span=2), kvring.Group(kv[1], window=3)]
    with kvring.attach(groups, socket=sidecar.socket) as cache:
        cache.save(KEYS[:12], [range(6), range(12)]).wait()
        sidecar.ctl("evict")
        ring = RingFile(folder / "ssd")
        ring.flip_bit(ring.records()[-1].offset)
        kv[:] = 0
        with cache.lookup(KEYS[:12]).wait() as hit:
            assert hit.count == 10
            cache.load(hit, [range(5), range(10)]).wait()
    assert np.array_equal(kv[0, :5], saved[0, :5])
    assert np.array_equal(kv[1, 7:10], saved[1, 7:10])
    assert sidecar.ring()["read_records"] == 6 + 4  # no block before the windows was read


def test_a_drop_holds_across_restarts_and_spares_the_rest(start, engines):
    sidecar, engine = start()
    other = engines(sidecar, piece=BLOCK // 4, factors={"model": "other"})
    engine.save(KEYS)
    other.save(KEYS)
    sidecar.ask("flush")
    name = sidecar.ctl("clients")[0]["namespace"]
    hit = engine.cache.lookup(KEYS).wait()
    dropped = sidecar.ctl("drop", name[:12])
    assert (dropped["namespace"], dropped["ram_blocks"], dropped["ssd_blocks"]) == (name, 20, 20)
    with pytest.raises(kvring.Error, match="dropped") as raised:
        engine.cache.load(hit, range(20)).wait()
    assert raised.value.errno == errno.ESTALE
    assert engine.fetch(KEYS) == 0

    assert engine.save(KEYS[:3]) == 3
    sidecar.ask("flush")
    restart(sidecar, engine)
    other.await_attach(2)
    assert (engine.fetch(KEYS), other.fetch(KEYS)) == (3, 20)

    engine.cache.close()
    restart(sidecar, other)
    assert sidecar.ctl("drop", name[:8])["ssd_blocks"] == 3
    assert "0 namespaces" in run("ipcctl", "drop", name[:8], "--socket", sidecar.socket).stderr


def test_blocks_are_spread_over_several_folders(sidecars, engines, folder):
    folders = f"{folder / 'a'},{folder / 'b'}"
    sidecar = sidecars("--ssd-size", "64MiB", env={"KVRING_SSD_DIR": folders})
    engine = engines(sidecar, piece=65536)
    engine.save(KEYS)
    sidecar.ask("flush")
    assert all(ring["generations"] >= 8 for ring in sidecar.ctl("ssd"))
    sidecar.flags += ["--ssd-dir", folder / "b", "--ssd-dir", folder / "a"]
    restart(sidecar, engine)
    assert engine.fetch(KEYS) == 20


def test_a_ring_that_is_not_ours_newer_or_in_use_is_refused_and_untouched(sidecars, folder):
    flags = ["--ssd-dir", folder / "ssd", "--ssd-size", "4MiB"]
    sidecar = sidecars(*flags)

    def refusal():
        before = (folder / "ssd/kvring.ring").read_bytes()
        result = run("kvringd", "--socket", folder / "second", "--pool-size", "1M", *flags)
        assert (result.returncode, (folder / "ssd/kvring.ring").read_bytes()) == (1, before)
        return result.stderr

    assert "another kvringd is using" in refusal()
    sidecar.stop()
    RingFile(folder / "ssd").write(24, b"\3")
    assert "has format version 3" in refusal()
    (folder / "ssd/kvring.ring").write_text("my notes")
    assert "is not a kvring ring" in refusal()


def test_a_ring_with_a_damaged_head_starts_empty_and_says_so(sidecars, engines, folder):
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "8MiB")
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.stop()
    RingFile(folder / "ssd").flip_bit(32)
    restart(sidecar, engine)
    eventually(lambda: "so it starts empty" in sidecar.log)
    assert (sidecar.ring()["generations"], engine.fetch(KEYS)) == (0, 0)


def test_a_lookup_with_no_time_gives_what_is_in_ram_and_says_how_much_more_there_is(start):
    sidecar, engine = start()
    engine.save(KEYS)
    sidecar.ctl("evict")
    assert engine.fetch(KEYS[:5]) == 5
    with sidecar.stuck("ssd"):
        assert engine.look_up_within(KEYS + chain("b", 3), 0) == (5, 20)
    assert sidecar["late_lookups"] == 0
    eventually(lambda: sidecar["blocks"] == 20)
    with engine.cache.lookup(KEYS, ram_only=True).wait() as hit:
        assert (hit.count, hit.found, hit.sources.ssd) == (20, 20, 15)
    assert engine.look_up_within(KEYS, 0) == (20, 20)


def test_an_operations_time_does_not_depend_on_when_it_is_collected(start):
    sidecar, engine = start()
    engine.save(KEYS)
    began = time.monotonic()
    lookup = engine.cache.lookup(KEYS)
    eventually(lambda: sidecar["hit_keys"] == 20)
    ended = time.monotonic()
    time.sleep(0.05)
    lookup.wait().release()
    assert 0 < lookup.seconds <= ended - began
