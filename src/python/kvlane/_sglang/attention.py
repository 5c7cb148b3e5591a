"""The buffers whose layout kvlane knows, and so can reshard, convert and cut into other pages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool
from sglang.srt.runtime_context import get_parallel

from .._arguments import dtype_name
from .._cache import Plane

_PARTS = ("full_kv_pool", "swa_kv_pool", "main_pool")
_UNSCALED = {"torch_native", "flex_attention"}  # These store FP8 without the layer's scales.


class Attention(NamedTuple):
    """One layer's K, V or latent."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    scale_name: str | None = None  # Of the module's attribute.
    packing: str | None = None

    def plane(self, pages: torch.Tensor, page_size: int) -> Plane:
        # The pool keeps FP8 as uint8 too.
        is_fp8 = self.dtype.itemsize == 1
        values = pages if is_fp8 else pages.view(self.dtype)
        return Plane(
            values.view(len(pages), page_size, self.heads, -1),
            dtype=dtype_name(self.dtype) if is_fp8 else None,
            packing=self.packing,
            kv_heads=self.kv_heads,
        )


def find_modules(runner: Any) -> list[Any]:
    """Only if the cache is stored with their scales. A layer with MLA has two."""
    if {runner.prefill_attention_backend_str, runner.decode_attention_backend_str} <= _UNSCALED:
        return []
    return [each for each in runner.model.modules() if isinstance(each, RadixAttention)]


def _count_heads(heads: int, in_model: int) -> int:
    """Only a rank with one head may share it with others."""
    ranks: int = get_parallel().attn_tp_size
    return heads * ranks if heads > 1 or ranks % in_model else in_model


def _describe_heads(pool: Any, in_model: int, is_scaled: bool) -> Iterator[tuple[int, Attention]]:
    if pool.kv_cache_layout != "nhd" or pool.is_quantized_kv_cache:
        return
    shape = pool.dtype, pool.head_num, _count_heads(pool.head_num, in_model)
    for name, buffers in (("k_scale_float", pool.k_buffer), ("v_scale_float", pool.v_buffer)):
        for buffer in buffers:
            yield buffer.data_ptr(), Attention(*shape, name if is_scaled else None)


def _describe_latents(pool: Any, is_scaled: bool) -> Iterator[tuple[int, Attention]]:
    packing = None
    if pool.dsa_kv_cache_store_fp8:
        packing = "fp8_ds_mla"
    elif is_scaled:
        packing = "scaled latent"  # SGLang's kernels don't agree on applying that scale.
    for buffer in pool.kv_buffer:
        yield buffer.data_ptr(), Attention(pool.dtype, 1, 1, packing=packing)


def describe_attention(whole: Any, runner: Any) -> dict[int, Attention]:
    """By their addresses. A subclass of a pool may pack its bytes in any way."""
    found: dict[int, Attention] = {}
    modules, model = find_modules(runner), runner.model_config
    uses_scales = not isinstance(whole, QSATokenToKVPool)  # Its kernels ignore them too.
    pools: dict[str, Any] = {"": whole} | {name: getattr(whole, name, None) for name in _PARTS}
    for name, pool in pools.items():
        if type(pool) is MHATokenToKVPool:
            count = model.get_swa_num_kv_heads if name == "swa_kv_pool" else model.get_num_kv_heads
            found.update(_describe_heads(pool, count(1), uses_scales and pool.dtype.itemsize == 1))
        elif type(pool) in (MLATokenToKVPool, DSATokenToKVPool):
            has_scales = any(each.k_scale_float not in (None, 1) for each in modules)
            found.update(_describe_latents(pool, has_scales and pool.dtype.itemsize == 1))
    return found
