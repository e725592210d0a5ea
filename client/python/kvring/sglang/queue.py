"""When a waiting request looks for its hit.

SGLang would load every hit as its request arrives, so the back of a long queue would evict the
front. Here a hit that must wait is only read into the sidecar's RAM, and is loaded at its turn.
Everything here but the reads is the same on all ranks.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kvring
from kvring.connector.lookups import Lookups
from kvring.connector.search import Search

_MAX_READS = 4
_MAX_READ_AHEAD = 32  # requests


@dataclass
class _Deferred:
    request: Any
    search: Search | None
    first_hash: str
    is_due: bool = False  # it looks in the next step
    was_read: bool = False


class Queue:
    def __init__(self, scheduler: Any, tree: Any, look: Callable[[Any], None]) -> None:
        self._scheduler, self._tree, self._look = scheduler, tree, look
        self._page = tree.page_size
        self._deferred: dict[Any, _Deferred] = {}  # by SGLang's handle
        self._due_tokens = 0
        self._due_hashes: set[str] = set()
        self._is_turn = False

    def room(self) -> int:
        """In tokens, with what can be evicted."""
        allocator = self._tree.token_to_kv_pool_allocator
        free = getattr(allocator, "full_available_size", allocator.available_size)()
        return int(free + self._tree.full_evictable_size())

    def is_short_of_room(self) -> bool:
        return bool(self.room() < self._tree.token_to_kv_pool_allocator.size // 8)

    def is_searched(self, first_hash: str) -> bool:
        """Then SGLang's own cache is about to get what the two requests share."""
        return any(
            state.hashes[0] == first_hash and not state.discard
            for state in self._tree.linker.prefetches.values()
        )

    def has_turn(self, pages: int) -> bool:
        scheduler = self._scheduler
        is_first = not scheduler.waiting_queue and not scheduler.running_batch.batch_is_full
        return self._is_turn or (is_first and pages * self._page <= self.room())

    def defer(self, request: Any, search: Search | None, first_hash: str) -> None:
        self._deferred[request.cache_request_handle] = _Deferred(request, search, first_hash)

    def forget(self, handle: Any) -> None:
        if (deferred := self._deferred.pop(handle, None)) and deferred.search:
            deferred.search.end_reading()

    def may_start(self, handle: Any) -> bool:
        """SGLang has reached this request. It passes over one that may not, and asks the next.

        No page is taken here, since SGLang has promised some to the batch that it is making.
        """
        deferred = self._deferred.get(handle)
        if deferred is None:
            return not self._due_tokens  # or it would take the room of one before it
        if deferred.is_due or deferred.first_hash in self._due_hashes:
            return False
        if self.is_searched(deferred.first_hash):
            return False
        request = deferred.request
        request.init_next_round_input(self._tree, cow_mamba=False)
        tokens = len(request.full_untruncated_fill_ids) - request.prefix_len
        if tokens <= self._page:
            return not self._due_tokens  # SGLang's own cache has it by now
        if self._due_tokens + tokens > self.room():
            return not self._due_tokens  # SGLang finds no room either, and keeps the queue's order
        deferred.is_due = True
        self._due_tokens += tokens
        self._due_hashes.add(deferred.first_hash)
        return False

    def look_for_due_requests(self) -> None:
        if not self._due_tokens:
            return
        self._due_tokens, self._is_turn = 0, True
        self._due_hashes.clear()
        try:
            for handle in [key for key, it in self._deferred.items() if it.is_due]:
                self._look(self._deferred.pop(handle).request)  # reads that are under way go on
        finally:
            self._is_turn = False

    def read_ahead(self, lookups: Lookups) -> None:
        """No more than the engine could hold, since these blocks are not pinned."""
        pages_left = self._tree.token_to_kv_pool_allocator.size // self._page
        reads = 0
        for deferred in itertools.islice(self._deferred.values(), _MAX_READ_AHEAD):
            if reads >= _MAX_READS or pages_left <= 0:
                return
            if not (search := deferred.search):
                continue
            pages_left -= search.found
            if search.needs_reads and not deferred.was_read:
                deferred.was_read = True
                with contextlib.suppress(kvring.Error):
                    lookups.prefetch(search)
            reads += bool(search.prefetch and not search.prefetch.done())

    def clear(self) -> None:
        for handle in list(self._deferred):
            self.forget(handle)
