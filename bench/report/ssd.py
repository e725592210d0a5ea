"""The report of `kvring-bench ssd` as tables."""

from __future__ import annotations

from typing import Any

from report.tables import figure, judged, spread, table

_DIRECTIONS = ("write", "read")
_MAX_P99_RATIO = 2


def _block_size(part: Any) -> str:
    kib = part["block_bytes"] >> 10
    return f"{kib} KiB" if kib % 1024 else f"{kib >> 10} MiB"


def rates(report: Any) -> str:
    rows = []
    for part in report["blocks"]:
        row = [_block_size(part)]
        for direction in _DIRECTIONS:
            if f"{direction} / fio" not in part:
                raise SystemExit("the SSD's table needs fio, and a kernel that allows io_uring")
            row += [spread(part[f"kvring {direction}, GB/s"]), figure(part[f"{direction} / fio"])]
        slowdown = part["p99 reading / idle"]
        text = f"{figure(slowdown)} times {figure(part['p99 idle, us'])} µs"
        rows.append([*row, judged(text, slowdown <= _MAX_P99_RATIO)])
    heading = ["Blocks", "Write, GB/s", "÷ fio's best", "Read, GB/s", "÷ fio's best"]
    lookups = "p99 of RAM lookups during the read, against an idle disk"
    growth = figure(report["index bytes a block"])
    index = f"With its index and its live estimate, the sidecar grows by {growth} bytes a block."
    return f"{table([*heading, lookups], rows)}\n{index}\n"


def fio_settings(report: Any) -> str:
    columns = [(part, direction) for part in report["blocks"] for direction in _DIRECTIONS]
    rows = [
        [name, *(spread(part["fio"][name][f"{direction}, GB/s"]) for part, direction in columns)]
        for name in report["blocks"][0]["fio"]
    ]
    heading = [f"{direction.title()}, beside {_block_size(part)}" for part, direction in columns]
    return table(["fio, GB/s", *heading], rows)
