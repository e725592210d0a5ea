"""A worker's saves on a request's terms, as its own host counts erasures."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

import kvring
from kvring.connector.heads import Copies, Shards
from kvring.connector.retention import Arrival, Retention, save_on_terms

_MAX_ERAS = 1024


class Eras:
    """Each sidecar counts its own erasures, so on another host an arrival is known by its step."""

    def __init__(self) -> None:
        self._changes: deque[Arrival] = deque(maxlen=_MAX_ERAS)

    def note(self, era: int, step: int) -> None:
        if not self._changes or self._changes[-1].era != era:
            self._changes.append(Arrival(era, step))

    def at(self, step: int) -> int:
        """For a step that is forgotten, the first era of all."""
        return next((change.era for change in reversed(self._changes) if change.step <= step), 1)


def save(
    cache: Shards,
    keys: list[bytes],
    blocks: Any,
    parent: bytes | None,
    terms: Retention,
    era: int,
    annexes: Any,
) -> Copies[kvring.Save]:
    return save_on_terms(functools.partial(cache.save, keys, blocks, parent), terms, era, annexes)
