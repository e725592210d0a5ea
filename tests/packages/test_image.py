"""The image, as a sidecar for an engine in another container."""

import json
import os
from pathlib import Path

import pytest

from harness.sidecar import ROOT, eventually

pytestmark = [pytest.mark.timeout(900), pytest.mark.xdist_group("image")]
PROFILE = ROOT / "packaging/seccomp.json"
USER = 10001


def test_the_image_is_small_has_cuda_support_and_no_root_or_compiler(podman):
    (image,), (base,) = (json.loads(podman("inspect", name)) for name in ("kvring", "debian"))
    assert image["Size"] - base["Size"] < 24 << 20
    assert image["Config"]["User"] == f"{USER}:{USER}"
    assert "with CUDA" in podman(*podman.apart("--rm", "kvring", "--version"))


@pytest.mark.parametrize(("profile", "io"), [(None, "threads"), (PROFILE, "io_uring")])
def test_blocks_outlive_a_killed_container(podman, engine_program, folder, shm, profile, io):
    sockets, ssd, name = folder / "sockets", folder / "ssd", f"sidecar-{io}"
    for path in (sockets, ssd, shm):
        path.mkdir(exist_ok=True)
        os.chown(path, USER, USER)
    confined = ["--cap-drop", "all", "--security-opt", "no-new-privileges", "--read-only"]

    def engine(action, *group):
        mounts = ("-v", f"{sockets}:/run/kvring:ro", "-v", f"{engine_program}:/engine:ro")
        flags = (
            "--rm",
            *confined,
            "--user",
            "1234:1234",
            *group,
            *mounts,
            "--entrypoint",
            "/engine",
        )
        return podman(*podman.apart("-i", *flags, "kvring"), input=f"{action} 0\n").strip()

    def ctl(command):
        return json.loads(podman("exec", name, "ipcctl", command, "--json"))

    def await_health():
        eventually(lambda: podman.attempt("healthcheck", "run", name).returncode == 0, timeout=120)

    podman(
        *podman.apart("-d", "--name", name, *confined),
        *(("--security-opt", f"seccomp={profile}") if profile else ()),
        *("-v", f"{sockets}:/run/kvring", "-v", f"{shm}:/pool", "-v", f"{ssd}:/var/lib/kvring"),
        *("kvring", "--pool-size", "64MiB", "--pool-file", "/pool/kvring.pool", "--http", ":7102"),
        *("--ssd-dir", "/var/lib/kvring", "--ssd-size", "32MiB"),
    )
    await_health()
    member = ("--group-add", USER)
    assert engine("save") == "saved 0"
    assert engine("save", *member) == "saved 32"
    assert sorted(os.listdir(sockets)) == ["kvring.sock", "kvring.sock.lock"]
    podman("kill", name), podman("wait", name), podman("start", name)
    await_health()
    assert engine("load", *member) == "32 from RAM, 0 from SSD, 0 from peers, 0 wrong"
    ctl("evict")
    assert engine("load", *member) == "0 from RAM, 32 from SSD, 0 from peers, 0 wrong"
    assert ctl("ssd")[0]["io"] == io
    verdicts = {row["check"]: row["verdict"] for row in ctl("doctor")}
    assert verdicts["io_uring"] == ("ok" if profile else "warning")
    podman("stop", "--time", 120, name)  # it syncs a disk on which other images are being built
    assert podman("inspect", "--format", "{{.State.ExitCode}}", name) == "0\n"


def test_a_pool_above_the_containers_limit_is_refused_and_not_killed(podman):
    result = podman.attempt(*podman.apart("--rm", "--memory", "256m", "kvring", "--pool-size=1G"))
    assert result.returncode == 1
    assert "1GiB does not fit this cgroup's limit of 256MiB" in result.stderr


def test_the_profile_adds_only_io_uring_to_podmans():
    def allowed(path):
        rules = json.loads(Path(path).read_text())["syscalls"]
        return {
            name
            for rule in rules
            if rule["action"] == "SCMP_ACT_ALLOW"
            and (path == PROFILE or "caps" not in rule.get("includes", {}))
            for name in rule["names"]
        }

    added = allowed(PROFILE) - allowed("/usr/share/containers/seccomp.json")
    assert added == {"io_uring_setup", "io_uring_enter", "io_uring_register"}
