"""Hints, through the real sidecar. A block is a page. The pool has 64, and 16 can be kept."""

import errno

import numpy as np
import pytest

import kvring
from harness import release
from harness.engine import chain
from harness.raw_client import HINT, RawClient
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

POOL = ("--pool-size", "256KiB")
PAGE = 4096
KEYS = chain("a", 8)
LONG = 600  # seconds that no test waits out


@pytest.fixture
def sidecar(sidecars):
    return sidecars(*POOL, "--eviction", "lru")


@pytest.fixture
def engine(sidecar, engines):
    return engines(sidecar)


@pytest.fixture
def ssd(folder):
    return ("--ssd-dir", folder / "ssd", "--ssd-size", "4MiB")


def flood(engine, name="flood", prompts=20):
    for number in range(prompts):
        assert engine.save(chain((name, number), 8)) == 8


def in_ram(engine, keys):
    """It is no use of the blocks."""
    return engine.cache.probe(keys, timeout=LONG).wait().ram_count


def keep(engine, keys, seconds=LONG, **options):
    return engine.cache.hint(keys, keep=seconds, **options).wait()


def save_and_keep(engine, keys, seconds=LONG, **options):
    assert engine.save(keys) == len(keys)
    return keep(engine, keys, seconds, **options)


def kept(sidecar):
    return sidecar["keeps"], sidecar["kept_blocks"]


# ---- Keeps ----


@pytest.mark.parametrize(("eviction", "most"), [("lru", 6), ("reuse", 8)])
def test_a_kept_prefix_outlives_its_client_and_a_full_pool(sidecars, engines, eviction, most):
    sidecar = sidecars(*POOL, "--eviction", eviction)
    first = engines(sidecar)
    first.save(KEYS)
    assert keep(first, KEYS[:6]) == 6
    first.cache.close()
    second = engines(sidecar)
    flood(second)
    assert 6 <= in_ram(second, KEYS) <= most
    assert second.fetch(KEYS[:6]) == 6
    assert (sidecar["kept_bytes"], sidecar["dropped_saves"]) == (6 * PAGE, 0)


def test_a_keep_expires_unless_it_is_renewed(sidecar, engine):
    other = chain("b", 8)
    assert save_and_keep(engine, KEYS, 1) == keep(engine, KEYS, LONG) == 8
    assert save_and_keep(engine, other, LONG) == keep(engine, other, 1.2) == 8
    eventually(lambda: kept(sidecar) == (1, 8))
    flood(engine)
    assert [in_ram(engine, KEYS), in_ram(engine, other)] == [8, 0]


def test_shared_blocks_are_charged_once_and_stay_while_any_keep_wants_them(sidecar, engine):
    a, b, c = (KEYS + chain(name, 4) for name in "xyz")
    assert [save_and_keep(engine, keys) for keys in (a, b, c)] == [12, 12, 8]
    assert (kept(sidecar), sidecar["cut_keeps"]) == ((3, 16), 1)
    assert keep(engine, a) == 12  # a renewal needs no room
    assert keep(engine, a, 0) == keep(engine, a, 0) == keep(engine, c, 0) == 0
    assert kept(sidecar) == (1, 12)
    flood(engine)
    assert [in_ram(engine, keys) for keys in (a, b, c)] == [8, 12, 8]


def test_a_keep_answers_with_what_it_holds_and_what_there_was(sidecar, engine):
    keys = chain("long", 40)
    engine.save(keys[:30])
    hint = engine.cache.hint(keys, keep=float("inf"))
    assert (hint.wait(), hint.found, hint.error) == (16, 30, None)
    assert keep(engine, chain("never saved", 4)) == keep(engine, []) == 0
    assert kept(sidecar) == (1, 16)


def test_a_rolling_keep_follows_its_conversation_and_ends_with_it(sidecar, engine):
    keys = chain("chat", 16)
    assert save_and_keep(engine, keys[:4]) == 4
    for turn in (4, 8, 12, 16):
        assert save_and_keep(engine, keys[:turn], rolling=True) == turn
        assert kept(sidecar) == (2, turn)
    engine.cache.hint(keys + KEYS, over=True).wait()
    assert kept(sidecar) == (1, 4)
    keep(engine, keys[:8], rolling=True)
    keep(engine, keys, 0, rolling=True)
    assert kept(sidecar) == (1, 4)


