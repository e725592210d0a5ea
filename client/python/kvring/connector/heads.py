"""Blocks that engines of any tensor-parallel size can share.

They are stored as the largest size would store them, with a shard for each KV head. A rank attaches
once for each shard that it holds, with a view of that head alone. So all sizes are one namespace,
and RAM, the SSD and peers serve them alike. Each copy is an ordinary one, checked as any other.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import kvring

_MAX_HEAD_SHARDS = 16  # each is a client of the sidecar, with a thread there
_MAX_SHARDS = 64  # of an instance
_BRIEF_SECONDS = 0.001

_Copy = TypeVar("_Copy", kvring.Save, kvring.Load)


def shard_count(heads: int, stages: int = 1) -> int:
    """Of each pipeline stage. Where there are many heads, neighbours share a shard."""
    count = heads if heads <= _MAX_HEAD_SHARDS else math.gcd(heads, _MAX_HEAD_SHARDS)
    return max(n for n in range(1, count + 1) if count % n == 0 and n * stages <= _MAX_SHARDS)


def part_of(items: int, part: int, parts: int) -> range:
    """Items are dealt out in order. With more parts than items, neighbours hold the same one."""
    first = part * items // parts
    return range(first, max((part + 1) * items // parts, first + 1))


def why_not(heads: int, shards: int, ranks: int) -> str | None:
    """Of a layer with so many KV heads on all ranks together."""
    pairs = itertools.combinations((heads, shards, ranks), 2)
    # No rank can hold a part of a shard.
    if all(max(pair) % min(pair) == 0 for pair in pairs) and shards >= min(heads, ranks):
        return None
    return f"{heads} KV heads on {ranks} ranks do not fall into {shards} whole shards"


def heads_in_shard(heads: int, shard: int, shards: int, rank: int, ranks: int) -> slice:
    """Where they lie among the rank's own. The shard is one of `part_of(shards, rank, ranks)`."""
    wanted, first = part_of(heads, shard, shards), part_of(heads, rank, ranks).start
    return slice(wanted.start - first, wanted.stop - first)


class Copies(Generic[_Copy]):
    """The saves or loads of several shards as one. It ends only when no byte of any can move."""

    def __init__(self, parts: list[_Copy]) -> None:
        self._parts: list[_Copy] = parts

    @property
    def error(self) -> kvring.Error | None:
        return next((part.error for part in self._parts if part.error), None)

    @property
    def seconds(self) -> float:
        return max(part.seconds for part in self._parts)

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        for part in self._parts:
            left = None if timeout is None else max(began + timeout - time.monotonic(), 0)
            with contextlib.suppress(kvring.Error):
                part.wait(left)
        return min(part.wait() for part in self._parts)

    def wait_layers(self: Copies[kvring.Load], count: int) -> None:
        for part in self._parts:
            part.wait_layers(count)


class Shards:
    """The caches of the shards that one rank holds, as one. `attach` gets a shard and a timeout."""

    def __init__(
        self, shards: Sequence[int], attach: Callable[[int, float | None], kvring.Cache]
    ) -> None:
        self._caches: list[kvring.Cache] = []
        try:
            for shard in shards:
                # A frozen sidecar is waited for once.
                is_silent = self._caches and not self._caches[-1].status().connected
                self._caches.append(attach(shard, _BRIEF_SECONDS if is_silent else None))
        except BaseException:
            self.close()
            raise

    def save(self, *arguments: Any, annexes: Any = None, **options: Any) -> Copies[kvring.Save]:
        first = self._caches[0]
        return self._on_each(
            lambda cache: cache.save(
                *arguments, annexes=annexes if cache is first else None, **options
            )
        )

    def load(self, *arguments: Any, **options: Any) -> Copies[kvring.Load]:
        return self._on_each(lambda cache: cache.load(*arguments, **options))

    def _on_each(self, submit: Callable[[kvring.Cache], _Copy]) -> Copies[_Copy]:
        parts: list[_Copy] = []
        try:
            for cache in self._caches:
                parts.append(submit(cache))
        except BaseException:  # the caller will take the blocks for its own again
            for part in parts:
                part.cancel()
                with contextlib.suppress(kvring.Error):
                    part.wait()
            raise
        return Copies(parts)

    def status(self) -> kvring.Status:
        return min((cache.status() for cache in self._caches), key=lambda one: one.connected)

    def close(self) -> None:
        for cache in self._caches:
            cache.close()
