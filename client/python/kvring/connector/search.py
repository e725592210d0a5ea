"""What is known of one request's hit, from its first probe until the request is admitted.

A probe says where the hit is, a prefetch brings it into RAM, and a lookup pins it. Counts are in
keys from `first`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import kvring
from kvring.connector import clock

# A request that waits is asked about anew this often, well within a lease's life.
ANSWER_LIFE_SECONDS = 2.0

_Result_co = TypeVar("_Result_co", covariant=True)


class Pending(Protocol[_Result_co]):
    """An operation on one host, or on all of an engine's."""

    @property
    def error(self) -> kvring.Error | None: ...
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> _Result_co: ...
    def cancel(self) -> bool: ...


class Searcher(Protocol):
    """A cache, or `hosts.Hosts`."""

    def probe(self, keys: memoryview, *, timeout: float) -> kvring.Probe: ...
    def prefetch(self, keys: memoryview, *, timeout: float) -> Pending[int]: ...
    def lookup(
        self, keys: memoryview, *, timeout: float | None, ram_only: bool
    ) -> Pending[kvring.Hit]: ...
    def hint(self, keys: memoryview, *_: Any, **__: Any) -> kvring.Hint: ...
    def status(self) -> kvring.Status: ...


@dataclass(eq=False)
class Search:
    table: memoryview  # the keys, packed once for every operation
    first: int
    end: int
    is_forced: bool  # its hit is loaded whatever that costs

    probe: kvring.Probe | None = None  # until its answer is taken
    cannot_probe: bool = False  # the sidecar is of release 0.1
    probed_at: float = -math.inf
    estimate: kvring.Estimate | None = None
    ram_count: int = 0  # by the latest probe or prefetch

    prefetch: Pending[int] | None = None  # until its answer is taken
    prefetched: int | None = None  # what the last one left in RAM
    was_evicted: bool = False  # some of that, before the request's turn

    asked_at: float | None = None  # when the engine first reached the request
    read_wait: ReadWait | None = None
    decided_at: float | None = None  # from then on, it waits for no read

    lookup: Pending[kvring.Hit] | None = None
    answer_due_at: float = math.inf  # of the probe or lookup. Later, the sidecar counts as silent
    overdue_step: int | None = None  # in which that time was first seen to have passed
    hit: kvring.Hit | None = None
    answer_step: int = 0
    answered_at: float = 0

    used: int = 0  # once it is admitted: what it has from one cache or the other

    def serves(self, first: int, end: int) -> bool:
        """The engine's own cache may have gained blocks since. A lease is still good then."""
        return end == self.end and (self.first <= first if self.lookup else self.first == first)

    @property
    def hit_end(self) -> int:
        """The keys up to here can be loaded now."""
        if self.lookup:
            return self.first + (self.hit.count if self.hit else 0)
        return self.first + self.ram_count

    @property
    def found(self) -> int:
        """In RAM or elsewhere."""
        return max(self.estimate.count if self.estimate else 0, self.hit.found if self.hit else 0)

    @property
    def is_estimate_old(self) -> bool:
        return clock.now() - self.probed_at > ANSWER_LIFE_SECONDS

    @property
    def needs_reads(self) -> bool:
        return self.lookup is None and self.ram_count < self.found

    def end_reading(self) -> None:
        for operation in (self.probe, self.prefetch):
            if operation:
                operation.cancel()
        self.probe = self.prefetch = None

    def cancel(self) -> None:
        self.end_reading()
        if self.lookup:
            self.lookup.cancel()
        self.unpin()

    def unpin(self) -> None:
        if self.hit is not None:
            self.hit.release()
        self.lookup = self.hit = None


@dataclass
class ReadWait:
    """Of a request that could run, for its prefetch."""

    began_at: float
    ram_count: int  # at its beginning
    expected_seconds: float  # by the estimate at its beginning
    next_probe_at: float | None = None  # None until the latest estimate has been weighed
