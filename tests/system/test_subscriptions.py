"""A subscriber's view follows what the sidecar holds, whatever happens to either."""

import errno
import json
import os
import subprocess
import threading
import time

import numpy as np
import pytest

import kvring
from harness import release
from harness.engine import chain
from harness.patience import times_to_live
from harness.ring_file import PAGE, SUMMARIES, RingFile
from harness.sidecar import BUILD, eventually, run
from harness.subscriber import View, annexes_of, ids

pytestmark = pytest.mark.usefixtures("patient")

KEYS, OTHERS = chain("a", 12), chain("b", 6)
MAX_MARKS = 1 << 17


@pytest.fixture
def ssd(folder):
    return ("--ssd-dir", folder / "ssd", "--ssd-size", "3MiB")


def test_a_snapshot_is_followed_by_each_change(sidecars, engines, ssd):
    sidecar = sidecars(*ssd)
    engine = engines(sidecar)
    engine.save(KEYS[:4])
    engine.save(KEYS[4:], KEYS[3])
    sidecar.ask("flush")
    view = View(engine.cache).reach(ram=KEYS, ssd=KEYS)
    assert [event.kind for event in view.events] == ["reset", *["stored"] * 24, "synced"]
    names = list(map(kvring.block_id, KEYS))
    in_ram = [(event.parent, event.id) for event in view.events if event.tier == "ram"]
    assert in_ram == list(zip([None, *names], names, strict=False))
    sidecar.ask("evict")
    view.reach(ssd=KEYS)
    assert engine.fetch(KEYS[:5]) == 5
    view.reach(ram=KEYS[:5], ssd=KEYS)
    assert view.tiers["ram"][0, names[4]].parent == names[3]
    assert (view.count("reset"), sidecar["subscriptions"]) == (1, 1)
    view.subscription.close()
    eventually(lambda: sidecar["subscriptions"] == 0)


def test_a_head_that_is_only_on_ssd_comes_before_its_tail_in_ram(sidecars, engines, ssd):
    sidecar = sidecars(*ssd)
    engine = engines(sidecar)
    for first in (6, 3, 0):
        engine.save(KEYS[first : first + 3], KEYS[first - 1] if first else None)
    sidecar.ask("flush")
    sidecar.restart()
    engine.await_attach(2)
    engine.save(KEYS[9:], KEYS[8])
    sidecar.ask("flush")
    view = View(engine.cache, annexes=False).reach(ram=KEYS[9:], ssd=KEYS)
    order = dict.fromkeys(event.id for event in view.events if event.kind == "stored")
    assert list(order) == list(map(kvring.block_id, KEYS))


def test_a_read_that_begins_within_a_prompt_keeps_its_parent(sidecars, engines, ssd):
    sidecar = sidecars(*ssd)
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.ask("flush")
    sidecar.ask("evict")
    assert engine.fetch(KEYS[5:]) == 7
    view = View(engine.cache).reach(ram=KEYS[5:], ssd=KEYS)
    assert view.tiers["ram"][0, kvring.block_id(KEYS[5])].parent == kvring.block_id(KEYS[4])


def test_a_record_of_release_0_1_has_no_parent_however_many_segments_it_has(sidecars, ssd):
    sidecar = sidecars(*ssd, build=release.built())
    memory = np.frombuffer(kvring.alloc(200 * 128), np.uint8).reshape(200, 1, 128)
    layers = [layer[:, : 64 + 64 * (number % 2)] for number, layer in enumerate(memory)]
    with kvring.attach(layers, socket=sidecar.socket) as cache:
        assert cache.save(KEYS[:1], [0]).wait() == 1
    sidecar.stop()
    sidecar.build = BUILD
    sidecar.start().await_recovery()
    with kvring.attach(layers, socket=sidecar.socket) as cache, cache.lookup(KEYS).wait():
        view = View(cache).reach(ram=KEYS[:1], ssd=KEYS[:1])
    assert [event.parent for event in view.events if event.kind == "stored"] == [None, None]


