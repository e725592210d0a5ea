"""kvring-meta as a program, and its client against a server that misbehaves."""

import contextlib
import json
import os
import random
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import raw_wire
from harness.directory import Directory, DirectoryError
from harness.meta import (
    BEGIN_EPOCH,
    CHECK_IN,
    ERASURES,
    HEARTBEAT,
    LIST_HOSTS,
    LIST_REPORTS,
    PLAN,
    PUBLISH,
    RAM,
    SSD,
    Meta,
    check_in_body,
    epoch_body,
    keys_covered,
    plan_body,
    publish_body,
    question_body,
    section_header,
)
from harness.patience import with_a_short_time
from harness.raw_wire import DIRECTORY, PEER, Closed, RawListener, RawWire, frame
from harness.sidecar import eventually, run

SECRET = "a secret of some length"
NAMESPACE = bytes(range(32))
KEYS = [i.to_bytes(16, "little") for i in range(100)]


@pytest.fixture
def meta(folder):
    """The tests' own client speaks no TLS, which would otherwise be worth a warning."""
    with Meta(folder / "meta", "--encryption", "off", secret=SECRET) as started:
        yield started


@pytest.fixture
def owner(meta):
    """A connection that must be served to the end, whatever others do."""
    with meta.dial() as wire:
        wire.ask(BEGIN_EPOCH, epoch_body("a:1"))
        wire.ask(PUBLISH, publish_body(NAMESPACE, KEYS, RAM))
        yield wire
        wire.ask(HEARTBEAT)
        assert keys_covered(wire, NAMESPACE, KEYS) == len(KEYS)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--lisen", "127.0.0.1:0"], "--listen"),
        (["--listen", "7100"], "--listen: '7100' is not HOST:PORT"),
        (["--listen", "127.0.0.1:70000"], "above 65535"),
        (["--listen", "0.0.0.0:0"], "give --secret-file, or --allow-no-secret"),
        (["--max-entries", "0"], "--max-entries"),
        (["--max-entries", "-5"], "--max-entries"),
        (["--secret-file", "/nonexistent"], "--secret-file: cannot read /nonexistent"),
        (["--secret-file", "/dev/null"], "is empty"),
    ],
)
def test_a_bad_option_is_refused_by_name(flags, complaint):
    result = run("kvring-meta", *flags, env={"KVRING_LISTEN": "127.0.0.1:0"}, timeout=30)
    assert result.returncode in (1, 2)
    assert complaint in result.stderr
    assert "listens on" not in result.stderr


def test_a_port_in_use_is_named(meta):
    result = run("kvring-meta", "--listen", meta.address)
    assert result.returncode == 1
    assert f"cannot listen on {meta.address}: Address already in use" in result.stderr


def test_it_stops_in_order_with_connections_open(meta):
    with meta.dial() as idle, RawWire.dial(meta.address) as stranger, meta.dial() as halfway:
        halfway.send_bytes(frame(PLAN, b"...", length=100))
        meta.stop()
        assert [wire.await_close() for wire in (idle, stranger, halfway)] == [""] * 3
    assert "warning" not in meta.log


def test_entries_beyond_the_bound_are_left_out_and_logged(folder):
    with Meta(folder, env={"KVRING_MAX_ENTRIES": "60"}) as meta, meta.dial() as wire:
        wire.ask(BEGIN_EPOCH, epoch_body("a:1"))
        wire.ask(PUBLISH, publish_body(NAMESPACE, KEYS, RAM))
        assert keys_covered(wire, NAMESPACE, KEYS) == 60
        eventually(lambda: re.search("left out 40 new entries.*--max-entries is 60", meta.log))


@pytest.mark.parametrize("saved", [SECRET, f"\ufeff{SECRET}\r\n", f"\n{SECRET}\n\n"])
def test_a_secret_file_means_the_same_however_it_was_saved(folder, saved):
    (folder / "saved").write_bytes(saved.encode())
    with Meta(folder, "--secret-file", folder / "saved") as meta:
        meta.secret = SECRET
        with meta.dial() as wire:
            assert keys_covered(wire, NAMESPACE, KEYS) == 0


