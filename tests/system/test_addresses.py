"""IPv6, names that move or have both families, and two hosts with one address."""

import contextlib
import http.client
import re
import socket

import pytest

from harness import web
from harness.cluster import DIRECTORIES, PIECE, Host
from harness.engine import chain
from harness.meta import Meta
from harness.names import UNSHARE, Names, black_hole, need_ipv6, need_namespace
from harness.ports import free_port
from harness.proxy import Middlebox
from harness.reaching import port_of, start_host
from harness.sidecar import eventually, run
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS, OTHER_KEYS = chain("a", 12), chain("b", 12)
BOTH_DIRECTORIES = pytest.mark.parametrize("cluster", ["kvring", "redis"], indirect=True)


@pytest.fixture
def names(folder):
    with contextlib.closing(Names(folder / "names")) as made:
        yield made


@pytest.fixture
def proxies(mounts):
    return lambda *where: mounts.enter_context(contextlib.closing(Middlebox(*where)))


def host_of(host):
    return host["cluster"]["address"].rsplit(":", 1)[0]


def assert_shares(owner, cluster):
    owner.save(KEYS)
    assert cluster.host().fetch(KEYS) == Sources(peer_ram=12)


# ---- Both families ----


@pytest.mark.parametrize("wildcard", ["[::]", ""])
def test_a_wildcard_takes_both_families(cluster, wildcard):
    need_ipv6()
    cluster.directory.kill()
    cluster.directory.address = f"{wildcard}:0"
    port = port_of(cluster.directory.start())
    cluster.directory.address = f"127.0.0.1:{port}"
    flags = ("--listen", f"{wildcard}:0", "--http", f"{wildcard}:0")
    a = start_host(cluster, *flags, via=f"[::1]:{port}").await_directory()
    b = start_host(cluster, *flags).await_directory()
    assert (host_of(a), host_of(b)) == ("[::1]", "127.0.0.1")
    a.save(KEYS)
    b.save(OTHER_KEYS)
    assert (a.fetch(OTHER_KEYS), b.fetch(KEYS)) == (Sources(peer_ram=12), Sources(peer_ram=12))
    assert "::ffff:" not in cluster.directory.log + str(b.sidecar.ask("peers"))
    http_port = int(eventually(lambda: re.search(r"http://\[::\]:(\d+)", a.sidecar.log))[1])
    for host in ("::1", "127.0.0.1"):
        with contextlib.closing(http.client.HTTPConnection(host, http_port, timeout=30)) as page:
            page.request("GET", "/healthz")
            assert page.getresponse().status == 200


@pytest.mark.parametrize(
    ("addresses", "directory_host"),
    [(["::1", "127.0.0.1"], "::1"), (["::1", "127.0.0.1"], "127.0.0.1"), (["::1"], "::1")],
)
def test_a_host_on_every_ipv4_address_advertises_one_of_them(
    cluster, names, proxies, addresses, directory_host
):
    need_ipv6()
    names.set(meta=addresses)
    via = f"meta:{proxies(cluster.directory.address, directory_host).port}"
    a = start_host(cluster, "--listen", "0.0.0.0:0", via=via, launcher=names.launcher)
    assert host_of(a.await_directory()) == "127.0.0.1"
    assert_shares(a, cluster)


@BOTH_DIRECTORIES
def test_a_family_that_is_silent_costs_no_deadline(cluster, names):
    """The resolver puts ::1 first, for the directory's name and for the peer's."""
    need_ipv6()
    names.set(meta=["::1", "127.0.0.1"], owner=["::1", "127.0.0.1"])
    port, via = free_port(), f"meta:{port_of(cluster.directory)}"
    with black_hole("::1", port_of(cluster.directory)), black_hole("::1", port):
        cluster.host("--advertise", "owner", port=port).save(KEYS)
        b = start_host(cluster, "--listen", "[::]:0", via=via, launcher=names.launcher)
        assert b.await_directory().fetch(KEYS) == Sources(peer_ram=12)
        assert (host_of(b), b["cluster"]["failed_inquiries"]) == ("127.0.0.1", 0)


