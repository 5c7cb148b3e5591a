"""What the connector counts, on its way to vLLM's log and its /metrics."""

import itertools
from collections import Counter
from typing import Any, get_args

import prometheus_client
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._errors import Error, Kind

_KINDS = ("offer", "hold", "pull", "release")
_REASONS = ("no_tickets", "other_prompt", "must_compute")
_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Stats(KVConnectorStats):
    """Lists of observations by name, in plain types since they cross processes."""

    data: dict[str, list[Any]]

    def ended(self, kind: str, error: Error | None, seconds: float) -> None:
        outcome = "ok" if error is None else error.kind
        self.data.setdefault("ended", []).append([kind, outcome, seconds])

    def received(self, transport: str, size: int) -> None:
        self.data.setdefault("received", []).append([transport, size])

    def declined(self, reason: str) -> None:
        self.data.setdefault("declined", []).append(reason)

    def pinned(self, requests: int) -> None:
        self.data["pinned"] = [requests]

    def take(self) -> "Stats | None":
        data, self.data = self.data, {}
        return Stats(data) if data else None

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        # The loggers share `other`, and the first of them is given its very lists.
        names = self.data.keys() | other.data.keys()
        return Stats(
            {name: [*self.data.get(name, ()), *other.data.get(name, ())] for name in names}
        )

    def reduce(self) -> dict[str, int | float]:
        ended = self.data.get("ended", [])
        summary: dict[str, int | float] = dict(
            Counter(f"{kind} {outcome}" for kind, outcome, _ in ended if kind in ("offer", "pull"))
        )
        if pulls := [seconds for *what, seconds in ended if what == ["pull", "ok"]]:
            summary["mean pull (ms)"] = round(1e3 * sum(pulls) / len(pulls), 1)
        if received := sum(size for _, size in self.data.get("received", ())):
            summary["received (MB)"] = round(received / 1e6, 1)
        if declined := len(self.data.get("declined", ())):
            summary["declined"] = declined
        return summary


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(config, metric_types, labelnames, per_engine_labelvalues)

        def make(kind: type, name: str, meaning: str, *labels: str, **options: object) -> Any:
            return metric_types[kind](
                name=f"vllm:kvlane_{name}",
                documentation=meaning,
                labelnames=[*labelnames, *labels],
                **options,
            )

        counter = prometheus_client.Counter
        self._requests = make(counter, "requests", "Those that have ended", "kind", "outcome")
        self._received = make(counter, "received_bytes", "KV bytes on the wire", "transport")
        self._declined = make(counter, "declined", "Hand-offs that decode didn't try", "reason")
        self._durations = make(
            prometheus_client.Histogram,
            "request_duration_seconds",
            "From call to report, of those that succeeded",
            "kind",
            buckets=_BUCKETS_SECONDS,
        )
        self._pinned = make(
            prometheus_client.Gauge,
            "pinned_requests",
            "Finished requests whose blocks wait for decode",
            multiprocess_mode="mostrecent",
        )
        # A series that is there from the start shows its first failure as a rise.
        for engine in per_engine_labelvalues.values():
            self._pinned.labels(*engine)
            for kind, outcome in itertools.product(_KINDS, ("ok", *get_args(Kind))):
                self._requests.labels(*engine, kind, outcome)
            for reason in _REASONS:
                self._declined.labels(*engine, reason)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for kind, outcome, seconds in transfer_stats_data.get("ended", ()):
            self._requests.labels(*engine, kind, outcome).inc()
            if outcome == "ok":
                self._durations.labels(*engine, kind).observe(seconds)
        for transport, size in transfer_stats_data.get("received", ()):
            self._received.labels(*engine, transport).inc(size)
        for reason in transfer_stats_data.get("declined", ()):
            self._declined.labels(*engine, reason).inc()
        for requests in transfer_stats_data.get("pinned", ()):
            self._pinned.labels(*engine).set(requests)
