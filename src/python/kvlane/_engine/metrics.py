"""A connector's observations as Prometheus metrics. Every engine brings prometheus_client."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import Counter, Gauge, Histogram

from .._errors import Kind
from .stats import Reason

_KINDS = ("offer", "hold", "pull", "release")
_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(
        self, prefix: str, labels: Sequence[str], makers: Mapping[type, Callable[..., Any]]
    ) -> None:
        """`labels` tell a server's schedulers apart. `makers` may replace Prometheus's classes."""

        def make(kind: type, name: str, meaning: str, *own: str, **options: object) -> Any:
            return makers.get(kind, kind)(
                name=f"{prefix}:kvlane_{name}",
                documentation=meaning,
                labelnames=[*labels, *own],
                **options,
            )

        self._requests = make(Counter, "requests", "Those that have ended", "kind", "outcome")
        self._received = make(Counter, "received_bytes", "KV bytes on the wire", "transport")
        self._declined = make(Counter, "declined", "Hand-offs that decode didn't try", "reason")
        self._durations = make(
            Histogram,
            "request_duration_seconds",
            "From call to report, of those that succeeded",
            "kind",
            buckets=_BUCKETS_SECONDS,
        )
        self._pinned = make(
            Gauge,
            "pinned_requests",
            "Finished requests whose blocks wait for the other side",
            multiprocess_mode="mostrecent",
        )

    def start(self, scheduler: Sequence[object], can_decline: bool = True) -> None:
        """A series that is there from the start shows its first failure as a rise."""
        self._pinned.labels(*scheduler)
        for kind, outcome in itertools.product(_KINDS, ("ok", *get_args(Kind))):
            self._requests.labels(*scheduler, kind, outcome)
        for reason in get_args(Reason) if can_decline else ():
            self._declined.labels(*scheduler, reason)

    def observe(self, scheduler: Sequence[object], data: Mapping[str, Any]) -> None:
        for kind, outcome, seconds in data.get("ended", ()):
            self._requests.labels(*scheduler, kind, outcome).inc()
            if outcome == "ok":
                self._durations.labels(*scheduler, kind).observe(seconds)
        for transport, size in data.get("received", ()):
            self._received.labels(*scheduler, transport).inc(size)
        for reason in data.get("declined", ()):
            self._declined.labels(*scheduler, reason).inc()
        for requests in data.get("pinned", ()):
            self._pinned.labels(*scheduler).set(requests)
