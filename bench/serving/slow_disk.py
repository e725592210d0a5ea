"""A real disk made slow for one process, by a control group that limits its reads."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import kvring

_CGROUPS = Path("/sys/fs/cgroup")
_PROBE_BLOCKS, _PROBE_BLOCK_BYTES = 64, 2 << 20


def _disk_of(folder: Path) -> str:
    """MAJOR:MINOR of the whole disk, since a partition takes no limit."""
    number = folder.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if not device.exists():
        raise OSError(f"{folder} is not on a block device")
    disk = device.parent if (device / "partition").exists() else device
    return (disk / "dev").read_text().strip()


@contextlib.contextmanager
def limited_reads(folder: Path, bytes_per_second: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that puts a process under the limit. That process must end first.

    Raises OSError where the machine or the user's rights allow no such group.
    """
    disk = _disk_of(folder)
    if (_CGROUPS / "blkio").is_dir():
        root, name, limit = _CGROUPS / "blkio", "blkio.throttle.read_bps_device", bytes_per_second
        line = f"{disk} {limit}"
    else:
        root, name, line = _CGROUPS, "io.max", f"{disk} rbps={bytes_per_second}"
    group = root / f"kvring-bench-{os.getpid()}"
    group.mkdir()
    try:
        if not (group / name).exists():
            raise OSError(f"the control groups in {root} have no {name}")
        (group / name).write_text(line)
        yield lambda pid: (group / "cgroup.procs").write_text(str(pid))
    finally:
        group.rmdir()


def measure_rate(socket: Path, evict: Callable[[], None]) -> float:
    """The bytes a second at which the sidecar really gives back blocks that are only on its SSD."""
    size, blocks = _PROBE_BLOCKS * _PROBE_BLOCK_BYTES, list(range(_PROBE_BLOCKS))
    memory = np.frombuffer(kvring.alloc(size), np.uint8).reshape(_PROBE_BLOCKS, -1)
    keys = [f"{block:032}".encode() for block in blocks]
    with contextlib.closing(kvring.attach([memory], socket=socket)) as cache:
        cache.save(keys, blocks).wait()
        evict()
        start = time.perf_counter()
        with cache.lookup(keys, timeout=120).wait() as hit:
            cache.load(hit, blocks[: hit.count]).wait()
            return hit.count * _PROBE_BLOCK_BYTES / (time.perf_counter() - start)
