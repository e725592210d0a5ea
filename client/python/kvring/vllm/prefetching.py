"""Reads the hits of the requests that wait in vLLM's queue, where waiting for a read is free.

Nothing is pinned, so what is read for the back of a long queue could evict what was read for its
front. It therefore reads ahead only as many blocks as the engine has, and fewer after a request
has found its blocks evicted.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvring.connector.lookups import Lookups
from kvring.connector.search import Search
from kvring.vllm.groups import Geometry

_MAX_REQUESTS = 32  # from the front of the queue
_MAX_IN_FLIGHT = 4  # they share the disk, so each further one delays the first
_GROWTH_SHARE = 0.25  # of a hit that was still there at its turn


@dataclass(order=True)
class _Entry:
    rank: tuple[int, float, str]
    request: Any = field(compare=False)


def _needs_probe(search: Search) -> bool:
    """In a long wait, a hit in RAM can move to the SSD. One that was read is not read twice."""
    is_left_alone = search.probe or search.prefetch or search.prefetched is not None
    return not is_left_alone and search.asked_at is None and search.is_estimate_old


class Prefetcher:
    def __init__(self, geometry: Geometry, engine_blocks: int) -> None:
        self._geometry = geometry
        self._max_blocks = self._budget_blocks = engine_blocks
        self._queue: list[_Entry] = []
        self._entries: dict[str, _Entry] = {}
        self._ahead_blocks = 0

    def add(self, request: Any) -> None:
        if request.request_id not in self._entries:
            entry = _Entry((request.priority, request.arrival_time, request.request_id), request)
            self._entries[request.request_id] = entry
            bisect.insort(self._queue, entry)

    def remove(self, request: Any, search: Search | None) -> None:
        if entry := self._entries.pop(request.request_id, None):
            del self._queue[bisect.bisect_left(self._queue, entry)]
        if search and search.was_evicted:
            self._budget_blocks = min(self._budget_blocks, self._ahead_blocks) // 2
        elif search and search.prefetched:
            growth = _GROWTH_SHARE * self._geometry.blocks_of(search.prefetched)
            self._budget_blocks = min(self._budget_blocks + max(int(growth), 1), self._max_blocks)

    def end_step(self, lookups: Lookups, search_of: Callable[[Any], Search | None]) -> None:
        """vLLM makes a step as soon as it has added a request. The next may be far off, so the
        probes are waited for."""
        searches = [s for entry in self._queue[:_MAX_REQUESTS] if (s := search_of(entry.request))]
        new = [search for search in searches if _needs_probe(search)]
        for search in new:
            lookups.probe(search, lookups.blind_timeout)
        if new and new[-1].probe:
            lookups.wait(new[-1].probe)
        for search in searches:
            if search.probe or search.prefetch:
                lookups.collect(search)
        if not lookups.has_waiting_reads():
            self._read_ahead(lookups, searches)

    def _read_ahead(self, lookups: Lookups, searches: list[Search]) -> None:
        blocks = in_flight = 0
        for search in searches:
            if not (found := search.found):
                continue
            needed = self._geometry.blocks_of(found)  # those in RAM already need their room too
            if search.needs_reads and not search.prefetch and lookups.pays(search, found):
                fell_short = search.prefetched is not None
                has_room = not blocks or blocks + needed <= self._budget_blocks
                if fell_short or not has_room or in_flight >= _MAX_IN_FLIGHT:
                    break
                lookups.prefetch(search)
            blocks += needed
            in_flight += search.prefetch is not None
        self._ahead_blocks = blocks or self._ahead_blocks
