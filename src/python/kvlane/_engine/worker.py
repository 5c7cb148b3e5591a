"""A worker's side: runs the scheduler's commands on an agent, and reports what has ended."""

import contextlib
import logging
import time
from typing import Any, NamedTuple, Protocol

from .. import _handles as handles
from .._agent import Agent
from .._cache import Cache
from .._errors import Error
from .commands import (
    INTRODUCTION,
    Call,
    Cancel,
    Command,
    Ended,
    Grow,
    Hold,
    Keep,
    Offer,
    Pull,
    Release,
    Report,
    Source,
    Tables,
)
from .stats import Stats

_UNSIGNED = "/0/"  # The end of an introduction from an agent without a secret.


class Pool(Protocol):
    """One worker's KV cache."""

    cache: Cache

    def blocks(self, tables: Tables) -> list[list[int]]:
        """The scheduler's block tables as the cache's."""

    def follow_scales(self) -> None:
        """Gives the cache any scales that the engine has changed."""


class _Started(NamedTuple):
    command: Call
    at: float


class Worker:
    def __init__(
        self, pool: Pool, options: dict[str, Any], rank: int, stats: Stats, log: logging.Logger
    ) -> None:
        """`options` are the agent's, and `rank` counts the workers of one scheduler."""
        self._pool = pool
        self._options = options
        self._rank = rank
        self._stats = stats
        self._log = log
        self._running: dict[handles.Handle, _Started] = {}
        self._transfers: dict[str, handles.Handle] = {}  # Each request's offer, hold or pull.
        self._kept: set[str] = set()
        self._unready: list[tuple[handles.Offer, Grow | None]] = []
        self._report = Report()
        self._ended = Ended()
        self._agent: Agent | None = None
        self.open()

    def open(self) -> None:
        if self._agent is None:
            self._agent = Agent(self._pool.cache, **self._options)
            self._report.agents.append((self._rank, self._agent.address, self._agent.introduction))
            self._log.info("kvlane's worker %d listens at %s", self._rank, self._agent.address)

    def close(self) -> None:
        """What was running is reported as failed."""
        if self._agent is not None:
            self._agent.close()
            self._collect()
            self._agent = None

    def withdraw(self, commands: list[Command]) -> None:
        """Before their step, which may write to the blocks of the offers that they end."""
        for command in commands:
            handle = self._transfers.get(command.request_id)
            if isinstance(command, Cancel | Offer) and isinstance(handle, handles.Offer):
                handle.cancel()

    def stop(self, request_id: str) -> None:
        """`Cancel`, for an engine that reuses the blocks without waiting to hear of the end."""
        if (handle := self._transfers.get(request_id)) is not None:
            handle.cancel()

    def run(self, commands: list[Command]) -> None:
        for command in commands:
            handle = self._transfers.get(command.request_id)
            if isinstance(command, Cancel | Offer) and handle is not None:
                handle.cancel(wait=False)
            match command:
                case Keep(name):
                    (self._ended.offers if handle is None else self._kept).add(name)
                case Grow() if isinstance(handle, handles.Offer):
                    self._unready.append((handle, command))
                case Hold() if self._rank:
                    pass  # One rank's hold renews all offers.
                case Offer() | Hold() | Pull() | Release():
                    self._start(command)

    def _start(self, command: Call) -> None:
        started = _Started(command, time.monotonic())
        if isinstance(command, Offer):
            self._transfers.pop(command.request_id, None)
        try:
            handle = self._call(command)
        except Error as error:
            self._end(started, error)
            self._give_up(command)
            return
        self._running[handle] = started
        if not isinstance(command, Release):
            self._transfers[command.request_id] = handle

    def _give_up(self, command: Call) -> None:
        """A call that raised has told prefill nothing, and has left the request's hold running."""
        if isinstance(command, Pull):
            self._start(Release(command.request_id, command.hand_off, command.source))
        elif isinstance(command, Release) and command.request_id in self._transfers:
            self._transfers[command.request_id].cancel(wait=False)  # Then the lease frees them.

    def _call(self, command: Call) -> handles.Handle:
        if (agent := self._agent) is None:
            raise Error("cancelled", "the KV cache is asleep")
        if isinstance(command, Offer):
            return self._offer(agent, command)
        offer_id, ranks = command.source.offer_id, self._name_ranks(agent, command.source)
        if isinstance(command, Hold):
            return agent.hold(ranks) if offer_id is None else agent.hold_by_id(offer_id, ranks)
        if isinstance(command, Release):
            if offer_id is None:
                return agent.release(ranks)
            return agent.pull_by_id(offer_id, ranks, [], 0, timeout_seconds=command.timeout_seconds)
        self._pool.follow_scales()
        options: dict[str, Any] = {
            "blocks": self._pool.blocks(command.tables),
            "num_tokens": command.num_tokens,
            "skip_tokens": command.skip_tokens,
            "weights_version": command.version,
            "timeout_seconds": command.timeout_seconds,
            "token_ids": command.token_ids,
        }
        if offer_id is None:
            return agent.pull(ranks, **options)
        wait = command.offer_timeout_seconds
        return agent.pull_by_id(offer_id, ranks, offer_timeout_seconds=wait, **options)

    @staticmethod
    def _name_ranks(agent: Agent, source: Source) -> list[str]:
        """Without a secret, an address is all that an introduction says."""
        if source.offer_id is None or not agent.introduction.endswith(_UNSIGNED):
            return list(source.ranks)
        return [
            name if name.startswith(INTRODUCTION) else f"{INTRODUCTION}{name}{_UNSIGNED}"
            for name in source.ranks
        ]

    def _offer(self, agent: Agent, command: Offer) -> handles.Offer:
        self._pool.follow_scales()
        offer = agent.offer(
            command.hand_off,
            [] if command.tables is None else self._pool.blocks(command.tables),
            command.num_tokens,
            weights_version=command.version,
            token_ids=command.token_ids,
            ready=command.is_computed,
            by_id=command.by_id,
            growing=command.tables is None,
            lease_seconds=command.lease_seconds,
        )
        if command.tables is not None and not command.is_computed:
            self._unready.append((offer, None))
        self._report.tickets.append((command.request_id, command.serial, offer.ticket))
        return offer

    def mark_computed(self, after: object = None) -> None:
        """The step's forward passes, a drafter's too, are done or come before `after`.

        That is an event, and by default the GPU's current stream.
        """
        for offer, grown in self._unready:
            try:
                if grown is None:
                    offer.mark_ready(after=after)
                else:
                    blocks = self._pool.blocks(grown.tables)
                    offer.mark_ready(num_tokens=grown.num_tokens, blocks=blocks, after=after)
            except Error as error:
                self._log.warning("Hand-off %r: %s", offer.request_id, error)
                offer.cancel(wait=False)
        self._unready.clear()

    def rest(self, seconds: float) -> None:
        """Sleeps until the oldest offer or pull ends, but no longer than that."""
        moving = (each for each in self._running if not isinstance(each, handles.Hold))
        if (oldest := next(moving, None)) is not None:
            with contextlib.suppress(Error, TimeoutError):
                oldest.wait(seconds)

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report.tickets or report.agents else None

    def take_ended(self) -> Ended:
        self._collect()
        ended, self._ended = self._ended, Ended()
        return ended

    def _collect(self) -> None:
        for handle in self._agent.poll() if self._agent and self._running else ():
            started = self._running.pop(handle)
            name = started.command.request_id
            if isinstance(handle, handles.Pull) and handle.bytes:
                self._stats.received(handle.transport, handle.bytes)
            self._end(started, handle.error)
            if self._transfers.get(name) == handle:
                del self._transfers[name]
                if name in self._kept:
                    self._kept.remove(name)
                    self._ended.offers.add(name)

    def _end(self, started: _Started, error: Error | None) -> None:
        command = started.command
        if not command.is_signal:
            self._record(command, error, time.monotonic() - started.at)
        if isinstance(command, Pull):
            self._ended.pulls.add(command.request_id)
            if error is not None:
                self._ended.failed_pulls.add(command.request_id)
        if error is not None:
            self._ended.errors.setdefault(command.request_id, error)

    def _record(self, command: Call, error: Error | None, seconds: float) -> None:
        kind = type(command).__name__.lower()
        self._stats.ended(kind, error, seconds)
        names = command.hand_off, command.request_id, kind
        if error is not None:
            level = logging.INFO if error.kind == "cancelled" else logging.WARNING
            self._log.log(level, "Hand-off %r, request %r: the %s failed: %s", *names, error)
        elif self._rank == 0 and not isinstance(command, Hold):
            self._log.info("Hand-off %r, request %r: the %s took %.1f ms", *names, seconds * 1e3)
