"""Erasing on every host of a cluster, through each kind of directory."""

import contextlib
import json
import os
import shutil
import signal
import struct

import pytest

from harness import redis_servers, release
from harness.cluster import DIRECTORIES, PIECE, Cluster, Host
from harness.directory import GONE, REFILLING, Directory
from harness.engine import chain
from harness.ports import free_port
from harness.sidecar import BUILD, eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

SHARED, ALICE, BOB = chain("shared", 4), chain("alice", 6), chain("bob", 6)
BEHIND = "has not caught up"
WARNING = "may have been erased while this host was down"


def on(*kinds):
    return pytest.mark.parametrize("cluster", kinds, indirect=True)


on_both, on_all = on("kvring", "redis"), on(*DIRECTORIES)


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """A new directory takes two seconds to vouch for its list, so the tests share them."""
    started = {}
    with contextlib.ExitStack() as stack:

        def get(kind):
            if kind not in started:
                started[kind] = stack.enter_context(DIRECTORIES[kind](tmp_path_factory.mktemp("d")))
            return started[kind]

        if shutil.which(redis_servers.PROGRAM):
            get("redis")  # so that it ages meanwhile
        yield get


def connect(directory):
    return Directory(directory.url, getattr(directory, "secret_file", None))


class UsedCluster(Cluster):
    """A start waits only briefly for the list, whose erasures would hit what is saved first."""

    followers = 0

    def host(self, *flags, **options):
        host = super().host(*flags, **options)
        if host.sidecar.build == BUILD:
            self.followers += 1
            with connect(self.directory) as connection:
                count = connection.end_of_list().count
                eventually(lambda: len(connection.reports().hosts) >= self.followers)
            eventually(lambda: host["cluster"]["listed_erasures"] >= count)
            eventually(lambda: all(row["confirmed"] for row in host.sidecar.ask("erasures")))
        return host


@pytest.fixture
def cluster(request, directories, folder, sidecars, engines):
    """Its directory has earlier tests' erasures, and has forgotten their hosts."""
    directory = directories(getattr(request, "param", "kvring"))
    with connect(directory) as connection:
        for name in connection.reports().hosts:
            connection.check_in(name, flags=GONE)
    return UsedCluster(folder, sidecars, engines, directory)


def erase(host, *words, command="erase"):
    """The answer, whether or not all have confirmed, with each host's state."""
    done = run("ipcctl", command, *words, "--json", "--socket", host.sidecar.socket)
    answer = json.loads(done.stdout)
    assert answer["confirmed"] == (done.returncode == 0), done.stderr
    assert answer["confirmed"] or f"ipcctl erasures {answer['erasure']}" in done.stderr
    return answer | {"states": {row["host"]: row["state"] for row in answer.get("hosts", ())}}


def ask_again(host, answer, *words):
    return erase(host, answer["erasure"][:8], *words, command="erasures")


def refusal(host, *arguments):
    done = run("ipcctl", *arguments, "--socket", host.sidecar.socket)
    assert done.returncode != 0
    return done.stderr


def address(host):
    return host["cluster"]["address"]


def save_all(host):
    eventually(lambda: all(row["confirmed"] for row in host.sidecar.ask("erasures")))
    for keys, tag in ((SHARED, None), (ALICE, "alice"), (BOB, "bob")):
        assert host.engine.save(keys, erase_tag=tag) == len(keys)
    host.sidecar.ask("flush")


def hits(host):
    return [sum(host.fetch(keys)) for keys in (SHARED, ALICE, BOB)]


def of_a_tag(kind=3):
    """An erasure as a host sends it."""
    return os.urandom(16) + struct.pack("<qqII8s56x", 1, 0, 0, kind, os.urandom(8))


def lasting_host(cluster, shm, *flags):
    """Has each chain on its SSD, and in its pool file too."""
    host = cluster.host("--pool-file", shm / "pool", *flags, ssd="3MiB", port=free_port())
    save_all(host)
    return host


