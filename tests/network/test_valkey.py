"""Real sidecars around a Valkey or Redis that fails over, in each way that it can."""

import contextlib
import json

import pytest

from harness.certificates import Authority
from harness.cluster import Cluster
from harness.directory import Directory, DirectoryError
from harness.engine import chain
from harness.redis_servers import (
    MASTER_NAME,
    PATIENT_MS,
    Redis,
    RedisCluster,
    RedisError,
    RedisPair,
    RedisWithSentinels,
    url_of,
)
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

EARLY, LATE, ALICE = chain("early", 32), chain("late", 32), chain("alice", 6)
# A frozen server must be given up on within the test.
TIMEOUTS = ("--epoch-timeout", "2s", "--meta-timeout", "1s")
# No server with TLS is frozen, and on a loaded machine its handshakes take more than a second.
TLS_TIMEOUTS = ("--epoch-timeout", "4s", "--meta-timeout", "4s")


def parts_in(server):
    return set(server("KEYS", "kvring1:blocks:*"))


def has_erasures(server):
    """A cluster's replica would redirect a command that names the list."""
    return bool(server("KEYS", "kvring1:{erasures}:list"))


class Site:
    """An owner, a host that only fetches, and a straggler that misses an erasure."""

    def __init__(self, cluster):
        self.servers = cluster.directory
        flags = (
            TLS_TIMEOUTS + self.servers.tls.flags("--meta-tls") if self.servers.tls else TIMEOUTS
        )
        self.owner, self.straggler = cluster.host(*flags), cluster.host(*flags)
        self.reader = cluster.host(*flags, port=None)
        self.owner.save(EARLY)
        assert self.straggler.engine.save(ALICE, erase_tag="alice") == len(ALICE)
        self.straggler.sidecar.ask("flush")

    def ask(self, *words):
        flags = ("--json", "--socket", self.owner.sidecar.socket, "--wait", "300ms")
        answer = json.loads(run("ipcctl", *words, *flags).stdout)
        return answer | {"states": {row["host"]: row["state"] for row in answer["hosts"]}}

    def await_answer(self, erasure, is_wanted):
        def wanted():
            answer = self.ask("erasures", erasure["erasure"])
            return is_wanted(answer) and answer

        return eventually(wanted, "the hosts are listed", timeout=60)

    @contextlib.contextmanager
    def failing_over(self, loses_writes=True):
        """Around a fail-over. With `loses_writes` the replica lacks the last blocks and erasure."""
        master, replica = self.servers.master, self.servers.replica
        straggler = self.straggler["cluster"]["address"]
        eventually(lambda: master("HLEN", "kvring1:{erasures}:hosts") == 3, "all have checked in")
        with self.straggler.sidecar.frozen():
            if loses_writes:
                replica.fall_behind(master)
            earlier = parts_in(master)  # the straggler's among them may be swept, as it is down
            self.owner.save(LATE)
            erasure = self.ask("erase", "tag", "alice")
            eventually(lambda: has_erasures(master), "it is listed")
            parts = eventually(lambda: parts_in(master) - earlier, "the blocks are listed")
            if loses_writes:
                assert (has_erasures(replica), parts <= parts_in(replica)) == (False, False)
            yield
            eventually(lambda: has_erasures(replica), "the erasure is sent again", timeout=60)
            eventually(lambda: parts <= parts_in(replica), "the entries are refilled", timeout=60)
            self.reader.await_hit(LATE)
            self.reader.await_hit(EARLY)
            answer = self.await_answer(erasure, lambda answer: straggler in answer["states"])
            assert not answer["confirmed"]
            assert answer["states"][straggler] in ("pending", "down")
        answer = self.await_answer(erasure, lambda answer: answer["confirmed"])
        assert list(answer["states"].values()) == ["confirmed"] * 3
        assert [sum(host.fetch(ALICE)) for host in (self.straggler, self.reader)] == [0, 0]


@pytest.fixture
def site(folder, shm, mounts, sidecars, engines):
    """`over` is "TLS" or an address. The URL names the first `seeds` hosts, or all."""

    def make(kind, over, seeds=None):
        options = {"tls": Authority(folder / "ca").issue()} if over == "TLS" else {"host": over}
        # Each step of a fail-over syncs a file, and a busy disk would make it time out.
        servers = mounts.enter_context(kind(shm, **options))
        servers.seeds = servers.seeds[:seeds]
        return Site(Cluster(folder, sidecars, engines, servers))

    return make


