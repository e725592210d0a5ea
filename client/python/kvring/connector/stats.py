"""A connector's figures: what they are, and their way to a log and to Prometheus."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from kvring import Sources

Observations = dict[str, list[float]]  # by "metric" or "metric:tier"

_TIERS = Sources._fields
_NO_TIER = ("",)
LATE = "late"  # in place of the tier of blocks that had not arrived when the wait for them ended
# Each with its tiers. A name that ends in _seconds is a histogram, and any other a counter.
_METRICS = {
    "hit_tokens": (_TIERS, "Tokens that were found in kvring, by where."),
    "declined_tokens": (
        (*_TIERS, LATE),
        "Tokens that kvring had and the engine computed, since that was sooner.",
    ),
    "loaded_bytes": (_TIERS, "Bytes loaded into the engine, by where the lookup found them."),
    "failed_loads": (_TIERS, "Loads that were recomputed, on each rank, by their farthest tier."),
    "load_seconds": (_TIERS, "From a load's start to the step that saw its end."),
    "lookup_seconds": (("miss", *_TIERS), "From a request's turn to the choice of what to load."),
    "failed_lookups": (_NO_TIER, "Lookups that no sidecar answered."),
    "saved_bytes": (
        _NO_TIER,
        "Bytes sent to the sidecar, which copies only those that it lacks.",
    ),
    "failed_saves": (_NO_TIER, "Saves that failed, on each rank."),
    "save_seconds": (_NO_TIER, "From a save's start to the step that saw its end."),
}
_BUCKETS = [0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5]


def _key_of(metric: str, tier: str) -> str:
    return f"{metric}:{tier}" if tier else metric


def tier_of(sources: Sources) -> str:
    """The farthest."""
    return next((tier for tier in reversed(_TIERS) if getattr(sources, tier)), "miss")


def share_out(amount: int, sources: Sources) -> dict[str, int]:
    """In proportion to the blocks of each tier, and adding up exactly."""
    shares, blocks_left = {}, sum(sources)
    for tier, blocks in zip(_TIERS, sources, strict=True):
        if blocks and (share := amount * blocks // blocks_left):
            shares[tier] = share
            amount -= share
        blocks_left -= blocks
    return shares


class Recorder:
    """It keeps every value until `take`."""

    def __init__(self) -> None:
        self._data: Observations = {}

    def add(self, metric: str, tier: str, value: float) -> None:
        self._data.setdefault(_key_of(metric, tier), []).append(value)

    def add_by_tier(self, metric: str, amount: int, sources: Sources) -> None:
        for tier, share in share_out(amount, sources).items():
            self.add(metric, tier, share)

    def take(self) -> Observations:
        data, self._data = self._data, {}
        return data


def summary(data: Observations) -> dict[str, float]:
    """Sums of the counters, and medians of the times."""
    return {
        key.replace("_seconds", "_median_ms"): (
            round(1000 * statistics.median(values), 2) if "_seconds" in key else sum(values)
        )
        for key, values in sorted(data.items())
    }


class Metrics:
    """Every series exists from the start, so that a rate of 0 hits can be seen and alerted on.

    `counter` and `histogram` are the classes of prometheus_client, or an engine's stand-ins for
    them. `engines` has the values of `labels` for each engine.
    """

    def __init__(
        self,
        prefix: str,
        counter: Callable[..., Any],
        histogram: Callable[..., Any],
        labels: Sequence[str],
        engines: dict[int, Sequence[Any]],
    ) -> None:
        self._observers = {}
        for metric, (tiers, help_text) in _METRICS.items():
            is_time = metric.endswith("_seconds")
            family = (histogram if is_time else counter)(
                name=f"{prefix}:kvring_{metric}",
                documentation=help_text,
                labelnames=[*labels, "tier"] if tiers is not _NO_TIER else list(labels),
                **({"buckets": _BUCKETS} if is_time else {}),
            )
            for engine, values in engines.items():
                for tier in tiers:
                    series = family.labels(*values, *filter(None, [tier]))
                    key = _key_of(metric, tier)
                    self._observers[engine, key] = series.observe if is_time else series.inc

    def observe(self, data: Observations, engine: int = 0) -> None:
        for key, values in data.items():
            for value in values:
                self._observers[engine, key](value)
