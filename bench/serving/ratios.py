"""Ratios between two contenders over the rounds that both played."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from serving.results import Series

_RESAMPLES = 2000
_MIN_ROUNDS = 4  # for an interval
_UNLIKE_ROUNDS = ("chat", "agent")


class Ratio(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%, by bootstrap over the rounds

    def __str__(self) -> str:
        if not self.interval:
            return f"{self.value:.3f}"
        return f"{self.value:.3f} ({self.interval[0]:.3f} to {self.interval[1]:.3f})"


def time_ratio(series: Series, above: str, below: str) -> Ratio | None:
    """The median of the rounds' ratios, or the ratio of the totals where the rounds differ."""
    both = [turns for turns in series.rounds if above in turns and below in turns]
    if not both:
        return None
    pairs = np.array([(turns[above].seconds, turns[below].seconds) for turns in both])

    def estimate(rounds: np.ndarray) -> np.ndarray:
        if series.load in _UNLIKE_ROUNDS:
            return np.asarray(rounds[..., 0].sum(axis=-1) / rounds[..., 1].sum(axis=-1))
        return np.asarray(np.median(rounds[..., 0] / rounds[..., 1], axis=-1))

    if len(pairs) < _MIN_ROUNDS:
        return Ratio(float(estimate(pairs)), None)
    resampled = np.random.default_rng(0).choice(pairs, (_RESAMPLES, len(pairs)))
    low, high = np.percentile(estimate(resampled), [2.5, 97.5])
    return Ratio(float(estimate(pairs)), (float(low), float(high)))
