"""Erasing and expiry in one sidecar's RAM, and what they do to work in flight."""

import errno
import time
from pathlib import Path

import pytest

import kvring
from harness.engine import chain
from harness.patience import times_to_live
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

SHARED, ALICE, BOB = chain("shared", 4), chain("alice", 6), chain("bob", 6)
LONG = 600  # a timeout that no test waits out


@pytest.fixture
def two_tenants(sidecars, engines, folder):
    def start(*flags):
        sidecar = sidecars("--tenant", f"lab={folder / 'lab'}", *flags)
        return sidecar, engines(sidecar), engines(folder / "lab")

    return start


def refusal(sidecar, *arguments):
    answer = run("ipcctl", *arguments, "--socket", sidecar.socket)
    assert answer.returncode != 0
    return answer.stderr


def test_a_tag_erases_what_its_saves_made_and_nothing_else(sidecar, engines, memory):
    engine = engines(sidecar, memory=memory)
    engine.save(SHARED)
    engine.save(SHARED + ALICE, erase_tag="alice \N{SNOWMAN}")
    engine.save(SHARED + BOB, erase_tag="bob")
    answer = sidecar.ctl("erase", "tag", "alice \N{SNOWMAN}")
    assert (answer["ram_blocks"], answer["scope"], sidecar["blocks"]) == (6, "host", 10)
    assert (engine.fetch(SHARED + ALICE), engine.fetch(SHARED + BOB)) == (4, 10)
    assert engine.save(SHARED + ALICE, erase_tag="alice \N{SNOWMAN}") == 10
    assert engine.fetch(SHARED + ALICE) == 10
    (listed,) = sidecar.ctl("erasures")
    assert (listed["erasure"], listed["confirmed"]) == (answer["erasure"], True)
    assert "alice" not in str(listed) + sidecar.log


@pytest.mark.parametrize("what", [("tag", "alice", "lab"), ("tenant", "lab")])
def test_an_erasure_keeps_to_its_tenant(two_tenants, what):
    sidecar, default, lab = two_tenants()
    for engine in (default, lab):
        engine.save(ALICE, erase_tag="alice")
    assert sidecar.ctl("erase", *what)["ram_blocks"] == 6
    assert (default.fetch(ALICE), lab.fetch(ALICE)) == (6, 0)


@pytest.mark.parametrize("kind", ["tag", "tenant", "namespace"])
@pytest.mark.parametrize("where", ["fenced", "copying", "begun earlier"])
def test_a_save_in_flight_stores_nothing_that_is_erased(sidecar, engines, kind, where):
    engine = engines(sidecar)
    name = {"tag": "alice", "tenant": "default"}.get(kind) or sidecar.ask("clients")[0]["namespace"]
    engine.compute(ALICE, range(6))

    def save(**options):
        return engine.cache.save(ALICE, range(6), erase_tag="alice", timeout=LONG, **options)

    if where == "fenced":
        saving = save(fenced=True)
        sidecar.ctl("erase", kind, name)
        saving.signal()
    elif where == "copying":
        with sidecar.stuck("copy"):
            saving = save()
            eventually(lambda: sidecar["incomplete_blocks"] == 6)
            sidecar.ctl("erase", kind, name)
    else:
        era = engine.cache.status().era
        sidecar.ctl("erase", kind, name)
        saving = save(era=era)
    assert (saving.wait(), engine.fetch(ALICE)) == (0, 0)
    assert engine.save(ALICE, erase_tag="alice") == engine.fetch(ALICE) == 6


def test_another_tags_erasure_leaves_a_save_and_a_lease_alone(sidecar, engines):
    engine = engines(sidecar)
    engine.save(ALICE, erase_tag="alice")
    engine.save(SHARED, erase_tag="bob")
    hits = [engine.cache.lookup(keys).wait() for keys in (ALICE, SHARED)]
    engine.compute(BOB, range(6))
    saving = engine.cache.save(BOB, range(6), erase_tag="bob", fenced=True, timeout=LONG)
    assert sidecar.ctl("erase", "tag", "alice")["ram_blocks"] == 6
    saving.signal()
    assert (saving.wait(), engine.fetch(BOB), engine.fetch(ALICE)) == (6, 6, 0)
    with pytest.raises(kvring.Error) as raised:
        engine.cache.load(hits[0], range(6)).wait()
    assert raised.value.errno == errno.ESTALE
    engine.cache.load(hits[1], range(4)).wait()
    assert engine.holds(SHARED, range(4))
    del hits, raised
    eventually(lambda: sidecar["blocks"] == 10)


@pytest.mark.parametrize("given", ["to the save", "to the tenant", "to the sidecar"])
def test_a_block_is_a_miss_and_frees_its_memory_after_its_time_to_live(two_tenants, given):
    flags = {"to the tenant": ("--tenant-ttl", "lab=1s"), "to the sidecar": ("--ttl", "1s")}
    sidecar, default, lab = two_tenants(*flags.get(given, ()))
    began = time.time()
    default.save(ALICE, ttl=LONG)
    lab.save(ALICE, ttl=1 if given == "to the save" else LONG)
    assert lab.fetch(ALICE) == 6 or time.time() - began > 0.99
    kept = 0 if given == "to the sidecar" else 6
    eventually(lambda: sidecar["blocks"] == kept)
    assert time.time() - began > 0.99
    assert (lab.fetch(ALICE), default.fetch(ALICE)) == (0, kept)
    assert sidecar["outlived_blocks"] == 12 - kept


