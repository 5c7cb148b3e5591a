"""The scheduler's side of a pull: holds a request's offers, then pulls or releases them.

Decode pulls a prompt from prefill, and prefill pulls a conversation's last turn from decode.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from .._engine.claims import Claims
from .._engine.commands import Cancel, Pull, Source
from .._engine.params import Identity, Offered, Turn, text_in
from .._engine.stats import Reason
from .._errors import Error
from ._groups import tables_of
from ._requests import asks_for, can_hand_off, hand_off_of, sample_of, stamp, turn_stamp
from ._scheduling import Scheduling, logger

# Decode makes a turn's offer as it answers, so one that takes longer to find is gone.
_TURN_SEARCH_SECONDS = 2


@dataclass
class _Job:
    hand_off: str
    num_tokens: int
    stamp: str
    family: str  # The same for all samples of a prompt.
    is_turn: bool = False
    skip_tokens: int = 0


def _fail(request: Request, error: Error) -> None:
    """Ends a new request with an error, which a failed pull does not under `recompute`.

    vLLM has no hook for that, but it ends a request whose grammar turns out to be an exception.
    """
    request.structured_output_request = StructuredOutputRequest(StructuredOutputsParams(regex=""))
    request.structured_output_request.grammar = error
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class Loads:
    def __init__(self, shared: Scheduling) -> None:
        self._shared = shared
        self._is_consumer = shared.config.kv_transfer_config.kv_role != "kv_producer"
        self._claims = Claims(shared.commands)
        self._waiting: dict[str, _Job] = {}
        self._loading: dict[str, _Job] = {}  # Until they run.
        self._loading_families: set[str] = set()
        self._routed: dict[str, Source] = {}  # Those whose id a router has chosen.

    def add(self, request: Request) -> None:
        if asks_for(request, "do_remote_decode"):
            self._add_turn(request)
        elif asks_for(request, "do_remote_prefill"):
            self._add_prompt(request)

    def _add_turn(self, request: Request) -> None:
        params, name = request.kv_transfer_params, request.request_id
        if (turn := Turn.parse(params)) is None:
            return
        sources, mark = [Source(Identity.parse(params), turn.offer_id)], turn_stamp(request)
        tokens = turn.shared_tokens(request.prompt_token_ids or (), request.num_prompt_tokens - 1)
        if (
            self._shared.settings.bidirectional_kv_xfer
            and tokens
            and mark
            and can_hand_off(request)
        ):
            self._waiting[name] = _Job(turn.offer_id, tokens, mark, turn.offer_id, is_turn=True)
            self._claims.hold(name, turn.offer_id, sources)
        else:
            self._claims.waive(name, turn.offer_id, sources)

    def _add_prompt(self, request: Request) -> None:
        params, name = request.kv_transfer_params, request.request_id
        hand_off = hand_off_of(request, text_in(params, "remote_request_id"))
        sources = []
        if (offered := Offered.parse(params)) is not None:
            hand_off, sources = offered.hand_off or hand_off, offered.sources
        elif not params.get("remote_block_ids") and (
            text_in(params, "transfer_id") or text_in(params, "remote_request_id")
        ):
            sources = [Source(Identity.parse(params), hand_off)]  # Prefill may not have begun.
            self._routed[name] = sources[0]
        if sources:
            # vLLM would shift this request's M-RoPE positions by that of prefill's prompt. Decode
            # takes no prompt without its media, and works the shift out from those.
            params.pop("mrope_position_delta", None)
        if request.abort_immediately:
            # That is how the API server passes on the parameters of a request that it has refused.
            self._claims.waive(name, hand_off, sources)
        elif reason := self._accept(request, hand_off, sources, offered):
            logger.warning("Hand-off %r, request %r: computed here: %s", hand_off, name, reason)
            self._shared.stats.declined(reason)

    def _accept(
        self, request: Request, hand_off: str, sources: list[Source], offered: Offered | None
    ) -> Reason | None:
        """Holds the request's offers, or returns why it won't pull them."""
        name, sample = request.request_id, sample_of(request)[1]
        tokens = offered.num_tokens if offered else self._shared.tokens_to_hand_off(request)
        prompt = stamp(request, tokens)
        own = sources if sample is None else sources[sample : sample + 1]
        if offered and offered.prompt.startswith(f"{prompt}+media:"):
            self._claims.waive(name, hand_off, own)
            self._refuse_without_media(request, hand_off)
            return None
        first = next((source for source in sources if source.ranks), None)
        if first is None:
            return "no_tickets"
        if offered and not (0 < tokens < request.num_prompt_tokens and offered.prompt == prompt):
            return "other_prompt"  # The offers are left alone, for another prompt of the same call.
        if not (tokens and self._is_consumer and can_hand_off(request)):
            self._claims.waive(name, hand_off, own)
            return "must_compute"
        self._waiting[name] = _Job(hand_off, tokens, prompt, first.offer_id or first.ranks[0])
        return None if self._claims.hold(name, hand_off, own) else "no_tickets"

    def _refuse_without_media(self, request: Request, hand_off: str) -> None:
        """Computed here, its placeholders would pass for text. Pulled, its KV would be cached as
        that of any media of the same size."""
        error = Error("mismatch", "prefill was given this prompt's media, and decode was not")
        logger.warning("Hand-off %r, request %r: %s", hand_off, request.request_id, error)
        self._shared.stats.ended("pull", error, 0)
        _fail(request, error)

    def may_pull(self, request: Request) -> bool:
        return self._claims.holds(request.request_id)

    def is_loading_turn(self, request_id: str) -> bool:
        return request_id in self._loading and self._loading[request_id].is_turn

    def blocks_of_new_pulls(self) -> set[int]:
        pulls = (each for each in self._shared.commands if isinstance(each, Pull))
        return {block for pull in pulls for table in pull.tables.values() for block in table}

    def count_tokens(self, request: Request, cached_tokens: int) -> int | None:
        """Those to pull, or None to be asked again."""
        job = self._waiting.get(request.request_id)
        if job is None:
            return 0
        # Once another sample of the prompt runs, most of it is in the prefix cache.
        shares_blocks = self._shared.config.cache_config.enable_prefix_caching
        if shares_blocks and job.family in self._loading_families:
            return None
        job.skip_tokens = cached_tokens
        least = self._shared.settings.kv_recompute_threshold if job.is_turn else 0
        tokens = max(0, job.num_tokens - cached_tokens)
        return tokens if self.may_pull(request) and tokens >= least else 0

    def allocated(self, request: Request, blocks: Sequence[Sequence[int]], tokens: int) -> None:
        shared, name = self._shared, request.request_id
        self._stop_loading(name)
        if tokens == 0:
            self._release(name)
            return
        job = self._loading[name] = self._waiting.pop(name)
        self._loading_families.add(job.family)
        source, end = self._claims.hand_over(name), job.skip_tokens + tokens
        awaits_prefill = source.offer_id is not None and not job.is_turn
        settings = shared.settings
        pull = Pull(
            name,
            job.hand_off,
            source,
            tables_of(shared.groups, blocks, end),
            end,
            job.skip_tokens,
            shared.version_of(request, job.stamp),
            settings.push_timeout_seconds if awaits_prefill else settings.timeout_seconds,
            _TURN_SEARCH_SECONDS if job.is_turn else None,
            request.prompt_token_ids[:end] if job.is_turn else None,
        )
        shared.commands.append(pull)

    def has(self, request: Request) -> bool:
        return request.request_id in self._waiting or request.request_id in self._loading

    def finish(self, request: Request) -> None:
        self._release(request.request_id)
        if (source := self._routed.pop(request.request_id, None)) is not None:
            self._claims.forget(source)
        if self._stop_loading(request.request_id):
            self._shared.commands.append(Cancel(request.request_id))

    def _release(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        self._claims.release(request_id)

    def _stop_loading(self, request_id: str) -> bool:
        job = self._loading.pop(request_id, None)
        if job is not None:
            self._loading_families.discard(job.family)
        return job is not None
