"""Changing the size of a pool file, upgrading one of release 0.1, and starts that fail."""

import json
import os
import random
import socket
import time
from pathlib import Path

import pytest

from harness import release
from harness.engine import chain
from harness.pool_file import OPTIONAL, PoolFile
from harness.sidecar import BUILD, run

pytestmark = pytest.mark.usefixtures("patient")

MIB = 1 << 20
KEYS = chain("a", 20)
LARGE = {"piece": 16384, "blocks": 16}  # 64 KiB a block, and 1 MiB a chain


def chains(count, name="c"):
    return [chain((name, number), 16) for number in range(count)]


def start_at(sidecar, size, *attached):
    attaches = [engine.cache.status().attaches for engine in attached]
    sidecar.kill()
    sidecar.flags += ["--pool-size", str(size)]
    sidecar.start()
    for engine, count in zip(attached, attaches, strict=True):
        engine.await_attach(count + 1)


@pytest.fixture(params=["tmpfs", "hugetlbfs"])
def home(request, shm, mount):
    if request.param == "tmpfs":
        return shm
    if int(Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").read_text()) < 40:
        pytest.skip("fewer than 40 huge pages are free; raise vm.nr_hugepages")
    return mount("hugetlbfs", "pagesize=2M")


def test_growing_keeps_all_and_shrinking_keeps_the_heads_of_the_most_recent(
    sidecars, engines, home
):
    sidecar = sidecars("--pool-file", home / "pool", "--pool-size", "8MiB")
    engine, saved = engines(sidecar, **LARGE), chains(24)
    assert [engine.save(keys) for keys in saved[:8]] == [16] * 8
    for size in (8 * MIB + 4096, 9 * MIB, 24 * MIB):
        start_at(sidecar, size, engine)
        assert [engine.fetch(keys) for keys in saved[:8]] == [16] * 8
    assert sidecar.log.count("128 blocks were kept, and 0 did not fit") == 3
    assert [engine.save(keys) for keys in saved[8:]] == [16] * 16
    assert (sidecar["evicted_blocks"], engine.fetch(saved[3])) == (0, 16)

    start_at(sidecar, 4 * MIB + MIB // 4, engine)
    assert "68 blocks were kept, and 316 did not fit" in sidecar.log
    hits = {number: hit for number, keys in enumerate(saved) if (hit := engine.fetch(keys))}
    assert hits == {3: 16, 20: 4, 21: 16, 22: 16, 23: 16}
    assert ((home / "pool").stat().st_size, sidecar["damaged_blocks"]) == (12 * MIB, 0)


def test_shrinking_respects_a_quota(sidecars, engines, folder, shm):
    tenant = ("--tenant", f"lab={folder / 'lab'}:2MiB")
    sidecar = sidecars("--pool-file", shm / "pool", "--pool-size", "8MiB", *tenant)
    lab, busy = engines(folder / "lab", **LARGE), engines(sidecar, **LARGE)
    for engine, count in ((lab, 2), (busy, 6)):
        for keys in chains(count):
            engine.save(keys)
    start_at(sidecar, "3MiB", lab, busy)
    assert [lab.fetch(keys) for keys in chains(2)] == [16, 16]
    assert [busy.fetch(keys) for keys in chains(6)] == [0, 0, 0, 0, 0, 16]


def kill_once_the_file_changes(sidecar, path, generator):
    """True if that came before the start had ended."""
    size, served = path.stat().st_size, sidecar.log.count(" damaged ones")
    sidecar.launch()
    while path.stat().st_size == size and sidecar.log.count(" damaged ones") == served:
        assert sidecar.process.poll() is None, sidecar.log
    time.sleep(generator.random() ** 2 * 0.02)
    sidecar.kill()
    return sidecar.log.count(" damaged ones") == served


def test_kills_while_it_is_migrated_and_resized_lose_nothing_that_fits(sidecars, engines, shm):
    generator, saved, early = random.Random(1), chains(24), 0
    flags = ("--pool-file", shm / "pool", "--pool-size", "24MiB")
    sidecar = sidecars(*flags, build=release.built())
    engine = engines(sidecar, **LARGE)
    for keys in saved:
        engine.save(keys)
    sidecar.kill()
    sidecar.build, old = BUILD, (shm / "pool").read_bytes()
    for _ in range(4):
        (shm / "pool").write_bytes(old)
        for size in generator.choices(["24MiB", "25MiB", "40MiB", "8MiB", "9MiB", "13MiB"], k=6):
            sidecar.flags += ["--pool-size", size]
            early += kill_once_the_file_changes(sidecar, shm / "pool", generator)
        start_at(sidecar, "8MiB")
        engine.await_answer()
        assert [engine.fetch(keys) for keys in saved] == [0] * 16 + [16] * 8
        assert sidecar["damaged_blocks"] == 0
        sidecar.kill()
    assert early > 0
    assert "starts empty" not in sidecar.log


def test_an_erasure_that_the_host_knows_reaches_a_pool_of_0_1(sidecars, engines, folder, shm):
    tenant = ("--tenant", f"lab={folder / 'lab'}")
    sidecar = sidecars("--pool-file", shm / "pool", *tenant, build=release.built())
    default, lab = engines(sidecar), engines(folder / "lab")
    assert default.save(KEYS) == lab.save(KEYS) == 20
    sidecar.build, flags, sidecar.flags = BUILD, sidecar.flags, list(tenant)
    start_at(sidecar, "64MiB", default, lab)
    sidecar.ctl("erase", "tenant", "lab")
    sidecar.flags = flags
    start_at(sidecar, "64MiB", default, lab)
    assert (default.fetch(KEYS), lab.fetch(KEYS), sidecar["unchecked_blocks"]) == (20, 0, 20)


def test_an_optional_section_is_passed_over_and_another_is_refused(sidecars, engines, folder, shm):
    sidecar = sidecars("--pool-file", shm / "pool")
    engine = engines(sidecar)
    engine.save(KEYS)
    sidecar.stop()
    PoolFile(shm / "pool").rewrite_headers(section=(9, 0))
    refused = run("kvringd", "--socket", folder / "second", "--pool-file", shm / "pool")
    assert (refused.returncode, "a section of kind 9" in refused.stderr) == (1, True)
    PoolFile(shm / "pool").rewrite_headers(section=(9, OPTIONAL))
    start_at(sidecar, "64MiB", engine)
    assert engine.fetch(KEYS) == 20


@pytest.mark.parametrize("mistake", ["port", "socket", "erasure log", "room"])
def test_a_failed_start_changes_no_file(sidecars, engines, folder, mount, mistake):
    home = mount("tmpfs", "size=24m")
    sidecar = sidecars("--pool-file", home / "pool", "--pool-size", "4MiB", build=release.built())
    engines(sidecar).save(KEYS)
    sidecar.stop()
    before = (home / "pool").read_bytes()
    (folder / "notes").write_text("these are no erasures")
    (folder / "ssd").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = {
            "port": ("--http", f"127.0.0.1:{taken.getsockname()[1]}"),
            "socket": ("--admin-socket", folder / "notes"),
            "erasure log": ("--erasure-log", folder / "notes"),
            "room": ("--pool-size", "32MiB"),
        }[mistake]
        for name in ("pool", "new"):
            files = ("--pool-file", home / name, "--ssd-dir", folder / "ssd", "--ssd-size", "8MiB")
            common = ("--socket", folder / "second", "--pool-size", "2MiB")
            assert run("kvringd", *common, *files, *flags).returncode == 1
    assert (os.listdir(home), os.listdir(folder / "ssd")) == (["pool"], [])
    assert (home / "pool").read_bytes() == before


def test_the_doctor_judges_the_file_of_a_running_sidecar(sidecars, mount):
    sidecar = sidecars("--pool-file", mount("tmpfs", "size=24m") / "pool", "--pool-size", "8MiB")
    for size, verdict in (("10MiB", "ok"), ("32MiB", "failed")):
        flags = ("--socket", sidecar.socket, "--pool-size", size, "--json")
        rows = json.loads(run("ipcctl", "doctor", *flags).stdout)
        assert [row["verdict"] for row in rows if row["check"] == "pool file"] == [verdict]
