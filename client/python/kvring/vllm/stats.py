"""The connector's figures, for vLLM's log and its Prometheus output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvring.connector.stats import Metrics, Observations, summary


@dataclass
class Stats(KVConnectorStats):
    """`data` maps "metric" or "metric:tier" to what was observed."""

    def reset(self) -> None:
        self.data: Observations = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Stats:
        self.data = {
            key: self.data.get(key, []) + other.data.get(key, []) for key in self.data | other.data
        }
        return self

    def reduce(self) -> dict[str, float]:
        return {f"kvring {key}": value for key, value in summary(self.data).items()}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, kinds: Any, labels: list[str], engines: dict[int, Any]) -> None:
        super().__init__(config, kinds, labels, engines)
        self._metrics = Metrics("vllm", kinds[Counter], kinds[Histogram], labels, engines)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._metrics.observe(transfer_stats_data, engine_idx)
