"""Models for vLLM to plan caches for: its own layers, with KV that is a function of the prompt.

Each kind of layer says where its kernels would keep a token, apart from what the connector thinks.
"""

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.v1.attention.backends.registry import AttentionBackendEnum, MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec, get_kv_quant_mode

HEAD_SIZE = 32
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def first_head(config, heads):
    parallel = config.parallel_config
    return parallel.rank * heads // parallel.tensor_parallel_size


def attention(backend="TRITON_ATTN", heads=4, scales=None, **options):
    def make(config, name):
        here = max(1, heads // config.parallel_config.tensor_parallel_size)
        layer = Attention(
            here,
            HEAD_SIZE,
            1.0,
            cache_config=config.cache_config,
            prefix=name,
            attn_backend=AttentionBackendEnum[backend].get_class(),
            **options,
        )
        layer.first_head = first_head(config, heads)
        layer.cells = cpu_cells if backend == "CPU_ATTN" else dense_cells
        if scales:
            set_scales(layer, *scales)
        return layer

    return make


def set_scales(layer, k, v):
    """As a checkpoint's loader leaves them. A list has one for each of the model's heads."""
    for name, scale in (("_k_scale", k), ("_v_scale", v)):
        if isinstance(scale, list):
            scale = scale[layer.first_head : layer.first_head + layer.num_kv_heads]
        setattr(layer, name, torch.tensor(scale))
        setattr(layer, name + "_float", torch.tensor(scale).max().item())


def typed(layer, view):
    return view.view(FP8.get(layer.kv_cache_dtype, view.dtype))


def dense_cells(layer, view):
    """Each plane as [block, token, head, dim], with its scale."""
    k, v = typed(layer, view).transpose(1, 2).split([HEAD_SIZE, layer.head_size_v], -1)
    return [(k, layer._k_scale), (v, layer._v_scale)]


def cpu_cells(layer, view):
    """A head's page has all of K, transposed, and then all of V."""
    blocks, heads, tokens, _ = view.shape
    k, v = typed(layer, view).view(blocks, heads, 2, -1).unbind(2)
    k = k.unflatten(2, (HEAD_SIZE, tokens)).permute(0, 3, 1, 2)
    v = v.unflatten(2, (tokens, HEAD_SIZE)).transpose(1, 2)
    return [(k, layer._k_scale), (v, layer._v_scale)]


class Latent(AttentionLayerBase):
    """vLLM's own MLA layer needs a GPU to be made. This has its spec and its back end."""

    first_head = 0
    _k_scale, _k_scale_float = torch.tensor(1.0), 1.0

    def __init__(self, config, name, stored="auto", **spec):
        self.kv_cache_dtype, self.spec = stored, spec
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self):
        return AttentionBackendEnum.TRITON_MLA.get_class()

    def get_kv_cache_config(self, config):
        stored = self.kv_cache_dtype
        spec = MLAAttentionSpec(
            block_size=config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=576,
            dtype=config.model_config.dtype if stored == "auto" else torch.uint8,
            cache_dtype_str=stored,
            kv_quant_mode=get_kv_quant_mode(stored),
            state_content_bytes=656 if stored == "fp8_ds_mla" else None,
            **self.spec,
        )
        return FullAttentionManager.layer_config(spec)

    @staticmethod
    def cells(layer, view):
        view = view.view(torch.int8) if layer.kv_cache_dtype == "fp8_ds_mla" else typed(layer, view)
        return [(view.transpose(1, 2), layer._k_scale)]


def latent(stored="auto"):
    return lambda config, name: Latent(config, name, stored)


def indexer(config, name):
    """A page has all tokens' values, and then all their scales."""

    def cells(_, view):
        tokens = view.shape[2]
        parts = view.view(torch.int8).flatten(1).split([tokens * 128, tokens * 4], 1)
        return [(part.unflatten(1, (tokens, 1, -1)), torch.tensor(1.0)) for part in parts]

    layer = DeepseekV32IndexerCache(132, torch.uint8, name, config.cache_config)
    layer.first_head, layer.cells = 0, cells
    return layer


class Mamba(MambaBase):
    state_alignment = 1
    mamba_type = MambaAttentionBackendEnum.MAMBA2

    def __init__(self, config, name):
        self.share = 16 // config.parallel_config.tensor_parallel_size
        config.compilation_config.static_forward_context[name] = self

    def get_state_shape(self):
        return (3, self.share), (self.share, 8)

    def get_state_dtype(self):
        return torch.bfloat16, torch.float32