def test_a_block_outlasts_a_kill_after_a_later_save_has_named_its_parent(sidecars, engines, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    engine = engines(sidecar)
    engine.save(KEYS[5:])
    engine.save(KEYS)
    sidecar.restart()
    engine.await_attach(2)
    assert engine.fetch(KEYS, timeout=60) == len(KEYS)


def test_a_slow_reader_syncs_while_both_tiers_are_written_over(sidecars, engines, ssd):
    sidecar = sidecars(*ssd, "--pool-size", "1MiB", "--eviction", "lru")
    engine = engines(sidecar, blocks=8)
    for number in range(60):
        engine.save(keys := chain(number, 8), annexes=annexes_of(keys))
        sidecar.ask("flush")
    view = View(engine.cache)
    for number in range(60, 4000):
        engine.save(keys := chain(number, 8), annexes=annexes_of(keys))
        view.read(5, limit=64)
        if view.synced and number > 120:
            break
    assert (view.synced, view.count("reset")) == (True, 1)
    sidecar.ask("flush")
    (held,) = sidecar.ask("namespaces")
    assert sidecar["evicted_blocks"] > 0 < sidecar.ring()["retirements"]
    fresh = View(engine.cache).sync()
    assert [len(fresh.ids("ram")), len(fresh.ids("ssd"))] == [held["blocks"], held["ssd_blocks"]]
    fresh.assert_parents_came_first()
    view.until(lambda: view.tiers == fresh.tiers)


def test_a_frozen_reader_is_reset_and_holds_up_no_save(sidecars):
    sidecar = sidecars("--pool-size", "4MiB", "--eviction", "lru")
    memory = np.frombuffer(kvring.alloc(64), np.uint8).reshape(1, 64)
    with kvring.attach(memory, socket=sidecar.socket) as cache:
        view = View(cache).sync()
        for _ in range(MAX_MARKS // 2048 + 2):
            table = memoryview(os.urandom(1024 * 16)).cast("B", (1024, 16))
            assert cache.save(table, [0] * 1024).wait() == 1024
        view.until(lambda: view.count("reset") == 2).reach(ram=map(bytes, table.tolist()))


def test_a_scheduler_subscribes_before_the_sidecar_and_the_workers(sidecars, engines, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    sidecar.kill()
    with kvring.attach(factors={"model": "test"}, socket=sidecar.socket, instance="e") as scheduler:
        view = View(scheduler)
        assert [event.kind for event in view.read(0)] == ["reset"]
        sidecar.start()
        workers = [engines(sidecar, instance="e", shard=0, shards=2)]
        assert view.read(0.15) == []
        workers.append(engines(sidecar, instance="e", shard=1, shards=2))
        view.sync()
        workers[0].save(KEYS)
        workers[1].save(KEYS, annexes=annexes_of(KEYS))
        assert view.reach(ram=KEYS).annexes("ram", KEYS) == annexes_of(KEYS)
        sidecar.kill()
        assert [event.kind for event in view.read(20)] == ["reset"]
        sidecar.start()
        assert view.reach(ram=KEYS).annexes("ram", KEYS) == annexes_of(KEYS)
        assert view.count("reset") == 2


def test_each_group_has_its_own_blocks_and_parents(sidecar):
    tensors = np.frombuffer(kvring.alloc(2 * 12 * 64), np.uint8).reshape(2, 12, 64)
    groups = [kvring.Group([tensors[0]]), kvring.Group([tensors[1]], span=4, window=1)]
    with kvring.attach(groups, socket=sidecar.socket) as cache:
        cache.save(KEYS, [range(12), [None, 1, 2]], annexes=annexes_of(KEYS)).wait()
        view = View(cache).sync()
    wide = [(event.parent, event.id) for event in view.events if event.group == 1]
    third, seventh, last = map(kvring.block_id, KEYS[3::4])
    assert (len(view.tiers["ram"]), wide) == (14, [(third, seventh), (seventh, last)])
    assert view.annexes("ram", KEYS[7::4], group=1) == annexes_of(KEYS[7::4])


def test_stale_blocks_leave_while_all_is_idle_even_if_they_are_leased(sidecars, engines, ssd):
    sidecar = sidecars(*ssd)
    engine = engines(sidecar)
    engine.save(KEYS[:6])
    engine.save(KEYS[6:], KEYS[5], erase_tag="alice")
    view = View(engine.cache).reach(ram=KEYS, ssd=KEYS)
    with engine.cache.lookup(KEYS).wait():
        sidecar.ctl("erase", "tag", "alice")
        view.reach(ram=KEYS[:6], ssd=KEYS[:6])
    for ttl in times_to_live():
        removed, expired_at = view.count("removed"), time.monotonic() + ttl
        engine.save(OTHERS, ttl=ttl)
        with engine.cache.lookup(OTHERS).wait() as hit:
            while time.monotonic() < expired_at:
                view.read()
            view.reach(ram=KEYS[:6], ssd=KEYS[:6])
        if hit.count and view.count("removed") == removed + 12:  # it was told of both tiers
            break
        eventually(lambda: sidecar["blocks"] == 6)
    assert view.count("reset") == 1
    sidecar.ctl("drop", sidecar.ask("namespaces")[0]["namespace"])
    view.reach()
    engine.save(OTHERS)
    view.reach(ram=OTHERS, ssd=OTHERS)


def test_a_record_with_a_damaged_header_is_not_announced(sidecars, engines, ssd, folder):
    sidecar = sidecars(*ssd)
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.ask("evict")
    file = RingFile(folder / "ssd")
    file.flip_bit(file.records()[5].offset + 2270)
    view = View(engine.cache).sync()
    assert len(view.ids("ssd") & ids(KEYS)) == sidecar.ring()["generations"] == 11


def test_a_hung_disk_delays_no_removal_and_its_blocks_come_later(sidecars, engines, disk):
    sidecar = sidecars("--ssd-dir", disk.path, "--ssd-size", "3MiB")
    engine = engines(sidecar)
    engine.save(KEYS, annexes=annexes_of(KEYS))
    sidecar.ask("evict")
    engine.save(OTHERS)
    sidecar.ask("flush")
    disk.hold("read", SUMMARIES + 5 * PAGE)
    view = View(engine.cache).until(disk.holding)
    sidecar.ask("evict")
    view.sync().until(lambda: not view.ids("ram"))
    assert ids(OTHERS) <= view.ids("ssd") < ids(KEYS + OTHERS)
    disk.release()
    assert view.reach(ssd=KEYS + OTHERS).annexes("ssd", KEYS) == annexes_of(KEYS)


def test_blocks_that_recovery_finds_late_are_announced(sidecars, engines, disk):
    sidecar = sidecars("--ssd-dir", disk.path, "--ssd-size", "3MiB")
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.ask("flush")
    sidecar.kill()
    disk.hold("read", SUMMARIES)
    sidecar.start()
    view = View(engine.cache).until(lambda: sidecar["subscriptions"] == 1)
    assert sidecar.ring()["state"] == "recovering"
    disk.release()
    view.reach(ssd=KEYS).assert_parents_came_first()


@pytest.mark.parametrize("closed", ["subscription", "cache"])
def test_closing_ends_a_read_in_another_thread(sidecar, engines, closed):
    engine = engines(sidecar)
    subscription = View(engine.cache).sync().subscription
    answers = []
    thread = threading.Thread(target=lambda: answers.append(subscription.read(None)))
    thread.start()
    eventually(subscription._reading.locked)
    with pytest.raises(kvring.Error, match="another thread"):
        subscription.read(0)
    assert engine.fetch(KEYS) == 0
    (subscription if closed == "subscription" else engine.cache).close()
    thread.join(20)
    assert (answers, subscription.closed, subscription.read(None)) == ([[]], True, [])


def test_a_tenant_follows_only_its_own(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"a={folder}/a")
    ours, theirs = engines(folder / "a", instance="e"), engines(sidecar, instance="e")
    view = View(ours.cache).sync()
    theirs.save(KEYS)
    ours.save(OTHERS)
    assert view.reach(ram=OTHERS).count("stored") == 6
    names = {row["tenant"]: row["namespace"] for row in sidecar.ask("namespaces")}
    own, other = (
        run("ipcctl", "follow", names[tenant], "--snapshot", "--socket", folder / "a")
        for tenant in ("a", "default")
    )
    assert (own.returncode, own.stdout.count("stored")) == (0, 6)
    assert (other.returncode, other.stdout) == (1, "")
    assert "there is no namespace" in other.stderr


def test_ipcctl_follows_and_shows_annexes_only_when_asked(sidecar, engines):
    engine = engines(sidecar)
    engine.save(KEYS[:2], annexes=[None, b"secret"])
    first, second, third = (kvring.block_id(key).hex() for key in KEYS[:3])
    follow = ["follow", sidecar.ask("namespaces")[0]["namespace"][:8], "--socket", sidecar.socket]
    assert run("ipcctl", *follow, "--snapshot").stdout.splitlines() == [
        "reset",
        f"stored  ram group=0 id={first}",
        f"stored  ram group=0 id={second} parent={first}",
        "synced",
    ]
    command = [BUILD / "bin/ipcctl", *follow, "--json", "--annexes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as follower:
        try:
            events = map(json.loads, follower.stdout)
            assert [next(events).get("annex") for _ in range(4)] == [
                None,
                "",
                b"secret".hex(),
                None,
            ]
            engine.save(KEYS[2:3], KEYS[1])
            block = {"tier": "ram", "group": 0, "id": third, "parent": second, "annex": ""}
            assert next(events) == {"kind": "stored", **block}
        finally:
            sidecar.kill()
        assert list(events) == [{"kind": "reset"}]
        assert b"has ended the subscription" in follower.stderr.read()


def test_a_socket_has_a_limit_of_subscriptions(sidecar, engines):
    cache = engines(sidecar).cache
    views = [View(cache, annexes=False) for _ in range(65)]
    for view in views[:64]:
        view.sync()
    assert sidecar["subscriptions"] == 64
    with pytest.raises(kvring.Error, match="limit of 64 subscriptions"):
        views[64].sync()


def test_release_0_1_says_that_it_cannot_and_saves_without_annexes(sidecars, engines):
    engine = engines(sidecars(build=release.built()))
    assert "subscribe" not in engine.cache.status().features
    assert engine.save(KEYS, annexes=annexes_of(KEYS)) == engine.fetch(KEYS) == 12
    view = View(engine.cache)
    with pytest.raises(kvring.Error, match="upgrade kvringd") as refusal:
        view.sync()
    assert (refusal.value.errno, view.count("reset")) == (errno.EOPNOTSUPP, 1)


def test_a_drain_is_seen_by_the_host_that_receives_it(cluster):
    giver, taker = cluster.host(), cluster.host()
    giver.engine.save(KEYS, annexes=annexes_of(KEYS))
    view = View(taker.engine.cache).sync()
    assert run("ipcctl", "drain", "--to", "peers", "--socket", giver.sidecar.socket).returncode == 0
    assert view.reach(ram=KEYS).annexes("ram", KEYS) == [b""] * 12
    assert sum(event.parent is not None for event in view.events) == 11
