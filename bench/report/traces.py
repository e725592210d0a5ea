"""Traces in Mooncake's format, and the best that any policy could do on one."""

from __future__ import annotations

import bz2
import gzip
import heapq
import json
import lzma
from collections.abc import Sequence
from pathlib import Path
from typing import Any

BLOCK_TOKENS = 512


def name_of(trace: Path) -> str:
    return trace.name.split(".")[0]


def read(trace: Path) -> list[list[int]]:
    """The ids of each request's whole blocks."""
    openers: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
    with openers.get(trace.suffix, open)(trace, "rb") as lines:
        requests = map(json.loads, filter(bytes.strip, lines))
        return [each["hash_ids"][: each["input_length"] // BLOCK_TOKENS] for each in requests]


def optimum_percent(requests: Sequence[list[int]], pool_blocks: int) -> float:
    """Belady's rule: after each request, the blocks go that are needed last, tails first."""
    next_use: dict[int, int] = {}
    next_uses = []
    for number in reversed(range(len(requests))):
        next_uses.append([next_use.get(block, len(requests)) for block in requests[number]])
        next_use.update(dict.fromkeys(requests[number], number))
    held = [0] * (len(requests) + 1)  # blocks, by the request that needs them next
    latest: list[int] = []
    hits = count = 0
    for number, uses in enumerate(reversed(next_uses)):
        hits += held[number]
        count += len(uses) - held[number]
        for use in uses:
            if not held[use]:
                heapq.heappush(latest, -use)
            held[use] += 1
        while count > pool_blocks:
            evicted = min(held[-latest[0]], count - pool_blocks)
            held[-latest[0]] -= evicted
            count -= evicted
            if not held[-latest[0]]:
                heapq.heappop(latest)
    return 100 * hits / sum(map(len, requests))
