import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import gpu
from harness import memory as memories
from harness.cluster import Cluster
from harness.engine import Engine
from harness.faulty_disk import FaultyDisk
from harness.patience import patient  # noqa: F401
from harness.relay import Relay
from harness.sidecar import BUILD, Sidecar

# The user's own settings must not aim a test at a sidecar or a file in real use.
for name in [name for name in os.environ if name.startswith("KVRING_")]:
    del os.environ[name]


@pytest.fixture
def folder():
    """Short, since a socket's path is."""
    path = Path(tempfile.mkdtemp(prefix="kvring-test-", dir="/tmp"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def small_shm():
    """For what fits the 64 MiB that a container has by default."""
    path = Path(tempfile.mkdtemp(prefix="kvring-test-", dir="/dev/shm"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def shm(small_shm):
    """With room for the pool files of all the tests that run at once."""
    if shutil.disk_usage(small_shm).total < 1 << 30:
        pytest.skip("/dev/shm has under 1 GiB; give a container --shm-size 1g")
    return small_shm


@pytest.fixture
def mounts(folder):
    """Makes file systems, which go only after the sidecars that use them."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def disk(folder, mounts, sidecars):
    made = FaultyDisk(folder / "disk")
    mounts.callback(made.close)
    if not made.path.is_mount():
        said, _, traceback = (folder / "disk.log").read_text().partition("Traceback")
        pytest.skip(f"FUSE cannot be mounted here: {said.strip() or traceback.splitlines()[-1:]}")
    yield made
    made.release()


@pytest.fixture
def mount(folder, mounts):
    def make(kind, options):
        (folder / kind).mkdir()
        result = subprocess.run(
            ["mount", "-t", kind, "-o", options, "none", folder / kind],
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode != 0:
            pytest.skip(f"cannot mount {kind} here: {result.stderr.splitlines()[0]}")
        mounts.callback(subprocess.run, ["umount", "-l", folder / kind])
        return folder / kind

    return make


@pytest.fixture
def sidecars(folder, mounts):
    """Starts sidecars. Each of this build that still runs must end clean and in order."""
    started = []

    def start(*flags, **options):
        home = folder / str(len(started))
        home.mkdir()
        started.append(Sidecar(home, *flags, **options))
        return started[-1].start()

    yield start
    try:
        for sidecar in started:
            assert "Sanitizer" not in sidecar.log, sidecar.log
            if sidecar.process.returncode is None and sidecar.build == BUILD:
                sidecar.assert_clean()
                sidecar.stop()
    finally:
        for sidecar in started:
            sidecar.kill()


@pytest.fixture
def sidecar(sidecars):
    return sidecars()


@pytest.fixture(params=[*memories.KINDS, *gpu.KINDS])
def memory(request):
    return (memories.KINDS | gpu.KINDS)[request.param]


@pytest.fixture
def engines(sidecars):
    """Attaches engines, and closes them before their sidecars are checked."""
    made = []

    def attach(sidecar, **options):
        made.append(Engine(getattr(sidecar, "socket", sidecar), **options))
        return made[-1]

    yield attach
    for engine in made:
        engine.cache.close()


@pytest.fixture
def cluster(request, folder, mounts, sidecars, engines):
    made = Cluster(folder, sidecars, engines, getattr(request, "param", "kvring"))
    mounts.enter_context(made.directory)
    return made


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as made:
        yield made


@pytest.fixture
def faults(folder, sidecars):
    """A folder whose files make the sidecar's driver fail or block."""
    path = folder / "faults"
    path.mkdir()
    yield path
    made = gpu.calls(path)
    for file in path.iterdir():
        file.unlink()
    assert not {"pageable", "spinning", "blocking"} & set(made)


@pytest.fixture
def on_stand_in(sidecars, faults):
    """Starts sidecars whose driver heeds `faults`. Keywords are the stand-in's variables."""
    gpu.driver()
    return lambda *flags, **env: sidecars(*flags, env={"STAND_IN_FAULTS": str(faults), **env})


@pytest.fixture
def leave_free(faults, monkeypatch):
    """Takes all but so much of a GPU that this process and the sidecars of `on_stand_in` share."""
    monkeypatch.setenv("STAND_IN_FAULTS", str(faults))
    monkeypatch.setenv("STAND_IN_MEMORY_MIB", "4096")
    with gpu.no_collection(), contextlib.ExitStack() as stack:
        yield lambda size: stack.enter_context(gpu.allocated(gpu.free_bytes() - size))
