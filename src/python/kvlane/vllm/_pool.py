"""One worker's KV cache, described to kvlane."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.kv_cache_interface import KVCacheSpec

from .._cache import Cache, Group
from .._engine.commands import Tables
from .._engine.stages import place_stage
from ._groups import BlockGroup
from ._planes import Layer, attention_layer, ring_layer
from ._settings import unsupported
from ._states import state_planes


class _GroupKey(NamedTuple):
    """Layers that one of kvlane's groups can hold; one of vLLM's may need several."""

    group: int
    split: int
    kv_heads: int | None


def _count_heads(config: VllmConfig, spec: KVCacheSpec, module: Any) -> int:
    """In the whole model. Only a rank with one head may share it with others."""
    shards = config.parallel_config.tensor_parallel_size
    if spec.num_kv_heads == 1:
        stated = 1 if "MLA" in type(spec).__name__ else spec.max_tp_shards
        model = config.model_config
        if getattr(module, "is_draft_layer", False):
            model = config.speculative_config.draft_model_config or model
        shards = min(shards, stated or model.get_total_num_kv_heads())
    return int(spec.num_kv_heads * shards)


def _place_rank(config: VllmConfig, groups: list[BlockGroup]) -> dict[str, int]:
    """Decode context parallelism deals tokens to TP ranks, to prefill's own ranks, or to both."""
    parallel = config.parallel_config
    tp, pcp = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    dcp, rank = parallel.decode_context_parallel_size, parallel.rank % (tp * pcp)
    if pcp > 1 and dcp in (1, pcp):
        place = {"tp_rank": rank % tp, "tp_size": tp, "cp_rank": rank // tp, "cp_size": pcp}
    elif pcp > 1 and any(group.dealt_to == 1 for group in groups):
        raise unsupported(
            "a cache that is not dealt, if tokens are dealt to all TP and prefill context ranks",
            f"; set --decode-context-parallel-size to {pcp}",
        )
    else:
        place = {"tp_rank": rank // dcp, "tp_size": tp * pcp // dcp}
        place |= {"cp_rank": rank % dcp, "cp_size": dcp}
    return place | {"cp_interleave": parallel.cp_kv_cache_interleave_size}


def _read_layer(
    config: VllmConfig, group: BlockGroup, name: str, view: torch.Tensor, num_blocks: int
) -> Layer:
    parallel, spec = config.parallel_config, group.specs[name]
    module, tp = (
        config.compilation_config.static_forward_context[name],
        parallel.tensor_parallel_size,
    )
    if group.kind == "recurrent":
        return Layer(state_planes(view[:num_blocks], spec, module, tp), module, has_heads=False)
    if group.kind == "ring":
        return ring_layer(name, view[:num_blocks], spec, module, tp)
    dealing = f"dealt to {group.dealt_to} in runs of {parallel.cp_kv_cache_interleave_size}"
    return attention_layer(name, view, spec, module, num_blocks, dealing * (group.dealt_to > 1))


class Pool:
    def __init__(
        self,
        config: VllmConfig,
        groups: list[BlockGroup],
        num_blocks: int,
        views: dict[str, torch.Tensor],
        label: str,
    ) -> None:
        self._layers: list[Layer] = []
        members: dict[_GroupKey, list[int]] = defaultdict(list)
        group_of = {name: group for group in groups for name in group.specs}
        modules = config.compilation_config.static_forward_context
        if strays := group_of.keys() - modules.keys():
            raise unsupported(f"the cache {min(strays)}, which belongs to no layer")
        # In the order in which the model made them, which no grouping or staging changes.
        for name, module in modules.items():
            if name not in group_of or getattr(module, "kv_sharing_target_layer_name", None):
                continue
            group = group_of[name]
            layer = _read_layer(config, group, name, views[name], num_blocks)
            heads = _count_heads(config, group.specs[name], module) if layer.has_heads else None
            members[_GroupKey(group.index, layer.split, heads)].append(len(self._layers))
            self._layers.append(layer)

        def describe(key: _GroupKey) -> Group:
            group = groups[key.group]
            return Group(
                members[key],
                window=group.window,
                block_size=None if group.is_state else group.block_size // key.split,
                kv_heads=key.kv_heads,
                chunked=group.kind == "chunked",
                dealt=group.dealt_to > 1,
                skips=not group.is_replayed,
            )

        self._keys = list(members)
        self._scaled = [layer for layer in self._layers if layer.scale_names]
        self._seen_scales = [layer.scales_on_host() for layer in self._scaled]
        stages = get_pp_group() if config.parallel_config.pipeline_parallel_size > 1 else None
        first_layer, total_layers = place_stage(len(self._layers), stages)
        self.cache = Cache(
            [layer.planes for layer in self._layers],
            label,
            first_layer=first_layer,
            total_layers=total_layers,
            scales=[layer.scales() for layer in self._layers],
            groups=[describe(key) for key in self._keys],
            **_place_rank(config, groups),
        )

    def blocks(self, tables: Tables) -> list[list[int]]:
        """The scheduler's block tables as the cache's."""
        return [
            [block * split + i for block in tables[group] for i in range(split)]
            if split > 1
            else tables[group]
            for group, split, _ in self._keys
        ]

    def follow_scales(self) -> None:
        """vLLM doesn't tell a connector when an update of the weights has changed them."""
        seen = [layer.scales_on_host() for layer in self._scaled]
        if seen != self._seen_scales:
            self.cache.set_scales([layer.scales() for layer in self._layers])
            self._seen_scales = seen
