"""Peers that are slow, silent, dead or wrong, and a directory that goes away."""

import socket
import struct

import pytest

from harness import relay as frames
from harness.cluster import Host
from harness.directory import Directory
from harness.engine import chain
from harness.patience import with_a_short_time
from harness.ports import free_port
from harness.sidecar import eventually
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
LARGE = {"blocks": 12, "piece": 256 << 10}  # two such blocks fill a batch
BOTH_DIRECTORIES = pytest.mark.parametrize("cluster", ["kvring", "redis"], indirect=True)

# Where things lie in a grant: a pin of three numbers, the namespace, a count, then each block.
BOOT_ID, PIN_NUMBER, NAMESPACE, COUNT, KEY, GROUP, TIER, PAGES, SEGMENTS, DIGEST = (
    8, 16, 24, 56, 60, 76, 80, 84, 88, 92,
)  # fmt: skip


@pytest.fixture(params=["streams", "one connection"])
def either_way(request, relay):
    relay.allows_streams = request.param == "streams"


def await_expiry(cluster, address):
    """Well within the other hosts' --epoch-timeout."""
    directory = cluster.directory
    with Directory(directory.url, getattr(directory, "secret_file", None)) as connection:
        eventually(lambda: address not in connection.hosts(), "its epoch ends", timeout=10)


def u32(value):
    return struct.pack("<I", value)


@pytest.mark.parametrize(
    ("kind", "offset", "value", "reason"),
    [
        (frames.GRANT, PAGES, u32(3), "4 segments in 3 pages there, 4 in 4 here"),
        (frames.GRANT, SEGMENTS, u32(2), "2 segments in 4 pages there, 4 in 4 here"),
        (frames.GRANT, DIGEST, b"other", "segment sizes differ"),
        (frames.GRANT, DIGEST + 11 * 40, b"other", "segment sizes differ"),
        (frames.GRANT, NAMESPACE, b"other", "another namespace"),
        (frames.GRANT, KEY, b"other", "not asked for"),
        (frames.GRANT, GROUP, u32(64), "not asked for"),
        (frames.GRANT, TIER, u32(3), "not asked for"),
        (frames.GRANT, COUNT, u32(13), "granted 13 blocks where 12 were asked for"),
        (frames.GRANT, COUNT, u32(11), "a grant that is too long"),
        (frames.GRANT, 0, b"other", "answers nothing"),
        (frames.GRANT, -4, u32(1 << 30), "a frame of 1073741824 bytes"),
        (frames.BYTES, 0, u32(47), "47 pages in place of 48"),
        (frames.BYTES, 100_000, b"other", "checksum"),
        (frames.SESSION, 32, u32(0), "chunks of 0 pages"),
        (frames.CHUNK, 0, b"other", "a chunk that answers nothing"),
        (frames.CHUNK, 8, u32(1), "16 pages from page 1 of 48"),
        (frames.CHUNK, 16, u32(17), "a chunk of 17 pages"),
        (frames.CHUNK, 50_000, b"other", "checksum"),
        (frames.CHUNK, -8, u32(frames.GRANT), "type 17 on a stream"),
        (frames.CONFIRM, BOOT_ID, b"other", "answers nothing"),
        (frames.CONFIRM, PIN_NUMBER, b"other", "answers nothing"),
        (frames.HELLO, 4, u32(7), "version 7 of the cluster protocol met version 1"),
    ],
)
def test_a_crafted_reply_is_a_miss_with_its_reason(cluster, relay, kind, offset, value, reason):
    relay.allows_streams = kind not in (frames.BYTES, frames.CONFIRM)
    a, b = cluster.host_behind(relay), cluster.host()
    a.save(KEYS)
    relay.patch(kind, offset, value)
    assert b.fetch(KEYS) == Sources()
    eventually(lambda: reason in b.sidecar.log)
    assert (b["blocks"], b["incomplete_blocks"]) == (0, 0)
    relay.release()
    b.await_hit(KEYS)


def test_a_peer_that_is_down_for_a_new_reason_is_logged_again(cluster, relay):
    a, b = cluster.host_behind(relay), cluster.host()
    a.save(KEYS)
    relay.refuses = True
    assert b.fetch(KEYS) == Sources()
    eventually(lambda: "cannot fetch from" in b.sidecar.log)
    relay.patch(frames.HELLO, 4, u32(7))
    relay.refuses = False
    eventually(lambda: "version 7 of the cluster protocol" in b.sidecar.log)