def test_addresses_with_a_zone(cluster):
    """In a network namespace, since only a link-local address has a zone."""
    need_ipv6()
    set_up = "unset LD_PRELOAD; ip link set lo up && ip address add fe80::1/64 dev lo nodad"
    script = f'({set_up}) && exec "$@"'
    meta = Meta(cluster.folder / "zoned", secret=cluster.directory.secret)
    meta.launcher, meta.address = [*UNSHARE, "--net", "sh", "-c", script, "sh"], "[fe80::1%lo]:0"
    need_namespace(meta.launcher)
    with meta as cluster.directory:
        inside = ["nsenter", f"--net=/proc/{meta.process.pid}/ns/net"]
        via = f"[fe80::1%25lo]:{port_of(meta)}"
        a = start_host(cluster, "--listen", "[::]:0", via=via, launcher=inside).await_directory()
        b = start_host(cluster, launcher=inside).await_directory()
        a.save(KEYS)
        assert (host_of(a), b.fetch(KEYS)) == ("[fe80::1%lo]", Sources(peer_ram=12))


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--listen", "[fe80::1%nothing]:0"), "with the name of an interface of this host"),
        (("--listen", "[1:2]:0"), "'1:2' is not an IPv6 address"),
        (("--listen", "127.0.0.1:0", "--advertise", "[0:0::0]"), "not an address that a peer"),
    ],
)
def test_a_bad_ipv6_address_is_named(cluster, folder, flags, complaint):
    fixed = ("--socket", folder / "s", "--pool-size", "1MiB", "--meta", cluster.directory.url)
    result = run("kvringd", *fixed, *flags)
    assert result.returncode != 0
    assert complaint in result.stderr


# ---- A name that moves ----


@pytest.mark.parametrize(
    ("cluster", "kind", "old_is_silent"),
    [("kvring", "kvring", False), ("kvring", "kvring", True), ("redis", "redis", False)],
    indirect=["cluster"],
)
def test_every_connection_follows_a_name_that_moves(
    cluster, mounts, names, proxies, kind, old_is_silent
):
    old = proxies(cluster.directory.address, "127.0.0.2")
    names.set(meta=["127.0.0.2"])
    flags = ("--listen", "127.0.0.1:0", "--epoch-timeout", "1s", "--meta-timeout", "1s")
    a = start_host(cluster, *flags, via=f"meta:{old.port}", launcher=names.launcher)
    a.await_directory().save(KEYS)

    cluster.directory = mounts.enter_context(DIRECTORIES[kind](cluster.folder / "new"))
    proxies(cluster.directory.address, "127.0.0.3", old.port)
    b = cluster.host()
    b.save(OTHER_KEYS)
    old.is_silent = old_is_silent
    names.set(meta=["127.0.0.3"])

    b.await_hit(KEYS)  # the publisher follows
    a.await_hit(OTHER_KEYS)  # and so do the queries
    run("ipcctl", "erase", "tag", "t", "--wait", "1ms", "--socket", b.sidecar.socket)
    eventually(lambda: a["cluster"]["listed_erasures"] == 1, "the follower follows")
    eventually(lambda: "meta has moved from 127.0.0.2 to 127.0.0.3" in a.sidecar.log)


def test_a_resolver_that_stops_answering_costs_nothing(cluster, names):
    names.set(meta=["127.0.0.1"])
    flags = ("--listen", "127.0.0.1:0", "--epoch-timeout", "1s")
    via = f"meta:{port_of(cluster.directory)}"
    a = start_host(cluster, *flags, via=via, launcher=names.launcher).await_directory()
    names.set()
    names.await_question()
    cluster.directory.restart()
    a.await_directory(epochs=2).save(KEYS)
    cluster.host().await_hit(KEYS)


