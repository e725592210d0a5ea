"""An annex goes wherever its block goes, and is erased with it."""

import errno

import pytest

import kvring
from harness.engine import chain
from harness.memory import KINDS
from harness.pool_file import PoolFile
from harness.ring_file import PAGE, RingFile
from harness.sidecar import eventually
from harness.subscriber import View, annex_of, annexes_of

pytestmark = pytest.mark.usefixtures("patient")

SIZES = [1, 0, 200, 1800, 1801, 4096, 4097, 5896, 5897, 16384]
KEYS = chain("a", len(SIZES))
ANNEXES = list(map(annex_of, KEYS, SIZES))


@pytest.fixture
def lasting(folder, shm):
    """The flags of a sidecar with a pool file and an SSD."""
    return lambda pool="8MiB", ssd="3MiB": (
        *("--pool-file", shm / "pool", "--pool-size", pool),
        *("--ssd-dir", folder / "ssd", "--ssd-size", ssd, "--ssd-write", "at-once"),
    )


def test_annexes_of_every_size_survive_a_kill_and_the_ssd(sidecars, engines, lasting):
    sidecar = sidecars(*lasting())
    engine = engines(sidecar)
    engine.save(KEYS, annexes=ANNEXES)
    sidecar.ask("flush")
    sidecar.kill()
    sidecar.start()
    view = View(engine.cache).reach(ram=KEYS, ssd=KEYS)
    assert view.annexes("ram", KEYS) == view.annexes("ssd", KEYS) == ANNEXES
    assert sidecar["annex_bytes"] == 15 * PAGE
    sidecar.ask("evict")
    assert sidecar["annex_bytes"] == sidecar["used_bytes"] == 0
    view = View(engine.cache).reach(ssd=KEYS)
    assert engine.fetch(KEYS) == len(KEYS)
    view.reach(ram=KEYS, ssd=KEYS)
    assert view.annexes("ram", KEYS) == view.annexes("ssd", KEYS) == ANNEXES
    unasked = View(engine.cache, annexes=False).sync()
    assert {event.annex for event in unasked.events} == {b""}


def test_annexes_move_when_the_pool_and_the_ring_shrink(sidecars, engines, lasting):
    sidecar = sidecars(*lasting(ssd="8MiB"))
    engine = engines(sidecar, blocks=600)
    engine.save(chain("filler", 600), erase_tag="filler")
    sidecar.ask("flush")
    engine.save(KEYS, annexes=ANNEXES)
    sidecar.ask("flush")
    sidecar.ctl("erase", "tag", "filler")
    engine.cache.close()
    sidecar.stop()
    sidecar = sidecars(*lasting(pool="1MiB"))
    eventually(lambda: sidecar.ring()["moved_records"] == len(KEYS))
    engine = engines(sidecar)
    assert View(engine.cache).reach(ram=KEYS, ssd=KEYS).annexes("ram", KEYS) == ANNEXES
    sidecar.ask("evict")
    assert View(engine.cache).reach(ssd=KEYS).annexes("ssd", KEYS) == ANNEXES
    assert engine.fetch(KEYS) == len(KEYS)


def test_a_staged_save_gives_each_chunk_its_own_annexes(sidecars, engines):
    keys = chain("long", 48)
    annexes = [annex_of(key, 10 * i) for i, key in enumerate(keys)]
    engine = engines(
        sidecars("--pool-size", "128MiB"), blocks=48, piece=1 << 19, memory=KINDS["private"]
    )
    assert engine.cache.save(keys, range(48), erase_tag="t", annexes=annexes).wait() == 48
    assert View(engine.cache).sync().annexes("ram", keys) == annexes


def test_a_stored_block_gains_an_annex_in_both_tiers_and_keeps_it(sidecars, engines, lasting):
    sidecar = sidecars(*lasting())
    engine = engines(sidecar)
    engine.save(KEYS)
    view = View(engine.cache).reach(ram=KEYS, ssd=KEYS)
    engine.save(KEYS, annexes=ANNEXES)
    view.until(lambda: view.annexes("ram", KEYS) == view.annexes("ssd", KEYS) == ANNEXES)
    engine.save(KEYS[:1], annexes=[b"another"])
    assert View(engine.cache).sync().annexes("ram", KEYS) == ANNEXES


@pytest.mark.parametrize(
    ("first", "later", "gains"),
    [
        ({}, {"erase_tag": "u"}, False),
        ({"erase_tag": "v"}, {"erase_tag": "u"}, False),
        ({"erase_tag": "u"}, {"erase_tag": "u"}, True),
        ({"erase_tag": "u"}, {}, True),
        ({}, {"ttl": 600}, False),
        ({"ttl": 900}, {"ttl": 600}, False),
        ({"ttl": 600}, {"ttl": 600}, True),
    ],
)
def test_a_late_annex_never_outlasts_its_own_save(sidecar, engines, first, later, gains):
    engine = engines(sidecar)
    engine.save(KEYS, **first)
    engine.save(KEYS, annexes=ANNEXES, **later)
    assert any(View(engine.cache).sync().annexes("ram", KEYS)) == gains


