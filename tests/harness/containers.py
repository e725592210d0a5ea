"""podman with a store of its own, and a minimal Debian that comes from no registry."""

import contextlib
import fcntl
import os
import subprocess
import tempfile
import zlib
from pathlib import Path

import pytest

from harness.sidecar import BUILD

BASE = "localhost/debian"
LIMITS = ("--ulimit", "nofile=20000:20000", "--ulimit", "nproc=4096:4096")


def output(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, f"{command}\n{result.stdout[-3000:]}\n{result.stderr[-3000:]}"
    return result.stdout


def debian_tarball():
    """With this host's settings for pip, which may have to trust a mirror."""
    path = BUILD / "debian-12.tar"
    with (BUILD / "debian-12.lock").open("w") as lock, tempfile.NamedTemporaryFile("w") as settings:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return path
        hooks = [f"--customize-hook=upload {settings.name} /etc/pip.conf"]
        print("[global]", file=settings)
        if index := os.environ.get("PIP_INDEX_URL"):
            print(f"index-url = {index}", file=settings)
        if certificate := os.environ.get("PIP_CERT"):
            print("cert = /etc/pip.crt", file=settings)
            hooks.append(f"--customize-hook=upload {certificate} /etc/pip.crt")
        settings.flush()
        quick = (
            "--variant=apt",
            "--dpkgopt=force-unsafe-io",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
        )
        output("mmdebstrap", *quick, *hooks, "bookworm", path.with_suffix(".part.tar"))
        return path.with_suffix(".part.tar").rename(path)


class Podman:
    def __init__(self, store, state):
        self.command = ["podman", "--root", store, "--runroot", state / "run"]
        self.command += ["--tmpdir", state / "tmp", "--runtime", "runc"]
        self.command += ["--cgroup-manager", "cgroupfs", "--events-backend", "none"]

    def __call__(self, *arguments, **options):
        return output(*self.command, *arguments, **options)

    def spawn(self, *arguments, **options):
        return subprocess.Popen(list(map(str, [*self.command, *arguments])), **options)

    def attempt(self, *arguments):
        command = list(map(str, [*self.command, *arguments]))
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def build(self, tag, file, context):
        flags = (
            "--format",
            "docker",
            "--isolation",
            "chroot",
            "--network",
            "host",
            "--layers",
        )
        self("build", *flags, "--build-arg", f"BASE={BASE}", "-f", file, "-t", tag, context)

    @staticmethod
    def apart(*arguments):
        return (
            "run",
            "--network",
            "none",
            "--ipc",
            "private",
            "--pid",
            "private",
            *LIMITS,
            *arguments,
        )


@contextlib.contextmanager
def podman_with_debian(name):
    """The store stays in the build folder, so that a second run builds only what has changed."""
    if os.geteuid() != 0:
        pytest.skip("these containers need root")
    store = BUILD / "containers" / name
    podman = Podman(store, Path(f"/run/kvring-test-{zlib.crc32(bytes(store)):x}"))
    try:
        if podman.attempt("image", "exists", BASE).returncode != 0:
            podman("import", debian_tarball(), BASE)
        trial = podman.attempt(*podman.apart("--rm", BASE, "/bin/true"))
        if trial.returncode != 0:
            pytest.skip(f"containers cannot run here: {trial.stderr}")
        yield podman
    finally:
        podman.attempt("rm", "--all", "--force", "--volumes", "--time", "0")
        subprocess.run(["umount", "-q", store / "overlay"], check=False)