@pytest.mark.parametrize(
    ("handshake", "complaint"),
    [
        ((DIRECTORY, "another secret, as long"), "the secrets differ"),
        ((DIRECTORY, None), "has a secret; give both the same --secret-file"),
        ((PEER, SECRET), "a sidecar was expected at the address of kvring-meta"),
        ((DIRECTORY, SECRET, 2), "version 2 of the cluster protocol met version 1"),
        ((DIRECTORY, SECRET, 2, 5), "versions 2 to 5 of the cluster protocol met version 1"),
    ],
)
def test_a_failed_handshake_gives_one_clear_message(meta, owner, handshake, complaint):
    with RawWire.dial(meta.address) as wire, pytest.raises(Closed, match=complaint):
        wire.shake(*handshake)
    eventually(lambda: complaint in meta.log)
    assert meta.log.count("warning") == 1


def test_a_new_reason_is_logged_after_many_refusals_for_another(meta):
    for secret, complaint in [(None, "has a secret")] * 40 + [("another, as long", "differ")]:
        with RawWire.dial(meta.address) as wire, pytest.raises(Closed, match=complaint):
            wire.shake(DIRECTORY, secret)
    eventually(lambda: "the secrets differ" in meta.log)
    assert meta.log.count("warning") == 2


def test_ever_new_reasons_cannot_flood_the_log(meta):
    for version in range(2, 102):
        with RawWire.dial(meta.address) as wire, pytest.raises(Closed, match="version"):
            wire.shake(DIRECTORY, SECRET, version)
    meta.stop()
    assert meta.log.count("warning") == 32 + 2, "the rest are one line, and then a count"


def test_a_newer_sidecar_that_still_speaks_this_version_is_served(meta):
    with RawWire.dial(meta.address).shake(DIRECTORY, SECRET, 1, 5, features=0xFF07) as wire:
        assert wire.proved
        assert keys_covered(wire, NAMESPACE, KEYS) == 0


def test_the_client_says_what_is_wrong_with_its_secret(meta, folder):
    (folder / "wrong").write_text("another secret, as long")
    for file, complaint in [(folder / "wrong", "secrets differ"), (None, "only the other side")]:
        with pytest.raises(DirectoryError, match=complaint):
            Directory(meta.url, file)


def test_nothing_is_served_before_the_handshake(meta, owner):
    for opening in (
        frame(BEGIN_EPOCH, epoch_body("a:1")),
        b"GET / HTTP/1.1\r\n\r\n",
        frame(raw_wire.HELLO, length=2**32 - 1),
    ):
        with RawWire.dial(meta.address) as wire:
            wire.send_bytes(opening)
            assert "does not speak kvring's cluster protocol" in wire.await_close()


BAD_FRAMES = [
    (frame(99), "unknown type 99"),
    (frame(raw_wire.HELLO), "unknown type 2"),
    (frame(PLAN, length=2**31), "2147483648 bytes"),
    (frame(HEARTBEAT, b"x"), "too long"),
    (frame(BEGIN_EPOCH, epoch_body("b:1")[:-1]), "too short"),
    (frame(BEGIN_EPOCH, epoch_body("b" * 300 + ":1")), "too short"),
    (frame(BEGIN_EPOCH, epoch_body("b\n:1")), "HOST:PORT"),
    (frame(BEGIN_EPOCH, epoch_body("b:1", -1)), "lifetime"),
    (frame(PUBLISH, publish_body(NAMESPACE, KEYS, 4)), "malformed"),
    (frame(PUBLISH, publish_body(NAMESPACE, KEYS, SSD)[:-1]), "malformed"),
    (frame(PUBLISH, publish_body(NAMESPACE, KEYS * 41, SSD)), "more than 4096"),
    (frame(PUBLISH, section_header(NAMESPACE, 2**32 - 1)), "malformed"),
    (frame(PUBLISH, section_header(NAMESPACE, 0) + bytes(17)), "malformed"),
    (frame(PLAN, question_body(NAMESPACE, KEYS * 41)), "4100 keys"),
    (frame(PLAN, question_body(NAMESPACE, KEYS)[:-1]), "too short"),
    (frame(PLAN, section_header(NAMESPACE, 0) + struct.pack("<BBH", 3, 0, 33)), "33 excluded"),
    (frame(PLAN, section_header(NAMESPACE, 0) + struct.pack("<BBH", 3, 5, 0)), "unknown flag 0x4"),
    (frame(LIST_HOSTS), "too short"),
    (frame(LIST_REPORTS, bytes(21)), "too long"),
    (frame(CHECK_IN, check_in_body("")), "a check-in"),
    (frame(CHECK_IN, check_in_body("b" * 272)), "a check-in"),
    (frame(CHECK_IN, check_in_body("b", address="b")), "a check-in"),
    (frame(CHECK_IN, check_in_body("b", problem="b" * 240)), "a check-in"),
    (frame(CHECK_IN, check_in_body("b", flags=17)), "unknown flag 0x10"),
    (frame(CHECK_IN, check_in_body("b", erasures=bytes(103))), "too long"),
    (frame(CHECK_IN, check_in_body("b", erasures=bytes(104 * 129))), "too long"),
]


