"""Lookups whose way to the directory is slow, forgetful or dead."""

import contextlib
import time

import pytest

from harness import release
from harness.cluster import PIECE
from harness.engine import chain
from harness.patience import with_a_short_time
from harness.proxy import Middlebox
from harness.reaching import miss_causes, start_host
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)
BOTH_DIRECTORIES = pytest.mark.parametrize("cluster", ["kvring", "redis"], indirect=True)


@pytest.fixture
def proxy(cluster):
    with contextlib.closing(Middlebox(cluster.directory.address)) as made:
        yield made


def behind(proxy, cluster, *flags):
    return start_host(cluster, *flags, via=f"127.0.0.1:{proxy.port}").await_directory()


def slow_engine(proxy, cluster, host):
    """Every question about its namespace is held back, on whichever connection it comes."""
    engine = cluster.engines(host.sidecar, piece=PIECE, factors={"model": "slow"}, instance="slow")
    name = host.sidecar.ctl("why", "slow")[0]["namespace"][:12]
    proxy.markers = [bytes.fromhex(name), name.encode()]
    return engine


def hit_count(lookup):
    with lookup.wait() as hit:
        return hit.count


def check_that_a_slow_answer_holds_up_no_other(cluster, proxy):
    a, b = cluster.host(), behind(proxy, cluster, "--encryption", "off")
    prompts = [chain(number, 2) for number in range(40)]
    for keys in prompts:
        a.save(keys)
    cluster.engines(a.sidecar, piece=PIECE, factors={"model": "slow"}).save(KEYS)
    a.sidecar.ask("flush")
    slow = slow_engine(proxy, cluster, b).cache.lookup(KEYS, timeout=60)
    others = [b.engine.cache.lookup(keys, timeout=60) for keys in prompts]
    assert [hit_count(lookup) for lookup in others] == [2] * 40
    eventually(lambda: proxy.held)
    proxy.release()
    assert (hit_count(slow), b["cluster"]["failed_inquiries"]) == (12, 0)


@BOTH_DIRECTORIES
def test_one_slow_answer_holds_up_no_other(cluster, proxy):
    check_that_a_slow_answer_holds_up_no_other(cluster, proxy)


def test_nor_does_it_with_a_directory_of_the_last_release(cluster, proxy):
    cluster.directory.build = release.built()
    cluster.directory.restart()
    check_that_a_slow_answer_holds_up_no_other(cluster, proxy)


@BOTH_DIRECTORIES
def test_an_answer_that_never_comes_fails_only_its_own_lookup(cluster, proxy):
    cluster.host().save(KEYS)

    def ask(timeout):
        b = behind(proxy, cluster, "--encryption", "off", "--meta-timeout", f"{timeout}ms")
        assert slow_engine(proxy, cluster, b).fetch(KEYS, timeout=60) == 0
        assert b.fetch(KEYS) == Sources(peer_ram=12)
        assert (b["cluster"]["failed_inquiries"], b["problems"]) == (1, [])
        assert "is down" not in b.sidecar.log

    with_a_short_time(ask, 600)


@BOTH_DIRECTORIES
def test_lookups_hit_after_a_proxy_has_forgotten_every_connection(cluster, proxy):
    # It starts first, since a connection that is forgotten in its handshake takes all of the 2 s.
    b, a = behind(proxy, cluster, "--meta-timeout", "2s"), cluster.host()
    a.save(KEYS)
    eventually(lambda: len(proxy.flows) >= 4)
    proxy.forget_all()
    assert b.fetch(KEYS) == Sources(peer_ram=12)
    assert miss_causes(b) == {}
    b.sidecar.kill()  # it would wait for the forgotten connections to time out


def test_questions_that_fill_every_forgotten_connection_hit_too(cluster, proxy):
    a, b = cluster.host(), behind(proxy, cluster)
    prompts = [chain(number, 2) for number in range(10)]
    for keys in prompts:
        a.save(keys)
    proxy.forget_all()
    lookups = [b.engine.cache.lookup(keys, timeout=10) for keys in prompts]
    assert [hit_count(lookup) for lookup in lookups] == [2] * 10
    b.sidecar.kill()


@pytest.mark.parametrize("cluster", ["redis"], indirect=True)
def test_no_connection_is_ever_idle_for_long(cluster, proxy):
    behind(proxy, cluster, "--listen", "127.0.0.1:0", "--epoch-timeout", "10m")
    eventually(lambda: len(proxy.flows) >= 6)
    since = time.monotonic() + 0.3
    eventually(lambda: sum(flow.active_at > since for flow in proxy.flows) >= 6)


def test_a_miss_that_the_directory_caused_is_not_counted_as_never_saved(cluster):
    cluster.host().save(KEYS)

    def start(timeout):
        b = start_host(cluster, "--meta-timeout", f"{timeout}ms").await_directory()
        assert (b.fetch(chain("new", 5)), miss_causes(b)) == (Sources(), {"never_saved": 5})
        return b

    b = with_a_short_time(start, 500)
    assert b["cluster"]["directory_encryption"] == "secret"
    with cluster.directory.frozen():
        assert b.fetch(KEYS) == Sources()  # the question times out
        eventually(lambda: not b["cluster"]["asks_directory"])
        assert b.fetch(KEYS) == Sources()  # nobody is asked
    assert miss_causes(b) == {"never_saved": 5, "directory": 24}
    assert (
        "the directory did not answer" in run("ipcctl", "why", "--socket", b.sidecar.socket).stdout
    )
    b.await_hit(KEYS)


def test_nor_is_it_counted_as_a_late_read_if_the_lookup_gives_up_first(cluster):
    b = start_host(cluster).await_directory()
    with cluster.directory.frozen():
        assert b.fetch(KEYS, timeout=1) == Sources()
    assert eventually(lambda: miss_causes(b)) == {"directory": 12}
