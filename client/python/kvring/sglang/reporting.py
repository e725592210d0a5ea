"""The connector's figures, for SGLang's log and its Prometheus output."""

from __future__ import annotations

import math

from kvring.connector import clock
from kvring.connector.stats import Metrics, Observations, Recorder, summary
from kvring.sglang.settings import logger

_LOG_SECONDS = 10


class Reporter:
    def __init__(self, model_name: str, rank: int, has_metrics: bool) -> None:
        self.recorder = Recorder()
        self._logs, self._logged_at = rank == 0, -math.inf
        self._unlogged: Observations = {}
        self._metrics = None
        if has_metrics:
            # Only now, since SGLang first tells prometheus_client to share between processes.
            from prometheus_client import Counter, Histogram

            labels, values = ["model_name", "rank"], [model_name, str(rank)]
            self._metrics = Metrics("sglang", Counter, Histogram, labels, {0: values})

    def report(self) -> None:
        data = self.recorder.take()
        if self._metrics:
            self._metrics.observe(data)
        for key, values in data.items() if self._logs else ():
            self._unlogged.setdefault(key, []).extend(values)
        if self._unlogged and clock.now() - self._logged_at > _LOG_SECONDS:
            figures = ", ".join(f"{key}={value}" for key, value in summary(self._unlogged).items())
            logger.info("kvring: %s", figures)
            self._unlogged, self._logged_at = {}, clock.now()
