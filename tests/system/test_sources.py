"""Who serves a hit that several hold, when some of them are slow."""

import contextlib

import pytest

from harness.engine import chain
from harness.patience import with_a_short_time
from harness.proxy import Throttle
from harness.relay import BYTES, Relay
from harness.sidecar import eventually
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

SHAPE = {"blocks": 128, "piece": 16384}  # a block is 64 KiB
KEYS = chain("a", 128)
# Bytes a second, at which KEYS take 28 s. The busiest machine is several times as fast.
CRAWL = 300_000


@pytest.fixture
def throttles(mounts, sidecars):
    """They are released before the sidecars are checked, since a read under way has pins."""
    with contextlib.ExitStack() as releases:

        def make(rate):
            throttle = mounts.enter_context(contextlib.closing(Throttle(rate)))
            releases.callback(throttle.release)
            return throttle

        yield make


def owners_behind(cluster, *throttles):
    owners = [cluster.host_behind(throttle, **SHAPE) for throttle in throttles]
    for owner in owners:
        owner.save(KEYS)
    return owners


def lent_in_a_fetch(requester, owners):
    """The blocks that each owner was asked for while the requester fetched all of KEYS."""
    eventually(lambda: not requester["leases"])
    requester.sidecar.ask("evict")  # reads from a slow owner may still have pins
    before = [owner["lent_ram_blocks"] for owner in owners]
    assert sum(requester.fetch(KEYS)) == len(KEYS)
    return [owner["lent_ram_blocks"] - was for owner, was in zip(owners, before, strict=True)]


@pytest.mark.parametrize("cluster", ["kvring", "redis"], indirect=True)
def test_owners_are_read_side_by_side(cluster, mounts):
    relays = [mounts.enter_context(contextlib.closing(Relay())) for _ in range(3)]
    owners, requester = owners_behind(cluster, *relays), cluster.host(port=None, **SHAPE)
    for relay in relays:
        relay.hold(BYTES)
    lookup = requester.engine.cache.lookup(KEYS, timeout=60)
    # How much each is asked for depends on how long the others have been silent.
    eventually(lambda: all(relay.held for relay in relays), "all send before any is heard")
    for relay in relays:
        relay.release()
    with lookup.wait() as hit:
        assert hit.sources == Sources(peer_ram=len(KEYS))
    assert all(owner["lent_ram_blocks"] for owner in owners)
    assert requester.fetch(KEYS) == Sources(ram=len(KEYS))


def test_a_slow_owner_is_passed_over_until_it_has_recovered(cluster, throttles):
    slow = throttles(CRAWL)
    owners = owners_behind(cluster, slow, throttles(30e6))
    requester = cluster.host(port=None, **SHAPE)
    for _ in range(3):
        from_slow, from_fast = lent_in_a_fetch(requester, owners)
        assert from_slow <= len(KEYS) / 4
        assert from_fast >= len(KEYS) * 3 / 4
    slow.release()
    eventually(lambda: lent_in_a_fetch(requester, owners)[0] > len(KEYS) / 3, timeout=60)


def test_the_local_ssd_is_preferred_to_the_ram_of_a_slow_peer(cluster, throttles):
    owners = owners_behind(cluster, throttles(CRAWL))
    requester = cluster.host(ssd="20MiB", port=None, **SHAPE)
    requester.save(KEYS)
    for _ in range(2):
        assert lent_in_a_fetch(requester, owners)[0] <= len(KEYS) / 4
        assert requester.engine.sources.ssd >= len(KEYS) * 3 / 4


def test_what_a_slow_owner_sends_in_time_is_a_hit_and_a_probe_then_knows_it(cluster, throttles):
    owners_behind(cluster, link := throttles(CRAWL))

    def fetch(timeout):
        link.rate = 2e6 / timeout
        requester = cluster.host(port=None, **SHAPE)
        hit = requester.fetch(KEYS, timeout=timeout)
        assert hit == Sources(peer_ram=hit.peer_ram)
        assert 0 < hit.peer_ram < len(KEYS)
        return requester

    estimate = with_a_short_time(fetch, 2).engine.cache.probe(KEYS, timeout=60).wait()
    assert estimate.seconds > estimate.bytes.peer_ram / link.rate / 3
