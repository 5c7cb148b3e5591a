"""The scheduler's side of prefill.

vLLM wants a request's `kv_transfer_params` when it finishes, but only workers can make tickets. So
they offer in the step that computes its last token, and their tickets come with that step's output.
The scheduler finishes requests before it passes that output on, and sends the answers after both.
So an answer holds a list that `receive` fills in time.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from ._groups import BlockGroup, tables_of
from ._messages import Cancel, Command, Keep, Offer, Tickets
from ._params import MAX_SAMPLES, Params, asks_for, can_hand_off, sample_of, stamp

logger = init_logger("vllm.kvlane")


@dataclass
class _Job:
    request: Request
    num_tokens: int
    prompt: str
    offer: Offer | None = None
    arrived: list[str] = field(default_factory=list)
    tickets: list[str] = field(default_factory=list)  # Empty until every rank's has arrived.

    @property
    def family(self) -> tuple[str, str]:
        return sample_of(self.request)[0], self.prompt


@dataclass
class _Family:
    """The API answers with the last sample's parameters, so those hold all samples' tickets."""

    tickets: list[list[str]] = field(default_factory=list)
    kept: int = 0


class Prefill:
    def __init__(
        self,
        config: VllmConfig,
        cache_config: KVCacheConfig,
        groups: list[BlockGroup],
        commands: list[Command],
    ) -> None:
        self._config = config
        self._cache_config = cache_config
        self._groups = groups
        self._commands = commands
        self._serials = itertools.count()
        self._running: dict[str, _Job] = {}
        self._kept: dict[str, _Job] = {}  # Finished, with their blocks pinned.
        self._just_kept: list[_Job] = []
        self._families: dict[tuple[str, str], _Family] = {}

    @property
    def pinned_requests(self) -> int:
        return len(self._kept)

    def add(self, request: Request) -> None:
        if not (asks_for(request, "do_remote_decode") and can_hand_off(request)):
            return
        # Decode computes the last token for its logits, and those that a drafter has yet to see.
        num_tokens = request.num_prompt_tokens - max(1, self._config.num_prefill_lookahead_tokens)
        if num_tokens < 1:
            return
        job = _Job(request, num_tokens, stamp(request, num_tokens))
        if any(group.is_state or group.window for group in self._groups):
            places = (item.mm_position for item in request.mm_features or ())
            if any(place.offset + place.length > num_tokens for place in places):
                return
            self._cut(request, num_tokens)
        request.max_tokens = 1  # A further step could change the offered blocks.
        self._running[request.request_id] = job

    def _cut(self, request: Request, num_tokens: int) -> None:
        """A state or a window can't be wound back, so prefill stops where decode goes on."""
        for name in ("prompt_token_ids", "prompt_is_token_ids", "prompt_embeds"):
            if (values := getattr(request, name)) is not None:
                setattr(request, name, values[:num_tokens])
        del request._all_token_ids[num_tokens:]
        request.num_prompt_tokens = num_tokens
        if hasattr(request, "truncate_block_hashes"):  # Not in vLLM 0.32.
            request.truncate_block_hashes(
                self._cache_config.hash_block_size, self._config.num_hash_lookahead_tokens
            )

    def plan(self, step: SchedulerOutput, blocks: KVCacheManager) -> None:
        for job in self._just_kept:
            if not job.tickets:
                logger.warning("Request %r was answered without tickets", job.request.request_id)
                job.offer = None
                self._commands.append(Cancel(job.request.request_id))
        self._just_kept.clear()

        for name in self._running.keys() & step.num_scheduled_tokens.keys():
            job = self._running[name]
            computed = job.request.num_computed_tokens + step.num_scheduled_tokens[name]
            sample = sample_of(job.request)[1] or 0
            if computed >= job.request.num_prompt_tokens and sample < MAX_SAMPLES:
                tables = tables_of(self._groups, blocks.get_block_ids(name), job.num_tokens)
                job.offer = Offer(name, next(self._serials), tables, job.num_tokens, job.prompt)
                job.arrived, job.tickets = [], []
                self._commands.append(job.offer)

    def receive(self, tickets: Tickets) -> None:
        for name, serial, ticket in tickets.made:
            job = self._running.get(name) or self._kept.get(name)
            if job is None or job.offer is None or job.offer.serial != serial:
                continue
            job.arrived.append(ticket)
            if len(job.arrived) == self._config.parallel_config.world_size:
                job.tickets.extend(job.arrived)

    def finish(
        self, request: Request, blocks: Sequence[Sequence[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks stay pinned, and its parameters."""
        job = self._running.pop(request.request_id, None)
        if job is None:
            return False, None
        keep = (
            job.offer is not None
            and request.status
            in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
            # A preemption may have come between the offer and its step's output.
            and job.offer.tables == tables_of(self._groups, blocks, job.num_tokens)
        )
        if keep:
            self._keep(job)
        elif job.offer is not None:
            self._commands.append(Cancel(request.request_id))
        family = self._families.get(job.family)
        return keep, None if family is None else Params(job.prompt, family.tickets).format()

    def _keep(self, job: _Job) -> None:
        self._kept[job.request.request_id] = job
        self._just_kept.append(job)
        self._commands.append(Keep(job.request.request_id))
        family = self._families.setdefault(job.family, _Family())
        family.kept += 1
        sample = sample_of(job.request)[1] or 0
        family.tickets.extend([] for _ in range(len(family.tickets), sample + 1))
        family.tickets[sample] = job.tickets

    def forget(self, request_id: str) -> None:
        """Its offer has ended on every rank."""
        if (job := self._kept.pop(request_id, None)) is None:
            return
        self._families[job.family].kept -= 1
        if self._families[job.family].kept == 0:
            del self._families[job.family]

    def withdraw_all(self) -> None:
        self._commands.extend(Cancel(request_id) for request_id in self._kept)