def reattached(cluster, host):
    host.engine.cache.close()
    return Host(host.sidecar.await_recovery(), cluster.engines(host.sidecar, piece=PIECE))


@on_all
def test_a_tag_a_tenant_and_a_namespace_go_from_every_host(cluster):
    owner, copier, fetcher = cluster.host(), cluster.host(), cluster.host(port=None)
    other_model = Host(copier.sidecar, cluster.engines(copier.sidecar, factors={"model": "other"}))
    hosts = (owner, copier, fetcher)
    namespace = owner.sidecar.ask("clients")[0]["namespace"]
    for asked, words, left, others_left in [
        (owner, ("tag", "alice"), [4, 0, 6], [4, 0, 6]),
        (fetcher, ("namespace", namespace), [0, 0, 0], [4, 6, 6]),
        (copier, ("tenant", "default"), [0, 0, 0], [0, 0, 0]),
    ]:
        save_all(owner), save_all(other_model)
        # After a slow ask, a peer's block can seem older than the last erasure.
        eventually(lambda: [hits(host) for host in hosts] == [[4, 6, 6]] * 3)
        answer = erase(asked, *words)
        assert (answer["scope"], list(answer["states"].values())) == ("cluster", ["confirmed"] * 3)
        assert {address(owner), address(copier)} < answer["states"].keys()
        assert ([hits(host) for host in hosts], hits(other_model)) == ([left] * 3, others_left)
        for host in hosts:
            latest = host.sidecar.ask("erasures")[-1]
            assert (latest["erasure"], latest["made"]) == (answer["erasure"], answer["made"])


@on_both
def test_a_local_erasure_stays_on_its_host(cluster):
    here, there = cluster.host(), cluster.host()
    save_all(here), save_all(there)
    local = erase(here, "tag", "alice", "--local")
    assert (local["confirmed"], local["scope"], local["states"]) == (True, "host", {})
    assert erase(here, "tag", "bob")["confirmed"]
    assert (hits(here), hits(there)) == ([4, 0, 0], [4, 6, 0])
    assert "knows no erasure" in refusal(there, "erasures", local["erasure"])
    assert "is not an erasure" in refusal(there, "erasures", "alice")


@on_both
def test_a_frozen_host_is_pending_and_then_down_and_confirms_when_it_thaws(cluster):
    asked, slow, lost = cluster.host(), cluster.host(), cluster.host("--epoch-timeout", "300ms")
    names = [address(host) for host in (asked, slow, lost)]
    save_all(slow), save_all(lost)
    with slow.sidecar.frozen(), lost.sidecar.frozen():
        answer = erase(asked, "tag", "alice", "--wait", "10ms")
        expected = dict(zip(names, ("confirmed", "pending", "down"), strict=True))
        eventually(lambda: ask_again(asked, answer, "--wait", "50ms")["states"] == expected)
        words = ("erasures", answer["erasure"], "--wait", "50ms", "--socket", asked.sidecar.socket)
        shown = run("ipcctl", *words)
        table = [line.split()[:2] for line in shown.stdout.splitlines()]
        assert shown.returncode != 0
        assert all([name, state] in table for name, state in expected.items())
        assert "is running" in refusal(asked, "forget", names[1])
    eventually(lambda: ask_again(asked, answer)["confirmed"])
    assert hits(slow) == hits(lost) == [4, 0, 6]


@on_both
def test_a_host_that_cannot_confirm_says_why(cluster, folder):
    (folder / "state").mkdir()
    asked, broken = cluster.host(), cluster.host("--erasure-log", folder / "state/erasures")
    save_all(broken)
    (folder / "state").rename(folder / "away")
    answer = erase(asked, "tag", "alice")
    (row,) = [row for row in answer["hosts"] if row["state"] != "confirmed"]
    assert (row["host"], row["state"]) == (address(broken), "failed")
    assert "cannot write --erasure-log" in row["reason"]
    assert hits(broken) == [4, 0, 6]
    (folder / "away").rename(folder / "state")
    broken.sidecar.ctl("erase", "tag", "nobody", "--local")  # sooner than its own next try
    eventually(lambda: ask_again(asked, answer)["confirmed"])


