"""The hits of an engine with a rank on each of two hosts, beside one with both on one host."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import kvring
from kvring.connector.hosts import Hosts, Relay
from report import traces
from report.store_kvring import sidecar
from report.tables import judged, table

_SHARD_BYTES = 8 << 10
_POOL_BLOCKS = (2000, 5000, 10_000)
_MAX_POINTS_LOST = 1


class _Rank:
    """The first word of a block is its id and the rank's number, and each load checks that."""

    def __init__(self, socket: Path, number: int, blocks: int, is_alone: bool) -> None:
        self._number = number
        self._words = np.frombuffer(kvring.alloc(blocks * _SHARD_BYTES), "i8").reshape(blocks, -1)
        shard, shards = (0, 1) if is_alone else (number, 2)
        self.cache = kvring.attach(
            self._words, socket=socket, instance="engine", shard=shard, shards=shards
        )

    def serve(self, ids: list[int], keys: list[bytes], hit: int, token: kvring.Token) -> None:
        wanted = 2 * np.array(ids) + self._number
        self._words[: len(ids), 0] = -1
        self.cache.load(token, range(hit)).wait()
        if not np.array_equal(self._words[:hit, 0], wanted[:hit]):
            raise RuntimeError("wrong bytes were loaded")
        self._words[: len(ids), 0] = wanted
        if hit < len(ids):
            self.cache.save(keys[hit:], range(hit, len(ids)), keys[hit - 1] if hit else None).wait()


def _hit_percent(requests: Sequence[list[int]], host_blocks: Sequence[float]) -> float:
    """A host has so many whole blocks' worth of RAM. The second rank is on the last."""
    longest, is_one = max(map(len, requests)), len(host_blocks) == 1
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(sidecar(int(n * 2 * _SHARD_BYTES))) for n in host_blocks]
        ranks = [
            _Rank(sockets[-number], number, longest, is_alone=not is_one) for number in range(2)
        ]
        near, far = (kvring.attach(socket=sockets[n], instance="engine") for n in (0, -1))
        for cache in (near, far, *(rank.cache for rank in ranks)):
            stack.enter_context(cache)
        hosts = Hosts(near, "near", [] if is_one else ["far"], False, logging.getLogger(__name__))
        relay, hits = Relay(far, "far"), 0
        for ids in requests:
            keys = [b"%16d" % block for block in ids]
            lookup = hosts.lookup(memoryview(b"".join(keys)).cast("B", (len(keys), 16)))
            while not lookup.done():
                relay.ask(hosts.take_questions())
                hosts.receive(relay.take_answers())
                with contextlib.suppress(TimeoutError):
                    lookup.wait(1)
            with lookup.wait() as hit:
                tokens = hit.token, getattr(hit, "tokens", {}).get("far", hit.token)
                for rank, token in zip(ranks, tokens, strict=True):
                    rank.serve(ids, keys, hit.count, token)
            relay.ask(hosts.take_questions())
            hits += hit.count
    return 100 * hits / sum(map(len, requests))


def hits(paths: Sequence[Path]) -> str:
    rows = []
    for trace in paths:
        requests = [ids for ids in traces.read(trace) if ids]
        for blocks in _POOL_BLOCKS:
            one, two, unequal = (
                _hit_percent(requests, [share * blocks for share in shares])
                for shares in ([1], [0.5, 0.5], [0.5, 0.6])
            )
            cells = (judged(f"{p:.1f}%", p >= one - _MAX_POINTS_LOST) for p in (two, unequal))
            rows.append([traces.name_of(trace), f"{blocks:,}", f"{one:.1f}%", *cells])
    heading = ["Trace", "Blocks in RAM", "One host", "Two hosts", "One of them a fifth larger"]
    return table(heading, rows)
