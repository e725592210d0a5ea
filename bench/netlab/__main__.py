"""Measures fetches over capped flows and beside a slow owner, and rewrites the docs' table."""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np

from netlab.hosts import Host, Site
from netlab.lab import UnavailableError
from report.tables import figure, judged, rewrite, spread, table

_MIB = 1 << 20
# Low enough that two processors can encrypt and decrypt all that the caps let through.
_FLOW_RATE = 50e6
_OWNER_RATE = 100e6
_PROMPTS = 16
_LISTEN = ("--listen", "0.0.0.0:7101")


def _streams(rounds: int) -> list[str]:
    block_bytes, blocks = 2 * _MIB, 64
    pool = ("--pool-size", 2 * blocks * block_bytes)
    with Site() as site:
        owner = Host(site, block_bytes, blocks, *pool, *_LISTEN)
        requesters = [Host(site, block_bytes, blocks, *pool, "--peer-streams", n) for n in (4, 1)]
        owner.save("prompt")
        owner.machine.limit_each_flow(_FLOW_RATE)
        seconds = [[host.fetch_seconds("prompt") for host in requesters] for _ in range(rounds)]
    four, one = np.quantile(blocks * block_bytes / 1e6 / np.array(seconds), [0.1, 0.5, 0.9], 0).T
    ratio = four[1] / one[1]
    return [
        f"128 MiB, with each flow capped at {_FLOW_RATE / 1e6:.0f} MB/s",
        f"4 streams, {spread(four, ' MB/s')}",
        f"1 stream, {spread(one, ' MB/s')}",
        judged(figure(ratio), ratio >= 3.5),
        "≥ 3.5",
    ]


def _slow_owner(block_bytes: int, blocks: int, lookups: int) -> list[str]:
    """Two requesters take turns. The slow owner holds the prompts of the first alone.

    Neither has fetched before, so what it costs to find the slow one out is counted.
    """
    prompt_bytes = blocks * block_bytes
    with Site() as site:
        pool = ("--pool-size", 3 * _PROMPTS * prompt_bytes)
        *fast, slow = (Host(site, block_bytes, blocks, *pool, *_LISTEN) for _ in range(3))
        requesters = {
            name: Host(site, block_bytes, blocks, "--pool-size", "256MiB")
            for name in ("with", "without")
        }
        for prompt in range(_PROMPTS):
            for owner in (slow, *fast):
                owner.save(f"with {prompt}")
            for owner in fast:
                owner.save(f"without {prompt}")
        for owner in fast:
            owner.machine.limit_link(_OWNER_RATE)
        slow.machine.limit_link(_OWNER_RATE / 100)
        seconds = [
            [host.fetch_seconds(f"{name} {turn % _PROMPTS}") for name, host in requesters.items()]
            for turn in range(lookups)
        ]
    beside, alone = np.quantile(1000 * np.array(seconds), [0.5, 0.95, 1], 0).T
    ratio = beside[1] / alone[1]
    size = f"{block_bytes // _MIB} MiB" if block_bytes >= _MIB else f"{block_bytes >> 10} KiB"
    times = "p95 {1} ms (p50 {0}, worst {2})".format
    return [
        f"{blocks} blocks of {size}, from two owners at {_OWNER_RATE / 1e6:.0f} MB/s",
        f"With a third at {_OWNER_RATE / 100e6:.0f} MB/s, {times(*map(figure, beside))}",
        f"Without it, {times(*map(figure, alone))}",
        judged(figure(ratio), ratio <= 1.2),
        "≤ 1.2",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("make bench-network", description=__doc__)
    parser.add_argument("--docs", type=Path, default=Path("docs"))
    parser.add_argument("--print", action="store_true", help="leave the docs as they are")
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, 100),
        metavar="N",
        default=5,
        help="fetches over capped flows; there are 30 times as many beside the slow owner",
    )
    options = parser.parse_args()
    try:
        rows = [
            _streams(options.rounds),
            _slow_owner(2 * _MIB, 8, 30 * options.rounds),
            _slow_owner(64 << 10, 64, 30 * options.rounds),
        ]
    except UnavailableError as error:
        raise SystemExit(f"make bench-network: {error}") from None
    text = table(["Fetch", "Measure", "Baseline", "Ratio", "Target"], rows)
    print(text, end="")
    if not options.print:
        rewrite(options.docs / "performance.md", "network", text)


if __name__ == "__main__":
    main()