@pytest.mark.parametrize(("over", "seeds"), [("::1", 2), ("TLS", 1)])
def test_a_master_and_its_replica_swap(site, over, seeds):
    made = site(RedisPair, over, seeds)
    with made.failing_over():
        made.servers.swap()


def test_a_killed_master_is_replaced_and_then_comes_back_as_a_second_master(site):
    made = site(RedisPair, "127.0.0.1")
    first = made.servers.master
    with made.failing_over():
        first.kill()
        made.servers.promote()
    first.start()
    eventually(lambda: first("HLEN", "kvring1:{erasures}:hosts") == 3, "all hosts move")
    eventually(lambda: has_erasures(first), "the erasure moves")
    made.owner.save(keys := chain("last", 8))
    made.reader.await_hit(keys)


def test_a_sentinel_is_told_to_fail_over(site):
    made = site(RedisWithSentinels, "127.0.0.1")
    made.servers.await_sentinels()
    *others, leader = made.servers.sentinels
    # The others undo a promotion that the leader has not announced within four of these periods.
    for other in others:
        other("SENTINEL", "DEBUG", "PUBLISH-PERIOD", PATIENT_MS)
    leader("SENTINEL", "SET", MASTER_NAME, "failover-timeout", PATIENT_MS)

    def is_accepted():
        with contextlib.suppress(RedisError):
            return leader("SENTINEL", "FAILOVER", MASTER_NAME)

    with made.failing_over():
        eventually(is_accepted, "the Sentinel has heard enough from the replica")


@pytest.mark.parametrize(("over", "fate"), [("TLS", "killed"), ("::1", "frozen")])
def test_sentinels_replace_a_master(site, over, fate):
    made = site(RedisWithSentinels, over)
    made.servers.await_sentinels()
    with contextlib.ExitStack() as stack, made.failing_over():
        strike(made.servers.master, fate, stack)
        made.servers.await_take_over()


def strike(server, fate, stack):
    if fate == "killed":
        server.kill()
    else:
        stack.enter_context(server.frozen())


def test_a_cluster_is_told_to_fail_over(site):
    made = site(RedisCluster, "::1")
    made.servers.await_replica()
    with made.failing_over(loses_writes=False):
        made.servers.replica("CLUSTER", "FAILOVER")
        made.servers.await_take_over()


@pytest.mark.parametrize(("over", "fate"), [("TLS", "killed"), ("127.0.0.1", "frozen")])
def test_a_cluster_replaces_the_master_that_was_the_only_seed(site, over, fate):
    made = site(RedisCluster, over, seeds=1)
    made.servers.await_replica()
    if over == "TLS":
        assert_no_plan_waits_for_a_handshake(made.servers)
    with contextlib.ExitStack() as stack, made.failing_over():
        strike(made.servers.master, fate, stack)
        made.servers.await_take_over()
    if fate == "frozen":  # it has thawed, and believes at first that it is still a master
        made.owner.save(keys := chain("last", 8))
        made.reader.await_hit(keys)
    else:
        assert_a_seed_that_is_cut_off_is_passed_over(made.servers)


def assert_no_plan_waits_for_a_handshake(servers):
    """A new connection is logged in to every master."""
    for node in servers.masters:
        node("ACL", "SETUSER", "eager", "on", ">x", "+@all", "~*")
    with Directory(f"rediss://eager:x@{servers.master.address}", tls=servers.tls):
        assert all(b"user=eager" in node("CLIENT", "LIST") for node in servers.masters)


def assert_a_seed_that_is_cut_off_is_passed_over(servers):
    lonely, *others = servers.masters
    for node in others:
        node.kill()
    lonely("CONFIG", "SET", "cluster-node-timeout", 200)
    eventually(lambda: b"cluster_state:fail" in lonely("CLUSTER", "INFO"))
    with pytest.raises(DirectoryError, match="CLUSTERDOWN"):
        Directory(lonely.url, tls=servers.tls)
    with (
        Redis(lonely.folder / "other", tls=servers.tls) as other,
        Directory(url_of([lonely, other]), tls=servers.tls) as connection,
    ):
        assert not connection.check_in("a").state.is_lost
