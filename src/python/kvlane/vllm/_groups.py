"""vLLM's cache groups: which tokens each keeps, and which of a request's blocks hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from .._engine.commands import Tables
from ._settings import unsupported

# By exact name, since a subclass may keep other tokens. vLLM 0.32 tells groups apart by their
# specs, and later ones by their managers.
_NAMES_BY_KIND = {
    "full": "FullAttentionManager FullAttentionSpec MLAAttentionSpec HiddenStateCacheSpec "
    "SinkFullAttentionManager SinkFullAttentionSpec",
    "prompt": "RSWAManager RSWASpec",  # All of the prompt, and a window of the answer.
    "window": "SlidingWindowManager DFlashSlidingWindowManager SlidingWindowSpec "
    "SlidingWindowMLASpec",
    "chunked": "ChunkedLocalAttentionManager ChunkedLocalAttentionSpec",
    "recurrent": "MambaManager MambaSpec",
    "ring": "CircularBufferManager CircularBufferSpec",
}
_NAMES_BY_REASON = {
    "it holds an encoder's output, and vLLM gives no connector such a model": (
        "CrossAttentionManager CrossAttentionSpec EncoderOnlyAttentionSpec"
    ),
    "HiSparse moves its blocks between the host and the GPU": (
        "HiSparseHostManager HiSparseHotManager HiSparseDeviceManager HiSparseHotSpec "
        "HiSparseResidentManager HiSparseSourceManager HiSparseResidentSpec HiSparsePageSpec "
        "HiSparseHotPageSpec"
    ),
}
KINDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names.split()}
REFUSED = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names.split()}


@dataclass(frozen=True)
class BlockGroup:
    index: int
    kind: str
    specs: dict[str, KVCacheSpec]  # Of this pipeline stage's layers.
    block_size: int  # One rank's tokens in a block.
    dealt_to: int  # So many context-parallel ranks.
    window: int | None
    is_replayed: bool  # The prefix cache leaves it out, and vLLM computes it again after a hit.

    @property
    def is_state(self) -> bool:
        return self.kind in ("recurrent", "ring")

    @property
    def drops_answer(self) -> bool:
        return self.kind == "prompt"

    @property
    def span(self) -> int:
        """All ranks' tokens in a block."""
        return self.block_size * self.dealt_to

    def table(self, blocks: Sequence[int], num_tokens: int) -> list[int]:
        """Without scratch blocks, and with -1 for those that vLLM may have given away."""
        used = list(blocks[: (num_tokens - 1) // self.span + 1])
        if self.is_state:
            return used[-1:]
        kept = self.window or num_tokens
        kept = num_tokens % kept if self.kind == "chunked" else min(num_tokens, kept)
        gone = (num_tokens - kept) // self.span
        return [-1] * gone + used[gone:]


def _read(group: Any) -> tuple[dict[str, KVCacheSpec], str, Any, Any]:
    """Its layers' specs, its class's name, that class's parameters, and what has its block size."""
    if hasattr(group, "manager_config"):
        name, policy = group.manager_cls.__name__, group.manager_config.params
        return dict(group.kv_cache_specs), name, policy, group
    shared = group.kv_cache_spec
    by_layer = getattr(shared, "kv_cache_specs", {})
    policy = next(iter(by_layer.values()), shared)
    specs = {name: by_layer.get(name, shared) for name in group.layer_names}
    return specs, type(policy).__name__, policy, shared


def _convert(index: int, group: Any, cp_size: int) -> BlockGroup:
    specs, name, policy, blocks = _read(group)
    where = f"cache group {index}" + (f" ({next(iter(specs))})" if specs else "")
    if (kind := KINDS.get(name)) is None:
        reason = REFUSED.get(name, "kvlane doesn't know which tokens it keeps")
        raise unsupported(f"{where}, which has a {name}", f": {reason}")
    if group.host_resident or not group.enable_kv_transfer:
        raise unsupported(f"{where}, which is on the host or is left out of transfers")
    window = None
    if kind == "window":
        # The next token is in its own window, and isn't computed yet.
        window = max(1, policy.sliding_window - 1 + policy.extra_retained_tokens)
    elif kind == "chunked":
        window = policy.attention_chunk_size
    dealt_to = cp_size if blocks.dcp_sharded else 1
    if dealt_to > 1 and kind in ("recurrent", "ring"):
        raise unsupported(f"{where}, a state that context parallelism deals to several ranks")
    replays = (getattr(policy, each, False) for each in ("bounded_replay", "rebuilt_by_replay"))
    return BlockGroup(index, kind, specs, blocks.block_size, dealt_to, window, any(replays))


def read_groups(config: VllmConfig, caches: KVCacheConfig) -> list[BlockGroup]:
    if not caches.kv_cache_groups:
        raise unsupported("a model without a KV cache")
    cp_size = config.parallel_config.decode_context_parallel_size
    return [_convert(index, group, cp_size) for index, group in enumerate(caches.kv_cache_groups)]


def tables_of(groups: list[BlockGroup], blocks: Sequence[Sequence[int]], num_tokens: int) -> Tables:
    return {group.index: group.table(blocks[group.index], num_tokens) for group in groups}
