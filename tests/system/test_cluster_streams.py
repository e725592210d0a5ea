"""Bytes on connections of their own, and the threads that serve every peer."""

import contextlib
import os
import socket
import struct
import time

import pytest

from harness import raw_wire
from harness import relay as frames
from harness.cluster import SECRET
from harness.engine import chain
from harness.patience import with_a_short_time
from harness.ports import free_port
from harness.raw_wire import RawWire, text
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
MEDIUM = {"blocks": 12, "piece": 64 << 10}  # 64 pages a block
LARGE = {"blocks": 12, "piece": 256 << 10}
OFFERS, DRAIN, DRAIN_FEATURE = 32, 20, 2


def dial(host):
    features = frames.STREAMS_FEATURE | DRAIN_FEATURE
    wire = RawWire.dial(host["cluster"]["address"])
    return wire.shake(raw_wire.PEER, SECRET, newest=1, features=features)


def open_session(host):
    """Returns the control connection and the session's token."""
    wire = dial(host)
    wire.ask(OFFERS, struct.pack("<II", 1000, 0) + text("it has no card"))
    return wire, wire.expect(frames.SESSION)[:32]


def join(host, token):
    wire = dial(host)
    wire.send(frames.JOIN, token)
    return wire


def small_engine(cluster, host):
    return cluster.engines(host.sidecar, piece=4096, factors={"model": "small"})


def borrowers(host):
    return [peer for peer in host.sidecar.ask("peers") if peer["role"] == "borrower"]


def record_ask(cluster, relay, owner, **shape):
    """The frame with which a real host asks for the first block."""
    asks = []
    relay.edits[frames.ASK] = lambda frame: asks.append(frame) or frame
    cluster.host(port=None, **shape).await_hit(KEYS[:1])  # a short --pin-timeout may fail a try
    eventually(lambda: owner["pins"] == 0)
    return asks[0]


@pytest.mark.parametrize(
    ("flags", "streams", "encryption"),
    [
        ((), 4, "secret"),
        (("--peer-streams", 1, "--peer-threads", 1), 1, "secret"),
        (("--peer-streams", 3, "--peer-threads", 5, "--encryption", "off"), 3, "none"),
    ],
)
def test_streams_open_as_they_are_needed(cluster, flags, streams, encryption):
    a, b = cluster.host(*flags, **LARGE), cluster.host(*flags, **LARGE)
    small = [small_engine(cluster, host) for host in (a, b)]
    small[0].save(chain("small", 2))
    a.save(KEYS)
    assert small[1].fetch(chain("small", 2), timeout=60) == 2
    assert (b.owner()["streams"], b.owner()["encryption"]) == (1, encryption)
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    eventually(lambda: b.owner()["streams"] == borrowers(a)[0]["streams"] == streams)
    assert borrowers(a)[0]["encryption"] == encryption
    eventually(lambda: borrowers(a)[0]["moved_bytes"] == b.owner()["moved_bytes"])
    assert (b.owner()["failures"], a["cluster"]["closed_connections"]) == (0, 0)


