"""Each socket is a tenant, who can neither see nor displace another."""

import json
import os
import stat

import pytest

import kvring
from harness.engine import chain
from harness.sidecar import run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 16)  # a block is one page


@pytest.fixture
def sockets(folder):
    return {name: str(folder / name / "socket") for name in ("a", "b", "c")}


@pytest.fixture
def start(sidecars, sockets):
    def start(*flags, a=":128KiB"):
        tenants = f"a={sockets['a']}{a}, b={sockets['b']}:64Ki"
        return sidecars(
            "--pool-size=384KiB", "--tenant", tenants, "--tenant", f"c={sockets['c']}", *flags
        )

    return start


def ctl(socket, *arguments):
    result = run("ipcctl", *arguments, "--json", "--socket", socket)
    assert result.returncode == 0, result.stderr
    return result.stdout


def flood(engine):
    for number in range(12):
        engine.save(chain(number, 16))


def test_equal_names_factors_and_keys_share_nothing_across_tenants(start, sockets, engines, folder):
    sidecar = start("--ssd-dir", folder, "--ssd-size", "4MiB").await_recovery()
    ours = engines(sockets["a"], instance="engine")
    assert ours.save(KEYS) == 16
    for other in (sockets["b"], sockets["c"], sidecar.socket):
        theirs = engines(other, instance="engine")
        assert theirs.fetch(KEYS) == 0
        with ours.cache.lookup(KEYS).wait() as hit:
            with pytest.raises(kvring.Error, match="another instance"):
                theirs.cache.load(hit.token, range(16)).wait()
            kvring.Hit(hit.token, theirs.cache._handle).release()
            assert theirs.fetch(KEYS) == 0
            assert ours.cache.load(hit, range(16)).wait() == 16
        sidecar.ctl("evict")
    assert engines(sockets["a"]).fetch(KEYS) == 16
    assert sidecar["duplicate_blocks"] == 0


def test_tenants_of_one_name_share_across_hosts_and_others_do_not(cluster, folder, engines):
    hosts = [
        cluster.host("--tenant", f"a={folder}/a{number},b={folder}/b{number}") for number in (0, 1)
    ]
    engines(f"{folder}/a0").save(KEYS)
    hosts[0].sidecar.ctl("flush")
    assert engines(f"{folder}/b1").fetch(KEYS) == 0
    assert engines(f"{folder}/a1").fetch(KEYS) == 16


def test_a_quota_is_kept_from_others_and_cannot_be_passed(start, sockets, engines):
    sidecar = start()
    a, b, c, default = map(engines, [*sockets.values(), sidecar])
    a.save(KEYS)
    for engine in (b, c, default):
        flood(engine)
    assert a.fetch(KEYS) == 16
    assert b.save(chain("long", 40)) == 16
    with default.cache.lookup(chain(11, 16)).wait():
        assert a.save(chain("more", 16)) == 16
    used = {
        row["tenant"]: (row["used_bytes"], row["evicted_blocks"]) for row in sidecar.ctl("tenants")
    }
    assert used == {
        "a": (128 << 10, 0),
        "b": (64 << 10, 192),
        "c": (0, 192),
        "default": (192 << 10, 144),
    }


def test_quotas_hold_across_a_kill_and_may_be_lowered(start, sockets, engines, shm):
    sidecar = start("--pool-file", shm / "pool")
    a, default = engines(sockets["a"]), engines(sidecar)
    a.save(chain("a", 32))
    sidecar.restart()
    a.await_attach(2), default.await_attach(2)
    flood(default)
    assert a.fetch(chain("a", 32)) == 32
    sidecar.kill()
    start("--pool-file", shm / "pool", a=":40KiB")
    a.await_attach(3)
    assert a.fetch(chain("a", 32)) == 10


