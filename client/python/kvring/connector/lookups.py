"""The choice between loading a hit and computing it, and the operations that carry it out.

- A probe decides. It reads nothing, so a hit that is declined costs the SSD and peers nothing.
- A prefetch reads. A request that could run waits for it only while that pays.
- A lookup in RAM pins the hit, at the moment when the engine has found room for the request. Each
  admitted request makes one, also if it loads nothing, since the sidecar counts hits and misses
  by lookups.

A sidecar of release 0.1 cannot probe. There one lookup with a short timeout does all three.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import math
from collections import defaultdict, deque
from typing import Any, Protocol

import kvring
from kvring.connector import clock
from kvring.connector.costs import Costs
from kvring.connector.search import ANSWER_LIFE_SECONDS, Pending, ReadWait, Search, Searcher
from kvring.connector.settings import CommonSettings
from kvring.connector.stats import LATE, Recorder, tier_of

# Shares of the time to compute a prompt.
_RISKED_SHARE = 0.02  # on the directory, and on reads before their estimate is checked
_SILENCE_SHARE = 0.1  # on a sidecar that answers nothing
_BLIND_READ_SHARE = 0.25  # on reads that nobody has estimated
_MAX_SILENCE_SECONDS = 0.1
_MARGIN = 1.25  # by which the cache must be expected to win, since estimates are rough
_READ_MARGIN = 1.5

_MIN_DIRECTORY_SECONDS = 0.002
_MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 0.01, 60.0
_BLIND_TIMEOUT_SECONDS = 0.5  # where nothing is weighed
# Of the scheduler itself, in one step. Lookups have their own, so that probes cannot use it up.
_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.001, 0.005
_MAX_UNANSWERED = 32
_MAX_ADMITTED = 256


class Geometry(Protocol):
    """What the choice needs to know of an engine's blocks."""

    @property
    def key_tokens(self) -> int: ...

    @property
    def has_window(self) -> bool: ...

    def blocks_of(self, keys: int) -> int:
        """In all groups, what a hit of so many keys loads."""


