import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, SupportsIndex, TypeAlias

from . import _core
from ._arguments import (
    Blocks,
    Path,
    to_flag,
    to_float,
    to_indices,
    to_int,
    to_one_or_more,
    to_optional_float,
    to_optional_int,
    to_path,
    to_tables,
    to_text,
)
from ._cache import Cache
from ._errors import invalid
from ._handles import Hold, Offer, Pull
from ._loan import Borrower, Loan
from ._shard import Shard
from ._slices import lend_previous, lend_slices
from ._streams import default_device, to_after, to_device

TokenIds: TypeAlias = Iterable[SupportsIndex] | None

_HANDLE_TYPES = (Offer, Hold, Pull)  # In the order of kvlane::RequestKind.


@dataclass(frozen=True)
class AgentStats:
    requests: int  # Offers, holds and pulls that have not ended.
    peers: int  # Those that are connected, and those that are waited for.
    staging_bytes: int  # Allocated now, on the host and on the GPU.
    pinned_blocks: int  # Of running offers and pulls, each counting its own.


_CONVERTERS: dict[type, Callable[[str, Any], object]] = {
    bool: to_flag,
    bytes: to_path,
    float: to_float,
    int: to_int,
    list: to_one_or_more,
    str: to_text,
    type(None): to_int,
}


def _to_option(name: str, value: object, default: object) -> object:
    if value is None and default in (None, "", b""):
        return default
    return _CONVERTERS[type(default)](name, value)


def _to_ids(token_ids: TokenIds) -> list[int]:
    return [] if token_ids is None else to_indices("token_ids", token_ids)