def test_a_window_is_kept_where_the_keep_ends_and_moves_on_with_it(sidecar):
    memory = np.frombuffer(kvring.alloc(64 * PAGE), np.uint8).reshape(2, 32, PAGE)
    groups = [kvring.Group(memory[0], span=2), kvring.Group(memory[1], window=3)]
    keys = chain("chat", 30)
    with kvring.attach(groups, socket=sidecar.socket) as cache:
        assert cache.save(keys, [range(15), range(30)]).wait() == 30
        for asked, got, blocks in [(11, 10, 8), (26, 26, 16), (30, 26, 16)]:
            assert cache.hint(keys[:asked], keep=LONG, rolling=True).wait() == got
            assert kept(sidecar) == (1, blocks)
        for number in range(10):
            cache.save(chain(number, 8), [range(4), range(8)]).wait()
        assert [cache.probe(keys[:end]).wait().count for end in (20, 30)] == [0, 26]


def test_a_keep_brings_its_prefix_back_from_the_ssd(sidecars, engines, ssd):
    sidecar = sidecars(*POOL, *ssd).await_recovery()
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.ctl("evict")
    assert keep(engine, KEYS, timeout=LONG) == engine.fetch(KEYS, ram_only=True) == 8


def test_a_keep_of_a_tail_does_not_hold_the_head_for_free(sidecar, engine):
    """A block is not evicted before its successor, and a lookup links the two again."""
    keys = chain("long", 60)
    engine.save(keys)
    assert keep(engine, keys[-1:]) == 1
    flood(engine)
    assert [in_ram(engine, keys), in_ram(engine, keys[-1:])] == [0, 1]
    assert engine.save(keys) == engine.fetch(keys) == 60
    eventually(lambda: engine.save(chain("other", 32)) == 32)
    assert kept(sidecar) == (1, 1)


def test_a_keep_leaves_saves_their_eighth(sidecar, engine):
    leased, keys = chain("leased", 46), chain("kept", 16)
    engine.save(leased), engine.save(keys)
    with engine.cache.lookup(leased).wait():
        assert 0 < keep(engine, keys) <= 10
        assert engine.save(KEYS) == 8
    assert engine.save(leased) == 46
    assert save_and_keep(engine, keys) == 16
    with engine.cache.lookup(leased).wait():
        assert keep(engine, keys) == 16  # a renewal holds what it held


def test_the_number_of_keeps_is_bounded(sidecar, engine):
    engine.save(KEYS[:1])
    answers = []
    for batch in range(33):
        hints = [engine.cache.hint([KEYS[0], key], keep=LONG) for key in chain(batch, 512)]
        answers += [hint.wait() for hint in hints]
    assert (sum(answers), kept(sidecar)) == (16384, (16384, 1))
    assert keep(engine, [KEYS[0], chain(0, 1)[0]]) == 1
    assert sidecar.ctl("evict")["blocks_in_use"] == 0


def test_a_keep_of_many_slices_is_made_and_ended_whole(sidecars, engines):
    sidecar = sidecars("--pool-size", "96MiB")
    engine, keys = engines(sidecar, blocks=6000), chain("long", 6000)
    assert engine.cache.save(keys, range(6000)).wait() == keep(engine, keys, rolling=True) == 6000
    engine.cache.hint(keys, over=True).wait()
    assert kept(sidecar) == (0, 0)
    assert keep(engine, keys, 0.01) == 6000
    eventually(lambda: kept(sidecar) == (0, 0))


# ---- What a keep does not hold up ----


@pytest.mark.parametrize(
    "command",
    [
        ("evict",),
        ("erase", "tag", "alice"),
        ("erase", "tag", "alice", "--overwrite"),
        ("erase", "tenant", "default", "--overwrite"),
    ],
    ids=" ".join,
)
def test_a_command_removes_kept_blocks(sidecar, engine, command):
    engine.save(KEYS, erase_tag="alice")
    assert keep(engine, KEYS) == 8
    sidecar.ctl(*command)
    assert (sidecar["kept_blocks"], sidecar["used_bytes"], engine.fetch(KEYS)) == (0, 0, 0)
    eventually(lambda: sidecar["keeps"] == 0)
    assert save_and_keep(engine, chain("b", 16)) == 16


def test_a_time_to_live_ends_a_keep_from_that_block_on(sidecar, engine):
    engine.save(KEYS[:2])
    engine.save(KEYS[:4], ttl=1)
    engine.save(KEYS[4:], parent=KEYS[3])
    keep(engine, KEYS)
    eventually(lambda: sidecar["outlived_blocks"] == 2 and kept(sidecar) == (1, 2))


