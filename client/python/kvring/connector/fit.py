"""Learns how long some work takes from its size, while the engine serves."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from kvring.connector import clock

_SAMPLES_A_CLASS = 5
_REFIT_SECONDS = 1.0


class Sample(NamedTuple):
    sizes: tuple[float, ...]
    seconds: float
    of_seconds: float  # the whole measurement that `seconds` is a part of, and so its noise
    taken_at: float


class Fit:
    """The time as a sum of sizes, each with a weight that is not negative.

    Samples are classed by the powers of two of their sizes, and each class is represented by the
    median of its last few. So one stall changes nothing, and a flood of small samples does not
    push out what the large ones showed. Sizes are listed by importance: while there are few
    classes, only the first are used.
    """

    def __init__(self, life_seconds: float = math.inf) -> None:
        self._life_seconds = life_seconds
        self._classes: dict[tuple[int, ...], deque[Sample]] = {}
        self._refit_at = 0.0
        self._weights: list[float] = []
        self._medians: list[Sample] = []
        self._count = 0

    def add(self, sizes: tuple[float, ...], seconds: float, of_seconds: float = 0) -> None:
        key = tuple(int(size).bit_length() for size in sizes)
        samples = self._classes.setdefault(key, deque(maxlen=_SAMPLES_A_CLASS))
        samples.append(Sample(sizes, seconds, max(of_seconds, seconds, 1e-6), clock.now()))
        if len(samples) <= 2:
            self._refit_at = 0

    def count(self) -> int:
        self._refresh()
        return self._count

    def medians(self) -> list[Sample]:
        self._refresh()
        return self._medians

    def predict(self, sizes: tuple[float, ...]) -> float:
        self._refresh()
        return sum(weight * size for weight, size in zip(self._weights, sizes, strict=False))

    def _refresh(self) -> None:
        if (now := clock.now()) < self._refit_at:
            return
        self._refit_at = now + _REFIT_SECONDS
        for samples in self._classes.values():
            while samples and now - samples[0].taken_at > self._life_seconds:
                samples.popleft()
        self._count = sum(map(len, self._classes.values()))
        self._medians = [
            sorted(samples, key=lambda one: one.seconds / one.sizes[0])[(len(samples) - 1) // 2]
            for samples in self._classes.values()
            if samples
        ]
        self._weights = _solve(self._medians) if self._medians else []


def _solve(samples: list[Sample]) -> list[float]:
    """Least squares of relative errors. While a weight comes out negative, a size is left out,
    but never the first."""
    noise = np.array([sample.of_seconds for sample in samples])
    sizes = np.array([sample.sizes for sample in samples]) / noise[:, None]
    seconds = np.array([sample.seconds for sample in samples]) / noise
    scales = np.maximum(sizes.max(axis=0), 1e-30)
    weights = np.zeros(len(scales))
    used = list(range(min(len(scales), len(samples) // 2 + 1)))
    while True:
        solved = np.linalg.lstsq(sizes[:, used] / scales[used], seconds, rcond=None)[0]
        if solved.min() >= 0 or len(used) == 1:
            weights[used] = solved / scales[used]
            return [float(weight) for weight in weights]
        del used[int(solved.argmin()) or -1]
