"""A real sidecar's live estimate, beside replays of the whole trace at each of its sizes."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from report.tables import bench, judged, table
from report.traces import BLOCK_TOKENS, name_of, read

_BLOCK_BYTES = 4096
_RECORD_BYTES = _BLOCK_BYTES + 4096
_TIMES = (0.5, 1, 2, 4)
MAX_POINTS_OFF = 3


@dataclass(frozen=True)
class Case:
    ram_blocks: int
    ssd_blocks: int = 0
    parts: int = 1  # keys for each of the trace's, as an engine with smaller blocks has


# The last has too many blocks for the miniatures, so its keys are sampled.
CASES = (Case(2000), Case(5000), Case(5000, 10_000), Case(40_000, parts=8))


@contextlib.contextmanager
def _sidecar(case: Case) -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        tempfile.TemporaryDirectory(dir="/var/tmp") as disk,
    ):
        socket = Path(memory, "socket")
        flags: list[object] = ["--socket", socket, "--pool-size", case.ram_blocks * _BLOCK_BYTES]
        if case.ssd_blocks:
            flags += ["--pool-file", Path(memory, "pool"), "--ssd-dir", disk]
            flags += ["--ssd-size", case.ssd_blocks * _RECORD_BYTES]
        with subprocess.Popen(["kvringd", "--log-level=warning", *map(str, flags)]) as process:
            try:
                while not socket.exists():
                    if process.poll() is not None:
                        raise SystemExit("kvringd did not start")
                    time.sleep(0.01)
                yield socket
            finally:
                process.terminate()


def _split(trace: Path, parts: int, into: Path) -> Path:
    with into.open("w") as out:
        for whole in read(trace):
            ids = [block * parts + part for block in whole for part in range(parts)]
            print(json.dumps({"input_length": BLOCK_TOKENS * len(ids), "hash_ids": ids}), file=out)
    return into


def _replayed(trace: Path, sizes: list[dict[str, Any]]) -> list[float]:
    ram, ssd = (
        ",".join({str(size[name]) for size in sizes}) for name in ("ram_bytes", "ssd_bytes")
    )
    flags = ("--block-size", _BLOCK_BYTES, "--pool-sizes", ram, "--ssd-sizes", ssd)
    rows = bench("size", "--trace", trace, *flags)["sizes"]
    found = {(row["ram_bytes"], row["ssd_bytes"]): row["hit_percent"] for row in rows}
    return [found[size["ram_bytes"], size["ssd_bytes"]] for size in sizes]


def _cells(trace: Path, case: Case) -> list[str]:
    with _sidecar(case) as socket:
        flags = ("--block-size", _BLOCK_BYTES, "--pieces", 1, "--ssd-write", "on-evict")
        real = bench("replay", "--trace", trace, "--socket", socket, *flags)["hit_percent"]
        answer = subprocess.check_output(["ipcctl", "estimate", "--json", "--socket", socket])
    (live,) = json.loads(answer)["tenants"]
    known = [f"{live['sampled_keys'] / live['lookup_keys']:.0%}", f"{real:.1f}"]
    if live["state"] != "ready":
        return [*known, *["-"] * len(_TIMES), judged(live["state"].replace("_", " "), False)]
    pairs = {
        (size["ram_times"], size["ssd_times"]): (size["hit_percent"], theirs)
        for size, theirs in zip(live["sizes"], _replayed(trace, live["sizes"]), strict=True)
    }
    shown = [pairs[times, times if case.ssd_blocks else 0] for times in _TIMES]
    worst = max(abs(ours - theirs) for ours, theirs in [*pairs.values(), (shown[1][0], real)])
    return [
        *known,
        *(f"{ours:.1f} / {theirs:.1f}" for ours, theirs in shown),
        judged(f"{worst:.1f}", worst <= MAX_POINTS_OFF),
    ]


def beside_replays(traces: Sequence[Path], cases: Sequence[Case] = CASES) -> str:
    heading = ["Trace", "RAM", "SSD", "Sampled", "Sidecar", *(f"{times}x" for times in _TIMES)]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for trace, case in itertools.product(traces, cases):
            played = _split(trace, case.parts, Path(folder, "trace")) if case.parts > 1 else trace
            sizes = (f"{case.ram_blocks:,}", f"{case.ssd_blocks:,}")
            rows.append([name_of(trace), *sizes, *_cells(played, case)])
    return table([*heading, "Worst"], rows)
