"""`ipcctl doctor` tries each thing for real, and gives the fix."""

import json
import os
import subprocess

import pytest

from harness import gpu
from harness.sidecar import BUILD, WITHOUT_IO_URING, WITHOUT_MEMLOCK, eventually


@pytest.fixture
def doctor(folder):
    def doctor(*flags, launcher=(), **env):
        command = [*launcher, BUILD / "bin/ipcctl", "doctor", "--socket", folder / "none", "--json"]
        result = subprocess.run(
            [*command, *flags],
            stdout=subprocess.PIPE,
            env=os.environ | {"KVRING_NICS": "none"} | env,
            check=False,
        )
        rows = {row.pop("check"): row for row in json.loads(result.stdout)}
        assert result.returncode == any(row["verdict"] == "failed" for row in rows.values())
        return rows

    return doctor


def test_it_tries_a_running_sidecars_pool_and_folders_and_leaves_them_alone(
    doctor, sidecars, folder
):
    (folder / "ssd").mkdir()
    sidecar = sidecars("--ssd-dir", folder / "ssd", "--ssd-size", "4MiB", "--ssd-io", "threads")
    rows = doctor("--socket", sidecar.await_recovery().socket)
    assert "lacks io_uring" in rows["sidecar"]["detail"]
    assert "64MiB fits" in rows["memory limit"]["detail"]
    assert str(folder / "ssd") in rows["O_DIRECT"]["detail"]
    assert (rows["O_DIRECT"]["verdict"] == "ok") == sidecar.ring()["direct"]
    assert os.listdir(folder / "ssd") == ["kvring.ring"]


def test_options_are_judged_together_with_a_running_sidecars(doctor, sidecars, folder):
    sidecar = sidecars("--pool-size", "1100MiB", "--ssd-dir", folder / "ssd", "--ssd-size", "2MiB")
    socket = ("--socket", sidecar.await_recovery().socket)
    for flags in ((), ("--ssd-size", "8MiB"), ("--tenant", f"a={folder}/a:1GiB")):
        assert doctor(*socket, *flags)["start"]["verdict"] == "ok", flags
    assert "SSD" not in doctor(*socket)  # no resize is tried that nobody asked for
    assert doctor(*socket, "--ssd-size", "8MiB")["SSD"]["verdict"] == "ok"
    assert "1GiB fits" in doctor(*socket, "--pool-size", "1GiB")["memory limit"]["detail"]
    assert "1GiB fits" in doctor(*socket, KVRING_POOL_SIZE="1GiB")["memory limit"]["detail"]


def test_it_finds_huge_pages_where_a_sidecar_gets_them(doctor, sidecar):
    """A busy kernel may lack a free huge page for either, so both may try again."""

    def agree():
        has_them = sidecar.restart()["pool"]["huge_page_bytes"] > 0
        return has_them == (doctor("--pool-size", "64MiB")["huge pages"]["verdict"] == "ok")

    eventually(agree, timeout=60)


def test_what_is_taken_away_is_found_with_its_fix(doctor, disk):
    disk.refuse_direct()
    rows = doctor(
        *("--pool-size", "3TiB", "--ssd-dir", disk.path),
        launcher=WITHOUT_MEMLOCK + WITHOUT_IO_URING,
    )
    for check, verdict, fix in [
        ("memlock", "warning", "ulimit -l"),
        ("memory limit", "failed", "lower --pool-size"),
        ("io_uring", "warning", "seccomp"),
        ("O_DIRECT", "warning", "ext4"),
    ]:
        assert (rows[check]["verdict"], fix in rows[check]["fix"]) == (verdict, True), check
    assert doctor("--ssd-dir", "/nonexistent")["O_DIRECT"]["verdict"] == "failed"
    assert doctor("--nics", "mlx9")["RDMA"]["verdict"] == "failed"


@gpu.stand_in_only
def test_each_gpu_is_tried_with_an_import_across_processes(doctor, folder):
    gpu.driver()
    rows = doctor(STAND_IN_FAULTS=str(folder))
    assert (rows["GPU 0"]["verdict"], rows["GPU 1"]["verdict"]) == ("ok", "ok")
    assert (folder / "calls").read_text().count("cuIpcOpenMemHandle") == 2
    (folder / "cuIpcOpenMemHandle").write_text("201")
    row = doctor(STAND_IN_FAULTS=str(folder))["GPU 1"]
    assert (row["verdict"], "cuIpcOpenMemHandle gave" in row["detail"]) == ("failed", True)
