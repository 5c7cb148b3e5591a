"""The scheduler's side of decode: holds a request's offers, then pulls or releases them."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from .._errors import Error
from ._groups import BlockGroup, tables_of
from ._messages import Cancel, Command, Hold, Pull, Release
from ._metrics import Stats
from ._params import Params, asks_for, can_hand_off, sample_of, stamp

logger = init_logger("vllm.kvlane")

_REMEMBERED_TICKETS = 4096


@dataclass
class _Job:
    num_tokens: int
    prompt: str  # Its stamp.
    tickets: list[str]  # None are its own if prefill had fewer samples.
    family: str  # The same for all samples of a prompt.
    skip_tokens: int = 0


def _fail(request: Request, error: Error) -> None:
    """Ends a new request with an error, which a failed pull does not under `recompute`.

    vLLM has no hook for that, but it ends a request whose grammar turns out to be an exception.
    """
    request.structured_output_request = StructuredOutputRequest(StructuredOutputsParams(regex=""))
    request.structured_output_request.grammar = error
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


class Decode:
    def __init__(
        self, config: VllmConfig, groups: list[BlockGroup], commands: list[Command], stats: Stats
    ) -> None:
        self._is_consumer = config.kv_transfer_config.kv_role != "kv_producer"
        self._shares_blocks = config.cache_config.enable_prefix_caching
        self._groups = groups
        self._commands = commands
        self._stats = stats
        self._waiting: dict[str, _Job] = {}
        self._loading: dict[str, _Job] = {}  # Until they run.
        self._loading_families: set[str] = set()
        # A list of equal prompts brings the same tickets several times, and so does a retry.
        self._taken: OrderedDict[int, None] = OrderedDict()

    def add(self, request: Request) -> None:
        if not asks_for(request, "do_remote_prefill") or asks_for(request, "do_remote_decode"):
            return
        name, params = request.request_id, Params.parse(request.kv_transfer_params)
        if params is not None:
            # vLLM would shift this request's M-RoPE positions by that of prefill's prompt. Decode
            # takes no prompt without its media, and works the shift out from those.
            request.kv_transfer_params.pop("mrope_position_delta", None)
        if request.abort_immediately:
            # That is how the API server passes on the parameters of a request that it has refused.
            self._release_all(name, params.tickets if params else [])
        elif reason := self._accept(request, params):
            logger.warning("Request %r is computed without a hand-off: %s", name, reason)
            self._stats.declined(reason)

    def _accept(self, request: Request, params: Params | None) -> str | None:
        """Holds the request's offers, or returns why it won't pull them."""
        if params is None:
            return "no_tickets"
        name, prompt = request.request_id, stamp(request, params.num_tokens)
        sample = sample_of(request)[1]
        given = params.tickets if sample is None else params.tickets[sample : sample + 1]
        if params.prompt.startswith(f"{prompt}+media:"):
            self._release_all(name, given)
            self._refuse_without_media(request)
            return None
        if not any(params.tickets):
            return "no_tickets"
        if not (0 < params.num_tokens < request.num_prompt_tokens and params.prompt == prompt):
            return "other_prompt"  # The offers are left alone, for another prompt of the same call.
        if not (self._is_consumer and can_hand_off(request)):
            self._release_all(name, given)
            return "must_compute"
        own = next(filter(self._take, given), [])
        self._release_all(name, given)
        family = next(filter(None, params.tickets))[0]
        self._waiting[name] = _Job(params.num_tokens, prompt, own, family)
        if not own:
            return "no_tickets"
        self._commands.append(Hold(name, own))
        return None

    def _refuse_without_media(self, request: Request) -> None:
        """Computed here, its placeholders would pass for text. Pulled, its KV would be cached as
        that of any media of the same size."""
        error = Error("mismatch", "prefill was given this prompt's media, and decode was not")
        logger.warning("Request %r: %s", request.request_id, error)
        self._stats.ended("pull", error, 0)
        _fail(request, error)

    def _release_all(self, request_id: str, samples: list[list[str]]) -> None:
        """Those that no request has taken."""
        self._commands.extend(Release(request_id, each) for each in filter(self._take, samples))

    def _take(self, tickets: list[str]) -> bool:
        key = hash(tuple(tickets))
        if not tickets or key in self._taken:
            return False
        self._taken[key] = None
        if len(self._taken) > _REMEMBERED_TICKETS:
            self._taken.popitem(last=False)
        return True

    def may_pull(self, request: Request) -> bool:
        job = self._waiting.get(request.request_id)
        return job is not None and bool(job.tickets)

    def count_tokens(self, request: Request, cached_tokens: int) -> int | None:
        """Those to pull, or None to be asked again."""
        job = self._waiting.get(request.request_id)
        if job is None:
            return 0
        # Once another sample of the prompt runs, most of it is in the prefix cache.
        if self._shares_blocks and job.family in self._loading_families:
            return None
        job.skip_tokens = cached_tokens
        return max(0, job.num_tokens - cached_tokens) if job.tickets else 0

    def allocated(self, request: Request, blocks: Sequence[Sequence[int]], tokens: int) -> None:
        name = request.request_id
        self._stop_loading(name)
        if tokens == 0:
            self._release(name)
            return
        job = self._loading[name] = self._waiting.pop(name)
        self._loading_families.add(job.family)
        end = job.skip_tokens + tokens
        tables = tables_of(self._groups, blocks, end)
        self._commands.append(Pull(name, job.tickets, tables, end, job.skip_tokens, job.prompt))

    def has(self, request: Request) -> bool:
        return request.request_id in self._waiting or request.request_id in self._loading

    def finish(self, request: Request) -> None:
        self._release(request.request_id)
        if self._stop_loading(request.request_id):
            self._commands.append(Cancel(request.request_id))

    def _release(self, request_id: str) -> None:
        job = self._waiting.pop(request_id, None)
        if job is not None and job.tickets:
            self._commands.append(Release(request_id, job.tickets))

    def _stop_loading(self, request_id: str) -> bool:
        job = self._loading.pop(request_id, None)
        if job is not None:
            self._loading_families.discard(job.family)
        return job is not None
