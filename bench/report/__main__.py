"""Measures, and rewrites the marked sections of the docs and their plots."""

from __future__ import annotations

import argparse
import os
import platform
import re
from pathlib import Path

from report import (
    contention,
    estimate,
    eviction,
    limits,
    peers,
    ssd,
    standings,
    tp_sizes,
    two_hosts,
)
from report.tables import bench, rewrite

_PARTS = ("limits", "contention", "copies", "ssd", "peers", "eviction", "estimate", "ranks")


def _machine() -> str:
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    processors = f"{len(os.sched_getaffinity(0))} processors ({(model or [platform.machine()])[0]})"
    return f"{processors}, {memory:.0f} GiB of memory, Linux {platform.release().split('-')[0]}.\n"


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--docs", type=Path, default=Path("docs"))
    parser.add_argument(
        "--trace",
        type=Path,
        action="append",
        default=[],
        dest="traces",
        help="repeat it for several; without it, their figures are left as they are",
    )
    parser.add_argument("--rounds", type=int, choices=range(2, 100), metavar="N", default=9)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_PARTS,
        default=_PARTS,
        help="leave the other tables as they are",
    )
    options = parser.parse_args()
    for trace in options.traces:
        if not trace.is_file():
            parser.error(f"--trace {trace} is not a file")
    page = options.docs / "performance.md"

    rewrite(page, "machine", _machine())
    if "limits" in options.only:
        rewrite(page, "limits", limits.latencies(options.rounds))
    if "contention" in options.only:
        rewrite(page, "contention", contention.latencies(options.rounds))
    if "copies" in options.only:
        rewrite(page, "copies", limits.copies(options.rounds))
    if "ssd" in options.only:
        report = bench("ssd", "--rounds", options.rounds)
        rewrite(page, "ssd", ssd.rates(report))
        rewrite(page, "fio", ssd.fio_settings(report))
    if "eviction" in options.only:
        rewrite(page, "workloads", eviction.on_workloads())
    if "eviction" in options.only and options.traces:
        rewrite(page, "trace", eviction.on_traces(options.traces))
        rewrite(page, "replays", eviction.through_sidecars(options.traces))
        bench("size", "--trace", options.traces[0], "--plot", options.docs / "sizes.svg")
    if "estimate" in options.only and options.traces:
        rewrite(options.docs / "sizing.md", "estimate", estimate.beside_replays(options.traces))
    if "ranks" in options.only:
        rewrite(page, "tp-sizes", tp_sizes.loads(options.rounds))
    if "ranks" in options.only and options.traces:
        rewrite(page, "two-hosts", two_hosts.hits(options.traces))
    if "peers" in options.only:
        pairings = peers.measure(options.rounds)
        rewrite(page, "leads", standings.leads(pairings))
        rewrite(page, "rates", standings.rates(pairings))
        standings.plot(pairings, options.docs / "peers.svg")
    print(f"{page} is up to date. Its headline figures are repeated in README.md.")


if __name__ == "__main__":
    main()
