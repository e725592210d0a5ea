"""Programs of different releases work together. The older ones are the real release 0.1."""

import errno
import json
import mmap
import os
import socket
import struct
import subprocess
import sys
import threading

import pytest

import kvring
from harness import raw_client as raw
from harness import release
from harness.cluster import Cluster
from harness.engine import chain
from harness.sidecar import BUILD, ROOT, eventually
from kvring import Estimate, Sources

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 12)


@pytest.fixture(scope="module")
def old():
    return release.built()


@pytest.fixture
def ssd(folder):
    return ("--ssd-dir", folder / "ssd", "--ssd-size", "3MiB")


OLD_ENGINE = """
import sys
import kvring
from harness.engine import Engine, chain

assert not hasattr(kvring, "Probe")
engine = Engine(sys.argv[1], timeout=60)
for line in sys.stdin:
    verb, name = line.split()
    if verb == "save":
        print(engine.save(chain(name, 12)), flush=True)
    else:
        print(engine.fetch(chain(name, 12), timeout=60), *engine.sources, flush=True)
"""


def test_the_old_library_saves_and_loads_through_the_new_sidecar(old, sidecars, engines, ssd):
    sidecar = sidecars(*ssd).await_recovery()
    new = engines(sidecar)
    with subprocess.Popen(
        [sys.executable, "-c", OLD_ENGINE, sidecar.socket],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=release.plain_environment(PYTHONPATH=f"{old / 'python'}:{ROOT / 'tests'}"),
    ) as engine:

        def tell(command):
            print(command, file=engine.stdin, flush=True)
            return tuple(map(int, engine.stdout.readline().split()))

        assert tell("fetch a") == (0, *Sources())
        assert tell("save a") == (12,)
        assert tell("fetch a") == (12, *Sources(ram=12))
        assert new.fetch(KEYS) == new.save(chain("b", 12)) == 12
        eventually(lambda: sidecar["leases"] == 0)
        sidecar.ctl("evict")
        assert tell("fetch b") == (12, *Sources(ssd=12))
    assert (engine.returncode, sidecar["protocol_violations"]) == (0, 0)


def test_the_new_library_goes_without_what_the_old_sidecar_lacks(old, sidecars, engines, ssd):
    sidecar = sidecars(*ssd, build=old).await_recovery()
    engine = engines(sidecar)
    cache = engine.cache
    assert (cache.status().protocol_version, cache.status().features) == (1, frozenset())
    assert engine.save(KEYS) == engine.fetch(KEYS) == 12
    eventually(lambda: sidecar["leases"] == 0)
    sidecar.ctl("evict")
    assert engine.fetch(KEYS[:4], timeout=60) == 4

    probe, prefetch = cache.probe(KEYS), cache.prefetch(KEYS)
    assert cache.poll() == [probe, prefetch]
    assert (probe.wait(), prefetch.wait()) == (Estimate(known=False), 0)
    assert (probe.error.errno, prefetch.error.errno) == (errno.EOPNOTSUPP, errno.EOPNOTSUPP)
    with sidecar.stuck("ssd"):
        assert engine.fetch(KEYS, timeout=600, ram_only=True) == 4
        waiting = cache.lookup(KEYS, timeout=600)
        assert waiting.cancel()
    cache.retire()
    assert engine.fetch(KEYS, timeout=60) == 12
    eventually(lambda: sidecar["pins"] == 0)
    assert (cache.status().attaches, sidecar["protocol_violations"]) == (1, 0)


def test_the_old_sidecar_is_given_no_block_that_it_could_not_erase(old, sidecars, engines):
    sidecar = sidecars(build=old)
    engine = engines(sidecar)
    assert engine.save(KEYS, erase_tag="alice") == engine.save(KEYS, ttl=60) == 0
    assert (engine.save(KEYS, era=7), sidecar["protocol_violations"]) == (12, 0)


def test_the_features_follow_the_sidecar_through_a_downgrade(old, sidecar, engines):
    engine = engines(sidecar)
    assert engine.cache.probe(KEYS, timeout=60).wait().known
    sidecar.build = old
    sidecar.restart()
    engine.await_attach(2)
    assert not engine.cache.probe(KEYS).wait().known
    assert engine.save(KEYS) == engine.fetch(KEYS) == 12
    assert sidecar["protocol_violations"] == 0