def test_an_ended_keep_does_not_let_go_of_a_block_that_took_its_slot(sidecar, engine):
    other = chain("b", 8)
    engine.save(KEYS, erase_tag="alice")
    keep(engine, KEYS)
    sidecar.ctl("erase", "tag", "alice")
    assert save_and_keep(engine, other) == 8
    keep(engine, KEYS, 0)
    flood(engine)
    assert (kept(sidecar), engine.fetch(other)) == ((1, 8), 8)


def test_a_retired_namespace_loses_its_keeps(sidecar, engine):
    save_and_keep(engine, KEYS)
    engine.cache.retire()
    engine.cache.close()
    eventually(lambda: kept(sidecar) == (0, 0))


def test_a_drain_writes_kept_blocks(sidecars, engines, ssd):
    sidecar = sidecars(*POOL, *ssd).await_recovery()
    engine = engines(sidecar)
    assert save_and_keep(engine, KEYS) == 8
    assert run("ipcctl", "drain", "--to", "ssd", "--socket", sidecar.socket).returncode == 0
    sidecar.stop()
    sidecar.start().await_recovery()
    engine.await_attach(2)
    assert engine.fetch(KEYS, timeout=LONG) == 8


def test_a_restart_keeps_the_blocks_and_forgets_the_keep(sidecars, engines, shm):
    sidecar = sidecars(*POOL, "--pool-file", shm / "pool")
    engine = engines(sidecar)
    save_and_keep(engine, KEYS)
    sidecar.stop()
    sidecar.start()
    engine.await_attach(2)
    assert kept(sidecar) == (0, 0)
    assert keep(engine, KEYS) == engine.fetch(KEYS) == 8


# ---- Tenants ----


@pytest.mark.parametrize(
    ("quota", "flags", "budgets"),
    [
        (":128KiB", (), [8, 8]),
        ("", (), [0, 0]),
        ("", ("--tenant-keep", "lab=48KiB"), [0, 12]),
        (":128KiB", ("--tenant-keep", "default=0, lab=64KiB"), [0, 16]),
    ],
)
def test_each_tenant_has_a_budget_and_none_by_default_in_ram_that_it_shares(
    sidecars, engines, folder, quota, flags, budgets
):
    sidecar = sidecars(*POOL, "--tenant", f"lab={folder}/lab{quota}", *flags)
    both = engines(sidecar), engines(f"{folder}/lab")
    assert [save_and_keep(engine, chain("a", 20)) for engine in both] == budgets
    assert sidecar["cut_keeps"] == 2


@pytest.mark.parametrize("quota", ["", ":128KiB"])
def test_no_hint_reaches_another_tenants_blocks_or_keeps(sidecars, engines, folder, quota):
    flags = ("--tenant", f"lab={folder}/lab{quota}", "--tenant-keep", "default=32KiB")
    sidecar = sidecars(*POOL, *flags, "--eviction", "lru")
    ours, theirs = engines(sidecar), engines(f"{folder}/lab")
    assert save_and_keep(ours, KEYS, rolling=True) == 8
    assert keep(theirs, KEYS) == keep(theirs, KEYS, 0, rolling=True) == 0
    assert theirs.cache.hint(KEYS, soon=True).wait() == 0
    theirs.cache.hint(KEYS, over=True).wait()
    for number in range(20):
        save_and_keep(theirs, chain(number, 8))
    assert ours.fetch(KEYS) == 8
    assert ours.save(chain("b", 24)) == 24


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("lab=68KiB", "half of a quota, which leaves this tenant at most 64"),
        (
            "default=40KiB,other=40KiB",
            "half of the RAM that is in no quota, which leaves this tenant at most 24",
        ),
        ("lab=4KiB,lab=8KiB", "given twice"),
        ("nobody=4KiB", "no such tenant"),
        ("64KiB", "a tenant's name, then '='"),
    ],
)
def test_a_budget_that_cannot_be_is_refused(folder, value, said):
    tenants = f"lab={folder}/lab:128KiB,other={folder}/other"
    flags = ("--socket", folder / "socket", "--tenant", tenants, "--tenant-keep", value)
    result = run("kvringd", *POOL, *flags)
    assert result.returncode != 0
    assert "--tenant-keep" in result.stderr
    assert said in result.stderr


# ---- Soon, over and endings ----


def test_soon_reads_the_prefix_from_the_ssd_and_holds_nothing(sidecars, engines, ssd):
    sidecar = sidecars(*POOL, *ssd).await_recovery()
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.ctl("evict")
    for ended in ("tool_call", "end_of_turn"):
        assert engine.cache.hint(KEYS, ended=ended).wait() == in_ram(engine, KEYS) == 0
    assert engine.cache.hint(KEYS, soon=True, ended="tool_call", timeout=LONG).wait() == 8
    eventually(lambda: sidecar["pins"] == 0)
    assert (sidecar["hints"], sidecar["lookups"], kept(sidecar)) == (3, 0, (0, 0))
    assert engine.fetch(KEYS, ram_only=True) == 8


