"""`--eviction reuse` beside LRU and the optimum, in the real store."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from report import traces, workloads
from report.tables import bench, judged, table

_BLOCK_BYTES = 16 << 10
_TRACE_BLOCKS = (500, 1000, 2000, 5000, 10_000, 20_000, 40_000, 80_000)
_SIDECARS = ((2000, 0), (5000, 0), (10_000, 0), (5000, 10_000))  # blocks in RAM, and on SSD
_TARGETS = {"conversation_trace": (11, 17.5, 24.8, 27), "agent_trace": (20, 43, 68, 72)}
_SSD_RUNS = 3  # the disk's pace moves the result
MAX_POINTS_LOST = 0.5


def hit_percents(trace: Path, policy: str, pool_blocks: Sequence[int]) -> list[float]:
    sizes = ",".join(str(blocks * _BLOCK_BYTES) for blocks in pool_blocks)
    flags = ("--block-size", _BLOCK_BYTES, "--pool-sizes", sizes, "--ssd-sizes", 0)
    rows = bench("size", "--trace", trace, "--eviction", policy, *flags)["sizes"]
    return [row["hit_percent"] for row in rows]


def gains(trace: Path, pool_blocks: Sequence[int]) -> list[float]:
    lru, reuse = (hit_percents(trace, policy, pool_blocks) for policy in ("lru", "reuse"))
    return [ours - theirs for ours, theirs in zip(reuse, lru, strict=True)]


def on_traces(paths: Sequence[Path]) -> str:
    rows = []
    for trace in paths:
        lru, reuse = (hit_percents(trace, policy, _TRACE_BLOCKS) for policy in ("lru", "reuse"))
        requests = traces.read(trace)
        best = (traces.optimum_percent(requests, blocks) for blocks in _TRACE_BLOCKS)
        ours = (
            judged(f"{value:.1f}%", value > least - MAX_POINTS_LOST)
            for least, value in zip(lru, reuse, strict=True)
        )
        rows += [
            [traces.name_of(trace), "`lru`", *(f"{value:.1f}%" for value in lru)],
            ["", "`reuse`", *ours],
            ["", "Optimum", *(f"{value:.1f}%" for value in best)],
        ]
    return table(["Trace", "Blocks in RAM", *(f"{blocks:,}" for blocks in _TRACE_BLOCKS)], rows)


def through_sidecars(paths: Sequence[Path]) -> str:
    rows = []
    for trace in paths:
        name = traces.name_of(trace)
        targets = _TARGETS.get(name, (0,) * len(_SIDECARS))
        for (ram, ssd), target in zip(_SIDECARS, targets, strict=True):
            flags = ("--ssd-blocks", ssd, "--ssd-write", "on-evict") if ssd else ()
            percents = sorted(
                bench("replay", "--trace", trace, "--blocks", ram, *flags)["hit_percent"]
                for _ in range(_SSD_RUNS if ssd else 1)
            )
            median = percents[len(percents) // 2]
            spread = f" ({percents[0]:.1f} to {percents[-1]:.1f})" if ssd else ""
            hit = judged(f"{median:.1f}%{spread}", median >= target)
            rows.append([name, f"{ram:,}", f"{ssd:,}", hit, f"{target}%" if target else "-"])
    return table(["Trace", "Blocks in RAM", "On SSD", "Hit", "Target"], rows)


def on_workloads() -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in workloads.WORKLOADS:
            points = gains(workloads.write(name, Path(folder, "trace")), workloads.POOL_BLOCKS)
            rows.append([name, *(judged(f"{p:+.1f}", p > -MAX_POINTS_LOST) for p in points)])
    return table(["Blocks in RAM", *(f"{blocks:,}" for blocks in workloads.POOL_BLOCKS)], rows)
