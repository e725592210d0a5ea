"""The scheduler's lookups, and the choice between loading a hit and computing it.

A lookup in RAM is answered within the step. One that reads from the SSD or a peer is waited for
only while that pays: for as long as a tier that has lately been fast should take, or else for a
small share of the prompt's compute time. After that, the blocks that have arrived must pay for
the wait so far. A second lookup with no timeout, a snapshot, shows which those are.

A lookup that is given up runs on. Its time teaches the tier's rate, and its hit counts as declined.
"""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import kvring
from kvring.vllm import clock
from kvring.vllm.costs import Costs
from kvring.vllm.stats import LATE, Recorder, tier_of

if TYPE_CHECKING:
    from kvring.vllm.groups import Geometry
    from kvring.vllm.keys import Keys
    from kvring.vllm.settings import Settings

logger = logging.getLogger("vllm.kvring")

# Shares of the time to compute a prompt.
_RISKED_SHARE = 0.02  # on a tier that is not known to be fast
_SILENCE_SHARE = 0.1  # on a sidecar that answers nothing
_MAX_SILENCE_SECONDS = 0.1
_MARGIN = 1.25  # by which the cache must be expected to win, since estimates are rough
_READ_MARGIN = 1.5

_RAM_ANSWER_SECONDS = 0.0003
_MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 0.01, 60.0
_BLIND_TIMEOUT_SECONDS = 0.5  # where nothing is weighed
_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.001, 0.005  # of the scheduler itself, in one step
# A request that waits for room is looked up anew this often, well within a lease's life.
_ANSWER_LIFE_SECONDS = 2.0
_MAX_UNANSWERED = 32  # each may pin a prompt's blocks
_MAX_GIVEN_UP = 64


@dataclass(eq=False)
class Search:
    """The lookup of one request's keys from `first` to `end`. Dropping it releases its hit."""

    keys: Keys
    first: int
    end: int
    is_forced: bool  # its hit is loaded whatever that costs
    lookup: kvring.Lookup
    began_at: float
    wait_ends_at: float
    snapshot: kvring.Lookup | None = None
    hit: kvring.Hit | None = None  # the latest answer, of the lookup or a snapshot
    decided_at: float | None = None
    found: int | None = None  # keys, once the lookup itself has ended
    was_late: bool = False
    used: int | None = None  # keys, once the request has gone on
    # The sidecar says where a block came from only to the first lookup that has it.
    arrived: list[int] = field(default_factory=lambda: [0] * len(kvring.Sources._fields))

    def still_serves(self, first: int, end: int) -> bool:
        """The engine's own cache may have gained blocks since, and that needs no other answer."""
        age = 0 if self.decided_at is None else clock.now() - self.decided_at
        return self.first <= first and self.end == end and age < _ANSWER_LIFE_SECONDS

    def note_arrivals(self, hit: kvring.Hit) -> None:
        self.arrived[1:] = map(sum, zip(self.arrived[1:], hit.sources[1:], strict=True))
        self.arrived[0] = max(sum(hit.sources) - self.read_blocks, 0)

    @property
    def read_blocks(self) -> int:
        return sum(self.arrived[1:])

    @property
    def sources(self) -> kvring.Sources:
        return kvring.Sources(*self.arrived)

    @property
    def stored_end(self) -> int:
        """The sidecar has the keys up to here, whether or not they are loaded."""
        if self.hit is not None and self.found is None:  # it is still reading them
            return self.first + self.hit.found
        return self.hit_end

    @property
    def hit_end(self) -> int:
        return self.first + (self.hit.count if self.hit else 0)