def test_a_bad_frame_closes_its_own_connection_with_the_reason(meta, owner):
    for data, complaint in BAD_FRAMES:
        with meta.dial(ERASURES) as wire:
            wire.ask(BEGIN_EPOCH, epoch_body("b:1"))
            wire.send_bytes(data)
            assert complaint in wire.await_close()
    for kind in (HEARTBEAT, PUBLISH):
        with meta.dial() as without_epoch, pytest.raises(Closed, match="epoch"):
            without_epoch.ask(kind)
    with meta.dial() as without_feature, pytest.raises(Closed, match="unknown type 22"):
        without_feature.ask(CHECK_IN, check_in_body("b"))


def test_damaged_and_cut_frames_harm_no_other_connection(meta, owner):
    rng = random.Random(1)
    good = [
        frame(BEGIN_EPOCH, epoch_body("other:2")),
        frame(PUBLISH, publish_body(NAMESPACE, KEYS[:3], SSD) * 2),
        frame(PLAN, question_body(NAMESPACE, KEYS[:3])),
    ]
    for _ in range(200):
        data = bytearray(rng.choice(good))
        for _ in range(rng.randint(0, 4)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
        with meta.dial() as wire:
            wire.ask(BEGIN_EPOCH, epoch_body("b:1"))
            wire.send_bytes(data[: rng.choice([None, rng.randrange(len(data))])])
            with contextlib.suppress(OSError):
                wire.socket.shutdown(socket.SHUT_WR)
            wire.await_close()
        assert keys_covered(owner, NAMESPACE, KEYS, RAM) == len(KEYS)


def test_owners_and_askers_at_once_each_see_their_own_updates(meta):
    def work(number):
        keys = [os.urandom(16) for _ in range(2000)]
        with meta.dial() as wire:
            for _ in range(10):
                wire.ask(BEGIN_EPOCH, epoch_body(f"host{number}:1"))
                assert keys_covered(wire, NAMESPACE, keys) == 0
                wire.ask(PUBLISH, publish_body(NAMESPACE, keys, RAM))
                assert keys_covered(wire, NAMESPACE, keys) == len(keys)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_a_host_with_two_million_keys_expires_while_others_are_answered(meta, owner):
    def fill(lifetime):
        name = f"large-{lifetime}:1"  # the log would fold a second expiry of one name
        with meta.dial() as wire:
            wire.ask(BEGIN_EPOCH, epoch_body(name, lifetime))
            for _ in range(2_000_000 // 4000):
                updates = bytearray(os.urandom(17 * 4000))
                updates[16::17] = bytes([SSD]) * 4000
                wire.ask(PUBLISH, section_header(NAMESPACE, 4000) + updates)
                wire.ask(HEARTBEAT)
            keys = [updates[at : at + 16] for at in range(0, len(updates), 17)]
            assert keys_covered(wire, NAMESPACE, keys) == 4000
            return keys, f"the epoch of {name} expired"

    keys, expired = with_a_short_time(fill, 0.3)
    eventually(lambda: expired in meta.log)

    def swept():
        assert keys_covered(owner, NAMESPACE, keys, SSD) == 0
        assert keys_covered(owner, NAMESPACE, KEYS) == len(KEYS)
        return re.search(r"100 entries are left in (\d+)MiB", meta.log.partition(expired)[2])

    assert int(eventually(swept, "the sweep ends", timeout=60)[1]) <= 8


def against_a_false_server(serve, use):
    with RawListener() as listener, ThreadPoolExecutor(1) as pool:

        def accept():
            with listener.accept() as wire:
                serve(wire)

        served = pool.submit(accept)
        try:
            return use(f"kvring://{listener.address}")
        finally:
            served.result()


def plan_from(answer):
    def serve(wire):
        wire.shake(DIRECTORY).expect(PLAN)
        wire.send(PLAN, answer)

    def use(url):
        with Directory(url) as directory:
            return directory.plan(NAMESPACE, KEYS[:4], tiers=RAM, excluded=["me:1"])

    return against_a_false_server(serve, use)


BAD_PLANS = {
    "more keys than asked": plan_body(5, ["a:1"], [(0, 5, 0, RAM)]),
    "a leg beyond the end": plan_body(4, ["a:1"], [(0, 65535, 0, RAM)]),
    "legs that overlap": plan_body(4, ["a:1"], [(0, 3, 0, RAM), (2, 2, 0, RAM)]),
    "an empty leg": plan_body(4, ["a:1"], [(0, 0, 0, RAM), (0, 4, 0, RAM)]),
    "a key without a source": plan_body(4, ["a:1"], [(1, 3, 0, RAM)]),
    "an unknown owner": plan_body(4, ["a:1"], [(0, 4, 1, RAM)]),
    "a tier not asked for": plan_body(4, ["a:1"], [(0, 4, 0, SSD)]),
    "two tiers": plan_body(4, ["a:1"], [(0, 4, 0, RAM | SSD)]),
    "an excluded owner": plan_body(4, ["me:1"], [(0, 4, 0, RAM)]),
    "no address": plan_body(4, ["a"], [(0, 4, 0, RAM)]),
    "a long address": plan_body(4, ["a" * 400 + ":1"], [(0, 4, 0, RAM)]),
    "no terminator": plan_body(0, ["a:1"], [])[:-1],
    "nine owners": plan_body(0, ["a:1"] * 9, []),
    "too many legs": struct.pack("<III", 4, 0, 4097),
    "bytes left over": plan_body(0, [], []) + b"x",
    "nothing": b"",
}


def test_the_client_takes_a_plan_only_if_it_fits_the_question():
    assert plan_from(plan_body(4, ["a:1"], [(0, 4, 0, RAM)])) == (4, [(0, 4, "a:1", RAM)])
    for answer in BAD_PLANS.values():
        with pytest.raises(DirectoryError, match="it sent a plan"):
            plan_from(answer)


def test_the_client_refuses_a_newer_server_and_one_without_the_secret(folder):
    (folder / "secret").write_text(SECRET)
    for handshake, complaint in [
        ((DIRECTORY, SECRET, 2), "version 2 of the cluster protocol"),
        ((DIRECTORY, "another secret, as long"), "the secrets differ"),
    ]:

        def serve(wire, handshake=handshake):
            with contextlib.suppress(Closed):
                wire.shake(*handshake)

        with pytest.raises(DirectoryError, match=complaint):
            against_a_false_server(serve, lambda url: Directory(url, folder / "secret"))


def test_kvring_meta_is_not_mistaken_for_redis(meta):
    with pytest.raises(DirectoryError, match="is not Valkey or Redis"):
        Directory(f"redis://{meta.address}")


def test_the_benchmark_runs_and_counts_its_entries():
    result = run("kvring-bench", "meta", "--blocks", 8000, "--rounds", 1, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)["kvring-meta"]
    assert report["entries"] == 8192
    assert report["1,024 keys"]["plan / round trip"] > 0
