"""Reaching Valkey or Redis: with TLS, through Sentinels, and through a replica.

Fail-overs that take seconds are in tests/network/test_valkey.py.
"""

import contextlib
import errno
import os
import shutil
import subprocess
from urllib.parse import quote

import pytest

from harness.certificates import Authority
from harness.cluster import Cluster
from harness.directory import Directory, DirectoryError, Location
from harness.engine import chain
from harness.meta import RAM
from harness.redis_servers import (
    MASTER_NAME,
    PASSWORD,
    PROGRAM,
    SENTINEL_PASSWORD,
    Redis,
    RedisPair,
    RedisWithSentinels,
    url_of,
)
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

NAMESPACE = bytes(32)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "ours")


@pytest.fixture(scope="module")
def client(authority):
    return authority.issue("a-sidecar")


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def assert_works(url, **options):
    """With calls that fill many TLS records."""
    keys = [os.urandom(16) for _ in range(1000)]
    with Directory(url, **options) as connection:
        connection.begin("a:1").publish([(NAMESPACE, 0, key, RAM) for key in keys])
        connection.heartbeat()
        assert not connection.check_in("a").state.is_lost
        assert connection.plan(NAMESPACE, keys).key_count == len(keys)


def refusal(url, **options):
    with pytest.raises(DirectoryError) as caught:
        Directory(url, **options)
    assert PASSWORD not in str(caught.value)
    return str(caught.value)


def by_name(url):
    return url.replace("127.0.0.1", "localhost")


# ---- TLS ----


def test_sidecars_share_through_tls_where_encryption_is_required(
    folder, start, authority, client, sidecars, engines
):
    server = start(Redis(folder / "redis", tls=authority.issue()))
    cluster, keys = Cluster(folder, sidecars, engines, server), chain("a", 4)
    flags = (*client.flags("--meta-tls"), "--encryption", "required")
    cluster.host(*flags).save(keys)
    assert sum(cluster.host(*flags, port=None).fetch(keys)) == 4


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (("--encryption", "required"), "--encryption required refuses --meta redis://"),
        (("--meta-tls-ca", "ca.pem"), "--meta-tls-ca would be unused"),
    ],
)
def test_a_sidecar_refuses_a_url_without_tls_when_its_flags_want_it(
    folder, start, flags, complaint
):
    (folder / "secret").write_text("sixteen bytes or more")
    flags += ("--secret-file", folder / "secret", "--meta", start(Redis(folder / "redis")).url)
    done = run("kvringd", "--socket", folder / "socket", "--pool-size", "64MiB", *flags, timeout=30)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_each_mistake_with_tls_is_named(folder, start, authority, client):
    server = start(Redis(folder / "redis", tls=authority.issue("localhost")))
    url = by_name(server.url)
    assert_works(url, tls=client)
    assert "made out neither to that address" in refusal(server.url, tls=client)
    assert "--meta-tls-ca" in refusal(url, tls=client._replace(ca=None))
    assert "--meta-tls-cert" in refusal(url, tls=(None, None, client.ca))
    assert "write rediss" in refusal(url.replace("rediss", "redis"))
    for issued, complaint in [
        (authority.issue("another"), "hostname mismatch"),
        (authority.issue(days=-1), "expired"),
    ]:
        server("CONFIG", "SET", "tls-cert-file", issued.cert, "tls-key-file", issued.key)
        assert complaint in refusal(url, tls=client)
    plain = start(Redis(folder / "plain")).url.replace("redis", "rediss")
    assert "its TLS port" in refusal(plain, tls=client, timeout=0.5)


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost", "another"])
def test_a_master_named_by_address_proves_that_or_a_host_of_the_url(
    folder, start, authority, client, name
):
    master = start(Redis(folder / "master", tls=authority.issue(name)))
    replica = start(Redis(folder / "replica", tls=authority.issue("localhost")))
    replica.follow(master)
    if name == "another":
        assert "made out neither" in refusal(by_name(replica.url), tls=client)
        assert not master("KEYS", "*")
    else:
        assert_works(by_name(replica.url), tls=client)


def test_renewed_certificates_are_used_without_a_restart(folder, start, authority, client):
    server = start(Redis(folder / "redis", tls=authority.issue()))
    stranger = Authority(folder / "theirs").issue()
    location = Location(server.url, tls=stranger)
    assert "certificate is refused" in refusal(location)
    for old, new in zip(stranger, client, strict=True):
        shutil.copy(new, old)
    assert_works(location)


@pytest.mark.parametrize(("host", "warnings"), [("192.0.2.9", 1), ("127.0.0.1", 0)])
def test_a_password_that_leaves_loopback_in_the_clear_is_warned_of(
    folder, sidecars, host, warnings
):
    """The server and the sidecar have a network of their own, with nothing else in it."""
    set_up = "(unset LD_PRELOAD; ip link set lo up && ip address add 192.0.2.9/32 dev lo)"
    alone = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    if not shutil.which(PROGRAM) or subprocess.run([*alone, set_up], check=False).returncode != 0:
        pytest.skip(f"needs {PROGRAM}, and a network namespace")
    serve = f"LD_PRELOAD= setpriv --pdeathsig KILL {PROGRAM}"
    serve += f" --dir {folder} --save '' --requirepass hunter2"
    launcher = [*alone, f'{set_up}; {serve} >/dev/null & exec "$@"', "sh"]
    sidecar = sidecars("--meta", f"redis://:hunter2@{host}", launcher=launcher)
    eventually(lambda: sidecar["cluster"]["asks_directory"])
    sidecar.stop()
    assert sidecar.log.count("password crosses the network") == warnings
    assert "hunter2" not in sidecar.log


