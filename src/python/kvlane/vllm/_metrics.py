"""The connector's observations, for vLLM's log and its /metrics."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._engine import stats
from .._engine.metrics import Metrics


class Stats(stats.Stats, KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)
        self._metrics = Metrics("vllm", labelnames, metric_types)
        for engine in per_engine_labelvalues.values():
            self._metrics.start(engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        self._metrics.observe(self.per_engine_labelvalues[engine_idx], transfer_stats_data)