@pytest.mark.parametrize("cluster", ["redis"], indirect=True)
def test_a_host_that_only_fetches_logs_a_server_that_refuses_its_commands(cluster):
    host = cluster.host(port=None)
    cluster.directory("ACL", "SETUSER", "default", "-@all")
    eventually(lambda: "answers with errors" in host.sidecar.log and "NOPERM" in host.sidecar.log)


def test_a_directory_that_is_down_for_a_new_reason_is_logged_again(cluster):
    cluster.directory.kill()
    cluster.directory.secret_file.write_text("another secret, just as long")
    sidecar = cluster.sidecar()
    eventually(lambda: "Connection refused" in sidecar.log)
    cluster.directory.start()
    eventually(lambda: "the secrets differ" in sidecar.log)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda ask: ask[:28] + u32(257) + ask[32:], "257 blocks at once"),
        (lambda ask: ask[:-4] + u32(1), "group 1 without its sizes"),
        (lambda ask: ask[:88] + u32(241) + ask[92:], "241 runs"),
        (lambda ask: ask[:4] + u32(9) + ask[8:17], "an ask that is too short"),
        (lambda ask: u32(99) + ask[4:], "unknown type 99"),
        (lambda ask: ask[:4] + u32(0xFFFFFFFF), "a frame of 4294967295 bytes"),
        (lambda ask: ask * 90, "more than 64 asks"),
    ],
)
def test_a_crafted_ask_closes_only_its_connection(cluster, relay, edit, reason):
    a, b, c = cluster.host_behind(relay), cluster.host(port=None), cluster.host(port=None)
    a.save(KEYS)
    assert c.fetch(KEYS[:1]) == Sources(peer_ram=1)
    relay.edits[frames.ASK] = edit
    relay.hold(frames.JOIN)  # or the first of many asks could be served before the last is read
    assert b.fetch(KEYS) == Sources()
    eventually(lambda: reason in a.sidecar.log)
    relay.release()
    assert (c.fetch(KEYS), c.owner()["failures"]) == (Sources(ram=1, peer_ram=11), 0)


def test_an_owner_answers_with_its_own_sizes_whatever_the_ask_says(cluster, relay):
    a, b = cluster.host_behind(relay, ssd="3MiB"), cluster.host()
    a.save(KEYS)
    a.evict()
    relay.patch(frames.ASK, 64, u32(1) + b"other")
    assert b.fetch(KEYS) == Sources(peer_ssd=12)


def test_garbage_and_idle_strangers_on_the_peer_port_keep_nobody_out(cluster):
    a, b = cluster.host(), cluster.host()
    a.save(KEYS)
    address = ("127.0.0.1", int(a["cluster"]["address"].split(":")[1]))
    strangers = [socket.create_connection(address) for _ in range(300)]
    with socket.create_connection(address) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n\r\n")
        eventually(lambda: "does not speak kvring's cluster protocol" in a.sidecar.log)
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    for stranger in strangers:
        stranger.close()


@pytest.mark.parametrize("cluster", ["redis"], indirect=True)
@pytest.mark.parametrize(
    ("secret", "reason"),
    [
        ("another secret, just as long", "the secrets differ"),
        ("\ufeff\r\na secret for the tests alone\r\n\r\n", None),
    ],
)
def test_a_peer_needs_the_same_secret_however_its_file_was_saved(cluster, folder, secret, reason):
    (folder / "theirs").write_bytes(secret.encode())
    a, b = cluster.host(), cluster.host("--secret-file", folder / "theirs")
    a.save(KEYS)
    assert sum(b.fetch(KEYS)) == a["lent_ram_blocks"] == (0 if reason else 12)
    if reason:
        eventually(lambda: reason in a.sidecar.log and reason in b.sidecar.log)


@pytest.mark.usefixtures("either_way")
def test_a_lookup_answers_by_its_deadline_and_late_bytes_land_in_pages_kept_for_them(
    cluster, relay
):
    a, b = cluster.host_behind(relay, **LARGE), cluster.host("--pool-size", "16MiB", **LARGE)
    a.save(KEYS)
    assert b.fetch(KEYS[:4]) == Sources(peer_ram=4)
    relay.hold(frames.BYTES)

    def give_up(timeout):
        late_before = b["late_lookups"]
        assert b.fetch(KEYS, timeout=timeout) == Sources(ram=4)
        assert b["late_lookups"] == late_before + 1
        assert relay.held

    with_a_short_time(give_up, 1)
    pending = b["peer_pending_blocks"]
    assert 1 < pending <= 4
    others = chain("others", 12)
    b.save(others)
    assert (b["blocks"], b["used_bytes"]) == (16 - pending, 16 << 20), "the rest is the peer's"
    relay.release()
    eventually(lambda: b["peer_pending_blocks"] == 0)
    assert b.fetch(others) == Sources(ram=12)


