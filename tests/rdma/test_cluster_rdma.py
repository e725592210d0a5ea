"""Real sidecars that read each other's pools through real libibverbs."""

import json
import os

import pytest

from harness import relay as frames
from harness.engine import chain
from harness.patience import with_a_short_time
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = [
    pytest.mark.skipif(
        "TEST_NICS" not in os.environ, reason="needs two RDMA cards; run make test-rdma"
    ),
    pytest.mark.usefixtures("patient"),
]

KEYS = chain("a", 12)
LARGE = {"blocks": 12, "piece": 128 << 10}  # four such blocks fill a batch


def card(number):
    return "--nics", os.environ["TEST_NICS"].split(",")[number], "--pool-size", "8MiB"


def test_a_peers_ssd_is_read_by_rdma_until_its_ring_wraps(cluster):
    a = cluster.host(*card(0), "--nic-region-size", "256KiB", ssd="8MiB", **LARGE)
    b = cluster.host(*card(1), "--pool-size", "10MiB", **LARGE)  # so that the hit is whole
    a.save(KEYS)
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    a.evict(), b.evict()
    assert b.fetch(KEYS) == Sources(peer_ssd=12)
    assert (b.owner()["transport"], b.owner()["moved_bytes"]) == ("rdma", 12 << 20)
    assert (b.owner()["encryption"], b.owner()["streams"]) == ("none", 0)
    assert "RDMA reads are not encrypted" in b.owner()["note"]
    b.evict()
    for number in range(2):
        a.save(chain(number, 12))
    assert b.fetch(KEYS) == Sources()
    assert (b.owner()["missing_blocks"], b.owner()["failures"]) == (0, 0)


def test_a_host_that_requires_encryption_offers_no_card(cluster):
    a = cluster.host("--nics", "auto", "--encryption", "required")
    b = cluster.host(*card(1))
    a.save(KEYS)
    assert (b.fetch(KEYS), a["cluster"]["nics"]) == (Sources(peer_ram=12), [])
    assert (b.owner()["transport"], b.owner()["encryption"]) == ("tcp", "secret")
    assert "--encryption required refuses RDMA" in b.owner()["note"]


def test_an_owner_killed_under_a_read_costs_only_that_hit(cluster, relay):
    a = cluster.host_behind(relay, *card(0), **LARGE)
    b, c = cluster.host(*card(1), **LARGE), cluster.host(*card(0), **LARGE)
    a.save(KEYS), c.save(chain("c", 4))
    assert b.fetch(KEYS[:4]) == Sources(peer_ram=4)
    relay.hold(frames.PLACES)
    lookup = b.engine.cache.lookup(KEYS, timeout=60)
    eventually(lambda: relay.held)
    a.sidecar.kill()
    relay.release()  # it learns where to read only now
    with lookup.wait() as hit:
        assert hit.count == 4
    eventually(lambda: b["used_bytes"] == 4 << 19, "the targets of its reads are free")
    assert b.fetch(chain("c", 4)) == Sources(peer_ram=4)
    assert b.fetch(KEYS) == Sources(ram=4)


def test_a_read_of_pages_whose_pin_expired_and_that_were_reused_is_not_published(cluster, relay):
    a = cluster.host_behind(relay, *card(0), "--pin-timeout", "1s", **LARGE)
    b = cluster.host(*card(1), **LARGE)
    a.save(KEYS[:1])
    relay.hold(frames.PLACES)
    lookup = b.engine.cache.lookup(KEYS, timeout=60)
    eventually(lambda: relay.held and a["pins"] == 0)
    for number in range(2):
        a.save(chain(number, 12))
    relay.release()
    assert (lookup.wait().count, b["blocks"]) == (0, 0)
    assert (b.owner()["transport"], b.owner()["lost_pins"]) == ("rdma", 1)


def test_a_read_that_lands_after_its_deadline_harms_nothing(cluster, relay):
    a, b = cluster.host_behind(relay, *card(0), **LARGE), cluster.host(*card(1), **LARGE)
    a.save(KEYS)
    assert b.fetch(KEYS[:4]) == Sources(peer_ram=4)
    relay.hold(frames.PLACES)

    def give_up(timeout):
        assert b.fetch(KEYS, timeout=timeout) == Sources(ram=4)
        assert relay.held

    with_a_short_time(give_up, 2)
    assert 1 < b["peer_pending_blocks"] <= 4  # by the measured speed, up to a quarter of the pool
    assert b.engine.save(chain("others", 12)) == 12
    relay.release()
    eventually(lambda: b["peer_pending_blocks"] == 0, timeout=60)
    assert b.fetch(chain("others", 12)) == Sources(ram=12)


def test_the_doctor_has_each_card_read_from_itself(folder):
    names = os.environ["TEST_NICS"]
    result = run("ipcctl", "doctor", "--json", "--socket", folder / "none", "--nics", names + ",no")
    verdicts = [row["verdict"] for row in json.loads(result.stdout) if row["check"] == "RDMA"]
    assert verdicts == ["ok", "ok", "failed"], result.stdout
