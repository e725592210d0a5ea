"""A cluster of the real release 0.1 is upgraded one program at a time, while it serves."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import release
from harness.engine import chain
from harness.network import Tap, readable, telltales
from harness.sidecar import BUILD, eventually
from kvring import Sources

pytestmark = pytest.mark.usefixtures("patient", "patient_peers")

BLOCKS = 8
NAMES = itertools.count()


def share(owner, requester):
    keys = chain(next(NAMES), BLOCKS)
    owner.save(keys)
    assert requester.fetch(keys) == Sources(peer_ram=BLOCKS)
    return keys


def share_among(hosts):
    return [key for pair in itertools.permutations(hosts, 2) for key in share(*pair)]


def hit_locally(hosts):
    for host in hosts:
        keys = chain(next(NAMES), BLOCKS)
        assert host.engine.save(keys) == BLOCKS
        assert host.fetch(keys) == Sources(ram=BLOCKS)


@contextlib.contextmanager
def meanwhile(work, hosts):
    """Repeats it until the block ends. Gives a function that waits for one more whole turn."""
    ended, turns = threading.Event(), []

    def repeat():
        while not ended.wait(0.05):
            turns.append(work(hosts))

    def await_turn():
        wanted = len(turns) + 2
        eventually(lambda: len(turns) >= wanted or running.done(), timeout=60)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield await_turn
        finally:
            ended.set()
        running.result()


def replace(server, await_turn):
    server.stop()
    await_turn()
    server.build = BUILD
    server.start()


def upgrade_host(host, others):
    kept = chain(next(NAMES), BLOCKS)
    host.save(kept)
    with meanwhile(share_among, others) as await_turn:
        replace(host.sidecar, await_turn)
        host.engine.await_attach(2)
        host.await_directory()
    others[0].await_hit(kept)


def upgrade_directory(directory, hosts):
    epochs = [host["cluster"]["epochs"] for host in hosts]
    with meanwhile(hit_locally, hosts) as await_turn:
        replace(directory, await_turn)
    for host, before in zip(hosts, epochs, strict=True):
        host.await_directory(before + 1)


@pytest.mark.timeout(300)  # the first to run builds release 0.1
@pytest.mark.parametrize("directory_turn", [0, 3], ids=["directory first", "directory last"])
def test_hits_go_on_through_an_upgrade_that_ends_encrypted(lab, site, shm, directory_turn):
    old = release.built()
    directory = site.start_directory(build=old)
    hosts = [site.host("--pool-file", shm / str(number), build=old) for number in range(3)]

    def read_the_wire():
        tap = Tap(lab)
        keys = share_among(hosts)
        with tap.socket:
            return readable(b"".join(tap.take().values()), telltales(hosts[0], keys))

    assert read_the_wire() == {"key": 1, "namespace": 1, "block": 1}
    for server in [*hosts[:directory_turn], directory, *hosts[directory_turn:]]:
        if server is directory:
            upgrade_directory(directory, hosts)
        else:
            upgrade_host(server, [host for host in hosts if host is not server])
        share_among(hosts)
    assert read_the_wire() == {}
    for host in hosts:
        assert [peer["encryption"] for peer in host.owners()] == ["secret"] * 2