def test_a_slow_disk_at_the_owner_gives_the_leading_part_in_time(cluster, disk):
    a = cluster.host("--ssd-dir", disk.path, "--ssd-size", "3MiB")
    a.save(KEYS)
    a.evict()
    assert a.fetch(KEYS[:4]) == Sources(ssd=4)
    a.sidecar.ask("flush")
    disk.hold("read", count=100)

    def fetch(timeout):
        b = cluster.host("--peer-timeout", f"{timeout}s", port=None)
        assert b.fetch(KEYS) == Sources(peer_ram=4)
        assert b.owner()["failures"] == 0

    with_a_short_time(fetch, 1)
    assert a["staged_bytes"] >= 8 << 14, "only the end of a read frees its pages"
    disk.release()
    eventually(lambda: a["staged_bytes"] == a["loans"] == 0)


def test_nothing_is_published_if_the_owners_pin_expired_first(cluster, relay):
    relay.allows_streams = False
    a, b = cluster.host_behind(relay, "--pin-timeout", "200ms"), cluster.host()
    a.save(KEYS)
    relay.hold(frames.RELEASE)
    lookup = b.engine.cache.lookup(KEYS, timeout=60)
    eventually(lambda: relay.held and a["pins"] == 0)
    assert b["blocks"] == 0, "its bytes have arrived, and wait for the confirmation"
    a.evict()
    relay.release()
    assert (lookup.wait().count, b["blocks"], b.owner()["lost_pins"]) == (0, 0, 1)


def test_a_silent_peer_holds_up_no_other_and_plans_go_round_it(cluster):
    silent, *others = (cluster.host() for _ in range(3))
    b = cluster.host("--peer-timeout", "8s")
    for number, host in enumerate([silent, *others]):
        host.save(chain(number, 12))
    with silent.sidecar.frozen():
        waiting = b.engine.cache.lookup(chain(0, 4), timeout=60)
        assert [b.fetch(chain(number, 12)) for number in (1, 2)] == [Sources(peer_ram=12)] * 2
        eventually(lambda: [owner["state"] for owner in b.owners()].count("silent") == 1)
        assert (b.fetch(chain(0, 12)[4:]), waiting.done()) == (Sources(), False)
    assert waiting.wait().count == 4


def test_a_peer_that_stays_silent_is_down_and_its_pages_come_back(cluster):
    a, b = cluster.host(), cluster.host("--peer-timeout", "500ms")
    a.save(KEYS)
    eventually(lambda: b.fetch(KEYS[:1]) == Sources(peer_ram=1))
    with a.sidecar.frozen():
        assert b.fetch(KEYS) == Sources(ram=1)
        assert (b.owner()["state"], b["used_bytes"]) == ("down", 1 << 14)
    b.await_hit(KEYS)


@pytest.mark.parametrize("spare", ["peer_ssd", "ssd"])
def test_when_an_owner_dies_mid_fetch_the_next_source_takes_over(cluster, relay, spare):
    a = cluster.host_behind(relay, **LARGE)
    b, c = (cluster.host(ssd="32MiB", **LARGE) for _ in range(2))
    second = b if spare == "ssd" else c
    a.save(KEYS), second.save(KEYS)
    b.evict(), c.evict()
    relay.hold(frames.BYTES)
    with second.sidecar.stuck("ssd"):  # or it could serve all before the owner is even asked
        lookup = b.engine.cache.lookup(KEYS, timeout=60)
        eventually(lambda: relay.held)
        a.sidecar.kill()
        relay.close()
    with lookup.wait() as hit:
        assert hit.sources == Sources(**{spare: 12})
    assert b.fetch(KEYS) == Sources(ram=12)


def test_a_requester_that_dies_leaves_no_pin_at_the_owner(cluster, relay):
    relay.allows_streams = False
    a, b = cluster.host_behind(relay, ssd="32MiB", **LARGE), cluster.host(**LARGE)
    a.save(KEYS)
    a.evict()
    a.fetch(KEYS[:1])
    relay.hold(frames.RELEASE)
    with a.sidecar.frozen():  # or the second ask could be held behind the first one's release
        lookup = b.engine.cache.lookup(KEYS, timeout=60)
        eventually(lambda: b["peer_pending_blocks"] >= 2)
    eventually(lambda: relay.held and a["pins"] and a["staged_bytes"])
    b.sidecar.kill()
    relay.close()
    eventually(lambda: a["pins"] == a["staged_bytes"] == a["loans"] == lookup.wait().count == 0)