class Lookups:
    def __init__(
        self,
        cache: Searcher,
        settings: CommonSettings,
        geometry: Geometry,
        costs: Costs,
        recorder: Recorder,
        logger: logging.Logger,
    ) -> None:
        self._logger = logger
        self.cache, self._geometry, self._costs, self._recorder = cache, geometry, costs, recorder
        self._cap = settings.lookup_timeout or _MAX_TIMEOUT_SECONDS
        self.blind_timeout = settings.lookup_timeout or _BLIND_TIMEOUT_SECONDS
        self._unanswered: set[Search] = set()  # those that were passed over in this step
        self._pinning: set[Search] = set()  # those with a lookup, and no blocks yet
        self._admitted: deque[Search] = deque()  # those with answers still to come
        self._step = 0
        self._waited: defaultdict[bool, float] = defaultdict(float)  # by whether it was a lookup
        self.is_busy = False  # other requests are computing
        self.is_connected = True
        self.relay_steps = 0  # that an answer takes from the engine's other hosts

    # ---- Weighing ----

    def saving(self, first: int, end: int) -> float | None:
        tokens = self._geometry.key_tokens
        return self._costs.prefill(first * tokens, end * tokens)

    def load_seconds(self, first: int, end: int) -> float:
        relayed = self.relay_steps * self._costs.step(self.is_busy)
        return relayed + self._costs.load(self._geometry.blocks_of(end - first), self.is_busy)

    def gain(self, first: int, end: int) -> float:
        """How much sooner these keys are loaded from RAM than computed."""
        saving = self.saving(first, end)
        return math.inf if saving is None else saving - _MARGIN * self.load_seconds(first, end)

    def pays(self, search: Search, count: int) -> bool:
        """Whether so many of its keys would be loaded, if they were in RAM."""
        return search.is_forced or self.gain(search.first, search.first + count) > 0

    def _stake(self, search: Search) -> float | None:
        """The time to compute all its keys. None if that is not weighed."""
        return None if search.is_forced else self.saving(search.first, search.end)

    def _read_gain(self, search: Search, had: int, count: int) -> float:
        first = search.first
        return self.gain(first, first + count) - max(self.gain(first, first + had), 0)

    def _blind_read_seconds(self, search: Search) -> float:
        if (stake := self._stake(search)) is None:
            return self.blind_timeout
        return min(max(_BLIND_READ_SHARE * stake, _MIN_TIMEOUT_SECONDS), self._cap)

    def _seconds_to_next_probe(self, search: Search, wait: ReadWait) -> float | None:
        """For a request that could run, by its latest estimate. None declines the rest.

        An estimate can be wrong, so it is renewed each time that the wait has doubled. Reads that
        are overdue are waited for only while what has arrived saves more than the wait has cost.
        """
        assert search.estimate
        waited, step = clock.now() - wait.began_at, self._costs.step(self.is_busy)
        if (stake := self._stake(search)) is None:
            return self.blind_timeout - waited if waited < self.blind_timeout else None
        gain = self._read_gain(search, search.ram_count, search.found)
        earned = self._read_gain(search, wait.ram_count, search.ram_count)
        risked = max(_RISKED_SHARE * stake, _MIN_WAIT_SECONDS)
        allowed = max(risked, _READ_MARGIN * wait.expected_seconds, earned - step)
        left = min(allowed, min(earned + gain, self._cap) - step) - waited
        # The end of the reads is seen only between steps.
        if left <= 0 or _MARGIN * max(search.estimate.seconds, step) >= gain:
            return None
        return min(max(risked, waited), left)

    def _expect_answer(self, search: Search, within: float) -> None:
        stake = self._stake(search)
        silence = math.inf if stake is None else min(_SILENCE_SHARE * stake, _MAX_SILENCE_SECONDS)
        search.answer_due_at = clock.now() + within + silence
        search.overdue_step = None

    # ---- Operations ----

    def probe(self, search: Search, timeout: float) -> None:
        search.probe = self.cache.probe(search.table, timeout=timeout)
        search.probed_at = clock.now()
        self._expect_answer(search, timeout / 2)  # the directory gets half

    def _probe_briefly(self, search: Search) -> None:
        if (stake := self._stake(search)) is None:
            self.probe(search, self.blind_timeout)
        else:
            directory = max(_RISKED_SHARE * stake, _MIN_DIRECTORY_SECONDS)
            self.probe(search, min(2 * directory, self._cap))

    def prefetch(self, search: Search) -> None:
        """It is cancelled when its request leaves the queue."""
        timeout = max(self._cap, _MAX_TIMEOUT_SECONDS)
        search.prefetch = self.cache.prefetch(search.table, timeout=timeout)

    def _look_up(self, search: Search, timeout: float | None = None) -> None:
        """Without a timeout, in RAM alone."""
        search.lookup = self.cache.lookup(search.table, timeout=timeout, ram_only=timeout is None)
        self._expect_answer(search, timeout or 0)
        self._pinning.add(search)

    def wait(
        self, operation: Pending[Any], most: float = math.inf, is_lookup: bool = False
    ) -> None:
        """Running requests wait too, so they lose no more than a tenth of a step to one answer."""
        if self.is_busy:
            most = min(most, max(self._costs.step(True) / 10, _MIN_WAIT_SECONDS))
        if (seconds := min(most, _MAX_WAIT_SECONDS - self._waited[is_lookup])) > 0:
            began = clock.now()
            with contextlib.suppress(TimeoutError):
                operation.wait(seconds)
            self._waited[is_lookup] += clock.now() - began

    def collect(self, search: Search) -> None:
        """Takes the answers that have come."""
        if search.probe and search.probe.done():
            self._take_estimate(search, search.probe)
        if search.prefetch and search.prefetch.done():
            search.prefetched, search.prefetch = search.prefetch.wait(), None
            search.ram_count = max(search.ram_count, search.prefetched)
            search.end_reading()  # a probe under way may have looked before the last block came
        if search.lookup and search.hit is None and search.lookup.done():
            search.hit = search.lookup.wait()
            search.answer_step, search.answered_at = self._step, clock.now()
            self._note_answer(search.lookup.error)

    def _take_estimate(self, search: Search, probe: kvring.Probe) -> None:
        estimate, search.probe = probe.wait(), None
        search.was_evicted |= estimate.known and estimate.ram_count < (search.prefetched or 0)
        search.estimate, search.ram_count = estimate, estimate.ram_count
        if search.needs_reads:
            search.prefetched = None  # it may be tried again
        search.cannot_probe = probe.error is not None and probe.error.errno == errno.EOPNOTSUPP
        if not search.cannot_probe:
            self._note_answer(probe.error, is_counted=False)

    def _note_answer(self, error: kvring.Error | None, is_counted: bool = True) -> None:
        if error and is_counted:
            self._recorder.add("failed_lookups", "", 1)
        if not error and not self.is_connected:
            self._logger.info("kvring: the sidecar answers again")
        elif error and self.is_connected:
            problem = self.cache.status().problem or "the sidecar did not answer in time"
            self._logger.warning("kvring: serving without the cache for now: %s", problem)
        self.is_connected = not error

    # ---- A request that the engine has reached ----

    def is_full(self) -> bool:
        return len(self._unanswered) >= _MAX_UNANSWERED

    def keys_to_load(self, search: Search, first: int) -> int | None:
        """How many from `first`. None means to ask again in the next step."""
        if self._needs_probe(search):
            self._probe_briefly(search)
        if search.asked_at is None:
            search.asked_at = clock.now()
        if self.pays(search, search.end - search.first) and not self._advance(search):
            self._unanswered.add(search)
            return None
        if search.decided_at is None:
            search.decided_at = clock.now()
        end = search.hit_end
        return end - first if end > first and (search.is_forced or self.gain(first, end) > 0) else 0

    def _needs_probe(self, search: Search) -> bool:
        """While it was in the queue, its blocks may have been saved or evicted."""
        if search.lookup:
            return False
        if search.asked_at is None:
            return True
        if search.decided_at is None or search.probe:
            return False
        # It waits for room, which may come in this step.
        return search.prefetch is not None or search.is_estimate_old

    def _advance(self, search: Search) -> bool:
        """Whether there is nothing more to wait for."""
        if search.lookup:
            return self._await_lookup(search)
        if search.probe:
            self.wait(search.probe)
        self.collect(search)
        if search.probe and search.decided_at is None:
            if clock.now() < search.answer_due_at:
                return False
            search.ram_count = 0  # an earlier answer would only lead to a second wait, for the pin
            return True
        if search.cannot_probe:
            self._look_up(search, self._blind_read_seconds(search))
            return self._await_lookup(search)
        return search.decided_at is not None or not search.needs_reads or self._await_reads(search)

    def _await_lookup(self, search: Search) -> bool:
        assert search.lookup
        if search.hit is None and clock.now() < search.answer_due_at:
            self.wait(search.lookup, is_lookup=True)
        self.collect(search)
        if search.overdue_step is None and clock.now() >= search.answer_due_at:
            search.overdue_step = self._step
        return search.hit is not None or (
            search.overdue_step is not None and self._step >= search.overdue_step + self.relay_steps
        )

    def _await_reads(self, search: Search) -> bool:
        assert search.estimate
        now, wait = clock.now(), search.read_wait
        is_new = wait is None
        if wait is None:
            wait = ReadWait(now, search.ram_count, search.estimate.seconds)
        elif not search.prefetch:  # it ended short
            return True
        elif wait.next_probe_at is not None and now >= wait.next_probe_at:
            wait.next_probe_at = None
            self._probe_briefly(search)
            return self._advance(search)
        if wait.next_probe_at is None:
            if (seconds := self._seconds_to_next_probe(search, wait)) is None:
                return True
            search.read_wait, wait.next_probe_at = wait, now + seconds
        if not search.prefetch:
            self.prefetch(search)
        assert search.prefetch
        if is_new or not self.is_busy:
            self.wait(search.prefetch, wait.next_probe_at - now)
            self.collect(search)
        return search.prefetch is None

    def pin(self, search: Search, end: int) -> bool:
        """For the moment when there is room. Whether the keys up to `end` can be loaded."""
        if search.lookup is None:
            # Other hosts were not probed, and may have to read what this one has in RAM.
            may_read = self.relay_steps and not search.needs_reads
            self._look_up(search, self._blind_read_seconds(search) if may_read else None)
        self._await_lookup(search)
        # A window's blocks are pinned only where the hit ends.
        return search.hit_end == end if self._geometry.has_window else search.hit_end >= end

    def settle(self, search: Search, used_end: int, is_loaded: bool) -> None:
        """The request goes on, with the keys up to `used_end` from one cache or the other."""
        search.used = used_end - search.first
        if search.prefetch:
            search.end_reading()
        if search.lookup is None:
            self._look_up(search)
        self._pinning.discard(search)
        if is_loaded:  # the load now owns the hit
            self._record(search)
            return
        self._admitted.append(search)
        if len(self._admitted) > _MAX_ADMITTED:
            self._admitted.popleft().cancel()

    def drop(self, search: Search) -> None:
        search.cancel()
        self._pinning.discard(search)

    def find(self, search: Search) -> int:
        """All of that at once, for an engine that has nothing else to do meanwhile. Returns how
        many keys to load from `search.hit`, which the caller then releases."""
        while (keys := self.keys_to_load(search, search.first)) is None or (
            keys and not self.pin(search, search.first + keys)
        ):
            self.end_step()
        self.settle(search, search.first + keys, bool(keys))
        self.end_step()
        return keys

    # ---- Each step ----

    def has_waiting_reads(self) -> bool:
        """Of a request that could run."""
        return any(search.prefetch for search in self._unanswered)

    def end_step(self) -> None:
        for search in list(self._pinning):
            self.collect(search)
            if search.hit is not None and self._is_pin_stale(search):
                search.ram_count = search.hit.count
                search.unpin()
                self._pinning.discard(search)
        for search in list(self._admitted):
            self.collect(search)
            if search.hit is not None and not search.probe:
                self._admitted.remove(search)
                self._record(search)
                search.unpin()
        self._unanswered.clear()
        self._waited.clear()
        self._step += 1

    def _is_pin_stale(self, search: Search) -> bool:
        """The answer came too late for its step, and since then there has been no room."""
        if search.cannot_probe:  # only a lookup can answer again
            return clock.now() - search.answered_at > ANSWER_LIFE_SECONDS
        return search.answer_step + 1 < self._step

    def needs_more_steps(self) -> bool:
        return bool(self._admitted)

    def _record(self, search: Search) -> None:
        assert search.hit is not None
        hit, estimate = search.hit, search.estimate
        tier = tier_of(estimate.bytes if estimate and estimate.count > hit.count else hit.sources)
        seconds = (search.decided_at or 0) - (search.asked_at or 0)
        self._recorder.add("lookup_seconds", tier, seconds)
        if search.found > search.used:
            was_waited_for = search.read_wait is not None or search.cannot_probe
            is_late = was_waited_for and search.found > hit.count
            tokens = (search.found - search.used) * self._geometry.key_tokens
            self._recorder.add("declined_tokens", LATE if is_late else tier, tokens)