def test_soon_fetches_the_prefix_from_a_peer(cluster):
    a, b = cluster.host(), cluster.host()
    a.save(KEYS)
    eventually(lambda: b.engine.cache.hint(KEYS, soon=True).wait() == 8)
    assert in_ram(b.engine, KEYS) == 8


def test_a_cancelled_keep_that_waits_for_a_disk_keeps_nothing(sidecars, engines, ssd):
    sidecar = sidecars(*POOL, *ssd).await_recovery()
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.ctl("evict")
    assert keep(engine, KEYS[:2], timeout=LONG) == 2
    with sidecar.stuck("ssd"):
        hint = engine.cache.hint(KEYS, keep=LONG, timeout=LONG)
        eventually(lambda: sidecar["ssd_pending_reads"] > 0)
        assert hint.cancel()
        eventually(lambda: sidecar["cancelled_operations"] == 1)
    assert (hint.wait(), kept(sidecar)) == (0, (1, 2))


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
def test_the_own_blocks_of_a_conversation_that_is_over_go_first(sidecars, engines, eviction):
    engine = engines(sidecars(*POOL, "--eviction", eviction))
    older, ended = (KEYS + chain(name, 8) for name in ("older", "ended"))
    flood(engine, prompts=5)
    engine.save(older), engine.save(ended)
    engine.cache.hint(ended, over=True).wait()
    flood(engine, "more", prompts=1)
    assert [in_ram(engine, ended), in_ram(engine, older)] == [8, 16]
    assert [in_ram(engine, chain(("flood", number), 8)) for number in range(5)] == [8] * 5


@pytest.mark.parametrize("eviction", ["lru", "reuse"])
def test_a_conversation_that_comes_soon_is_not_the_next_to_go(sidecars, engines, eviction):
    engine = engines(sidecars(*POOL, "--eviction", eviction))
    engine.save(KEYS)
    flood(engine, prompts=7)
    engine.cache.hint(KEYS, soon=True).wait()
    flood(engine, "more", prompts=4)
    assert in_ram(engine, KEYS) == 8


# ---- Wrong hints, and no sidecar to take them ----


@pytest.mark.parametrize(
    ("says", "said"),
    [
        ({}, "must say something"),
        ({"over": True, "soon": True}, "neither needed soon nor kept"),
        ({"over": True, "keep": 5}, "neither needed soon nor kept"),
        ({"rolling": True}, "only a keep"),
        ({"keep": -1}, "keep is -1"),
        ({"keep": float("nan")}, "keep is nan"),
        ({"keep": True}, "keep is True"),
        ({"keep": "1h"}, "keep is '1h'"),
        ({"over": "false"}, "over is 'false'"),
        ({"ended": "stop"}, "ended is 'stop'"),
    ],
)
def test_a_wrong_hint_is_refused_by_name(folder, says, said):
    with (
        kvring.attach(socket=folder / "none", instance="e") as cache,
        pytest.raises(kvring.UsageError, match=said),
    ):
        cache.hint(KEYS, **says)


@pytest.mark.parametrize(("hints", "said"), [(0x41, "hint 0x40 is unknown"), (3, "that is over")])
def test_the_sidecar_refuses_a_wrong_hint_too(sidecar, engine, hints, said):
    with RawClient(sidecar.socket) as client:
        client.attach().submit(HINT, 1, bytes(8), first=hints)
        assert said in client.goodbye()
    assert save_and_keep(engine, KEYS) == 8


def test_a_hint_does_nothing_without_a_sidecar_or_a_namespace(sidecar, folder):
    for socket, code in [(folder / "none", errno.ENOTCONN), (sidecar.socket, None)]:
        with kvring.attach(socket=socket, instance="no workers") as cache:
            hint = cache.hint(KEYS, keep=LONG, soon=True)
            assert (hint.wait(), hint.error and hint.error.errno) == (0, code)


def test_a_hint_does_nothing_with_a_sidecar_of_the_first_release(sidecars, engines):
    engine = engines(sidecars(build=release.built()))
    engine.save(KEYS)
    for says in ({"keep": LONG}, {"soon": True}, {"over": True}):
        hint = engine.cache.hint(KEYS, **says)
        assert (hint.wait(), hint.error.errno) == (0, errno.EOPNOTSUPP)
    assert (engine.fetch(KEYS), engine.cache.status().attaches) == (8, 1)
