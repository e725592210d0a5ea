"""A request's erase tag and time to live, and the saves that carry them."""

from __future__ import annotations

import errno
import logging
import math
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import kvring
from kvring.connector.heads import Copies, Shards
from kvring.vllm.params import ERASE_TAG, TTL, transfer_params

logger = logging.getLogger("vllm.kvring")


_MAX_ERAS = 1024


class Arrival(NamedTuple):
    """When a request came. What is erased after that, it does not save."""

    era: int = 0  # of the scheduler's sidecar
    step: int = 0  # the next one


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


@dataclass(frozen=True)
class Retention:
    arrival: Arrival = Arrival()  # noqa: RUF009 (a tuple)
    erase_tag: str | None = None
    ttl: float | None = None
    is_asked_for: bool = False  # else the tag is only the request's cache_salt


def _seconds(value: Any) -> float:
    seconds = float(value) if type(value) in (int, float, str) else math.nan
    if not seconds > 0:
        raise ValueError(value)
    return seconds


def retention_of(request: Any, arrival: Arrival) -> Retention | None:
    """None if the request's terms cannot be read. Its blocks are then not saved."""
    params = transfer_params(request)
    tag, ttl = params.get(ERASE_TAG), params.get(TTL)
    if tag is not None and (type(tag) not in (str, int) or tag == ""):
        logger.warning("kvring: a request is not saved: its %s must be text", ERASE_TAG)
        return None
    try:
        seconds = None if ttl is None else _seconds(ttl)
    except (ValueError, OverflowError):
        logger.warning("kvring: a request is not saved: its %s must be seconds, above 0", TTL)
        return None
    text = request.cache_salt or None if tag is None else str(tag)
    return Retention(arrival, text, seconds, tag is not None or ttl is not None)


def save(
    cache: Shards,
    keys: list[bytes],
    blocks: Any,
    parent: bytes | None,
    terms: Retention,
    era: int,
    annexes: Any,
) -> Copies[kvring.Save]:
    """A sidecar that cannot erase still gets salted blocks, as it always did."""
    operation = cache.save(
        keys, blocks, parent, erase_tag=terms.erase_tag, ttl=terms.ttl, era=era, annexes=annexes
    )
    if terms.erase_tag and not terms.is_asked_for and operation.done():
        error = operation.error
        if error and error.errno == errno.EOPNOTSUPP:
            return cache.save(keys, blocks, parent)
    return operation