def test_what_has_arrived_by_the_deadline_is_a_hit(cluster, relay):
    a = cluster.host_behind(relay, **MEDIUM)
    a.save(KEYS), a.save(chain("first", 12))
    passed = []

    def hold_after_five_blocks(frame):
        if sum(passed) >= 5 * 64:
            relay.gate.wait()
        passed.append(len(frame) // frames.PAGE)
        return frame

    def fetch(timeout):
        relay.edits.clear(), passed.clear()
        b = cluster.host("--peer-streams", 1, port=None, **MEDIUM)
        assert b.fetch(chain("first", 12)) == Sources(peer_ram=12)
        relay.edits[frames.CHUNK] = hold_after_five_blocks
        assert b.fetch(KEYS, timeout=timeout) == Sources(peer_ram=5)
        assert b.owner()["failures"] == 0

    with_a_short_time(fetch, 1)


@pytest.mark.parametrize("has_streams", [True, False])
def test_a_peer_is_not_silent_while_its_bytes_flow(cluster, relay, has_streams):
    relay.allows_streams = has_streams
    a = cluster.host_behind(relay, **MEDIUM)
    a.save(KEYS)

    def fetch(timeout):
        b = cluster.host("--peer-timeout", f"{timeout}s", "--peer-streams", 1, port=None, **MEDIUM)
        relay.pause_per_page = 1.5 * timeout / 64
        assert b.fetch(KEYS[:1]) == Sources(peer_ram=1)
        assert b.owner()["failures"] == 0

    with_a_short_time(fetch, 1)


def test_bytes_that_overtake_their_grant_are_published_only_with_it(cluster, relay):
    a, b = cluster.host_behind(relay), cluster.host()
    a.save(KEYS)
    chunks = []
    relay.edits[frames.CHUNK] = lambda frame: chunks.append(frame) or frame
    relay.hold(frames.GRANT)
    lookup = b.engine.cache.lookup(KEYS, timeout=60)
    eventually(lambda: chunks and relay.held and a["pins"] == 0)
    time.sleep(0.1)
    assert (b["blocks"], lookup.done()) == (0, False)
    relay.release()
    with lookup.wait() as hit:
        assert hit.count == 12
    assert b.fetch(KEYS) == Sources(ram=12)


def test_a_chunk_that_comes_twice_is_refused(cluster, relay):
    a, b = cluster.host_behind(relay, **LARGE), cluster.host("--peer-streams", 1, **LARGE)
    a.save(KEYS)
    relay.edits[frames.CHUNK] = lambda frame: frame * 2
    assert b.fetch(KEYS) == Sources()
    eventually(lambda: "a chunk twice" in b.sidecar.log and b["used_bytes"] == 0)
    relay.release()
    b.await_hit(KEYS)


def test_one_stream_does_the_work_when_no_more_can_be_opened(cluster, relay):
    a, b = cluster.host_behind(relay, **LARGE), cluster.host(**LARGE)
    small = [small_engine(cluster, host) for host in (a, b)]
    small[0].save(chain("small", 1))
    a.save(KEYS)
    assert small[1].fetch(chain("small", 1), timeout=60) == 1
    relay.refuses = True
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    eventually(lambda: "cannot open another stream" in b.sidecar.log)
    assert (b.owner()["streams"], b.owner()["failures"]) == (1, 0)


def test_a_stream_needs_the_token_of_a_live_session(cluster, relay):
    a = cluster.host_behind(relay)
    a.save(KEYS)
    ask = record_ask(cluster, relay, a)
    control, token = open_session(a)
    with control:
        control.send_bytes(ask)
        control.expect(frames.GRANT)
        for wrong in (bytes(32), token[:31] + bytes([token[31] ^ 1])):
            with join(a, wrong) as stream:
                assert "a session that this host does not have" in stream.await_close()
        with join(a, token[:31]) as stream:
            assert "a token that is too short" in stream.await_close()
        assert a["pins"] == 1
        with join(a, token) as stream:
            assert struct.unpack("<QQQ", stream.expect(frames.CHUNK))[1:] == (0, 4)
        assert control.await_close() == "", "a session does not outlive a stream"
    with join(a, token) as stream:
        assert "a session that this host does not have" in stream.await_close()
    eventually(lambda: a["pins"] == a["loans"] == 0)


def test_a_session_has_a_bounded_number_of_streams(cluster):
    a = cluster.host()
    control, token = open_session(a)
    with control, contextlib.ExitStack() as streams:
        for _ in range(16):
            streams.enter_context(join(a, token))
        eventually(lambda: borrowers(a)[0]["streams"] == 16)
        assert "more than 16 streams" in streams.enter_context(join(a, token)).await_close()


def test_blocks_that_a_requester_does_not_take_cost_it_its_session(cluster, relay):
    a = cluster.host_behind(relay, "--pin-timeout", "1s")
    a.save(KEYS)
    ask = record_ask(cluster, relay, a)
    control, _ = open_session(a)
    with control:
        control.send_bytes(ask)
        assert "--pin-timeout" in control.await_close()
    eventually(lambda: a["pins"] == a["loans"] == 0)


def test_waiting_behind_earlier_blocks_does_not_use_up_a_pins_time(cluster, relay):
    a = cluster.host_behind(relay, "--pin-timeout", "2s", "--pool-size", "512MiB", **LARGE)
    a.save(KEYS)
    ask = record_ask(cluster, relay, a, **LARGE)
    control, token = open_session(a)
    with control, join(a, token) as stream:
        stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
        control.send_bytes(ask * 24)
        for _ in range(24):
            control.expect(frames.GRANT)
        pages_left = 24 * 256
        while pages_left:
            pages = struct.unpack("<QQQ", stream.expect(frames.CHUNK))[2]
            stream.receive_bytes(pages * frames.PAGE + 8)
            pages_left -= pages
            time.sleep(4 * pages / (24 * 256))
        assert [peer["lost_pins"] for peer in borrowers(a)] == [0, 0]


def test_streams_that_are_offered_count_before_they_open(cluster):
    a = cluster.sidecar()
    a.stop()
    a.launcher = ["prlimit", "--nofile=500"]  # 200 for requesters, and half of that in plenty
    a.start()

    def offer(wires):
        wire = wires.enter_context(dial(a))
        wire.ask(OFFERS, struct.pack("<II", 1000, 0) + text("it has no card"))
        return struct.unpack("<32sII", wire.expect(frames.SESSION))[2]

    for _ in range(2):
        with contextlib.ExitStack() as wires:
            assert [offer(wires) for _ in range(20)] == [16] * 6 + [1] * 14
        eventually(lambda: not a.ask("peers"))


def test_a_slow_connect_is_not_taken_for_a_slow_peer(cluster, relay):
    a, b = cluster.host_behind(relay), cluster.host()
    a.save(KEYS)
    relay.hold(frames.SESSION)
    lookup = b.engine.cache.lookup(KEYS[:1], timeout=60)
    eventually(lambda: relay.held)
    time.sleep(2)
    relay.release()
    with lookup.wait() as hit:
        assert hit.count == 1
    estimate = b.engine.cache.probe(KEYS[:2], timeout=60).wait()
    assert estimate.count == 2
    assert 0 < estimate.seconds < 2


def test_requesters_and_drains_get_no_threads_and_idle_ones_hold_up_nobody(cluster):
    a, b = cluster.host(), cluster.host()
    a.save(KEYS)

    def count_threads():
        return len(os.listdir(f"/proc/{a.sidecar.process.pid}/task"))

    assert b.fetch(KEYS[:1]) == Sources(peer_ram=1)
    before = count_threads()
    with contextlib.ExitStack() as wires:
        for number in range(50):
            control, token = open_session(a)
            wires.enter_context(control), wires.enter_context(join(a, token))
            wires.enter_context(dial(a)).ask(DRAIN, text(f"127.0.0.1:{number + 1}"))
        assert len(borrowers(a)) == 51
        assert b.fetch(KEYS) == Sources(ram=1, peer_ram=11)
        assert count_threads() <= before
        a.sidecar.stop()


def test_an_owner_is_dialled_by_its_name(cluster):
    port = free_port()
    a = cluster.host("--advertise", f"localhost:{port}", port=port, **LARGE)
    b = cluster.host(**LARGE)
    a.save(KEYS)
    assert b.fetch(KEYS) == Sources(peer_ram=12)


def test_required_encryption_refuses_rdma(cluster, folder):
    a, b = cluster.host("--encryption", "required", "--nics", "auto"), cluster.host()
    a.save(KEYS)
    assert (b.fetch(KEYS), a["cluster"]["nics"]) == (Sources(peer_ram=12), [])
    assert "--encryption required refuses RDMA" in borrowers(a)[0]["note"]
    flags = ("--meta", cluster.directory.url, "--secret-file", cluster.secret_file)
    flags += ("--socket", folder / "refused", "--encryption", "required", "--nics", "mlx5_0")
    refused = run("kvringd", *flags)
    assert refused.returncode != 0
    assert "--nics 'mlx5_0': --encryption required refuses RDMA" in refused.stderr
