"""SGLang's own pools for one rank of small models, each with its kinds of state."""

from typing import NamedTuple

import torch
from sglang.srt.configs import mamba_utils as shapes
from sglang.srt.mem_cache import memory_pool as memory
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

LAYERS, KV_HEADS, HEAD_DIM, TOKENS, ROWS, WINDOW = 4, 2, 32, 4096, 8, 40
PLAIN = {"device": "cpu", "enable_memory_saver": False}
POOLING = {"index_kpool": 4, "index_kpool_compress": True, "max_running_requests": ROWS}
V4_RATIOS = [0, 4, 128, 4]


class Place(NamedTuple):
    layers: range
    tp: int
    page: int
    dtype: torch.dtype

    @property
    def sized(self):
        return {"size": TOKENS, "page_size": self.page, "dtype": self.dtype, **PLAIN}

    @property
    def staged(self):
        return {"start_layer": self.layers.start, "layer_num": len(self.layers), **self.sized}

    @property
    def headed(self):
        return {"head_num": max(1, KV_HEADS // self.tp), "head_dim": HEAD_DIM}

    def every_other(self, first):
        return [layer for layer in self.layers if layer % 2 == first]


class Pools(NamedTuple):
    kv: memory.KVCache
    requests: memory.ReqToTokenPool | None = None
    window: int | None = None


def mha(place):
    return Pools(memory.MHATokenToKVPool(**place.staged, **place.headed, v_head_dim=16))


def mxfp8(place):
    staged = place.staged | {"dtype": torch.float8_e4m3fn}
    return Pools(memory.MHATokenToKVPoolMXFP8(**staged, **place.headed))


def mla(place):
    return Pools(memory.MLATokenToKVPool(**place.staged, kv_lora_rank=64, qk_rope_head_dim=16))


def dsa(place, **options):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "kv_cache_dim": 192}
    options.setdefault("skip_topk_layers", [layer == 1 for layer in place.layers])
    return Pools(memory.DSATokenToKVPool(**place.staged, **sizes, index_head_dim=128, **options))


def draft_pooled_dsa(place):
    return dsa(place, **POOLING)


def swa(place, **options):
    layers = {
        "swa_attention_layer_ids": place.every_other(0),
        "full_attention_layer_ids": place.every_other(1),
    }
    pool = SWAKVPool(**place.sized | options, **place.headed, **layers, size_swa=TOKENS)
    return Pools(pool, window=WINDOW)


def mxfp8_swa(place):
    return swa(
        place, dtype=torch.float8_e4m3fn, token_to_kv_pool_class=memory.MHATokenToKVPoolMXFP8
    )


def _recurrent(place, parameters, shape, pool=memory.HybridLinearKVPool, **options):
    layers = place.every_other(0)
    requests = memory.HybridReqToTokenPool(
        size=ROWS,
        mamba_size=ROWS,
        mamba_spec_state_size=0,
        row_width=TOKENS,
        cache_params=parameters(shape=shape, layers=layers),
        mamba_layer_ids=layers,
        enable_mamba_extra_buffer=False,
        start_layer=place.layers.start,
        **PLAIN,
    )
    options |= {"full_attention_layer_ids": place.every_other(1), "start_layer": place.layers.start}
    return Pools(
        pool(**place.sized, **place.headed, **options, mamba_pool=requests.mamba_pool), requests
    )


# The channels of each part of the convolution, in the whole model.
CONV_PARTS = {"gdn": [32, 32, 64], "mamba2": [64, 32, 32], "kda": [64, 32, 32]}


def _mamba_shape(place, parts=None):
    sizes = {"intermediate_size": 64, "n_groups": 4, "num_heads": 8, "head_dim": 8, "state_size": 8}
    return shapes.Mamba2StateShape.create(
        tp_world_size=place.tp, conv_kernel=4, conv_shard_groups=parts, **sizes
    )


def gdn(place, **options):
    shape = _mamba_shape(place, CONV_PARTS["gdn"])
    return _recurrent(place, shapes.Mamba2CacheParams, shape, **options)


def mamba2(place):
    return _recurrent(place, shapes.Mamba2CacheParams, _mamba_shape(place))


def kda(place, **options):
    shape = shapes.KimiLinearStateShape.create(
        tp_world_size=place.tp, num_heads=8, head_dim=8, num_k_heads=4
    )
    latent = {"use_mla": True, "kv_lora_rank": 64, "qk_rope_head_dim": 16}
    return _recurrent(place, shapes.KimiLinearCacheParams, shape, **latent | options)


def pooled_dsa(place, extra=0):
    sizes = {"kv_lora_rank": 128, "qk_rope_head_dim": 64, "kv_cache_dim": 192}
    return kda(place, use_dsa=True, index_head_dim=128, tail_extra_slots=extra, **sizes, **POOLING)


def qsa(place):
    indexer = {"qsa_index_kv_heads": 1, "qsa_index_head_dim": 32, "qsa_compress_ratio": 4}
    return gdn(
        place, pool=QSATokenToKVPool, **indexer, qsa_token_topk=64, num_request_slots=ROWS + 1
    )


def minimax(place):
    sparse = place.every_other(1)
    pool = memory.MiniMaxSparseKVPool(
        **place.sized,
        **place.headed,
        idx_head_dim=16,
        dense_layer_ids=place.every_other(0),
        sparse_layer_ids=sparse,
        disable_value_sparse_layer_ids=sparse,
        start_layer=place.layers.start,
        end_layer=place.layers.stop,
    )
    return Pools(pool)


def deepseek_v4(place, is_draft=False):
    pool = DeepSeekV4TokenToKVPool(
        max_num_reqs=ROWS,
        swa_size=TOKENS,
        c4_size=TOKENS // 4,
        c128_size=TOKENS // 128,
        c4_state_pool_size=TOKENS // 16,
        c128_state_pool_size=0,
        page_size=place.page,
        swa_page_size=place.page,
        dtype=torch.float8_e4m3fn,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(place.layers),
        compression_ratios=[0] if is_draft else V4_RATIOS,
        start_layer=place.layers.start,
        end_layer=place.layers.stop,
        is_draft_worker=is_draft,
        **PLAIN,
    )
    return Pools(pool, window=pool.sliding_window)


def draft_deepseek_v4(place):
    pools = deepseek_v4(place, is_draft=True)
    pools.kv.swa_valid_from = torch.zeros(ROWS + 1, dtype=torch.int64)  # As under DSpark.
    return pools