def test_a_host_goes_on_erasing_beyond_an_erasure_that_it_cannot_read(
    folder, mounts, sidecars, engines
):
    cluster = Cluster(folder, sidecars, engines, "kvring")
    mounts.enter_context(cluster.directory)
    asked, other = cluster.host(), cluster.host()
    save_all(other)
    with connect(cluster.directory) as connection:
        connection.check_in("later release", erasures=[of_a_tag(kind=9)], flags=GONE)
    answer = erase(asked, "tag", "alice", "--wait", "10ms")
    eventually(lambda: "cannot read" in str(ask_again(asked, answer, "--wait", "10ms")["hosts"]))
    eventually(lambda: other["blocks"] == 10)


@on_both
def test_a_host_that_was_down_erases_before_it_serves(cluster, shm):
    asked, away = cluster.host(), lasting_host(cluster, shm, "--erasure-wait", "1m")
    name = address(away)
    away.sidecar.kill()
    answer = erase(asked, "tag", "alice", "--wait", "10ms")
    eventually(lambda: ask_again(asked, answer, "--wait", "10ms")["states"].get(name) == "pending")
    away.sidecar.start()
    assert away.sidecar.ask("erasures")[-1]["erasure"] == answer["erasure"]
    away = reattached(cluster, away)
    assert [away.fetch(keys) for keys in (ALICE, BOB)] == [Sources(), Sources(ram=6)]
    away.evict()
    assert [away.fetch(keys) for keys in (ALICE, BOB)] == [Sources(), Sources(ssd=6)]
    assert ask_again(asked, answer)["states"][name] == "confirmed"
    assert WARNING not in away.sidecar.log


@on_both
def test_a_stopped_host_is_named_until_it_is_forgotten_unless_it_keeps_nothing(cluster, shm):
    asked, plain, lasting = cluster.host(), cluster.host(), lasting_host(cluster, shm)
    name = address(lasting)
    earlier = erase(asked, "tag", "bob")
    plain.sidecar.stop(), lasting.sidecar.stop()
    answer = erase(asked, "tag", "alice")
    assert answer["states"] == {address(asked): "confirmed", name: "down"}
    assert ask_again(asked, earlier)["states"][name] == "confirmed"
    assert "knows no host" in refusal(asked, "forget", "nowhere:1")
    asked.sidecar.ctl("forget", name)
    assert ask_again(asked, answer)["confirmed"]


@on("redis cluster")
def test_erasures_outlast_a_fail_over_and_the_loss_of_every_shard(cluster):
    asked, other = cluster.host(), cluster.host()
    save_all(other)
    before = erase(asked, "tag", "alice")
    cluster.directory.await_replica()
    cluster.directory.fail_over()
    for master in cluster.directory.masters:
        master("FLUSHALL")
    newcomer = cluster.host()
    after = erase(asked, "tag", "bob")
    eventually(lambda: ask_again(asked, after)["confirmed"])
    assert list(ask_again(newcomer, before)["states"].values()) == ["confirmed"] * 3
    assert hits(other) == [4, 0, 0]