def test_a_lease_outlasts_the_time_to_live_and_no_new_lookup_hits(sidecar, engines):
    engine = engines(sidecar)
    for ttl in times_to_live():
        engine.save(ALICE, ttl=ttl)
        if (hit := engine.cache.lookup(ALICE).wait()).count:
            break
    with hit:
        time.sleep(ttl + 0.01)
        assert engine.fetch(ALICE) == 0
        engine.cache.load(hit, range(6)).wait()
        assert engine.holds(ALICE, range(6))
    eventually(lambda: sidecar["pins"] == 0)
    assert engine.save(ALICE) == engine.fetch(ALICE) == 6


def test_erasures_outlast_a_kill_a_torn_log_and_the_loss_of_the_log(sidecars, folder):
    log = folder / "erasures"
    sidecar = sidecars("--erasure-log", log)
    made = [sidecar.ctl("erase", "tag", tag)["erasure"] for tag in "ab"]
    log.write_bytes(log.read_bytes() + b"half an entry")
    sidecar.restart()
    made.append(sidecar.ctl("erase", "tag", "c")["erasure"])
    log.unlink()
    made.append(sidecar.ctl("erase", "tenant", "default", "--overwrite")["erasure"])
    sidecar.restart()
    assert [row["erasure"] for row in sidecar.ctl("erasures")] == made


def test_an_erasure_that_cannot_be_logged_holds_and_says_so(sidecars, engines, folder):
    (folder / "state").mkdir()
    sidecar = sidecars("--erasure-log", folder / "state/erasures")
    engine = engines(sidecar)
    engine.save(ALICE, erase_tag="alice")
    (folder / "state").rmdir()
    assert "cannot write --erasure-log" in refusal(sidecar, "erase", "tag", "alice")
    assert (engine.fetch(ALICE), sidecar["healthy"]) == (0, False)
    (folder / "state").mkdir()
    sidecar.ctl("erase", "tag", "bob")
    assert [row["confirmed"] for row in sidecar.ctl("erasures")] == [True, True]
    assert sidecar["healthy"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "write it as"),
        (("alice",), "write it as"),
        (("user", "alice"), "write it as"),
        (("tag", "alice"), "ipcctl erase tag TAG TENANT"),
        (("tag", "", "lab"), "1 to 4096 bytes"),
        (("tenant", "lba"), "knows no tenant 'lba'"),
        (("tenant", "a b", "--force"), "cannot be a tenant's name"),
        (("namespace", "llama"), "is not a namespace"),
    ],
)
def test_a_mistaken_erasure_is_refused_and_not_recorded(two_tenants, words, message):
    sidecar, _, _ = two_tenants()
    assert message in refusal(sidecar, "erase", *words)
    assert sidecar.ctl("erasures") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"erase_tag": ""}, "1 to 4096 bytes"),
        ({"erase_tag": "x" * 4097}, "1 to 4096 bytes"),
        ({"erase_tag": 7}, "erase_tag"),
        ({"ttl": 0}, "positive number of seconds"),
        ({"ttl": "1h"}, "positive number of seconds"),
        ({"ttl": float("nan")}, "positive number of seconds"),
    ],
)
def test_a_bad_tag_or_time_to_live_is_a_usage_error(sidecar, engines, options, message):
    with pytest.raises(kvring.UsageError, match=message):
        engines(sidecar).save(ALICE, **options)


@pytest.mark.parametrize("ending", ["erased", "expired"])
def test_a_lookup_that_waits_for_the_ssd_does_not_hit_what_ends_meanwhile(
    sidecars, engines, folder, ending
):
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "3MiB").await_recovery()
    engine = engines(sidecar)
    engine.save(BOB)
    sidecar.ctl("evict")
    engine.save(ALICE, erase_tag="alice", ttl=1 if ending == "expired" else None)
    with sidecar.stuck("ssd"):
        lookup = engine.cache.lookup(ALICE + BOB, timeout=LONG)
        eventually(lambda: sidecar["ssd_pending_reads"] or lookup.done())
        if ending == "erased":
            assert "not confirmed" in refusal(sidecar, "erase", "tag", "alice", "--wait", "200ms")
        else:
            time.sleep(1.01)
    assert lookup.wait().count == 0


def test_a_long_overwrite_holds_up_neither_later_saves_nor_the_log(sidecar, engines):
    engine = engines(sidecar)
    engine.save(ALICE, erase_tag="alice")
    with engine.cache.lookup(ALICE).wait():  # its pages cannot be overwritten meanwhile
        for flags in (("alice", "--overwrite"), ("bob",)):
            assert "not confirmed" in refusal(sidecar, "erase", "tag", *flags, "--wait", "200ms")
        assert engine.save(BOB, erase_tag="bob") == engine.fetch(BOB) == 6
        log = Path(sidecar.admin_socket + ".erasures")
        last = bytes.fromhex(sidecar.ctl("erasures")[1]["erasure"])
        eventually(lambda: log.exists() and last in log.read_bytes())
    eventually(lambda: all(row["confirmed"] for row in sidecar.ask("erasures")))
    assert len(sidecar.restart().ctl("erasures")) == 2
