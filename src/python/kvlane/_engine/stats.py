"""What a connector counts, on its way from the workers to the process that shows it."""

from collections import Counter
from typing import Any, Literal, TypeVar

from .._errors import Error

Reason = Literal["no_tickets", "other_prompt", "must_compute"]

_Self = TypeVar("_Self", bound="Stats")


class Stats:
    """Lists of observations by name, in plain types since they cross processes."""

    def __init__(self, data: dict[str, list[Any]] | None = None) -> None:
        self.data = data or {}

    def ended(self, kind: str, error: Error | None, seconds: float) -> None:
        outcome = "ok" if error is None else error.kind
        self.data.setdefault("ended", []).append([kind, outcome, seconds])

    def received(self, transport: str, size: int) -> None:
        self.data.setdefault("received", []).append([transport, size])

    def declined(self, reason: Reason) -> None:
        self.data.setdefault("declined", []).append(reason)

    def pinned(self, requests: int) -> None:
        self.data["pinned"] = [requests]

    def take(self: _Self) -> _Self | None:
        data, self.data = self.data, {}
        return type(self)(data) if data else None

    def aggregate(self: _Self, other: "Stats") -> _Self:
        """Both stay as they are, since several loggers may share them."""
        names = self.data.keys() | other.data.keys()
        return type(self)(
            {name: [*self.data.get(name, ()), *other.data.get(name, ())] for name in names}
        )

    def reduce(self) -> dict[str, int | float]:
        """For a line in the log."""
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