def test_a_resolver_that_never_answers_delays_no_lookup_and_no_stop(cluster, names):
    """It takes 150 s to give up, which is longer than any wait here."""
    flags = ("--listen", "127.0.0.1:0", "--epoch-timeout", "300ms")
    a = start_host(cluster, *flags, via="meta:7100", launcher=names.launcher)
    assert a.fetch(KEYS) == Sources()
    eventually(lambda: "the resolver did not answer in time" in "".join(a["problems"]))
    assert len(a.sidecar.threads("resolver")) == 1
    a.engine.cache.close()
    a.sidecar.stop()


# ---- Two hosts, one address ----


def copy_of(cluster, first):
    address = first["cluster"]["address"]
    second = start_host(cluster, "--listen", "127.0.0.1:0", "--advertise", address)
    eventually(
        lambda: second["cluster"]["address_conflict"] and second["cluster"]["asks_directory"]
    )
    return second


@BOTH_DIRECTORIES
def test_the_first_host_keeps_its_address_and_the_conflict_is_named(cluster):
    first = cluster.host(port=free_port())
    first.save(KEYS)
    second = copy_of(cluster, first)
    second.save(OTHER_KEYS)
    third = cluster.host()
    assert (third.fetch(OTHER_KEYS), third.fetch(KEYS)) == (Sources(), Sources(peer_ram=12))
    assert (first["cluster"]["epochs"], first["problems"]) == (1, [])

    address = first["cluster"]["address"]
    conflict = f"another host already advertises {address}: {socket.gethostname()[:32]}"
    assert conflict in run("ipcctl", "status", "--socket", second.sidecar.socket).stdout
    eventually(lambda: conflict in second.sidecar.log)
    assert "is down" not in second.sidecar.log + first.sidecar.log
    first.save(chain("c", 4))
    assert second.fetch(chain("c", 4)) == Sources(peer_ram=4)


@BOTH_DIRECTORIES
def test_the_first_host_gets_its_address_back_after_a_stop(cluster):
    first = cluster.host(port=free_port())
    second = copy_of(cluster, first)
    first.engine.cache.close()
    first.sidecar.stop()
    assert second.await_directory()["problems"] == []
    first = Host(first.sidecar.start(), cluster.engines(first.sidecar, piece=PIECE))
    first.await_directory()
    eventually(lambda: second["cluster"]["address_conflict"])
    assert_shares(first, cluster)
    assert first["cluster"]["epochs"] == 1


@BOTH_DIRECTORIES
@pytest.mark.parametrize("keeps", ["port", "socket"])
def test_a_host_that_was_killed_is_back_at_once(cluster, keeps):
    """Its last epoch would live for ten minutes."""
    port = free_port()
    flags = ("--epoch-timeout", "10m", "--advertise", f"127.0.0.1:{port}")
    a = cluster.host(*flags, port=port if keeps == "port" else 0)
    a.sidecar.kill()
    a = cluster.host(*flags, port=port) if keeps == "port" else Host(a.sidecar.start(), None)
    assert "another host" not in a.await_directory().sidecar.log


def test_kvring_meta_names_the_conflict_and_erasures_tell_the_two_apart(cluster):
    cluster.directory.flags += web.FLAGS
    cluster.directory.restart()
    first = cluster.host(port=free_port())
    second = copy_of(cluster, first)
    eventually(
        lambda: f"two hosts advertise {first['cluster']['address']}" in cluster.directory.log
    )
    assert web.metrics(cluster.directory)["kvring_meta_address_conflicts_total"] >= 1
    second.sidecar.ctl("erase", "tag", "t")
    told = run("ipcctl", "erase", "tag", "u", "--socket", first.sidecar.socket).stdout
    assert second.sidecar.socket in told


def test_a_host_that_inherits_the_address_confirms_no_erasure_for_the_first(cluster):
    first = cluster.host(ssd="3MiB", port=free_port())
    address, second = first["cluster"]["address"], copy_of(cluster, first)
    eventually(lambda: second["cluster"]["address_conflict"])
    second.sidecar.ctl("erase", "tag", "t")
    first.sidecar.stop()
    second.await_directory()
    told = run("ipcctl", "erase", "tag", "u", "--wait", "3s", "--socket", second.sidecar.socket)
    assert told.returncode != 0
    assert any(address in line and "down" in line for line in told.stdout.splitlines())
