"""The programs of release 0.1, built once from the repository's history."""

import fcntl
import os
import shutil
import subprocess

import pytest

from harness.sidecar import ROOT

COMMIT = "b0cb750c956e2c2504b44d8959cb51c51dc5b949"
TARGETS = ("bin/kvringd", "bin/kvring-meta", "bin/ipcctl", "python/kvring/libkvring.so")
# Shared by the sanitizer builds: what they check is the present code.
CACHE = ROOT / "build/released"


def plain_environment(**more):
    """Without a sanitizer's runtime, and without what the outer make passes down."""
    return {"PATH": os.environ["PATH"], **more}


def _sources():
    git = shutil.which("git")
    archive = git and subprocess.run(
        [git, "-C", ROOT, "archive", COMMIT],
        capture_output=True,
        env=plain_environment(HOME=os.environ.get("HOME", "/")),
        check=False,
    )
    if not archive or archive.returncode != 0:
        pytest.skip(f"release 0.1 is commit {COMMIT[:7]}, which this checkout lacks; fetch it")
    return archive.stdout


def built():
    """Its build folder. Skips the test in a checkout without that commit."""
    tree = CACHE / COMMIT[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (tree / "ready").exists():
            sources = _sources()
            shutil.rmtree(tree, ignore_errors=True)
            tree.mkdir()
            subprocess.run(["tar", "-xC", tree], input=sources, check=True)
            jobs = f"-j{len(os.sched_getaffinity(0))}"
            subprocess.run(
                ["make", jobs, "CFLAGS=-O0", "CUDA_INCLUDE=", *(f"build/{t}" for t in TARGETS)],
                cwd=tree,
                env=plain_environment(),
                check=True,
            )
            (tree / "ready").touch()
    return tree / "build"
