"""Each kind of state that SGLang hands off, and which of a request's tokens its rows hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.runtime_context import get_disagg

from .settings import unsupported


class Rows(NamedTuple):
    """A list of rows from SGLang always ends with the row of the request's last token."""

    tokens: int | None  # In a row. None for a state, which has one row for each request.
    window: int | None = None
    chunked: bool = False
    skips: bool = True  # Decode's cached prefix includes them.
    is_replicated: bool = False  # On every TP rank, even if the KV is not.
    in_item: int = 1  # So many rows make one of the items that SGLang registers.

    @property
    def follows_pages(self) -> bool:
        """Whether they have the numbers of the KV's pages, and are complete when those are."""
        return self.tokens is not None and self.window is None


def pages(storage: Any, pool: Any) -> Rows:
    return Rows(pool.page_size)


def _window(storage: Any, pool: Any) -> Rows:
    [window] = storage.retained_window_lengths().values()
    # A prefix cache on decode takes the whole page in which the window begins to be valid.
    disagg = get_disagg()
    if disagg.disaggregation_mode == "prefill" or disagg.disaggregation_decode_enable_radix_cache:
        return Rows(pool.page_size, window + pool.page_size - 1)
    return Rows(pool.page_size, window)


def _indexer_tail(storage: Any, pool: Any) -> Rows:
    pool = getattr(pool, "full_kv_pool", pool)
    slots = pool.index_kpool + pool.tail_extra_slots
    return Rows(1, pool.index_kpool, chunked=True, skips=False, is_replicated=True, in_item=slots)


def _compressor(storage: Any, pool: Any) -> Rows:
    ratio = next(each.ratio for each in pool.compress_state_pools if each and each.request_scoped)
    return Rows(ratio, ratio, chunked=True, skips=False)


_NO_RING = "SGLang sends that ring only through its own back ends"

# A text is the reason why that kind is refused.
KINDS: dict[StateType, Callable[[Any, Any], Rows] | str] = {
    StateType.MAMBA: lambda *_: Rows(None),
    StateType.SWA: _window,
    StateType.BLOCK_SCALE: pages,
    StateType.BLOCK_SCALE_SWA: _window,
    StateType.DSA: lambda _, pool: Rows(pool.page_size, is_replicated=True),
    StateType.DSA_TAIL: _indexer_tail,
    StateType.QSA_PENDING: lambda *_: Rows(None, is_replicated=True),
    StateType.QSA_COMPRESSED: lambda _, pool: Rows(pool.page_size, skips=False, is_replicated=True),
    StateType.MINIMAX_INDEX_K: lambda _, pool: Rows(pool.page_size, is_replicated=True),
    StateType.MINIMAX_DENSE_KV: lambda _, pool: Rows(pool.page_size, skips=False),
    StateType.DSV4_REQUEST_STATE: _compressor,
    StateType.REQUEST_ROW: lambda *_: Rows(None, is_replicated=True),
    StateType.DRAFT_RING: f"{_NO_RING}; set SGLANG_ENABLE_DFLASH_DRAFT_KV_RING=0",
    StateType.CORRECTOR_RING: _NO_RING,
    StateType.SWA_RING: "only AMD's GPUs have it, and kvlane can't reach their memory",
    StateType.DSV4_C128: "only NPUs have it, and kvlane can't reach their memory",
}


def rows_of(kind: StateType, storage: Any, pool: Any) -> Rows:
    found = KINDS.get(kind, "it is new in this version of SGLang")
    if isinstance(found, str):
        raise unsupported(f"the state {kind.value!r}", f": {found}")
    return found(storage, pool)
