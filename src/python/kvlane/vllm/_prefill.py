"""The scheduler's side of prefill.

vLLM wants a request's `kv_transfer_params` when it finishes, but only workers can make tickets. So
they offer no later than the step that computes its last token, and their tickets come with that
step's output. The scheduler finishes requests before it passes that output on, and sends the
answers after both. So an answer holds a list that `receive` fills in time.

A request is streamed if decode may be waiting for it already. Its offer then begins with its first
chunk, grows with each, and is found by its id.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from .._engine.commands import Cancel, Grow, Keep, Offer, Report, Tables
from .._engine.params import MAX_SAMPLES, Offered, text_in
from ._groups import tables_of
from ._requests import asks_for, hand_off_of, has_answered, sample_of, stamp
from ._scheduling import Scheduling, logger


@dataclass
class _Attempt:
    """One computing of a prompt, which a preemption ends."""

    serial: int
    version: str
    preemptions: int
    is_offered: bool = False
    tables: Tables | None = None  # Once all tokens are offered.
    arrived: list[str] = field(default_factory=list)
    tickets: list[str] = field(default_factory=list)  # Empty until every rank's has arrived.


@dataclass
class _Job:
    request: Request
    hand_off: str
    num_tokens: int
    prompt: str  # Its stamp.
    is_streamed: bool
    has_offer: bool  # Not each sample does.

    @property
    def family(self) -> tuple[str, str]:
        return sample_of(self.request)[0], self.prompt


@dataclass
class _Family:
    """The API answers with the last sample's parameters, so those hold all samples' tickets."""

    tickets: list[list[str]] = field(default_factory=list)
    kept: int = 0


class Prefill:
    def __init__(self, shared: Scheduling, cache_config: KVCacheConfig) -> None:
        self._shared = shared
        self._cache_config = cache_config
        self._commands = shared.commands
        # vLLM may move a block that isn't full.
        self._stride = math.lcm(*(group.span for group in shared.groups if not group.is_state))
        self._serials = itertools.count()
        self._running: dict[str, _Job] = {}
        self._attempts: dict[str, _Attempt] = {}  # Of those that run.
        self._kept: dict[str, _Job] = {}  # Finished, with their blocks pinned.
        self._just_kept: dict[str, _Attempt] = {}
        self._just_answered: list[dict[str, Any]] = []
        self._families: dict[tuple[str, str], _Family] = {}
        self._deadlines: dict[str, float] | None = None  # For those kept, during a pause.

    @property
    def pinned_requests(self) -> int:
        return len(self._kept)

    def add(self, request: Request) -> None:
        if not asks_for(request, "do_remote_decode"):
            return
        if not (num_tokens := self._shared.tokens_to_hand_off(request)):
            return
        is_streamed = self._shared.settings.transfer_mode == "push" or bool(
            text_in(request.kv_transfer_params, "transfer_id")
        )
        has_offer = (sample_of(request)[1] or 0) < (1 if is_streamed else MAX_SAMPLES)
        prompt = stamp(request, num_tokens)
        job = _Job(request, hand_off_of(request), num_tokens, prompt, is_streamed, has_offer)
        if not self._shared.can_rewind:
            self._cut(request, num_tokens)
        request.max_tokens = 1  # A further step could change the offered blocks.
        self._running[request.request_id] = job

    def _cut(self, request: Request, num_tokens: int) -> None:
        """So that prefill stops where decode goes on."""
        for name in ("prompt_token_ids", "prompt_is_token_ids", "prompt_embeds"):
            if (values := getattr(request, name)) is not None:
                setattr(request, name, values[:num_tokens])
        del request._all_token_ids[num_tokens:]
        request.num_prompt_tokens = num_tokens
        if hasattr(request, "truncate_block_hashes"):  # Not in vLLM 0.32.
            request.truncate_block_hashes(
                self._cache_config.hash_block_size, self._shared.config.num_hash_lookahead_tokens
            )

    def plan(self, step: SchedulerOutput, blocks: KVCacheManager) -> None:
        self._review_kept()
        self._review_attempts()
        for name in self._running.keys() & step.num_scheduled_tokens.keys():
            job = self._running[name]
            if job.has_offer and self._attempt(job).tables is None:
                computed = job.request.num_computed_tokens + step.num_scheduled_tokens[name]
                self._advance(job, computed, blocks.get_block_ids(name))

    def _review_kept(self) -> None:
        for name, attempt in self._just_kept.items():
            if name in self._kept and not attempt.tickets:
                logger.warning("Hand-off %r got no tickets", self._kept[name].hand_off)
                self._commands.append(Cancel(name))
        self._just_kept.clear()
        self._just_answered.clear()
        if self._deadlines is None:
            return
        # vLLM's pause waits for them, and a decode that is paused too would renew them for ever.
        now = time.monotonic()
        for name in self._kept:
            if now > self._deadlines.setdefault(
                name, now + self._shared.settings.lease_seconds / 2
            ):
                self._deadlines[name] = math.inf
                self._commands.append(Cancel(name))

    def _review_attempts(self) -> None:
        for name, attempt in list(self._attempts.items()):
            job = self._running[name]
            if job.request.num_preemptions != attempt.preemptions:
                self._withdraw(job)
            elif self._shared.version_of(job.request, job.prompt) != attempt.version:
                logger.warning("Hand-off %r is off: the weights changed midway", job.hand_off)
                self._withdraw(job)
                job.has_offer = False

    def _attempt(self, job: _Job) -> _Attempt:
        request = job.request
        if request.request_id not in self._attempts:
            version = self._shared.version_of(request, job.prompt)
            attempt = _Attempt(next(self._serials), version, request.num_preemptions)
            self._attempts[request.request_id] = attempt
        return self._attempts[request.request_id]

    def _advance(self, job: _Job, computed: int, blocks: Sequence[Sequence[int]]) -> None:
        attempt, groups = self._attempt(job), self._shared.groups
        if computed >= job.request.num_prompt_tokens:
            ready = job.num_tokens
            attempt.tables = tables_of(groups, blocks, ready)
        else:
            settled = (
                min(job.num_tokens, computed) - self._shared.config.num_prefill_lookahead_tokens
            )
            ready = min(settled, job.num_tokens - 1) // self._stride * self._stride
        if job.is_streamed:
            self._offer(job, None)
            if ready > 0:
                tables = tables_of(groups, blocks, job.num_tokens)
                self._commands.append(Grow(job.request.request_id, tables, ready))
        elif attempt.tables is not None:
            self._offer(job, attempt.tables)

    def _offer(self, job: _Job, tables: Tables | None) -> None:
        if (attempt := self._attempt(job)).is_offered:
            return
        attempt.is_offered = True
        names = job.request.request_id, job.hand_off, attempt.serial
        offer = Offer(*names, tables, job.num_tokens, attempt.version, by_id=job.is_streamed)
        self._commands.append(offer)

    def _withdraw(self, job: _Job) -> None:
        attempt = self._attempts.pop(job.request.request_id, None)
        if attempt is not None and attempt.is_offered:
            self._commands.append(Cancel(job.request.request_id))

    def receive(self, report: Report) -> None:
        for answer in self._just_answered:
            answer |= self._shared.identity.format()
        for name, serial, ticket in report.tickets:
            attempt = self._attempts.get(name) or self._just_kept.get(name)
            if attempt is None or attempt.serial != serial:
                continue
            attempt.arrived.append(ticket)
            if len(attempt.arrived) == self._shared.config.parallel_config.world_size:
                attempt.tickets.extend(attempt.arrived)

    def finish(
        self, request: Request, blocks: Sequence[Sequence[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks stay pinned, and its parameters."""
        if (job := self._running.pop(request.request_id, None)) is None:
            return False, None
        attempt = self._attempts.get(request.request_id)
        keep = (
            attempt is not None
            and has_answered(request)
            # A preemption may have come between the offer and its step's output.
            and attempt.tables == tables_of(self._shared.groups, blocks, job.num_tokens)
        )
        if keep:
            self._keep(job)
        else:
            if job.is_streamed and job.has_offer:
                self._offer(job, None)  # Whose end tells a decode that waits for it.
            self._withdraw(job)
        if (family := self._families.get(job.family)) is None:
            return keep, None
        answer = Offered(job.hand_off, job.prompt, family.tickets).format()
        if job.is_streamed:
            answer |= {"transfer_mode": "push", "remote_request_id": job.hand_off}
            answer |= self._shared.identity.format()
            self._just_answered.append(answer)
        return keep, answer

    def _keep(self, job: _Job) -> None:
        name = job.request.request_id
        self._kept[name] = job
        attempt = self._just_kept[name] = self._attempts.pop(name)
        self._commands.append(Keep(name))
        family = self._families.setdefault(job.family, _Family())
        family.kept += 1
        sample = sample_of(job.request)[1] or 0
        family.tickets.extend([] for _ in range(len(family.tickets), sample + 1))
        family.tickets[sample] = attempt.tickets

    def forget(self, request_id: str) -> None:
        """Its offer has ended on every rank."""
        if (job := self._kept.pop(request_id, None)) is None:
            return
        self._families[job.family].kept -= 1
        if self._families[job.family].kept == 0:
            del self._families[job.family]

    def set_paused(self, is_paused: bool) -> None:
        self._deadlines = (self._deadlines or {}) if is_paused else None

    def withdraw_all(self) -> None:
        self._commands.extend(Cancel(request_id) for request_id in self._kept)
