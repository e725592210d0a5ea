"""Fetches over links that are long, lossy, capped, slow or cut."""

import time

import pytest

from harness.engine import chain
from harness.network import delay, dropping
from harness.patience import with_a_short_time
from harness.sidecar import eventually
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 16)
MEDIUM = {"blocks": 16, "piece": 128 << 10}  # blocks of 512 KiB, so KEYS are four batches
LARGE = {"blocks": 64, "piece": 256 << 10}  # blocks of 1 MiB
ROOMY = ("--pool-size", "128MiB")
SLOW = 25e6


def fetch_whole(requester, keys, source="peer_ram"):
    """From an empty pool. A busy machine may make a peer seem silent for a while."""

    def hits():
        requester.evict()
        return requester.fetch(keys) == Sources(**{source: len(keys)})

    eventually(hits, f"all of it comes from {source}", timeout=60)


def test_ram_and_ssd_hit_across_a_round_trip_of_60_ms(lab, site):
    delay(lab, site.start_directory().machine, 0.03)
    owner, requester = site.host(ssd="32MiB", **MEDIUM), site.host(**MEDIUM)
    for host in (owner, requester):
        delay(lab, host.machine, 0.03)
    owner.save(KEYS)
    start = time.monotonic()
    assert requester.fetch(chain("unknown", 1)) == Sources()
    assert time.monotonic() - start >= 0.06
    assert requester.fetch(KEYS) == Sources(peer_ram=16)
    owner.evict()
    fetch_whole(requester, KEYS, "peer_ssd")
    assert requester.owner()["failures"] == 0


def test_every_byte_arrives_though_one_packet_in_twenty_is_lost(lab, site):
    owner, requester = site.host(**MEDIUM), site.host(**MEDIUM)
    owner.machine.batch("ip", "link set eth0 gso_max_segs 1")  # or a drop takes 64 KiB at once
    directory = site.directory.machine
    with (
        dropping(lab, owner.machine, requester.machine, one_in=20) as lost_data,
        dropping(lab, requester.machine, owner.machine, one_in=20),
        dropping(lab, owner.machine, directory, one_in=20),
        dropping(lab, directory, requester.machine, one_in=20),
    ):
        for name in range(3):
            owner.save(chain(name, 16))
            fetch_whole(requester, chain(name, 16))
        assert lost_data() > 100


@pytest.mark.parametrize("streams", [1, 4])
def test_a_hit_is_spread_over_as_many_capped_flows_as_it_may_use(site, streams):
    keys = chain("a", 48)
    owner = site.host(*ROOMY, **LARGE)
    requester = site.host(*ROOMY, *(["--peer-streams", 1] if streams == 1 else []), **LARGE)
    owner.save(keys)
    owner.machine.limit_each_flow(SLOW)
    assert requester.fetch(keys) == Sources(peer_ram=48)
    flows = owner.machine.bytes_of_each_flow()
    assert sum(flows) > 48 << 20
    assert len([sent for sent in flows if sent > 2 << 20]) == streams, flows


def test_what_a_slow_peer_has_sent_by_the_deadline_is_a_hit(site):
    def fetch(timeout):
        keys = chain(timeout, 64)
        owner, requester = site.host(*ROOMY, **LARGE), site.host(*ROOMY, **LARGE)
        owner.save(keys)
        owner.machine.limit_link(SLOW * 2 / timeout)
        with requester.engine.cache.lookup(keys, timeout=timeout).wait() as hit:
            sent_blocks = owner.machine.sent_bytes() >> 20
            assert 0 < hit.count < 64
            assert hit.count >= sent_blocks // 3
        assert requester.fetch(keys[: hit.count]) == Sources(ram=hit.count)
        assert sum(requester.fetch(keys)) == 64
        assert requester.owner()["failures"] == 0

    with_a_short_time(fetch, 2)


def test_a_faster_owner_is_preferred_to_the_one_that_was_used_first(site):
    slow, fast = site.host(*ROOMY, **MEDIUM), site.host(*ROOMY, **MEDIUM)
    requester = site.host(listen=None, **MEDIUM)
    # On a busy machine the processor is a limit too, and the slow link must lie well below it.
    fast.save(chain("alone", 16))
    start = time.monotonic()
    assert requester.fetch(chain("alone", 16)) == Sources(peer_ram=16)
    slow.machine.limit_link(min(SLOW, max((8 << 20) / (time.monotonic() - start) / 4, 2e6)))
    slow.save(KEYS)
    fetch_whole(requester, KEYS)
    prompts = [chain(name, 16) for name in range(10)]
    for keys in prompts:
        slow.save(keys), fast.save(keys)
    for keys in prompts[:2]:
        fetch_whole(requester, keys)
    before = [host.machine.sent_bytes() for host in (slow, fast)]
    for keys in prompts[2:]:
        fetch_whole(requester, keys)
    assert fast.machine.sent_bytes() - before[1] > 2 * (slow.machine.sent_bytes() - before[0])


@pytest.mark.parametrize("lost", ["asks", "answers"])
def test_a_one_way_partition_costs_only_that_owners_blocks_until_it_heals(lab, site, lost):
    cut_off, other, requester = site.host(), site.host(), site.host(listen=None)
    only_there, in_both = chain("only", 16), chain("both", 16)
    for keys in (KEYS, only_there, in_both):
        cut_off.save(keys)
    other.save(in_both)
    assert requester.fetch(KEYS) == Sources(peer_ram=16)

    def state():
        (row,) = [row for row in requester.owners() if cut_off.machine.ipv4 in row["address"]]
        return row["state"]

    ends = (requester.machine, cut_off.machine)
    with dropping(lab, *(ends if lost == "asks" else ends[::-1])) as dropped:
        assert requester.fetch(in_both) == Sources(peer_ram=16)
        assert requester.fetch(only_there) == Sources()
        eventually(lambda: state() == "down")
        assert requester.fetch(KEYS) == Sources(ram=16)
        assert other.fetch(KEYS) == Sources(peer_ram=16)
        assert dropped() > 0
    fetch_whole(requester, only_there)
    assert state() == "up"


def test_an_owner_that_the_directory_cannot_hear_is_listed_again_once_it_can(lab, site):
    owner, requester = site.host("--epoch-timeout", "2s"), site.host(listen=None)
    owner.save(KEYS)
    meanwhile = chain("meanwhile", 16)
    with dropping(lab, owner.machine, site.directory.machine):
        assert owner.engine.save(meanwhile) == 16
        eventually(lambda: "expired" in site.directory.log, "the owner's epoch ends")
        assert requester.fetch(KEYS) == Sources()
        assert owner.fetch(KEYS) == Sources(ram=16)
    fetch_whole(requester, KEYS)
    fetch_whole(requester, meanwhile)


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
def test_hosts_that_listen_on_every_address_are_found_by_either_family(site, family):
    site.start_directory(ipv6=family == "ipv6")
    hosts = [site.host(listen="0.0.0.0"), site.host(listen="[::]")]
    for name, (owner, requester) in enumerate([hosts, hosts[::-1]]):
        owner.save(chain(name, 16))
        assert requester.fetch(chain(name, 16)) == Sources(peer_ram=16)
    assert getattr(hosts[1].machine, family) in hosts[1]["cluster"]["address"]