@pytest.mark.parametrize("policy", ["lru", "reuse"])
def test_the_blocks_of_a_tenant_that_is_gone_go_first(sidecars, sockets, engines, shm, policy):
    flags = ("--pool-size=192KiB", "--pool-file", shm / "pool", "--eviction", policy, "--tenant")
    sidecar = sidecars(*flags, f"a={sockets['a']}:128KiB")
    engines(sidecar).save(KEYS)
    engines(sockets["a"]).save(chain("newer", 32))
    sidecar.kill()
    assert engines(sidecars(*flags, f"b={sockets['b']}:128KiB")).fetch(KEYS) == 16


def test_a_tenant_with_many_namespaces_displaces_only_its_own(sidecars, engines, folder):
    tenants = ",".join(f"t{number}={folder}/t{number}" for number in range(31))
    sidecar = sidecars("--tenant", tenants)
    first = engines(f"{folder}/t0")
    first.save(KEYS)
    first.cache.close()
    for model in range(40):
        engine = engines(f"{folder}/t1", factors={"model": model})
        assert engine.save(KEYS[:1]) == 1
        engine.cache.close()
    assert [row["namespaces"] for row in sidecar.ctl("tenants")[1:3]] == [1, 32]
    assert engines(f"{folder}/t0").fetch(KEYS) == 16


def test_a_tenant_is_shown_nothing_of_another(start, sockets, engines, folder):
    sidecar = start("--ssd-dir", folder, "--ssd-size", "4MiB").await_recovery()
    gone = engines(sockets["a"], instance="secret-0", factors={"model": "secret-old"})
    gone.save(KEYS), gone.cache.close(), sidecar.ctl("evict")
    engines(sockets["a"], instance="secret-1", factors={"model": "secret"}).save(KEYS)
    engines(sockets["b"], instance="mine").fetch(KEYS)
    for command in ("status", "clients", "namespaces", "tenants", "rings", "dump", "why"):
        shown = ctl(sockets["b"], command)
        assert "secret" not in shown
        assert command == "status" or {row.get("tenant", "b") for row in json.loads(shown)} == {"b"}
    assert len(json.loads(ctl(sockets["b"], "namespaces"))) == 1
    status = json.loads(ctl(sockets["b"], "status"))
    assert (status["blocks"], status["clients"], status["counters"]["saved_bytes"]) == (0, 1, 0)
    assert "no instance" in run("ipcctl", "why", "secret-1", "--socket", sockets["b"]).stderr
    assert len(sidecar.ctl("namespaces")) == 3


@pytest.mark.parametrize("command", [["ssd"], ["peers"], ["flush"], ["evict"], ["drop", "0" * 64]])
def test_what_concerns_everyone_needs_the_admin_socket(start, sockets, folder, command):
    admin = folder / "admin"
    sidecar = start("--admin-socket", admin)
    for socket in (sockets["a"], sidecar.socket):
        result = run("ipcctl", *command, "--socket", socket)
        assert result.returncode == 1
        assert "needs the admin socket" in result.stderr
    assert run("ipcctl", *command, env={"KVRING_ADMIN_SOCKET": str(admin)}).returncode == 0
    assert stat.S_IMODE(os.stat(admin).st_mode) == 0o600


def test_an_engine_is_told_that_it_has_the_admin_socket(sidecar, engines):
    with pytest.raises(kvring.Error, match="is the admin socket"):
        engines(sidecar.admin_socket)


@pytest.mark.parametrize(
    ("tenant", "message"),
    [
        ("/run/a.sock", "write it like team-a="),
        ("a b=x", "write it like team-a="),
        ("a=", "needs the path of a socket"),
        ("a=x:8", "did you mean 8GiB?"),
        ("a=x:", "its quota"),
        ("a=x:0", "leave it out for none"),
        ("a=x,a=y", "a tenant a already"),
        ("default=x", "that of --socket"),
        ("a=x:600M,b=y:600M", "add up to 1.172GiB"),
        ("a={folder}/./socket", "is given twice"),
        ("a={folder}/socket.admin", "is given twice"),
    ],
)
def test_a_bad_tenant_is_refused_with_the_right_form(folder, tenant, message):
    result = run("kvringd", "--socket", folder / "socket", "--tenant", tenant.format(folder=folder))
    assert result.returncode != 0
    assert message in result.stderr