# ---- Sentinel ----


@pytest.mark.parametrize("password", ["", PASSWORD], ids=["none", "the servers'"])
def test_sentinels_without_a_password_of_their_own_need_no_option(folder, start, password):
    assert_works(start(RedisWithSentinels(folder, password, host="::1")).url)


def test_sentinels_are_reached_with_tls_and_each_mistake_is_named(folder, start, authority, client):
    servers = start(RedisWithSentinels(folder, tls=authority.issue()))
    base, file = url_of(servers.seeds, "+sentinel"), folder / "password"
    file.write_text(SENTINEL_PASSWORD + "\n")
    option = f"sentinel_password_file={quote(str(file))}"
    assert_works(f"{base}/{MASTER_NAME}/2?{option}", tls=client)
    assert b"db2:" in servers.master("INFO", "keyspace")
    for sentinel in servers.sentinels:
        sentinel("ACL", "SETUSER", "kv", "on", ">other", "+sentinel|get-master-addr-by-name")
    lettuce = url_of(servers.seeds, "-sentinel")
    assert_works(f"{lettuce}?sentinelUsername=kv&sentinelPassword=other#{MASTER_NAME}", tls=client)
    for url, complaint in [
        (f"{base}/{MASTER_NAME}", "wants a password; add ?sentinel_password_file"),
        (f"{base}/{MASTER_NAME}?sentinel_password=x", "check sentinel_password"),
        (f"{base}/other?{option}", "knows no master 'other'"),
        (f"{url_of([servers.master], '+sentinel')}/{MASTER_NAME}", "is not a Sentinel"),
        (f"rediss://kv:other@{servers.seeds[0].address}", "is a Sentinel"),
    ]:
        assert complaint in refusal(url, tls=client)


def test_a_connection_outlives_the_sentinels_and_a_new_one_needs_any_of_them(folder, start):
    servers = start(RedisWithSentinels(folder))
    host = start(Directory(servers.url)).begin("a:1")
    for sentinel in servers.sentinels:
        assert_works(host.location)
        host.begin("a:1").check_in("a")
        sentinel.kill()
    host.check_in("a")
    host.heartbeat()
    assert "Connection refused" in refusal(host.location)


def test_a_sentinel_that_names_a_replica_is_not_believed(folder, start):
    servers = start(RedisWithSentinels(folder))
    servers.swap()
    assert "which is no master" in refusal(servers.url)


def assert_all_leave(watcher, owner, reader):
    """The first is told by another server, and tells the host's other connections."""
    with pytest.raises(DirectoryError, match="has taken the place"):
        eventually(lambda: not watcher.check_in("a"))
    Directory(watcher.location).close()
    for attempt in (owner.heartbeat, lambda: reader.plan(NAMESPACE, [bytes(16)])):
        with pytest.raises(DirectoryError, match="has taken the place"):
            attempt()


def connections(start, url):
    location = Location(url)
    watcher, owner, reader = (start(Directory(location)) for _ in range(3))
    watcher.check_in("a")
    return watcher, owner.begin("a:1"), reader


def test_a_master_that_does_not_know_that_sentinels_replaced_it_is_left(folder, start):
    servers = start(RedisWithSentinels(folder))
    old = connections(start, servers.url)
    other = start(Redis(folder / "other"))
    for sentinel in servers.sentinels:
        sentinel("SENTINEL", "REMOVE", MASTER_NAME)
        sentinel("SENTINEL", "MONITOR", MASTER_NAME, other.host, other.port, 2)
    assert_all_leave(*old)
    assert_works(old[0].location)
    assert other("KEYS", "*")


# ---- A master and its replica ----


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize("seeds", [1, 2])
def test_a_swap_fails_each_kind_of_connection_and_a_new_one_follows_it(folder, start, seeds, host):
    pair = start(RedisPair(folder, host=host))
    url = url_of(pair.nodes[:seeds])
    watcher, owner, reader = connections(start, url)
    pair.swap()
    for attempt in (owner.heartbeat, lambda: watcher.check_in("a")):
        with pytest.raises(DirectoryError, match="has become a replica") as caught:
            attempt()
        assert caught.value.errno == errno.ESTALE
    if (seeds, host) == (1, "::1"):  # it takes seconds
        with pytest.raises(DirectoryError, match="has become a replica"):
            eventually(lambda: not reader.plan(NAMESPACE, [bytes(16)]))
    assert_works(url)
    pair.swap()
    assert_works(url)


def test_of_two_masters_all_connections_go_to_the_earlier_seed(folder, start):
    pair = start(RedisPair(folder))
    old = connections(start, url_of([pair.replica, pair.master]))
    pair.promote()
    assert_all_leave(*old)


def test_a_replica_that_cannot_lead_to_a_master_says_why(folder, start):
    pair = start(RedisPair(folder))
    for node in pair.nodes:
        node("ACL", "SETUSER", "kv", "on", ">x", "+@read", "+@write", "+eval", "~kvring1:*")
    hidden = f"redis://kv:x@{pair.replica.address}"
    assert "allow +info" in refusal(hidden)
    assert_works(f"{hidden},{pair.master.address}")
    pair.master.follow(pair.replica)
    assert "only to other replicas" in refusal(pair.url)
    pair.master.kill()
    assert "its master fails" in refusal(pair.replica.url)