@BOTH_DIRECTORIES
def test_a_host_that_stops_its_heartbeats_leaves_the_answers_and_returns(cluster):
    a, b = cluster.host("--epoch-timeout", "500ms"), cluster.host()
    a.save(KEYS)
    address = a["cluster"]["address"]
    with a.sidecar.frozen():
        await_expiry(cluster, address)
        assert (b.fetch(KEYS), b.owners()) == (Sources(), [])
    b.await_hit(KEYS)


@BOTH_DIRECTORIES
def test_local_work_goes_on_while_the_directory_pauses_and_it_converges_after_a_restart(cluster):
    shape = {"blocks": 10_000, "layers": 1, "piece": 8}
    timeouts = ("--meta-timeout", "300ms", "--epoch-timeout", "2s")
    a = cluster.host("--pool-size", 10_020 * 4096, *timeouts, **shape)
    b = cluster.host(**shape)
    a.save(KEYS)
    with cluster.directory.frozen():
        for number in range(15):
            keys = [struct.pack("<II", number, i) for i in range(10_000)]
            assert a.engine.cache.save(keys, range(10_000)).wait() == 10_000
        assert a["evicted_blocks"] > 100_000
        assert a["cluster"]["unpublished_updates"] <= 1 << 18
        a.engine.save(chain("kept", 8))
        assert a.fetch(chain("kept", 12)) == Sources(ram=8)
        eventually(lambda: "the directory is down" in "".join(a["problems"]))
        cluster.directory.kill()
    assert b.fetch(chain("kept", 8)) == Sources()
    cluster.directory.start()
    a.await_directory(epochs=2)
    b.await_hit(chain("kept", 8))

    def hits_whole():
        with b.engine.cache.lookup(keys, timeout=60).wait() as hit:
            return hit.count == 10_000

    eventually(hits_whole, "an epoch of 2 s lasts, on a busy machine too")
    assert (b.fetch(KEYS), b.owner()["missing_blocks"]) == (Sources(), 0)


def test_marks_that_overflow_their_queue_start_a_new_epoch(cluster):
    shape = {"blocks": 50_000, "layers": 1, "piece": 8}
    a, b = cluster.host("--pool-size", 50_020 * 4096, **shape), cluster.host(**shape)
    a.save(KEYS)
    with a.sidecar.stuck("publisher"):
        for number in range(4):
            keys = [struct.pack("<II", number, i) for i in range(50_000)]
            a.engine.cache.save(keys, range(50_000)).wait()
        a.engine.save(chain("after the gap", 8))
    a.await_directory(epochs=2).sidecar.ask("flush")
    assert a["cluster"]["epochs"] == 2
    assert (b.fetch(KEYS), b.fetch(chain("after the gap", 8))) == (Sources(), Sources(peer_ram=8))
    assert b.owner()["missing_blocks"] == 0


def test_a_lookup_gives_a_stalled_directory_half_its_time_and_still_reads_its_own_ssd(cluster):
    a = cluster.host(ssd="3MiB")
    a.save(KEYS)

    def fetch(timeout):
        a.await_directory().evict()
        late_before = a["late_inquiries"]
        with cluster.directory.frozen():
            assert a.fetch(KEYS, timeout=timeout) == Sources(ssd=12)
        assert a["late_inquiries"] == late_before + 1

    with_a_short_time(fetch, 1)


def test_a_sidecar_starts_before_its_directory(cluster, engines):
    cluster.directory.kill()
    sidecar = cluster.sidecar()
    a = Host(sidecar, engines(sidecar, piece=4096))
    a.save(KEYS)
    assert a.fetch(KEYS + chain("b", 1)) == Sources(ram=12)
    cluster.directory.start()
    a.await_directory()
    assert cluster.host().fetch(KEYS) == Sources(peer_ram=12)


def test_an_owner_without_an_engine_serves_restored_blocks_that_are_not_on_its_ssd(cluster, shm):
    a, b = cluster.host("--pool-file", shm / "pool", port=free_port()), cluster.host()
    a.save(KEYS)
    a.engine.cache.close()
    a.sidecar.flags += ["--ssd-dir", str(cluster.folder / "ssd"), "--ssd-size", "3MiB"]
    Host(a.sidecar.restart(), None).await_directory()
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    a.sidecar.ask("flush")


