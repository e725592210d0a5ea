"""What a request says about its own caching. A value that cannot be read is ignored."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvring.connector import clock
from kvring.connector.kv_hints import with_kv_hints
from kvring.connector.retention import unreadable_terms
from kvring.connector.settings import read_switch
from kvring.vllm.params import OTHER_PARAMS, transfer_params

logger = logging.getLogger("vllm.kvring")

_PREFIX = "kvring_"
_QUIET_SECONDS = 60


@dataclass(frozen=True)
class Hints:
    max_load_tokens: int | None = None  # beyond those that the engine has itself
    max_offload_tokens: int | None = None
    keep: float | None = None
    keep_tokens: int | None = None  # else the keep is of the whole prompt, and rolling
    soon: bool = False
    over: bool = False


class Warnings:
    """Requests come from anyone, so each subject is spoken of at most once a minute."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def say(self, subject: str, message: str) -> None:
        if clock.now() >= self._quiet_until.get(subject, -math.inf):
            self._quiet_until[subject] = clock.now() + _QUIET_SECONDS
            logger.warning("kvring: %s", message)


def _tokens(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("a whole number, from 0 up")
    return value


def _seconds(value: Any) -> float:
    try:
        seconds = float(value) if type(value) in (int, float, str) else math.nan
    except (ValueError, OverflowError):
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError("a number of seconds, from 0 up")
    return seconds


# The first two have the names and the meaning that vLLM's own offloading gives them.
_READERS: dict[str, Callable[[Any], Any]] = {
    "max_load_tokens": _tokens,
    "max_offload_tokens": _tokens,
    "kvring_keep": _seconds,
    "kvring_keep_tokens": _tokens,
    "kvring_soon": read_switch,
    "kvring_over": read_switch,
}


def discard_unreadable_params(request: Any, warnings: Warnings) -> None:
    """`vllm_xargs` can put any value in their place, at which vLLM's scheduler would raise."""
    if not isinstance(request.kv_transfer_params, Mapping | None):
        request.kv_transfer_params = unreadable_terms(request.kv_transfer_params) or None
        warnings.say("params", "a request's kv_transfer_params are ignored: they must be an object")


def given_params(request: Any, warnings: Warnings) -> dict[Any, Any]:
    return with_kv_hints(transfer_params(request), request, partial(warnings.say, "kv_hints"))


def _without_conflicts(values: dict[str, Any], warnings: Warnings) -> dict[str, Any]:
    if "keep_tokens" in values and "keep" not in values:
        warnings.say(
            "keep_tokens", "a request's kvring_keep_tokens is ignored: it needs kvring_keep"
        )
    keeps_conversation = values.get("keep") and "keep_tokens" not in values
    if values.get("over") and (values.get("soon") or keeps_conversation):
        warnings.say(
            "over",
            "a request's kvring_over is ignored: its kvring_soon or kvring_keep says that the "
            "conversation goes on",
        )
        return values | {"over": False}
    return values


def hints_of(given: Mapping[Any, Any], warnings: Warnings) -> Hints:
    values = {}
    for name, value in given.items():
        if name in _READERS and value is not None:
            try:
                values[name.removeprefix(_PREFIX)] = _READERS[name](value)
            except ValueError as kind:
                warnings.say(name, f"a request's {name} is ignored: it must be {kind}")
        elif str(name).startswith(_PREFIX) and name not in _READERS and name not in OTHER_PARAMS:
            warnings.say(
                "unknown",
                f"a request's {name!r:.60} is ignored: the hints are {', '.join(_READERS)}",
            )
    if given.get("kvring_keep_tokens") is not None and "keep_tokens" not in values:
        values.pop("keep", None)  # it was not meant for the whole prompt
    return Hints(**_without_conflicts(values, warnings))
