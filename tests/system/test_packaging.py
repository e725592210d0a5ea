"""The library and the Python package as their users get them."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.engine import chain
from harness.gpu import GpuMemory
from harness.sidecar import BUILD, ROOT

pytestmark = pytest.mark.skipif(BUILD.name != "build", reason="only for the plain build")


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_libraries_export_the_header_and_nothing_else():
    declared = set(
        re.findall(r"^\S.*\b(kvr_\w+)\(", (BUILD / "include/kvring.h").read_text(), re.M)
    )
    shared = output("nm", "-Dj", "--defined-only", BUILD / "lib/libkvring.so").split()
    assert {name.split("@@KVRING_")[0] for name in shared if "@@" in name} == declared
    assert all(name.startswith(("kvr_", "KVRING_")) for name in shared)
    assert set(output("nm", "-gj", "--defined-only", BUILD / "lib/libkvring.a").split()) == declared
    needed = re.findall(r"NEEDED.*\[(.*)\]", output("readelf", "-d", BUILD / "lib/libkvring.so"))
    assert [name for name in needed if not name.startswith("ld-linux")] == ["libc.so.6"]


@pytest.mark.parametrize("static", [False, True])
def test_the_c_example_builds_by_pkg_config_and_runs(folder, sidecar, static):
    env = os.environ | {
        "PKG_CONFIG_PATH": str(BUILD / "lib/pkgconfig"),
        "LD_LIBRARY_PATH": "" if static else str(BUILD / "lib"),
        "KVRING_SOCKET": sidecar.socket,
    }
    flags = output("pkg-config", "--cflags", "--libs", "kvring", env=env).split()
    if static:
        flags = ["-Wl,-Bstatic", *flags, "-Wl,-Bdynamic"]
    source = ROOT / "client/examples/roundtrip.c"
    output("cc", "-std=c99", "-pedantic-errors", source, *flags, "-o", folder / "example")
    assert output(folder / "example", env=env) == "stored 4\nloaded 4, bytes equal\n"


@pytest.mark.timeout(300)
@pytest.mark.long
def test_pip_installs_a_working_package_into_a_fresh_venv(folder, sidecar):
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns("build", ".*"))
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    output(sys.executable, "-m", "venv", folder / "venv", env=env)
    output(folder / "venv/bin/pip", "install", "-q", ".", cwd=folder / "source", env=env)
    shutil.rmtree(folder / "source")
    assert output(folder / "venv/bin/pip", "freeze", env=env).count("\n") == 1
    library = next((folder / "venv").rglob("libkvring.so"))
    assert b"cuGetProcAddress" in library.read_bytes()
    chat = [folder / "venv/bin/python", ROOT / "client/examples/chat.py", "--turns", "1", "1"]
    sidecar.flags += ["--pool-size", "128MiB"]
    sidecar.restart()
    for hits in (" 0 of  48", "48 of  48"):
        assert hits in output(*chat, cwd=folder, env=env | {"KVRING_SOCKET": sidecar.socket})


@pytest.mark.long
@pytest.mark.usefixtures("patient")
def test_a_build_without_cuda_says_so_and_serves_gpu_memory_staged(folder, sidecars, engines):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    built = output(
        "make", "-C", ROOT, f"BUILD={folder}/host", "CUDA_INCLUDE=", "CFLAGS=-O0", env=env
    )
    assert "host memory only" in built
    assert "without cuda.h" in output(folder / "host/bin/kvringd", "--version")
    sidecar = sidecars(launcher=["sh", "-c", f'shift; exec {folder}/host/bin/kvringd "$@"', "sh"])
    engine = engines(sidecar, memory=GpuMemory)
    assert "built without cuda.h" in engine.cache.status().staged_because
    assert engine.save(chain("a", 3)) == engine.fetch(chain("a", 3)) == 3
