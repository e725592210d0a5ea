"""A request's erase tag and time to live, and the saves that carry them."""

from __future__ import annotations

import errno
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import kvring
from kvring.connector.heads import Copies

TERMS = ERASE_TAG, TTL = "kvring_erase_tag", "kvring_ttl"

_Save = TypeVar("_Save", bound="kvring.Save | Copies[kvring.Save]")


class Arrival(NamedTuple):
    """When a request came. What is erased after that, it does not save."""

    era: int = 0  # of the scheduler's sidecar
    step: int = 0  # the next one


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


def unreadable_terms(unread: object) -> dict[str, str]:
    """In place of the terms that a malformed value names. They keep its request from saving."""
    return {name: "" for name in TERMS if name in str(unread)}


def read_retention(
    params: Mapping[str, Any], cache_salt: str | None, arrival: Arrival, logger: logging.Logger
) -> Retention | None:
    """None if the request's terms cannot be read. Its blocks are then not saved."""
    tag, ttl = params.get(ERASE_TAG), params.get(TTL)
    if tag is not None and (type(tag) not in (str, int) or tag == ""):
        logger.warning("kvring: a request is not saved: its %s must be text", ERASE_TAG)
        return None
    try:
        seconds = None if ttl is None else _seconds(ttl)
    except (ValueError, OverflowError):
        logger.warning("kvring: a request is not saved: its %s must be seconds, above 0", TTL)
        return None
    text = cache_salt or None if tag is None else str(tag)
    return Retention(arrival, text, seconds, tag is not None or ttl is not None)


def save_on_terms(save: Callable[..., _Save], terms: Retention, era: int, annexes: Any) -> _Save:
    """`save` has its keys and blocks. A sidecar that cannot erase still gets salted blocks."""
    operation = save(erase_tag=terms.erase_tag, ttl=terms.ttl, era=era, annexes=annexes)
    if terms.erase_tag and not terms.is_asked_for and operation.done():
        error = operation.error
        if error and error.errno == errno.EOPNOTSUPP:
            return save()
    return operation
