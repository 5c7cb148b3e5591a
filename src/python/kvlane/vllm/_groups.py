"""vLLM's cache groups: which tokens each keeps, and which of a request's blocks hold them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from ._messages import Tables
from ._settings import unsupported

# By exact name, since a subclass may keep other tokens. vLLM 0.32 tells groups apart by their
# specs, and later ones by their managers.
_FULL = ("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec")
_WINDOW = ("SlidingWindowManager", "SlidingWindowSpec", "SlidingWindowMLASpec")
_STATE = ("MambaManager", "MambaSpec")


@dataclass(frozen=True)
class BlockGroup:
    index: int
    specs: dict[str, KVCacheSpec]  # Of this pipeline stage's layers.
    block_size: int
    window: int | None = None
    is_state: bool = False

    def table(self, blocks: Sequence[int], num_tokens: int) -> list[int]:
        """Without scratch blocks, and with -1 for those that vLLM may have given away."""
        used = list(blocks[: (num_tokens - 1) // self.block_size + 1])
        if self.is_state:
            return used[-1:]
        gone = max(0, num_tokens - (self.window or num_tokens)) // self.block_size
        return [-1] * gone + used[gone:]


def _read(group: Any) -> tuple[dict[str, KVCacheSpec], str, Any, int]:
    """Its layers' specs, its kind, that kind's parameters, and its block size."""
    if hasattr(group, "manager_config"):
        kind, policy = group.manager_cls.__name__, group.manager_config.params
        return dict(group.kv_cache_specs), kind, policy, group.block_size
    shared = group.kv_cache_spec
    by_layer = getattr(shared, "kv_cache_specs", {})
    policy = next(iter(by_layer.values()), shared)
    specs = {name: by_layer.get(name, shared) for name in group.layer_names}
    return specs, type(policy).__name__, policy, shared.block_size


def _convert(index: int, group: Any) -> BlockGroup:
    specs, kind, policy, block_size = _read(group)
    where = f"cache group {index}" + (f" ({next(iter(specs))})" if specs else "")
    if kind not in _FULL + _WINDOW + _STATE:
        plain = "; try --disable-hybrid-kv-cache-manager" if kind.startswith("Chunked") else ""
        raise unsupported(f"{where}, which has a {kind}", plain)
    if group.host_resident or not group.enable_kv_transfer:
        raise unsupported(f"{where}, which is on the host or is left out of transfers")
    if getattr(policy, "bounded_replay", False):
        raise unsupported(f"{where}, which replays its window")
    if kind not in _STATE and any(spec.tokens_per_state != 1 for spec in specs.values()):
        raise unsupported(f"{where}, whose entries are not one for each token")
    window = None
    if kind in _WINDOW:
        # The next token is in its own window, and isn't computed yet.
        window = max(1, policy.sliding_window - 1 + policy.extra_retained_tokens)
    return BlockGroup(index, specs, block_size, window, is_state=kind in _STATE)


def read_groups(config: KVCacheConfig) -> list[BlockGroup]:
    if not config.kv_cache_groups:
        raise unsupported("a model without a KV cache")
    return [_convert(index, group) for index, group in enumerate(config.kv_cache_groups)]


def tables_of(groups: list[BlockGroup], blocks: Sequence[Sequence[int]], num_tokens: int) -> Tables:
    return {group.index: group.table(blocks[group.index], num_tokens) for group in groups}
