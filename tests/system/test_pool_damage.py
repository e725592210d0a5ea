"""A pool file that was damaged, cut short or left without room gives misses and messages."""

import contextlib
import mmap
import os
import random

import pytest

import kvring
from harness import release
from harness.engine import chain
from harness.pool_file import EXTRA_BYTES, HEADERS, PAGE, PAGES_OFFSET, SLOT_BYTES, PoolFile
from harness.sidecar import BUILD, eventually

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 20)
LONG = 600  # a timeout that no test waits out


class Rig:
    """A sidecar that has saved KEYS into slots 1 to 20, and has stopped."""

    def __init__(self, sidecar, engine, path):
        self.sidecar, self.engine, self.file = sidecar, engine, PoolFile(path)
        assert engine.save(KEYS) == 20
        sidecar.stop()

    def start(self, *more_engines):
        engines = (self.engine, *more_engines)
        attaches = [engine.cache.status().attaches for engine in engines]
        self.sidecar.start()
        for engine, count in zip(engines, attaches, strict=True):
            engine.await_attach(count + 1)
        return self.sidecar


@pytest.fixture
def rigs(sidecars, engines, shm):
    def make(*flags, **options):
        sidecar = sidecars("--pool-file", shm / "pool", "--pool-size", "2MiB", *flags, **options)
        return Rig(sidecar, engines(sidecar), shm / "pool")

    return make


def damage(file, what):
    offset, bit = {
        "page": (file.page_of(8) + 100, 0),
        "checksum": (file.extra(8) + 56, 0),
        "state": (file.slot(8), 0),
        "group": (file.slot(8) + 2, 0),
        "page count": (file.slot(8) + 28, 1),
        "expiry": (file.extra(8) + 16, 0),
        "namespace": (file.namespace(0) + 40, 0),
        "label": (file.namespace(0) + 102, 0),
        "slots made": (file.table, 4),
        "flags": (file.slot(8) + 1, 3),
        "parent": (file.slot(1) + 40, 3),
        "version": (8, 0),
        "header": (HEADERS[0] + 20, 0),
    }[what]
    file.flip(offset, bit)


def test_each_kind_of_damage_costs_its_blocks_and_is_counted(rigs):
    rig = rigs()
    whole = rig.file.path.read_bytes()
    for kinds, hit, lost in [
        *(
            ([what], 7, 1)
            for what in ("page", "checksum", "state", "group", "page count", "expiry")
        ),
        (["namespace"], 0, 20),
        (["label", "slots made", "flags", "parent", "version", "header"], 20, 0),
    ]:
        rig.file.path.write_bytes(whole)
        for what in kinds:
            damage(rig.file, what)
        sidecar = rig.start()
        assert (rig.engine.fetch(KEYS, timeout=LONG), sidecar["damaged_blocks"]) == (hit, lost), (
            kinds
        )
        assert (rig.engine.save(KEYS), rig.engine.fetch(KEYS), sidecar["unchecked_blocks"]) == (
            20,
            20,
            0,
        )
        sidecar.kill()


@pytest.mark.parametrize("what", ["group", "page count"])
def test_a_block_of_0_1_with_a_wrong_shape_is_a_counted_miss(rigs, what):
    rig = rigs(build=release.built())
    last_slot = 2 * PAGES_OFFSET + PAGE + (1 << 20) + 20 * SLOT_BYTES
    rig.file.flip(last_slot + {"group": 2, "page count": 28}[what], 1)
    rig.sidecar.build = BUILD
    sidecar = rig.start()
    assert rig.engine.fetch(KEYS) == 19
    eventually(lambda: (sidecar["damaged_blocks"], sidecar["blocks"]) == (1, 19))


def test_bits_flipped_anywhere_give_no_wrong_byte_and_no_erased_block(rigs, engines, folder):
    rig = rigs("--tenant", f"lab={folder / 'lab'}")
    sidecar, file, lab = rig.start(), rig.file, engines(folder / "lab")
    lab.salt = 1  # the same keys with other bytes
    singles, erased, expired = [[key] for key in chain("b", 30)], chain("c", 1), chain("d", 1)
    for keys in singles:
        assert rig.engine.save(keys) == lab.save(keys) == 1
    lab.save(erased, erase_tag="alice")
    lab.save(expired, ttl=0.001)
    sidecar.ask("flush")
    whole = file.path.read_bytes()
    sidecar.ctl("erase", "tag", "alice", "lab")
    places = [
        (0, 16),
        (HEADERS[0], 2 * PAGE),
        (PAGES_OFFSET, 82 * PAGE),
        (file.table, 8),
        (file.namespace(1), 128),
        *[(file.slot(0), 83 * SLOT_BYTES), (file.extra(0), 83 * EXTRA_BYTES)] * 6,
        (file.extra(81), 2 * EXTRA_BYTES),
        (0, len(whole)),
    ]
    generator, hits, lost = random.Random(1), 0, 0
    for _ in range(12):
        sidecar.kill()
        file.path.write_bytes(whole)
        for start, size in generator.choices(places, k=16):
            file.flip(start + generator.randrange(size), generator.randrange(8))
        rig.start(lab)
        found = sum(one.fetch(keys, timeout=LONG) for one in (rig.engine, lab) for keys in singles)
        assert (lab.fetch(erased), lab.fetch(expired)) == (0, 0)
        assert sidecar["damaged_blocks"] >= 60 - found
        hits, lost = hits + found, lost + 60 - found
    assert hits > lost > 12


