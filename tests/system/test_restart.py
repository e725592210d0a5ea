"""The pool file, and being killed."""

import os
import random
import threading
import time
from pathlib import Path

import pytest

import kvring
from harness.engine import chain
from harness.pool_file import PoolFile
from harness.sidecar import eventually, run

pytestmark = pytest.mark.usefixtures("patient")

KEYS = chain("a", 20)


def test_blocks_in_ram_survive_a_kill_and_only_published_ones(sidecars, engines, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    engine = engines(sidecar)
    engine.save(KEYS)
    with sidecar.stuck("copy"):
        save = engine.cache.save(chain("b", 5), range(5), timeout=60)
        eventually(lambda: sidecar["incomplete_blocks"] == 5)
        sidecar.process.kill()
    assert (save.wait(), str(save.error)) == (0, "the sidecar went away")
    sidecar.restart()
    engine.await_attach(2)
    assert (engine.fetch(KEYS), engine.fetch(chain("b", 5))) == (20, 0)
    assert (sidecar["restored_blocks"], sidecar["used_bytes"]) == (20, 20 * 4096)


def test_blocks_that_a_kill_kept_from_the_ssd_are_written_later(sidecars, engines, folder, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    engines(sidecar).save(KEYS)
    sidecar.flags += ["--ssd-dir", folder / "ssd", "--ssd-size", "8MiB"]
    sidecar.restart()
    eventually(lambda: sidecar.ring()["generations"] == 20)


class Load(threading.Thread):
    """Saves and fetches until it is stopped, checking every byte."""

    def __init__(self, engine, name):
        super().__init__()
        self.engine, self.name = engine, name
        self.stored, self.hits, self.stopping, self.failure = [], 0, False, None

    def run(self):
        generator = random.Random(1)
        try:
            while not self.stopping:
                self.step(generator)
        except BaseException as failure:
            self.failure = failure

    def step(self, generator):
        keys = chain((self.name, len(self.stored)), 4)
        if self.engine.save(keys) == 4:
            self.stored.append(keys)
        time.sleep(0.001)
        try:
            self.hits += self.engine.fetch(generator.choice(self.stored[-400:] or [keys]))
        except kvring.Error:
            return  # a load that the kill cut off

    def await_hit(self):
        hits = self.hits
        eventually(lambda: self.hits > hits or self.failure, "a hit between two kills")


@pytest.mark.timeout(280)
@pytest.mark.parametrize(
    ("kills", "pool"), [pytest.param(200, "512MiB", marks=pytest.mark.long), (50, "1MiB")]
)
def test_kills_at_random_moments_lose_no_published_block(
    sidecars, engines, folder, shm, kills, pool
):
    """The large pool evicts nothing. The small one is always evicting, and reading from the SSD."""
    if "SAN_OPTIONS" in " ".join(os.environ):
        kills //= 10
    tiers = ("--pool-file", shm / "pool", "--ssd-dir", folder / "ssd", "--ssd-size", "32MiB")
    sidecar = sidecars("--pool-size", pool, *tiers)
    loads = [Load(engines(sidecar, blocks=8, piece=2000), name) for name in "ab"]
    generator = random.Random(2)
    for load in loads:
        load.start()
    try:
        for kill in range(kills):
            attaches = loads[0].engine.cache.status().attaches
            sidecar.kill()
            if generator.random() < 0.2:  # and once more while it starts
                sidecar.launch()
                time.sleep(generator.random() * 0.03)
                sidecar.kill()
            sidecar.launch()
            loads[0].engine.await_attach(attaches + 1)
            if kill % 5 == 4:
                sidecar.await_start()
                assert (sidecar["damaged_blocks"], "starts empty" in sidecar.log) == (0, False)
                for load in loads:
                    load.await_hit()
            time.sleep(generator.random() * 0.04)
    finally:
        for load in loads:
            load.stopping = True
            load.join()
    for load in loads:
        assert load.failure is None
        load.engine.await_answer()
        assert pool == "1MiB" or all(load.engine.fetch(keys) == 4 for keys in load.stored)
    assert pool == "1MiB" or sidecar["ssd_hit_blocks"] == 0
    assert "starts empty" not in sidecar.log
    assert sidecar.log.count("damaged ones") == sidecar.log.count(" 0 damaged ones") >= kills // 5
    files = [path.name for home in (shm, folder / "ssd", folder / "0") for path in home.iterdir()]
    assert sorted(files) == [
        "kvring.ring",
        "log",
        "pool",
        "socket",
        "socket.admin",
        "socket.admin.lock",
        "socket.lock",
    ]


def refusal(folder, path):
    result = run(
        "kvringd", "--socket", folder / "second", "--pool-size", "64MiB", "--pool-file", path
    )
    assert result.returncode == 1
    return result.stderr


def test_a_pool_file_that_is_in_use_newer_or_not_ours_is_refused(sidecars, engines, folder, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    engine = engines(sidecar)
    engine.save(KEYS)
    assert "another kvringd is using" in refusal(folder, shm / "pool")
    assert engine.fetch(KEYS) == 20
    sidecar.stop()
    PoolFile(shm / "pool").rewrite_headers(version=3)
    before = (shm / "pool").read_bytes()
    assert "has format version 3" in refusal(folder, shm / "pool")
    assert (shm / "pool").read_bytes() == before
    (shm / "notes").write_text("mine")
    assert "is not a kvring pool" in refusal(folder, shm / "notes")
    assert (shm / "notes").read_text() == "mine"


def test_a_pool_file_on_a_disk_is_refused(disk, folder):
    assert "is not on tmpfs or hugetlbfs" in refusal(folder, disk.path / "pool")
    assert not (disk.path / "pool").exists()


def test_a_pool_file_without_room_is_refused(folder, mount):
    assert "has room for 8MiB" in refusal(folder, mount("tmpfs", "size=8m") / "pool")


@pytest.mark.parametrize("named", [True, False])
def test_reserved_huge_pages_hold_the_pool(sidecars, engines, mount, named):
    if int(Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").read_text()) < 40:
        pytest.skip("fewer than 40 huge pages are free; raise vm.nr_hugepages")
    sidecar = sidecars(
        *(["--pool-file", mount("hugetlbfs", "pagesize=2M") / "pool"] if named else [])
    )
    engine = engines(sidecar)
    engine.save(KEYS)
    assert (
        "HugetlbPages:\t       0 kB" not in Path(f"/proc/{sidecar.process.pid}/status").read_text()
    )
    sidecar.restart()
    engine.await_attach(2)
    assert engine.fetch(KEYS) == (20 if named else 0)
