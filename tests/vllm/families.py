"""The cache layers of today's model families, from vLLM's own classes, without their weights."""

import math
import types
from unittest import mock

import torch
from vllm.model_executor.layers.attention import chunked_local_attention
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.models.deepseek_v4.attention import DeepseekV4IndexerCache
from vllm.models.deepseek_v4.compressor import CompressorStateCache
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v41.compressor import CompressorStateCache as CompressorRing
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from layers import HEAD_SIZE, dense_cells, first_head

ONE = torch.tensor(1.0)
# What DeepSeek-V4 needs of an engine.
LONG = {"block_size": 256, "max_model_len": 1024, "max_num_batched_tokens": 320, "blocks": 512}
LONG |= {"layout": "BLHNC"}


def bare(kind, config, name, **attributes):
    """Its constructor would need a GPU, or the other ranks."""
    layer = object.__new__(kind)
    torch.nn.Module.__init__(layer)
    shared = {"cache_config": config.cache_config, "model_config": config.model_config}
    vars(layer).update(shared | attributes)
    config.compilation_config.static_forward_context[name] = layer
    return layer


def by_entry(layer, **attributes):
    """Whatever a kernel does within a page, its pages are copied whole."""
    layer.first_head = 0
    layer.cells = lambda _, view: [(view.view(torch.int8).transpose(1, 2), ONE)]
    vars(layer).update(attributes)
    return layer


def compressed(ratio):
    def make(config, name):
        stored = config.cache_config.cache_dtype
        sizes = {"compress_ratio": ratio, "head_dim": 512, "kv_cache_torch_dtype": torch.bfloat16}
        return by_entry(
            bare(DeepseekV4FlashMLAAttention, config, name, kv_cache_dtype=stored, **sizes)
        )

    return make


def window(**options):
    def make(config, name):
        dtype = torch.uint8 if config.cache_config.cache_dtype == "fp8_ds_mla" else torch.bfloat16
        backend = DeepseekV4FlashMLAAttention.swa_backend_cls
        layer = DeepseekV4SWACache(512, 128, dtype, name, config.cache_config, backend, **options)
        return by_entry(layer, sliding_window=128)

    return make


def compressor(size, ratio):
    return lambda config, name: by_entry(CompressorStateCache(size, torch.float32, ratio, name))


def sparse_indexer(config, name):
    return by_entry(DeepseekV4IndexerCache(132, torch.uint8, name, config.cache_config, 4))


def ring(config, name):
    layer = CompressorRing(1024, torch.float32, name)
    return by_entry(layer, sliding_window=layer.block_size, is_ring=True)


DEEPSEEK_V4 = [
    window(),
    *(window(), compressed(4), compressor(2048, 4), sparse_indexer, compressor(512, 4)),
    *(window(), compressed(128), compressor(1024, 128)),
]


def chunked(config, name):
    here = 4 // config.parallel_config.tensor_parallel_size
    backend = AttentionBackendEnum.TRITON_ATTN.get_class()  # As on a GPU.
    with mock.patch.object(chunked_local_attention, "get_attn_backend", return_value=backend):
        layer = chunked_local_attention.ChunkedLocalAttention(
            here, HEAD_SIZE, 1.0, 64, cache_config=config.cache_config, prefix=name
        )
    layer.first_head, layer.cells, layer.chunk = first_head(config, 4), dense_cells, 64
    return layer


def with_components(layer, config, conv, heads):
    """`conv` has each component's channels in the whole model, and its number of groups."""
    parallel = config.parallel_config

    def share(channels, groups):
        shards = min(groups, parallel.tensor_parallel_size)
        return channels // shards, first_head(config, shards) * (channels // shards)

    def components(view):
        """Each as [block, channel, value], with its first channel's number in the model."""
        with mock.patch.object(layer, "get_state_shape", return_value=shapes):
            layer.bind_kv_cache(view)
        window, state = layer.kv_cache
        sizes, firsts = zip(*(share(*each) for each in conv), strict=True)
        parts = (window if is_conv_state_dim_first() else window.transpose(1, 2)).split(sizes, 1)
        return [*zip(parts, firsts, strict=True), (state.flatten(2), first_head(config, heads))]

    size = parallel.tensor_parallel_size
    with mock.patch.object(mamba_mixer2, "get_tensor_model_parallel_world_size", return_value=size):
        shapes = layer.get_state_shape()
    layer.get_state_shape, layer.components = lambda: shapes, components
    return layer


def gated_delta_net(config, name):
    """Qwen3.5's, with twice as many value heads as key heads."""
    sizes = {"num_k_heads": 4, "num_v_heads": 8, "head_k_dim": 8, "head_v_dim": 16}
    sizes |= {"tp_size": config.parallel_config.tensor_parallel_size, "conv_kernel_size": 4}
    layer = bare(QwenGatedDeltaNetAttention, config, name, num_spec=0, **sizes)
    layer._checkpoint_alignment = None
    return with_components(layer, config, [(32, 4), (32, 4), (128, 8)], 8)


def kda(config, name):
    sizes = {"num_heads": 4, "head_dim": 16, "conv_size": 4, "num_spec": 0}
    sizes |= {"tp_size": config.parallel_config.tensor_parallel_size}
    layer = bare(KimiGatedDeltaNetAttention, config, name, **sizes)
    return with_components(layer, config, [(64, 4)] * 3, 4)


def mamba2(groups):
    def make(config, name):
        padded = math.lcm(groups, config.parallel_config.tensor_parallel_size)
        sizes = {"intermediate_size": 64, "num_heads": 8, "head_dim": 8, "ssm_state_size": 16}
        sizes |= {"n_groups": padded, "model_n_groups": groups, "conv_kernel_size": 4}
        norm = types.SimpleNamespace(n_groups=groups)
        layer = bare(mamba_mixer2.MambaMixer2, config, name, num_spec=0, norm=norm, **sizes)
        layer.get_cache_checkpoint_alignment = lambda: None
        return with_components(layer, config, [(64, 8), *[(16 * groups, groups)] * 2], 8)

    return make
