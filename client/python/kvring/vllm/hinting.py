"""The scheduler's hints to the sidecar. It never waits for one.

A hint concerns the blocks that are stored when it arrives, so it is sent once the workers have
reported its request's saves.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import kvring
from kvring._native import MAX_KEYS
from kvring.connector.search import Searcher
from kvring.vllm.endings import Endings
from kvring.vllm.groups import Geometry
from kvring.vllm.hints import Warnings
from kvring.vllm.tracked import Tracked

# Far below the client's limits, at which a submit would wait, and lookups would find no room.
_MAX_IN_FLIGHT = 128
_MAX_KEYS_IN_FLIGHT = MAX_KEYS


@dataclass
class _Hint:
    tracked: Tracked
    key_count: int
    says: dict[str, Any]  # the arguments of `Cache.hint`


@dataclass
class _Sent:
    operation: kvring.Hint
    key_count: int
    is_keep: bool


class Hinter:
    def __init__(self, config: Any, geometry: Geometry, warnings: Warnings) -> None:
        self._geometry, self._warnings = geometry, warnings
        self._endings = Endings(config)
        self._waiting: list[_Hint] = []
        self._sent: deque[_Sent] = deque()
        self._sent_keys = 0

    def keep(self, tracked: Tracked) -> None:
        """Once the prompt is computed, so that a long answer does not cost it; and at the end."""
        hints, tokens = tracked.hints, tracked.request.num_prompt_tokens
        tracked.was_kept = True
        if hints.keep is None:
            return
        if hints.keep_tokens is None:
            self._add(tracked, tokens, keep=hints.keep, rolling=True)
        else:
            self._add(tracked, min(tokens, hints.keep_tokens), keep=hints.keep)

    def request_ended(self, tracked: Tracked) -> None:
        hints, request = tracked.hints, tracked.request
        if hints.keep is not None:
            self._waiting = [hint for hint in self._waiting if hint.tracked is not tracked]
        self.keep(tracked)
        ended = self._endings.of(request)
        if ended or hints.soon or hints.over:
            tokens = max(request.num_tokens - 1, request.num_prompt_tokens)
            self._add(tracked, tokens, ended=ended, soon=hints.soon, over=hints.over)

    def _add(self, tracked: Tracked, tokens: int, **says: Any) -> None:
        if key_count := tracked.keys.count_within(tokens):
            self._waiting.append(_Hint(tracked, key_count, says))

    def send(self, cache: Searcher) -> None:
        while self._sent and self._sent[0].operation.done():
            self._take_answer(self._sent.popleft())
        waiting, self._waiting = self._waiting, []
        for hint in waiting:
            if hint.tracked.saves_in_flight:
                self._waiting.append(hint)
            elif self._make_room(hint.key_count):
                operation = cache.hint(hint.tracked.keys.table(0, hint.key_count), **hint.says)
                self._sent.append(_Sent(operation, hint.key_count, bool(hint.says.get("keep"))))
                self._sent_keys += hint.key_count
            else:
                self._warnings.say("busy", "a hint is dropped: too many wait for the sidecar")

    def _has_room(self, key_count: int) -> bool:
        has_slot = len(self._sent) < _MAX_IN_FLIGHT
        return has_slot and self._sent_keys + key_count <= _MAX_KEYS_IN_FLIGHT

    def _make_room(self, key_count: int) -> bool:
        """Some may have ended behind one that waits for reads."""
        for _ in range(len(self._sent)):
            if self._has_room(key_count):
                break
            if self._sent[0].operation.done():
                self._take_answer(self._sent.popleft())
            else:
                self._sent.rotate(-1)
        return self._has_room(key_count)

    def _take_answer(self, sent: _Sent) -> None:
        self._sent_keys -= sent.key_count
        kept, error = sent.operation.wait(), sent.operation.error
        if sent.is_keep and error:
            self._warnings.say("kept", f"a request's prompt is not kept: {error}")
        elif sent.is_keep and kept < max(sent.operation.found, 1):
            tokens = self._geometry.key_tokens
            self._warnings.say(
                "kept",
                f"the sidecar keeps {kept * tokens} of {sent.key_count * tokens} tokens of a "
                "request: they are not stored, or exceed the budget of kvringd's --tenant-keep",
            )

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def clear(self) -> None:
        self._waiting.clear()
        self._sent.clear()
        self._sent_keys = 0
