"""What stays in the pool of an erased block, and what is said of blocks that cannot stay."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.engine import chain
from harness.pool_file import PAGE, PoolFile
from harness.sidecar import eventually

pytestmark = pytest.mark.usefixtures("patient")

SECRET, KEPT = chain("secret", 40), chain("kept", 20)


def pool_of(sidecar):
    """All of it, whether it is a named file or not."""
    (path,) = {fd for fd, name in sidecar.descriptors().items() if "pool" in name}
    return path.read_bytes()


def traces(data, engine, keys):
    pieces = (bytes(layer[-32:]) for key in keys for layer in engine.content(key))
    return sum(piece in data for piece in pieces)


@pytest.mark.parametrize("named", [True, False])
def test_overwriting_leaves_no_byte_of_an_erased_block_while_saves_go_on(
    sidecars, engines, shm, named
):
    sidecar = sidecars("--pool-size", "1MiB", *(["--pool-file", shm / "pool"] if named else []))
    engine, other = engines(sidecar), engines(sidecar, piece=300, factors={"model": "other"})
    engine.save(KEPT)
    engine.save(SECRET, erase_tag="alice")
    key_in_table = named and PoolFile(shm / "pool").read(PoolFile(shm / "pool").slot(60) + 8, 16)
    sidecar.ctl("erase", "tag", "alice")
    assert traces(pool_of(sidecar), engine, SECRET) == 4 * len(SECRET)
    saved = [chain(number, 1) for number in range(30)]
    saver = threading.Thread(target=lambda: [other.save(keys) for keys in saved])
    saver.start()
    sidecar.ctl("erase", "tag", "alice", "--overwrite")
    saver.join()
    left = pool_of(sidecar)
    assert traces(left, engine, SECRET) == 0
    assert not named or key_in_table not in left
    assert (engine.fetch(KEPT), [other.fetch(keys) for keys in saved]) == (20, [1] * 30)


def test_erased_bytes_that_a_read_brings_while_a_ring_is_overwritten_do_not_stay(
    sidecars, engines, disk, shm
):
    """A read of a record that is being erased fails, but has filled its pages all the same."""
    pool = ("--pool-size", "1MiB", "--pool-file", shm / "pool")
    sidecar = sidecars(*pool, "--ssd-dir", disk.path, "--ssd-size", "3MiB")
    engine = engines(sidecar)
    engine.save(KEPT)
    engine.save(SECRET, erase_tag="alice")
    sidecar.ask("flush")
    piece = bytes(engine.content(SECRET[0])[0])
    place = pool_of(sidecar).index(piece)
    disk.hold("read")
    with ThreadPoolExecutor() as threads:
        erasing = threads.submit(sidecar.ctl, "erase", "tag", "alice", "--overwrite")
        eventually(disk.holding)
        with (shm / "pool").open("r+b") as file:
            os.pwrite(file.fileno(), piece, place)
        disk.release()
        erasing.result()
    assert traces(pool_of(sidecar), engine, SECRET) == 0
    assert engine.fetch(KEPT) == len(KEPT)


def test_the_padding_of_a_block_is_zero_whatever_had_its_pages_before(sidecars, engines):
    sidecar = sidecars("--pool-size", 2 * PAGE)
    engines(sidecar).save(SECRET[:2])
    shards = [
        engines(sidecar, layers=1, piece=2500, instance="two", shard=shard, shards=2)
        for shard in range(2)
    ]
    for engine in shards:
        engine.save(KEPT[:1])
    assert shards[0].fetch(KEPT[:1]) == 1
    first, second = (bytes(engine.content(KEPT[0])[0]) for engine in shards)
    block = (first + bytes(60) + second).ljust(2 * PAGE, b"\0")
    assert pool_of(sidecar)[: 2 * PAGE] == block


def test_a_peer_gets_only_blocks_that_were_verified(cluster, shm):
    owner = cluster.host("--pool-file", shm / "pool")
    requester = cluster.host()
    owner.save(KEPT)
    owner.sidecar.kill()
    file = PoolFile(shm / "pool")
    file.flip(file.page_of(8) + 100)
    owner.sidecar.start()
    owner.await_directory()
    eventually(lambda: requester.engine.fetch(KEPT, timeout=60) == 7)
    assert owner["damaged_blocks"] == 1


def test_a_block_larger_than_its_share_is_counted_and_said_once(sidecars, engines, folder):
    sidecar = sidecars("--tenant", f"lab={folder / 'lab'}:64KiB")
    engine = engines(folder / "lab", piece=32768, blocks=4)
    assert [engine.save(chain(number, 2)) for number in range(3)] == [0, 0, 0]
    assert sidecar["oversized_blocks"] == 3
    eventually(lambda: "takes 128KiB, and tenant 'lab' has 64KiB" in sidecar.log)
    assert sidecar.log.count("raise its quota") == 1


def test_a_displaced_namespace_is_counted_and_said_once(sidecars, engines, folder):
    """With 32 tenants each may have 32 namespaces."""
    sidecar = sidecars(*(f"--tenant=t{n}={folder / f't{n}'}" for n in range(31)))
    for number in range(35):
        engine = engines(sidecar, blocks=1, factors={"model": f"m{number}"})
        assert engine.save(KEPT[:1]) == 1
        engine.cache.close()
    assert sidecar["displaced_namespaces"] == 3
    eventually(lambda: "may have 32 namespaces" in sidecar.log)
    assert sidecar.log.count("makes way") == 1
