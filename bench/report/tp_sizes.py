"""A load of blocks that were saved at another TP size, beside a plain load of the same bytes."""

from __future__ import annotations

import contextlib
import statistics
import time
from pathlib import Path

import numpy as np

import kvring
from kvring.connector import heads
from report.store_kvring import sidecar
from report.tables import figure, judged, spread, table

# Llama 3 8B in bfloat16, with blocks of 16 tokens.
_SIZES = {"L": 32, "B": 128, "H": 8, "N": 16, "C": 512}
_KEYS = [b"%16d" % number for number in range(_SIZES["B"])]
_BLOCKS = np.random.default_rng(0).permutation(_SIZES["B"]).tolist()
_CASES = ((1, 2), (2, 1), (2, 4), (8, 2), (2, 16))
_ORDERS = {"By head, then token": "LBHNC", "By token, then head": "LBNHC"}
_TARGET = 0.7


class _Engine:
    def __init__(self, socket: Path, name: str, ranks: int, order: str, is_by_head: bool) -> None:
        self._socket, self._name, self._order, self._is_by_head = socket, name, order, is_by_head
        self.bytes = 0
        self._ranks = [self._attach(rank, ranks) for rank in range(ranks)]
        self._scheduler = kvring.attach(socket=socket, instance=name)

    def _attach(self, rank: int, ranks: int) -> heads.Shards:
        total = _SIZES["H"]
        sizes = _SIZES | {"H": len(heads.part_of(total, rank, ranks))}
        flat = np.frombuffer(kvring.alloc(int(np.prod(list(sizes.values())))), np.uint8)
        flat[:] = 1
        self.bytes += flat.nbytes
        stored = flat.reshape([sizes[axis] for axis in self._order])
        layers = stored.transpose([self._order.index(axis) for axis in "LBHNC"])
        count = heads.shard_count(total) if self._is_by_head else ranks

        def attach(shard: int, timeout: float | None) -> kvring.Cache:
            part = heads.heads_in_shard(total, shard, count, rank, ranks)
            return kvring.attach(
                list(layers[:, :, part]),
                {"by head": self._is_by_head},
                socket=self._socket,
                instance=self._name,
                shard=shard,
                shards=count,
                timeout=timeout,
            )

        return heads.Shards(heads.part_of(count, rank, ranks), attach)

    def save(self) -> None:
        for rank in self._ranks:
            rank.save(_KEYS, _BLOCKS).wait()

    def load_seconds(self) -> float:
        began = time.perf_counter()
        with self._scheduler.lookup(_KEYS).wait() as hit:
            loads = [rank.load(hit, _BLOCKS) for rank in self._ranks]
            if min(load.wait() for load in loads) < len(_KEYS):
                raise RuntimeError("not all blocks were loaded")
        return time.perf_counter() - began

    def close(self) -> None:
        self._scheduler.close()
        for rank in self._ranks:
            rank.close()


def _cell(saver: int, loader: int, order: str, rounds: int) -> str:
    with sidecar(1 << 30) as socket, contextlib.ExitStack() as stack:
        first, other, plain = (
            stack.enter_context(contextlib.closing(_Engine(socket, name, tp, order, is_by_head)))
            for name, tp, is_by_head in (
                ("a", saver, True),
                ("b", loader, True),
                ("c", loader, False),
            )
        )
        first.save()
        plain.save()
        pairs = [(plain.load_seconds(), other.load_seconds()) for _ in range(rounds + 1)][1:]
    ratios = sorted(base / ours for base, ours in pairs)
    median, rate = statistics.median(ratios), plain.bytes / statistics.median(p[0] for p in pairs)
    ratio = judged(spread((ratios[0], median, ratios[-1])), median >= _TARGET)
    return f"{ratio} of {figure(rate / 1e9)} GB/s"


def loads(rounds: int) -> str:
    rows = [
        [saver, loader, *(_cell(saver, loader, order, rounds) for order in _ORDERS.values())]
        for saver, loader in _CASES
    ]
    return table(["Saved at TP", "Loaded at TP", *_ORDERS], rows)
