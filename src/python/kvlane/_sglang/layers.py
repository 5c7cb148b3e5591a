"""To which of the model's layers each buffer belongs, so that pipeline stages can be matched."""

from typing import Any

from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool

# The draft's layers follow the model's. SGLang numbers a buffer that all layers share beyond this.
UNKNOWN = 1 << 20

_WINDOWED = (StateType.SWA, StateType.BLOCK_SCALE_SWA)


def first_draft_layer(model: Any) -> int:
    """Some models attend several times in each of their layers."""
    return int(max(model.num_hidden_layers, model.num_attention_layers))


def _repeat(layers: list[int], count: int) -> list[int]:
    """A pool lists each layer's first buffer, then each layer's second, and so on."""
    return layers * (count // len(layers)) if layers else []


def _compressed_layers(pool: Any, kind: StateType | None) -> list[int]:
    stage = {
        i: item.compress_ratio for i, item in enumerate(pool.layer_mapping) if item is not None
    }
    by_4, by_128 = ([i for i, ratio in stage.items() if ratio == each] for each in (4, 128))
    if not set(stage.values()) <= {0, 4, 128}:
        return []
    return {
        None: by_4 * 2 + by_128,  # The KV, the indexer, and the KV again.
        StateType.SWA: [*stage, *by_4 * 2],  # The window, and the two compressors' states.
        StateType.DSV4_REQUEST_STATE: by_128,
    }.get(kind, [])


def _target_layers(pool: Any, kind: StateType | None, count: int) -> list[int]:
    if isinstance(pool, DeepSeekV4TokenToKVPool):
        return _compressed_layers(pool, kind)
    if hasattr(pool, "layers_mapping"):
        layers = [i for i, (_, swa) in pool.layers_mapping.items() if swa == (kind in _WINDOWED)]
    elif hasattr(pool, "full_attention_layer_id_mapping"):
        layers = list(pool.full_attention_layer_id_mapping)
    else:
        layers = list(range(pool.start_layer, pool.start_layer + pool.layer_num))
    return _repeat(layers, count)


def _count_drafts(args: Any, draft: Any, index: int | None) -> int:
    """The buffers at the end of that list which are the draft's."""
    if index is None:
        return int(args.num_draft_entries)
    kind, count = args.state_types[index], len(args.state_data_ptrs[index])
    if isinstance(draft, DSATokenToKVPool) and kind == StateType.DSA:
        return len(draft.get_state_buf_infos()[0])
    if isinstance(draft, DSATokenToKVPool) and kind == StateType.DSA_TAIL:
        return len(draft.get_compress_tail_buf_infos()[0])
    return count if kind == StateType.REQUEST_ROW or kind in args.state_types[:index] else 0


def find_layers(args: Any, pool: Any, draft: Any, first_draft: int, index: int | None) -> list[int]:
    """For each buffer of the state with that index, or without one of the KV."""
    if index is None:
        kind, count, stated = None, len(args.kv_data_ptrs), args.kv_layer_ids
    else:
        kind, count = args.state_types[index], len(args.state_data_ptrs[index])
        stated = args.state_layer_ids[index]
    if len(stated) == count:
        return list(stated)
    drafts = _count_drafts(args, draft, index)
    layers = _target_layers(pool, kind, count - drafts) if count > drafts else []
    if len(layers) != count - drafts:
        layers = [UNKNOWN] * (count - drafts)
    draft_layers = getattr(draft, "layer_num", 0) or 1
    return [*layers, *(first_draft + i % draft_layers for i in range(drafts))]
