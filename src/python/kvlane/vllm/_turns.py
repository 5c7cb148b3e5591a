"""Decode's offers of finished turns, which the prefill of a conversation's next turn may pull."""

import secrets
from collections.abc import Sequence
from typing import Any

from vllm.v1.request import Request

from .._engine.commands import Cancel, Keep, Offer
from .._engine.params import Turn, to_id
from ._groups import tables_of
from ._requests import asks_for, hand_off_of, has_answered, sample_of, turn_stamp
from ._scheduling import Scheduling


class Turns:
    """A kept turn only saves work, so it gives way to whatever needs its blocks."""

    def __init__(self, shared: Scheduling) -> None:
        self._shared = shared
        self._running: dict[str, tuple[str, str]] = {}  # Its stamp, and its version on arrival.
        self._kept: dict[str, None] = {}  # The oldest first.
        self._leaving: set[str] = set()
        self._is_paused = False

    @property
    def pinned_requests(self) -> int:
        return len(self._kept) + len(self._leaving)

    def add(self, request: Request) -> None:
        shared, stamp = self._shared, turn_stamp(request)
        if (
            shared.settings.bidirectional_kv_xfer
            and asks_for(request, "do_remote_prefill")
            and not asks_for(request, "do_remote_decode")
            and sample_of(request)[1] is None  # An answer has one set of parameters.
            and stamp is not None
        ):
            self._running[request.request_id] = stamp, shared.version_of(request, stamp)

    def _lengths(self, request: Request) -> list[int]:
        """How many tokens a pull may take. vLLM's count includes a step that is in flight."""
        shared, computed = self._shared, request.num_computed_tokens
        if any(group.drops_answer for group in shared.groups):
            computed = min(computed, request.num_prompt_tokens)
        if not shared.can_rewind:
            # A drafter leaves a state that has seen tokens which were rejected.
            is_exact = shared.config.speculative_config is None and computed <= request.num_tokens
            return [computed] if is_exact and computed == request.num_computed_tokens else []
        # A template changes the end of the answer, all of it, or the end of the prompt too.
        ends = min(computed, request.num_tokens - 1), min(computed, request.num_prompt_tokens)
        steps = [0, *(4**power for power in range(9))]
        return [end - step for end in ends for step in steps if step < end]

    def finish(self, request: Request, blocks: Sequence[Sequence[int]]) -> dict[str, Any] | None:
        """Its parameters, if its blocks stay pinned."""
        shared, name = self._shared, request.request_id
        if name not in self._running:
            return None
        stamp, version = self._running.pop(name)
        if self._is_paused or version != shared.version_of(request, stamp):
            return None
        lengths, identity = self._lengths(request), shared.identity.format()
        tokens = max(lengths, default=0)
        if not (tokens and identity and has_answered(request)):
            return None
        # Whoever knows the id can have the offer released.
        offer_id = to_id(f"{hand_off_of(request)}/turn-{secrets.token_hex(12)}")
        token_ids, seconds = request.all_token_ids[:tokens], shared.settings.decoder_kv_blocks_ttl
        offer = Offer(
            name,
            offer_id,
            -1,
            tables_of(shared.groups, blocks, tokens),
            tokens,
            version,
            by_id=True,
            is_computed=True,
            token_ids=token_ids,
            lease_seconds=seconds,
        )
        shared.commands.extend([offer, Keep(name)])
        self._kept[name] = None
        return Turn.of(offer_id, seconds, token_ids, lengths).format() | identity

    def make_room(self) -> bool:
        """Whether blocks will come free."""
        if self._kept and not self._leaving:
            self._withdraw(next(iter(self._kept)))
        return bool(self._leaving)

    def forget(self, request_id: str) -> None:
        """Its offer has ended on every rank."""
        self._kept.pop(request_id, None)
        self._leaving.discard(request_id)

    def set_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        if is_paused:
            self.withdraw_all()

    def withdraw_all(self) -> None:
        for request_id in list(self._kept):
            self._withdraw(request_id)

    def _withdraw(self, request_id: str) -> None:
        del self._kept[request_id]
        self._leaving.add(request_id)
        self._shared.commands.append(Cancel(request_id))