def test_a_silent_peer_does_not_hide_the_local_ssd(cluster):
    a, b = cluster.host(), cluster.host(ssd="3MiB")
    a.save(KEYS), b.save(KEYS)
    b.evict()
    with a.sidecar.frozen():
        assert b.fetch(KEYS, timeout=7) == Sources(ssd=12), "a dial gives up only after 8 s"


def test_a_lookup_sets_only_a_part_of_the_pool_aside_for_a_silent_peer(cluster):
    a, b = cluster.host(**LARGE), cluster.host("--pool-size", "12MiB", **LARGE)
    a.save(KEYS), b.save(chain("own", 8))
    with a.sidecar.frozen():
        assert b.fetch(KEYS, timeout=0.5) == Sources()
        assert b.fetch(chain("own", 8)) == Sources(ram=8)
    eventually(lambda: b["peer_pending_blocks"] == 0)
    assert sum(b.fetch(KEYS[:8])) == 8


def test_a_patient_lookup_is_not_cut_short_by_the_one_whose_fetch_it_shares(cluster):
    a, b = cluster.host(), cluster.host()
    a.save(KEYS)
    with a.sidecar.frozen():

        def begin_fetch():
            lookup = b.engine.cache.lookup(KEYS, timeout=1)
            eventually(lambda: b["peer_pending_blocks"] or lookup.done())
            return b["peer_pending_blocks"] and [lookup]

        (hasty,) = eventually(begin_fetch, "the directory answers within the hasty one's time")
        patient = b.engine.cache.lookup(KEYS, timeout=60)
        assert hasty.wait().count == 0
    assert patient.wait().count == 12


@pytest.mark.parametrize("spare", ["peer_ssd", "ssd"])
def test_a_stale_entry_costs_its_owner_only_that_key(cluster, spare):
    a = cluster.host("--pool-size", 12 << 14)
    b, c = cluster.host(ssd="3MiB"), cluster.host(ssd="3MiB")
    (b if spare == "ssd" else c).save(KEYS[:1])
    b.evict(), c.evict()
    a.save(KEYS[:1]), a.save(KEYS[1:])
    with a.sidecar.stuck("publisher"):
        a.engine.save(chain("evicts the first", 1))
        assert b.fetch(KEYS) == Sources(peer_ram=11, **{spare: 1})
    assert sum(owner["missing_blocks"] for owner in b.owners()) == 12


def test_a_record_that_cannot_be_read_here_is_fetched_from_a_peers_ssd(cluster, disk):
    a, b = cluster.host(ssd="3MiB"), cluster.host("--ssd-dir", disk.path, "--ssd-size", "3MiB")
    for host in (a, b):
        host.save(KEYS)
        host.evict()
    disk.fail("read")
    assert b.fetch(KEYS) == Sources(peer_ssd=12)


def test_a_refill_does_not_make_the_original_copy_reclaimable(cluster):
    a, b, c = cluster.host("--epoch-timeout", "500ms"), cluster.host(), cluster.host()
    a.save(KEYS)
    for host in (b, c):
        host.await_hit(KEYS)
        host.sidecar.ask("flush")
    before = a["cluster"]
    with a.sidecar.frozen():
        await_expiry(cluster, before["address"])
    assert a.await_directory(before["epochs"] + 1)["reclaim_hints"] == 0


@pytest.mark.usefixtures("either_way")
def test_a_stop_does_not_wait_for_a_peer_that_is_silent_in_mid_transfer(cluster, relay):
    a, b = cluster.host_behind(relay), cluster.host()
    a.save(KEYS)
    relay.hold(frames.BYTES)
    lookup = b.engine.cache.lookup(KEYS, timeout=60)
    eventually(lambda: relay.held)
    b.sidecar.stop()
    assert lookup.wait().count == 0


@pytest.mark.parametrize("cluster", ["redis cluster"], indirect=True)
def test_a_fail_over_in_a_redis_cluster_brings_a_new_epoch_and_the_same_hits(cluster):
    a, b, keys = cluster.host("--epoch-timeout", "5s"), cluster.host(), chain("a", 60)
    a.save(keys)
    assert b.fetch(keys) == Sources(peer_ram=60)
    b.evict()
    cluster.directory.await_replica()
    cluster.directory.fail_over()
    a.await_directory(epochs=2)
    b.await_hit(keys)
