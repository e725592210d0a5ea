"""SGLang's offloads as saves. SGLang locks a node until its result is taken, in their order."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from typing import Any

import torch

import kvring
from kvring.connector import clock
from kvring.connector.retention import save_on_terms
from kvring.connector.stats import Recorder
from kvring.sglang.copies import Blocks, Copier, Copy
from kvring.sglang.keys import Keys, packed
from kvring.sglang.routing import Routing

_MAX_IN_FLIGHT = 128  # well within the library's limit, at which a submit would wait
_PATIENCE_SECONDS = 0.5  # of an engine that needs the pages back


class Saves:
    def __init__(
        self, tree: Any, keys: Keys, copier: Copier, routing: Routing, recorder: Recorder
    ) -> None:
        self._tree, self._keys, self._copier = tree, keys, copier
        self._routing, self._recorder = routing, recorder
        self._pending: deque[Copy | bool] = deque()  # a result, where there is nothing to copy
        self._results: deque[bool] = deque()

    def skip(self, counts_as_stored: bool) -> None:
        self._pending.append(counts_as_stored)

    def add(
        self,
        cache: kvring.Cache | None,
        request: Any,
        node: Any,
        transfers: list[Any],
        from_root: bool,
    ) -> None:
        """There is no `cache` where it is another rank's turn to save."""
        tracked = self._keys.tracked(request)
        assert tracked
        if not (terms := tracked.retention):
            self.skip(False)
            return
        slots = {str(transfer.name): transfer.device_indices for transfer in transfers}
        before = self._tree.get_prefix_hash_values(node)
        hashes, first = before + transfers[0].keys, len(before)
        if from_root and not tracked.has_saved:
            slots["kv"], first = self._tree.path_device_indices(node), 0
        tracked.has_saved = True
        start = max(first - 1, 0)
        keys = self._keys.of(request, start, hashes[start:])
        parent = bytes.fromhex(keys.pop(0)) if first else None
        table = packed(keys)
        self._routing.saw(request, first, table)
        if cache is None:
            self.skip(True)
            return
        save = functools.partial(cache.save, table, parent=parent)
        annexes = self._routing.annexes(request, first, hashes)

        def submit(blocks: Blocks, stream: Any) -> kvring.Save:
            with torch.cuda.stream(stream) if stream is not None else contextlib.nullcontext():
                of_blocks = functools.partial(save, blocks)
                return save_on_terms(of_blocks, terms, terms.arrival.era, annexes)

        copy = Copy(self._copier, slots, len(keys), submit)
        self._pending.append(copy)
        if len(self._pending) <= _MAX_IN_FLIGHT:
            copy.start()

    def collect(self) -> int:
        """How many results there are."""
        for copy in self._copies()[:_MAX_IN_FLIGHT]:
            copy.start()
        while self._pending:
            oldest = self._pending[0]
            if isinstance(oldest, Copy) and not oldest.has_ended():
                break
            self._pending.popleft()
            self._results.append(self._end(oldest) if isinstance(oldest, Copy) else oldest)
        return len(self._results)

    def take(self) -> bool:
        """SGLang offers a node that was not stored again, with the next request that uses it."""
        return self._results.popleft()

    def _end(self, copy: Copy) -> bool:
        if copy.problem:
            self._recorder.add("failed_saves", "", 1)
        else:
            self._recorder.add("save_seconds", "", clock.now() - copy.began_at)
            self._recorder.add("saved_bytes", "", copy.nbytes)
        return copy.is_whole()

    def _copies(self) -> list[Copy]:
        return [copy for copy in self._pending if isinstance(copy, Copy)]

    def cancel_overdue(self) -> None:
        for copy in self._copies():
            if clock.now() - copy.began_at > _PATIENCE_SECONDS:
                copy.cancel()

    def drain(self) -> None:
        """Gives them a moment, and cancels the rest. Only a started copy is waited for."""
        until = clock.now() + _PATIENCE_SECONDS
        for copy in self._copies():
            copy.start()
            copy.wait(max(until - clock.now(), 0))
        for copy in self._copies():
            copy.cancel()
        for copy in self._copies():
            copy.wait()

    def clear(self) -> None:
        """After `drain`."""
        self.collect()
        self._results.clear()
