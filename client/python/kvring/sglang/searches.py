"""A request's lookup and its load, as futures that SGLang asks about in every step.

No thread works on them: each question moves them on. Each rank chooses for itself, and
`queue` takes the shortest choice.
"""

from __future__ import annotations

import contextlib
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import kvring
from kvring.connector import clock
from kvring.connector.costs import Costs
from kvring.connector.lookups import Lookups
from kvring.connector.search import Search
from kvring.connector.stats import Recorder, tier_of
from kvring.sglang.copies import Copy
from kvring.sglang.settings import logger


class QueueLookups(Lookups):
    cache: kvring.Cache

    def look_ahead(self, search: Search) -> bool | None:
        """Whether a request that cannot start yet has a hit worth loading. None is to ask again."""
        if search.probe is None and search.estimate is None:
            self._probe_briefly(search)
        if search.probe:
            self.wait(search.probe)
        self.collect(search)
        if search.probe and clock.now() < search.answer_due_at:
            return None
        return search.cannot_probe or (search.found > 0 and self.pays(search, search.found))

    def pin_shorter(self, search: Search, pages: int) -> bool:
        """In place of its hit, since another rank has only so many pages."""
        search.unpin()
        search.table = search.table[:pages]
        is_pinned = self.pin(search, search.first + pages)
        self._pinning.discard(search)
        if not is_pinned:
            search.cancel()
        return is_pinned


@dataclass
class Finding:
    """What one rank makes of a request."""

    request: Any
    search: Search
    first_hash: str  # SGLang's
    pages: int = 0  # pinned, and to be loaded now
    is_for_later: bool = False


class Searching(Future[Any]):
    """Gives a Finding. Before the request's turn it reads and pins nothing."""

    def __init__(self, lookups: QueueLookups, finding: Finding, has_turn: bool) -> None:
        super().__init__()
        self._lookups, self.finding, self._has_turn = lookups, finding, has_turn

    def done(self) -> bool:
        if not super().done():
            try:
                if self._decide() if self._has_turn else self._look_ahead():
                    self.set_result(self.finding)
            except kvring.Error:  # too many keys, or the engine has left its namespace
                self.cancel()
        return super().done()

    def _look_ahead(self) -> bool:
        search = self.finding.search
        has_hit = self._lookups.look_ahead(search)
        if has_hit is False:
            self._lookups.settle(search, search.first, is_loaded=False)
        self.finding.is_for_later = bool(has_hit)
        return has_hit is not None

    def _decide(self) -> bool:
        lookups, search = self._lookups, self.finding.search
        pages = lookups.keys_to_load(search, search.first)
        if pages and not lookups.pin(search, search.first + pages):
            pages = lookups.keys_to_load(search, search.first) if search.hit is not None else None
        if pages is None:
            return False
        lookups.settle(search, search.first + pages, is_loaded=pages > 0)
        self.finding.pages = pages
        return True

    def cancel(self) -> bool:
        if not super().done() or self.finding.pages:
            self._lookups.drop(self.finding.search)
        return super().cancel()


class Loading(Future[bool]):
    """Gives whether every page has arrived, and only once nothing writes to them any more."""

    def __init__(
        self,
        copy: Copy,
        finding: Finding,
        lookups: Lookups,
        costs: Costs,
        recorder: Recorder,
        page: int,
    ) -> None:
        super().__init__()
        self._copy, self._finding, self._page = copy, finding, page
        self._lookups, self._costs, self._recorder = lookups, costs, recorder
        self._is_wanted = True
        copy.start()

    def done(self) -> bool:
        if not super().done():
            self._copy.start()
            if self._copy.has_ended():
                self.set_result(self._end())
        return super().done()

    def wait_briefly(self) -> None:
        """A short load then needs no step of its own."""
        if self._copy.operation:
            with contextlib.suppress(kvring.Error):
                self._lookups.wait(self._copy.operation)

    def cancel(self) -> bool:
        self._is_wanted = False
        self._copy.cancel()
        return False  # SGLang frees the pages of a cancelled future at once

    def drain(self) -> None:
        self.cancel()
        self._copy.wait()
        self.done()

    def _end(self) -> bool:
        copy, search = self._copy, self._finding.search
        assert search.hit is not None
        sources = search.hit.sources
        search.unpin()
        if not copy.is_whole():
            if self._is_wanted:
                rid, problem = self._finding.request.rid, copy.problem or "its hit was short"
                logger.warning("kvring: recomputing request %s: %s", rid, problem)
                self._recorder.add("failed_loads", tier_of(sources), 1)
            return False
        assert copy.operation
        self._costs.loaded(copy.blocks, copy.operation.seconds)
        self._recorder.add("load_seconds", tier_of(sources), clock.now() - copy.began_at)
        self._recorder.add_by_tier("loaded_bytes", copy.nbytes, sources)
        self._recorder.add_by_tier("hit_tokens", copy.keys * self._page, sources)
        return True
