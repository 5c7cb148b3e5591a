"""A worker's side: runs the scheduler's commands on an agent, and reports what has ended."""

import time
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from .. import _handles as handles
from .._agent import Agent
from .._errors import Error
from ._messages import Cancel, Command, Hold, Keep, Offer, Pull, Release, Tickets
from ._metrics import Stats
from ._pool import Pool
from ._settings import Settings

logger = init_logger("vllm.kvlane")

_MAX_LABEL_CHARACTERS = 200  # A client chooses most of a request's id.


class _Started(NamedTuple):
    command: Offer | Hold | Pull | Release
    at: float


class Worker:
    def __init__(self, config: VllmConfig, settings: Settings, pool: Pool, stats: Stats) -> None:
        parallel = config.parallel_config
        self._rank = parallel.rank % parallel.world_size
        number = parallel.data_parallel_index * parallel.world_size + self._rank
        self._options = settings.agent_options(number)
        self._settings = settings
        self._pool = pool
        self._stats = stats
        self._running: dict[handles.Handle, _Started] = {}
        self._transfers: dict[str, handles.Handle] = {}  # Each request's offer, hold or pull.
        self._kept: set[str] = set()
        self._unready: list[handles.Offer] = []
        self._tickets: list[tuple[str, int, str]] = []
        self._results = KVConnectorTransferResults()
        self._agent: Agent | None = None
        self.open()

    def open(self) -> None:
        if self._agent is None:
            self._agent = Agent(self._pool.cache, **self._options)
            logger.info("kvlane serves %r at %s", self._settings.model, self._agent.address)

    def close(self) -> None:
        """What was running is reported as failed."""
        if self._agent is not None:
            self._agent.close()
            self._collect()
            self._agent = None

    def run(self, commands: list[Command]) -> None:
        for command in commands:
            name = command.request_id
            if isinstance(command, Keep):
                ended = name not in self._transfers
                (self._results.finished_sending if ended else self._kept).add(name)
                continue
            if isinstance(command, Cancel | Offer) and name in self._transfers:
                self._transfers[name].cancel(wait=False)
            # One rank's hold renews all offers.
            if not isinstance(command, Cancel) and not (isinstance(command, Hold) and self._rank):
                self._start(command)

    def _start(self, command: Offer | Hold | Pull | Release) -> None:
        started = _Started(command, time.monotonic())
        if isinstance(command, Offer):
            self._transfers.pop(command.request_id, None)
        try:
            handle = self._call(command)
        except Error as error:
            logger.warning("Request %r: %s", command.request_id, error)
            self._end(started, error)
            self._give_up(command)
            return
        self._running[handle] = started
        if not isinstance(command, Release):
            self._transfers[command.request_id] = handle

    def _give_up(self, command: Offer | Hold | Pull | Release) -> None:
        """A call that raised has told prefill nothing, and has left the request's hold running."""
        if isinstance(command, Pull):
            self._start(Release(command.request_id, command.tickets))
        elif isinstance(command, Release) and command.request_id in self._transfers:
            self._transfers[command.request_id].cancel(wait=False)  # Then the lease frees them.

    def _call(self, command: Offer | Hold | Pull | Release) -> handles.Handle:
        if self._agent is None:
            raise Error("cancelled", "the KV cache is asleep")
        if isinstance(command, Hold):
            return self._agent.hold(command.tickets)
        if isinstance(command, Release):
            return self._agent.pull(command.tickets, [], 0)
        self._pool.follow_scales()
        blocks = self._pool.blocks(command.tables)
        # So the agents compare the prompts too, which never have to come to the workers.
        version = f"{self._settings.weights_version} (prompt {command.prompt})".lstrip()
        if isinstance(command, Pull):
            return self._agent.pull(
                command.tickets,
                blocks,
                command.num_tokens,
                skip_tokens=command.skip_tokens,
                weights_version=version,
                timeout_seconds=self._settings.timeout_seconds,
            )
        label = command.request_id[:_MAX_LABEL_CHARACTERS].encode(errors="replace").decode()
        offer = self._agent.offer(
            label, blocks, command.num_tokens, weights_version=version, ready=False
        )
        self._unready.append(offer)
        self._tickets.append((command.request_id, command.serial, offer.ticket))
        return offer

    def mark_computed(self) -> None:
        """The step's forward passes, a drafter's too, are done or in the GPU's stream."""
        for offer in self._unready:
            try:
                offer.mark_ready()
            except Error as error:
                logger.warning("Request %r: %s", offer.request_id, error)
                offer.cancel(wait=False)
        self._unready.clear()

    def take_tickets(self) -> Tickets | None:
        made, self._tickets = self._tickets, []
        return Tickets(made) if made else None

    def take_results(self) -> KVConnectorTransferResults:
        self._collect()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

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
                    self._results.finished_sending.add(name)

    def _end(self, started: _Started, error: Error | None) -> None:
        command = started.command
        self._stats.ended(type(command).__name__.lower(), error, time.monotonic() - started.at)
        if isinstance(command, Pull):
            self._results.finished_recving.add(command.request_id)
            if error is not None:
                self._results.failed_recving.add(command.request_id)