class Lookups:
    def __init__(
        self,
        cache: kvring.Cache,
        settings: Settings,
        geometry: Geometry,
        costs: Costs,
        recorder: Recorder,
    ) -> None:
        self.cache, self._geometry, self._costs, self._recorder = cache, geometry, costs, recorder
        self._cap = settings.lookup_timeout
        self.blind_timeout = self._cap or _BLIND_TIMEOUT_SECONDS
        self._unanswered: weakref.WeakSet[Search] = weakref.WeakSet()
        self._given_up: deque[Search] = deque(maxlen=_MAX_GIVEN_UP)
        self._waited = 0.0
        self.is_busy = False  # other requests are computing
        self.is_connected = True

    # ---- Weighing ----

    def saving(self, first: int, end: int) -> float | None:
        tokens = self._geometry.key_tokens
        return self._costs.prefill(first * tokens, end * tokens)

    def load_seconds(self, first: int, end: int) -> float:
        return self._costs.load(self._geometry.blocks_of(end - first), self.is_busy)

    def gain(self, first: int, end: int) -> float:
        """How much sooner these keys are loaded from RAM than computed."""
        saving = self.saving(first, end)
        return math.inf if saving is None else saving - _MARGIN * self.load_seconds(first, end)

    def _wait_limit(self, first: int, end: int, saving: float) -> float:
        if (gain := self.gain(first, end)) <= 0:
            return 0
        risked = max(_RISKED_SHARE * saving, _RAM_ANSWER_SECONDS)
        read = self._costs.read_ahead(self._geometry.blocks_of(end - first))
        is_fast = read is not None and _READ_MARGIN * read < gain
        return max(risked, _READ_MARGIN * (read or 0)) if is_fast else risked

    def _earned_wait_limit(self, search: Search) -> float:
        """The share of the gain so far that came from waiting."""
        if not search.read_blocks:
            return 0
        share = search.read_blocks / sum(search.arrived)
        return share * self.gain(search.first, search.hit_end)

    # ---- One request ----

    def is_full(self) -> bool:
        return len(self._unanswered) >= _MAX_UNANSWERED

    def begin(self, keys: Keys, first: int, end: int, is_forced: bool) -> Search:
        saving = None if is_forced else self.saving(first, end)
        if saving is None:
            timeout, wait_limit = self.blind_timeout, math.inf
        else:
            timeout = min(max(saving, _MIN_TIMEOUT_SECONDS), self._cap or _MAX_TIMEOUT_SECONDS)
            wait_limit = self._wait_limit(first, end, saving)
        lookup = self.cache.lookup(keys.table(first, end), timeout=timeout)
        now = clock.now()
        search = Search(keys, first, end, is_forced, lookup, now, now + wait_limit)
        if wait_limit:
            self._wait(lookup, wait_limit)
        else:
            self._give_up(search)
        return search

    def keys_to_load(self, search: Search, first: int) -> int | None:
        """How many from `first`. None means to ask again in the next step."""
        if search.decided_at is None and not self._advance(search):
            self._unanswered.add(search)
            return None
        self._unanswered.discard(search)
        end = search.hit_end
        return end - first if end > first and (search.is_forced or self.gain(first, end) > 0) else 0

    def _advance(self, search: Search) -> bool:
        if not self.is_busy:
            self._wait(search.lookup, search.wait_ends_at - clock.now())
        if search.lookup.done():
            search.hit, search.decided_at = self._collect(search), clock.now()
            return True
        if self._can_wait_a_step(search):
            return False
        if search.snapshot is None:
            keys = search.keys.table(search.first, search.end)
            search.snapshot = self.cache.lookup(keys, timeout=0)
            self._wait(search.snapshot, math.inf)
            return self._advance(search)
        if search.snapshot.done():
            search.hit, search.snapshot = search.snapshot.wait(), None
            search.note_arrivals(search.hit)
            search.wait_ends_at = search.began_at + self._earned_wait_limit(search)
            if self._can_wait_a_step(search):
                return False
            if search.hit.found > search.hit.count:
                self._costs.read_was_late()
        else:
            silence = _SILENCE_SHARE * (self.saving(search.first, search.end) or 0)
            if clock.now() < search.wait_ends_at + min(silence, _MAX_SILENCE_SECONDS):
                return False
        self._give_up(search)
        return True

    def _can_wait_a_step(self, search: Search) -> bool:
        return clock.now() + self._costs.step(self.is_busy) < search.wait_ends_at

    def _wait(self, lookup: kvring.Lookup, most: float) -> None:
        """Running requests wait too, so they lose no more than a tenth of a step to one lookup."""
        if self.is_busy:
            most = min(most, max(self._costs.step(True) / 10, _MIN_WAIT_SECONDS))
        if (seconds := min(most, _MAX_WAIT_SECONDS - self._waited)) > 0:
            began = clock.now()
            with contextlib.suppress(TimeoutError):
                lookup.wait(seconds)
            self._waited += clock.now() - began

    def _give_up(self, search: Search) -> None:
        search.decided_at, search.snapshot = clock.now(), None
        self._given_up.append(search)

    def settle(self, search: Search, used_end: int) -> None:
        """The request goes on, with the keys up to `used_end` from one cache or the other."""
        search.used, search.hit = used_end - search.first, None
        self._count_declined(search)

    # ---- Answers ----

    def end_step(self) -> None:
        self._waited = 0
        if self._unanswered:
            self._unanswered -= [search for search in self._unanswered if search.lookup.done()]
        for search in [search for search in self._given_up if search.lookup.done()]:
            self._given_up.remove(search)
            self._collect(search).release()
            self._count_declined(search)

    def has_given_up_lookups(self) -> bool:
        return bool(self._given_up)

    def _count_declined(self, search: Search) -> None:
        if search.found is not None and search.used is not None and search.found > search.used:
            tokens = (search.found - search.used) * self._geometry.key_tokens
            tier = LATE if search.was_late else tier_of(search.sources)
            self._recorder.add("declined_tokens", tier, tokens)

    def _collect(self, search: Search) -> kvring.Hit:
        hit, answered = search.lookup.wait(), search.lookup.error is None
        search.note_arrivals(hit)
        tier = tier_of(search.sources)
        self._recorder.add("lookup_seconds", tier, clock.now() - search.began_at)
        search.found, search.was_late = hit.found, hit.found > hit.count
        if search.was_late:
            self._costs.read_was_late()
        if search.read_blocks:
            self._costs.read(tier, search.read_blocks, search.lookup.seconds)
        if not answered:
            self._recorder.add("failed_lookups", "", 1)
        if answered and not self.is_connected:
            logger.info("kvring: the sidecar answers again")
        elif self.is_connected and not answered:
            problem = self.cache.status().problem or "the sidecar did not answer in time"
            logger.warning("kvring: serving without the cache for now: %s", problem)
        self.is_connected = answered
        return hit