def test_a_reader_that_pauses_is_given_no_annex_that_was_erased_meanwhile(sidecar, engines):
    engine, keys = engines(sidecar), chain("a", 40)
    engine.save(keys, annexes=annexes_of(keys, 16384), erase_tag="u")
    view = View(engine.cache)
    view.until(lambda: view.count("stored"))
    sidecar.ctl("erase", "tag", "u")
    view.reach()
    assert view.count("stored") <= 10, "only what had been sent already"


def test_annexes_count_against_the_tenants_share(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"a={folder}/a:64KiB", "--eviction", "lru")
    engine = engines(folder / "a")
    for keys in (chain("x", 16), chain("y", 16)):
        assert engine.save(keys, annexes=annexes_of(keys)) == 8
    (row,) = (row for row in sidecar.ask("tenants") if row["tenant"] == "a")
    assert (row["blocks"], row["used_bytes"], sidecar["dropped_annexes"]) == (8, 64 << 10, 0)


def test_overwriting_leaves_no_byte_of_an_erased_annex(sidecars, engines, lasting, folder, shm):
    sidecar = sidecars(*lasting(), "--log-level", "debug")
    engine = engines(sidecar)
    secret, public, others = b"secret tokens...", b"public tokens...", chain("b", 2)
    engine.save(KEYS[:2], erase_tag="alice", annexes=[secret * 8, secret * 1024])
    engine.save(KEYS[2:4], ttl=0.3, annexes=[secret * 8, secret * 1024])
    engine.save(others, annexes=[public * 8, public * 1024])
    sidecar.ask("flush")
    files = [shm / "pool", folder / "ssd/kvring.ring"]
    assert all(secret in file.read_bytes() for file in files)
    view = View(engine.cache).reach(ram=KEYS[:2] + others, ssd=KEYS[:2] + others)
    sidecar.ctl("erase", "tag", "alice", "--overwrite")
    assert not any(secret in file.read_bytes() for file in files)
    view.reach(ram=others, ssd=others)
    for tier in ("ram", "ssd"):
        assert View(engine.cache).sync().annexes(tier, others) == [public * 8, public * 1024]
        sidecar.ask("evict")
    assert "tokens..." not in sidecar.log


def test_a_damaged_annex_is_never_delivered_and_costs_no_block(sidecars, engines, shm):
    sidecar = sidecars("--pool-file", shm / "pool", "--pool-size", "4MiB")
    engine = engines(sidecar)
    annexes = annexes_of(KEYS)
    engine.save(KEYS, annexes=annexes)
    sidecar.kill()
    file = PoolFile(shm / "pool")
    file.flip(file.path.read_bytes().index(annexes[0]) + 100)
    file.flip(file.extra(3) + 40, 1)  # the second block names another's annex
    file.flip(file.slot(6) + 24, 1)  # the third's lies on another's page
    sidecar.start()
    view = View(engine.cache).reach(ram=KEYS)
    lost = [got != saved for got, saved in zip(view.annexes("ram", KEYS), annexes, strict=True)]
    assert lost[:3] == [True] * 3
    assert view.annexes("ram", KEYS).count(b"") == sum(lost) == sidecar["damaged_annexes"] <= 4
    assert engine.fetch(KEYS) == len(KEYS)


def test_a_damaged_annex_on_ssd_is_left_out(sidecars, engines, lasting, folder):
    sidecar = sidecars(*lasting())
    engine = engines(sidecar)
    engine.save(KEYS, annexes=ANNEXES)
    sidecar.ask("evict")
    file = RingFile(folder / "ssd")
    file.flip_bit(file.path.read_bytes().index(ANNEXES[-1][-100:]))
    view = View(engine.cache).reach(ssd=KEYS)
    assert engine.fetch(KEYS) == len(KEYS)
    view.reach(ram=KEYS, ssd=KEYS)
    assert view.annexes("ram", KEYS) == view.annexes("ssd", KEYS) == [*ANNEXES[:-1], b""]


@pytest.mark.parametrize(
    ("annexes", "message"),
    [
        (b"ab", "a list of bytes or None, not bytes"),
        ([b"a"], "2 keys need as many annexes, not 1"),
        ([None, "text"], "annex 1 is str"),
        ([None, bytes(16385)], "annex 1 has 16385 bytes; the limit is 16384"),
    ],
)
def test_a_wrong_annex_is_refused_by_name(engines, folder, annexes, message):
    with pytest.raises(kvring.UsageError, match=message):
        engines(folder / "nothing").save(KEYS[:2], annexes=annexes)


def test_annexes_that_outgrow_a_request_are_refused(engines, folder):
    keys = chain("many", 1024)
    with pytest.raises(kvring.UsageError, match="save it in parts") as refusal:
        engines(folder / "nothing").cache.save(keys, [0] * 1024, annexes=[bytes(16384)] * 1024)
    assert refusal.value.errno == errno.E2BIG
