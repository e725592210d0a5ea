"""A block's tag, age and time to live go with it from host to host."""

import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import relay as frames
from harness.engine import chain
from harness.sidecar import eventually
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS, LATER = chain("a", 12), chain("later", 12)


def save(host, keys, **options):
    assert host.engine.save(keys, **options) == len(keys)
    host.sidecar.ask("flush")


def erase_here(host, kind):
    namespace = host.sidecar.ask("clients")[0]["namespace"]
    if kind == "drop":
        host.sidecar.ctl("drop", namespace)
    else:
        host.sidecar.ctl("erase", kind, {"tag": "alice", "tenant": "default"}[kind], "--local")


@pytest.mark.parametrize("kind", ["drop", "tenant", "tag"])
def test_what_one_host_erased_does_not_come_back_from_a_peer_and_later_saves_do(cluster, kind):
    owner, eraser = cluster.host(), cluster.host()
    save(owner, KEYS, erase_tag="alice")
    assert eraser.fetch(KEYS) == Sources(peer_ram=12)
    erase_here(eraser, kind)
    assert (eraser.fetch(KEYS), eraser["blocks"]) == (Sources(), 0)
    assert owner["lent_ram_blocks"] <= 24, "a refused block was asked for again"
    assert owner.fetch(KEYS) == Sources(ram=12)
    save(owner, LATER, erase_tag="alice")

    def fetches():
        """A block seems older by the time that the ask took, so a slow ask can miss."""
        return sum(eraser.fetch(LATER)) == 12

    eventually(fetches)
    assert eraser.fetch(KEYS) == Sources()


@pytest.mark.parametrize("given", ["to the save", "to the first host"])
def test_a_time_to_live_holds_across_two_hops(cluster, given):
    first = cluster.host(*(("--ttl", "1500ms") if given == "to the first host" else ()))
    second, third = cluster.host(), cluster.host()
    began = time.time()
    save(first, KEYS, **({"ttl": 1.5} if given == "to the save" else {}))
    saved = time.time()
    save(second, LATER)
    assert second.fetch(KEYS) == Sources(peer_ram=12) or time.time() - began > 1
    first.evict(), second.sidecar.ask("flush")
    assert third.fetch(KEYS) == Sources(peer_ram=12) or time.time() - began > 1
    assert third.fetch(LATER) == Sources(peer_ram=12)
    time.sleep(max(0, saved + 1.5 - time.time()))
    assert (third.fetch(KEYS), third.fetch(LATER)) == (Sources(), Sources(ram=12))
    eventually(lambda: third["blocks"] == second["blocks"] == 12)


@pytest.mark.parametrize("kind", ["drop", "tag"])
def test_an_erasure_during_a_fetch_keeps_its_blocks_out(cluster, relay, kind):
    owner, eraser = cluster.host_behind(relay), cluster.host()
    save(owner, KEYS, erase_tag="alice")
    relay.hold(frames.BYTES)
    with ThreadPoolExecutor() as pool:
        fetching = pool.submit(eraser.fetch, KEYS)
        eventually(lambda: relay.held)
        erase_here(eraser, kind)
        relay.release()
        assert fetching.result() == Sources()
    eventually(lambda: eraser["pins"] == 0)
    assert (eraser["blocks"], eraser.fetch(KEYS)) == (0, Sources())


def test_a_grant_has_ages_and_no_dates(cluster, relay):
    owner, requester = cluster.host_behind(relay), cluster.host()
    began = time.time()
    save(owner, KEYS[:1], erase_tag="alice", ttl=600)
    grants = []
    relay.edits[frames.GRANT] = lambda frame: grants.append(frame) or frame
    assert requester.fetch(KEYS[:1]) == Sources(peer_ram=1)
    tag, age_ms, left_ms = struct.unpack("<3Q", grants[0][-24:])
    assert tag
    assert 0 < age_ms < 1000 * (time.time() - began) + 1000
    assert age_ms + left_ms == 600_000
