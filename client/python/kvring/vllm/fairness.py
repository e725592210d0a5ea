"""Keeps a request's place in vLLM's queue while it waits for the cache.

vLLM passes over a request that waits for a lookup or a load. Later ones could then take the
blocks or the place in the batch that it needs, or fill the next steps with a long prompt, and it
would start later than with no cache. So a waiting request has a reservation, and a later one may
pass it only where that does it no harm. Holding one back costs it less than no cache would, since
a request waits only for less time than it would have taken to compute.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from kvring.connector import clock

# vLLM goes on down its queue after each "ask again", at a cost for each request that it meets.
_MAX_PASSED_A_STEP = 64


@dataclass(frozen=True)
class Reservation:
    blocks: int = 0
    places: int = 0  # in the batch
    slack_seconds: float = math.inf  # the longest prefill that may go ahead

    def __add__(self, other: Reservation) -> Reservation:
        return Reservation(
            self.blocks + other.blocks,
            self.places + other.places,
            min(self.slack_seconds, other.slack_seconds),
        )


def _rank(request: Any) -> tuple[int, float]:
    return request.priority, request.arrival_time


class Reservations:
    def __init__(self, places: int) -> None:
        self._places = places
        self._passed = Reservation()  # of those that were asked about earlier in this step
        self._loading: dict[str, tuple[tuple[int, float], float, Reservation]] = {}

    def pass_over(self, blocks: int, slack_seconds: float) -> None:
        self._passed += Reservation(blocks, 1, slack_seconds)

    def load_began(self, request: Any, blocks: int, slack_seconds: float, until: float) -> None:
        """It lapses at `until`, so that a stuck load holds up nobody else for long."""
        reservation = Reservation(blocks, 1, slack_seconds)
        self._loading[request.request_id] = _rank(request), until, reservation

    def release(self, request_id: str) -> None:
        """Once its load has ended, vLLM serves it before any request that has no blocks yet."""
        self._loading.pop(request_id, None)

    def end_step(self) -> None:
        self._passed = Reservation()

    def leave_no_room(self, request: Any, blocks: int, free_blocks: int, running: int) -> bool:
        ahead = self.ahead_of(request)
        return ahead.places > 0 and (
            blocks + ahead.blocks > free_blocks
            or running + ahead.places >= self._places
            or self._passed.places >= _MAX_PASSED_A_STEP
        )

    def ahead_of(self, request: Any) -> Reservation:
        total, now, own = self._passed, clock.now(), _rank(request)
        for rank, until, reservation in self._loading.values():
            if rank <= own and now < until:
                total += reservation
        return total