@pytest.mark.parametrize("older", ["ipcctl", "kvringd"])
def test_ipcctl_works_with_the_other_releases_sidecar(old, sidecars, engines, ssd, older):
    sidecar = sidecars(*ssd, build=old if older == "kvringd" else BUILD).await_recovery()
    engines(sidecar, instance="engine").save(KEYS)

    def ipcctl(*arguments):
        program = (old if older == "ipcctl" else BUILD) / "bin/ipcctl"
        command = [program, *arguments, "--socket", sidecar.socket]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    for command in ("health", "clients", "tenants", "namespaces", "dump", "ssd", "flush"):
        ipcctl(command)
    assert json.loads(ipcctl("status", "--json"))["blocks"] == 12
    (rings,) = json.loads(ipcctl("rings", "--json"))
    assert (rings["instance"], rings["sq_tail"], rings["cq_head"]) == ("engine", 1, 1)


@pytest.mark.parametrize("directory", ["old", "new"])
def test_old_and_new_sidecars_fetch_from_each_other(
    old, folder, mounts, sidecars, engines, directory
):
    cluster = Cluster(folder, sidecars, engines, "kvring")
    cluster.directory.build = old if directory == "old" else BUILD
    mounts.enter_context(cluster.directory)
    hosts = [cluster.host(ssd="3MiB", build=old), cluster.host(ssd="3MiB")]
    for name, (owner, requester) in enumerate([hosts, hosts[::-1]]):
        in_ram, on_ssd = chain((name, "ram"), 12), chain((name, "ssd"), 12)
        owner.save(on_ssd)
        owner.evict()
        owner.save(in_ram)
        assert requester.fetch(in_ram) == Sources(peer_ram=12)
        assert requester.fetch(on_ssd) == Sources(peer_ssd=12)


@pytest.mark.parametrize("tier", ["ram", "ssd"])
def test_an_old_host_is_given_no_block_that_has_a_tag_or_an_expiry(old, cluster, tier):
    new, older = cluster.host(ssd="3MiB"), cluster.host(build=old)
    tagged, mortal = chain("tagged", 4), chain("mortal", 4)
    new.engine.save(KEYS)
    new.engine.save(KEYS + tagged, erase_tag="alice")
    new.engine.save(mortal, ttl=600)
    new.evict() if tier == "ssd" else new.sidecar.ask("flush")
    assert older.fetch(KEYS + tagged) == Sources(**{f"peer_{tier}": 12})
    assert (older.fetch(mortal), older["blocks"]) == (Sources(), 12)


def test_an_old_hosts_blocks_have_no_age_so_any_erasure_of_them_keeps_them_out(old, cluster):
    older, new = cluster.host(build=old), cluster.host()
    older.save(KEYS)
    new.sidecar.ctl("erase", "tag", "alice", "--local")
    assert new.fetch(KEYS) == Sources(peer_ram=12)
    new.sidecar.ctl("drop", new.sidecar.ask("clients")[0]["namespace"])
    assert (new.fetch(KEYS), new["blocks"]) == (Sources(), 0)


@pytest.fixture
def attach_to_newer(folder):
    """Attaches to a stand-in for a later release, which states these versions and features."""

    def attach(*support):
        size = -(-(raw.CLAIMS + 16 * raw.SLOTS) // 4096) * 4096 + raw.ARENA_BYTES
        fds = [raw.memory_fd(size), os.eventfd(0)]
        with socket.socket(socket.AF_UNIX) as listener, mmap.mmap(fds[0], 0) as channel:
            struct.pack_into("3I", channel, raw.SUPPORTS, *support)
            listener.bind(str(folder / "socket"))
            listener.listen()
            connections = []

            def welcome():
                connections.append(listener.accept()[0])
                connections[0].sendall(raw.HEADER.pack(raw.MAGIC, 1, raw.WELCOME, 16, len(fds)))
                socket.send_fds(connections[0], [bytes(16)], fds)

            thread = threading.Thread(target=welcome)
            thread.start()
            with kvring.attach(socket=folder / "socket", instance="e", timeout=60) as cache:
                thread.join()
                status = cache.status()
                connections[0].close()
            for fd in fds:
                os.close(fd)
            return status, struct.unpack_from("3I", channel, raw.SUPPORTS + 12)

    return attach


def test_the_library_takes_what_it_has_in_common_with_a_newer_sidecar(attach_to_newer):
    status, stated = attach_to_newer(1, 7, 0xFF00 | 0b10)
    assert (status.connected, status.protocol_version, status.features) == (True, 1, {"prefetch"})
    assert stated == (1, 1, 0b11111111)


def test_without_a_common_version_the_library_says_so_and_misses(attach_to_newer):
    status, _ = attach_to_newer(3, 7, 0xFF)
    assert (status.connected, status.features) == (False, frozenset())
    assert status.problem.startswith(
        "versions 3 to 7 of the client protocol met version 1; upgrade"
    )