def test_a_kill_before_the_checksum_keeps_the_block_and_counts_it(rigs):
    rig, late = rigs(), chain("late", 5)
    sidecar = rig.start()
    with sidecar.stuck("scrub"):
        rig.engine.save(late)
        assert sidecar["pending_checksums"] == 5
        sidecar.process.kill()
    sidecar.kill()
    rig.file.flip(rig.file.slot(25) + 8)
    rig.start()
    assert (sidecar["unchecked_blocks"], sidecar["damaged_blocks"]) == (4, 1)
    assert rig.engine.fetch(late) == 4
    sidecar.ask("flush")
    sidecar.kill()
    assert rig.start()["unchecked_blocks"] == 0


def test_what_is_restored_reaches_the_ssd_verified_and_with_no_engine(rigs, engines, folder):
    rig = rigs()
    rig.engine.cache.close()
    damage(rig.file, "page")
    (folder / "ssd").mkdir()
    sidecar = rig.sidecar
    sidecar.flags += ["--ssd-dir", str(folder / "ssd"), "--ssd-size", "8MiB"]
    sidecar.start().ctl("flush")
    assert (sidecar.ring()["generations"], sidecar["damaged_blocks"]) == (19, 1)
    assert "failed its checksum" in sidecar.log
    sidecar.ctl("evict")
    engine = engines(sidecar)
    assert (engine.fetch(KEYS, timeout=LONG), sidecar["ssd_hit_blocks"]) == (7, 7)


@pytest.mark.parametrize("left", [0, 100, 3 << 20, (6 << 20) + 15 * EXTRA_BYTES])
def test_a_file_that_was_cut_short_starts_and_says_so(rigs, left):
    rig = rigs()
    os.truncate(rig.file.path, left)
    sidecar = rig.start()
    assert rig.engine.fetch(KEYS, timeout=LONG) == (14 if left > 6 << 20 else 0)
    assert ("was cut short" in sidecar.log) == (left > 0)
    assert rig.engine.save(KEYS) == rig.engine.fetch(KEYS) == 20


def test_cutting_the_file_of_a_running_sidecar_stops_it_with_the_cause(rigs):
    rig = rigs()
    sidecar = rig.start()
    os.truncate(rig.file.path, 1 << 20)
    with contextlib.suppress(kvring.Error):
        assert rig.engine.fetch(KEYS) == 0
    assert sidecar.process.wait(20) == 1
    assert "was cut short to 1MiB while it was in use" in sidecar.log
    rig.start()
    assert rig.engine.save(KEYS) == rig.engine.fetch(KEYS) == 20


def test_a_tmpfs_with_no_room_for_the_table_is_named_with_the_fix(sidecars, engines, mount):
    home = mount("tmpfs", "size=88m")
    sidecar = sidecars("--pool-file", home / "pool", "--pool-size", "80MiB")
    eventually(lambda: sidecar["pool"]["ready_bytes"] == 80 << 20)
    with contextlib.suppress(OSError):
        (home / "other").write_bytes(bytes(8 << 20))
    engine = engines(sidecar)
    for number in range(18):
        assert engine.cache.save(chain(number, 1000), [0] * 1000).wait() == 1000
    eventually(lambda: "cannot grow" in sidecar.log and "remount,size=" in sidecar.log)
    (home / "other").unlink()
    blocks, more = sidecar["blocks"], iter(range(18, 1 << 20))
    eventually(lambda: engine.save(chain(next(more), 20)) and sidecar["blocks"] > blocks + 100)


def test_a_tmpfs_with_no_room_for_a_page_stops_the_sidecar_with_the_cause(sidecars, engines, mount):
    home = mount("tmpfs", "size=12m")
    sidecar = sidecars("--pool-file", home / "pool", "--pool-size", "2MiB")
    engine = engines(sidecar)
    # As if the pages had yet to be prefaulted.
    with (home / "pool").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped.madvise(mmap.MADV_REMOVE, PAGES_OFFSET, 2 << 20)
    with contextlib.suppress(OSError):
        (home / "other").write_bytes(bytes(12 << 20))
    assert (engine.save(KEYS), sidecar.process.wait(20)) == (0, 1)
    assert "is full, so kvringd stops; enlarge it" in sidecar.log


def test_a_version_that_is_damaged_into_that_of_0_1_costs_no_checksum(rigs, shm):
    rig = rigs()
    page = rig.file.page_of(8)
    with (shm / "pool").open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", 8)
        os.pwrite(file.fileno(), b"damage", page)
    assert "migrated" not in rig.start().log
    assert rig.engine.fetch(KEYS, timeout=LONG) == 7