class Agent:
    """Hands one cache's blocks to other agents, and takes blocks from them.

    Safe to use from several threads. `offer`, `hold` and `pull` return at once; an error from them
    means that nothing was started. Without a cache it moves only weights, and is quickest for those
    on `device`, by default PyTorch's current GPU if it uses one.

    docs/configuration.md explains the options.
    """

    def __init__(
        self,
        cache: Cache | None,
        listen: str = "127.0.0.1:0",
        *,
        advertise: str | None = None,
        transport: str = "auto",
        shared_memory: bool = True,
        lease_seconds: float = 30,
        peer_timeout_seconds: float = 10,
        staging_bytes: int = 64 << 20,
        allow_lossy: bool = True,
        peers: str | Iterable[str] = (),
        secret_file: Path | None = None,
        allow_unauthenticated: bool = False,
        devices: str | Iterable[str] = (),
        data_ports: str | None = None,
        provider: str | None = None,
        allow_direct: bool = False,
        path: str = "auto",
        lanes: int | None = None,
        device_staging_bytes: int = 256 << 20,
        device: object = None,
    ) -> None:
        given = dict(locals())
        if not isinstance(cache, Cache | None):
            raise invalid(f"cache must be a kvlane.Cache or None, not {type(cache).__name__}")
        defaults = _core.Agent.defaults()
        options = {name: _to_option(name, given[name], defaults[name]) for name in defaults}
        if cache is None:
            self._device = default_device() if device is None else to_device(device)
            self._core = _core.Agent.create_without_cache(self._device, options)
        elif device is not None:
            raise invalid("device is for an agent without a cache")
        else:
            self._device = cache._device
            with cache._loan:
                self._core = _core.Agent.create(cache._core, options)
        self._borrower = Borrower(Loan() if cache is None else cache._loan, self._core)
        # This runs at exit too, so that the last releases still reach the peers.
        weakref.finalize(self, self._borrower.close)

    @property
    def address(self) -> str:
        """HOST:PORT, as tickets state it."""
        return self._core.address()

    @property
    def introduction(self) -> str:
        """The address, signed with the secret, by which others may ask this agent by id."""
        return self._core.introduction()

    def offer(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        readers: int = 1,
        weights_version: str = "",
        token_ids: TokenIds = None,
        ready: bool = True,
        by_id: bool = False,
        after: object = None,
        growing: bool = False,
        lease_seconds: float | None = None,
    ) -> Offer:
        """Prefill: lends out the first `num_tokens` tokens of `blocks`.

        They must not change until the offer is done. `readers` is how many pulls to expect from
        each decode rank. With `ready=False`, only what `Offer.mark_ready` names is sent. On a
        GPU nothing is read before `after`: a stream or an event, by default PyTorch's stream.
        A `growing` offer begins without blocks, and gets them with each `mark_ready`.
        """
        begin = partial(
            self._core.offer,
            to_text("request_id", request_id),
            to_tables("blocks", blocks),
            to_int("num_tokens", num_tokens),
            to_int("readers", readers),
            to_text("weights_version", weights_version),
            _to_ids(token_ids),
            to_flag("ready", ready),
            to_flag("by_id", by_id),
            to_after(after, self._device),
            to_flag("growing", growing),
            to_optional_float("lease_seconds", lease_seconds),
        )
        return Offer(self._borrower.start(begin), self)

    def offer_weights(
        self,
        version: str,
        tensors: Mapping[str, object] | Shard,
        *,
        readers: int | None = None,
        timeout_seconds: float | None = None,
        previous: tuple[str, Mapping[str, object]] | None = None,
        after: object = None,
    ) -> Offer:
        """Lends out this rank's weights for `Update.pull`. They must not change until it is done.

        Each value is a whole array, a DTensor or a `Slice`. A `Shard` seeds a new replica.
        `readers` is how many pulls to expect from each server rank. Without it, the offer stands
        until it is cancelled, or until `timeout_seconds` have passed. With `previous`, an earlier
        version and its tensors, a shard of that version gets only what has changed.
        """
        lent: object
        loan: AbstractContextManager[None]
        own = Loan("leave it alone until the offer is done")
        earlier = lend_previous(previous, own)
        if isinstance(tensors, Shard):
            lent, loan, device = tensors._shard, tensors._loans.all(), tensors._device
        else:
            (lent, device), loan = lend_slices(tensors, own), own
        begin = partial(
            _core.offer_weights,
            self._core,
            to_text("version", version),
            lent,
            to_optional_int("readers", readers),
            to_optional_float("timeout_seconds", timeout_seconds),
            to_after(after, device),
            earlier,
        )
        return Offer(self._borrower.lend(begin, loan, (lent, earlier)), self)

    def hold(self, tickets: str | Iterable[str], *, timeout_seconds: float = 3600) -> Hold:
        """Decode: keeps offers alive while their request queues. One ticket a prefill rank."""
        timeout = to_float("timeout_seconds", timeout_seconds)
        return Hold(self._core.hold(None, to_one_or_more("tickets", tickets), timeout), self)

    def hold_by_id(
        self, request_id: str, peers: str | Iterable[str], *, timeout_seconds: float = 3600
    ) -> Hold:
        """Decode: `hold` for the offers that `pull_by_id` will ask for."""
        label, sources = to_text("request_id", request_id), to_one_or_more("peers", peers)
        timeout = to_float("timeout_seconds", timeout_seconds)
        return Hold(self._core.hold(label, sources, timeout), self)

    def release(self, tickets: str | Iterable[str]) -> Pull:
        """Decode: takes nothing, lets the offers count this rank as done, and ends their hold."""
        return self.pull(tickets, [], 0)

    def pull(
        self,
        tickets: str | Iterable[str],
        blocks: Blocks,
        num_tokens: int,
        *,
        skip_tokens: int = 0,
        weights_version: str = "",
        timeout_seconds: float = 30,
        token_ids: TokenIds = None,
        after: object = None,
    ) -> Pull:
        """Decode: writes tokens `[skip_tokens, num_tokens)` into `blocks`.

        The blocks count from token 0, in a list for each group if there are several, and are the
        agent's until the pull is done. A pull of no tokens only releases the offers. On a GPU
        nothing is written before `after`: a stream or an event, by default PyTorch's stream.
        """
        sources = to_one_or_more("tickets", tickets)
        return self._pull(
            None,
            sources,
            blocks,
            num_tokens,
            skip_tokens,
            weights_version,
            timeout_seconds,
            token_ids,
            after,
        )

    def pull_by_id(
        self,
        request_id: str,
        peers: str | Iterable[str],
        blocks: Blocks,
        num_tokens: int,
        *,
        skip_tokens: int = 0,
        weights_version: str = "",
        timeout_seconds: float = 30,
        token_ids: TokenIds = None,
        after: object = None,
        offer_timeout_seconds: float | None = None,
    ) -> Pull:
        """Decode: `pull` without tickets, and perhaps before the offers exist.

        For each prefill rank, `peers` has its `introduction`, or an address that is among this
        agent's `peers`. The offers must be made with `by_id=True`, and within
        `offer_timeout_seconds` if that is given.
        """
        label, sources = to_text("request_id", request_id), to_one_or_more("peers", peers)
        return self._pull(
            label,
            sources,
            blocks,
            num_tokens,
            skip_tokens,
            weights_version,
            timeout_seconds,
            token_ids,
            after,
            to_optional_float("offer_timeout_seconds", offer_timeout_seconds),
        )

    def _pull(
        self,
        request_id: str | None,
        sources: list[str],
        blocks: Blocks,
        num_tokens: int,
        skip_tokens: int,
        weights_version: str,
        timeout_seconds: float,
        token_ids: TokenIds,
        after: object,
        offer_timeout_seconds: float | None = None,
    ) -> Pull:
        end, start = to_int("num_tokens", num_tokens), to_int("skip_tokens", skip_tokens)
        begin = partial(
            self._core.pull,
            request_id,
            sources,
            to_tables("blocks", blocks),
            end,
            start,
            to_text("weights_version", weights_version),
            to_float("timeout_seconds", timeout_seconds),
            _to_ids(token_ids),
            to_after(after, self._device),
            offer_timeout_seconds,
        )
        # A pull of no tokens touches no memory, and must release its offers whatever has moved.
        return Pull(begin() if start == end else self._borrower.start(begin), self)

    def poll(self) -> list[Offer | Hold | Pull]:
        """All that ended since the last call, oldest first, each equal to its first handle."""
        if ended := self._core.poll():
            self._borrower.settle(ended)
        return [_HANDLE_TYPES[handle.kind()](handle, self) for handle in ended]

    def stats(self) -> AgentStats:
        stats = AgentStats(*self._core.stats())
        if stats.requests == 0:
            self._borrower.settle()
        return stats

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return self._core.metrics()

    def close(self) -> None:
        """Cancels all requests, tells the peers, and returns once the cache is left alone."""
        self._borrower.close()

    def __enter__(self) -> "Agent":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()