def test_a_start_without_its_directory_serves_and_says_that_it_is_behind(cluster, shm):
    host = lasting_host(cluster, shm)
    sidecar = host.sidecar
    with cluster.directory.frozen():
        fresh = cluster.sidecar("--erasure-wait", "10m")
        assert (fresh["cluster"]["caught_up"], WARNING in fresh.log) == (True, False)

        sidecar.kill()
        sidecar.env["KVRING_ERASURE_WAIT"] = "10m"
        sidecar.launch()
        eventually(lambda: sidecar.threads("follower"))
        assert not sidecar.answers()
        sidecar.process.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping" in sidecar.log)
    assert (sidecar.process.wait(30), sidecar.log.count(" serves ")) == (0, 1)

    sidecar.env["KVRING_ERASURE_WAIT"] = "50ms"
    with cluster.directory.frozen():
        sidecar.start()
        eventually(lambda: WARNING in sidecar.log)
        assert BEHIND in str(sidecar["problems"])
        assert reattached(cluster, host).fetch(ALICE) == Sources(ram=6)
    eventually(lambda: sidecar["healthy"] and sidecar["cluster"]["caught_up"])


@on_both
def test_a_host_of_the_first_release_is_named_as_too_old(cluster):
    old, new = cluster.host(build=release.built()), cluster.host()
    answer = erase(new, "tag", "alice")
    assert answer["states"] == {address(new): "confirmed", address(old): "too_old"}
    new.save(SHARED)
    assert old.fetch(SHARED) == Sources(peer_ram=4)
    old.sidecar.stop()  # or its epoch would live on into the next test


def test_an_erasure_spreads_once_a_directory_of_the_first_release_is_upgraded(
    folder, mounts, sidecars, engines
):
    cluster = Cluster(folder, sidecars, engines, "kvring")
    present, cluster.directory.build = cluster.directory.build, release.built()
    mounts.enter_context(cluster.directory)
    asked, other = cluster.host(), cluster.host()
    save_all(asked), save_all(other)
    answer = erase(asked, "tag", "alice")
    assert "has not taken it" in answer["problem"]
    assert "kvring-meta of release 0.1" in answer["problem"]
    assert (hits(asked), hits(other)) == ([4, 0, 6], [4, 6, 6])
    eventually(lambda: "carries no erasures" in str(asked["problems"]))
    assert (other["healthy"], "unknown type" in cluster.directory.log) == (True, False)
    cluster.directory.build = present
    cluster.directory.restart()
    eventually(lambda: other["blocks"] == 10 and asked["healthy"])


@on_both
def test_a_restarted_directory_holds_a_start_back_until_it_is_refilled(cluster, shm):
    """It loses a thousand erasures, and misses one. Their only holder is late to refill it."""
    asked, away = cluster.host(), lasting_host(cluster, shm, "--erasure-wait", "1m")
    away.sidecar.stop()
    before = erase(asked, "tag", "alice")
    with connect(cluster.directory) as connection:
        for _ in range(10):
            connection.check_in("gone", erasures=[of_a_tag() for _ in range(100)], flags=GONE)
    eventually(lambda: asked["cluster"]["listed_erasures"] > 1000)
    cluster.directory.kill()
    after = erase(asked, "tag", "bob", "--wait", "10ms")
    assert "has not taken it" in after["problem"]
    assert "cannot say who has confirmed" in ask_again(asked, before, "--wait", "10ms")["problem"]
    with asked.sidecar.frozen():
        cluster.directory.start()
        away.sidecar.launch()
        with connect(cluster.directory) as connection:
            roll = eventually(lambda: (roll := connection.reports()).hosts and roll)
            served = away.sidecar.answers()
            if connection.reports().quiet_ms > 1000:
                pytest.skip("this machine is so busy that the holder would count as down")
            assert not served, roll
            connection.check_in("gone", flags=REFILLING | GONE)  # the holder gets the whole 2 s
    away.sidecar.await_start()
    assert away.sidecar.ask("erasures")[-1]["erasure"] == after["erasure"]
    assert away["cluster"]["listed_erasures"] == asked["cluster"]["listed_erasures"] >= 1002
    assert hits(reattached(cluster, away)) == [4, 0, 0]
    for answer in (before, after):
        assert list(ask_again(asked, answer)["states"].values()) == ["confirmed"] * 2
