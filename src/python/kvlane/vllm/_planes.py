"""One layer's `[block, head, token, content]` view as planes.

The view's shape doesn't say what a back end writes there. So only back ends that are known to keep
each token's values in its own cell get a token axis, and any other's pages travel whole.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVCacheSpec

from .._arguments import dtype_name
from .._cache import Plane
from ._settings import unsupported

_BY_TOKEN = re.compile(
    r"(FLASH|TRITON|TRITON_FLASH)_ATTN(_DIFFKV)?|(TRITON_)?FLASHINFER(_TS)?|FLEX_ATTENTION"
    r"|(FLASH|CUTLASS|TRITON|TOKENSPEED)\w*MLA\w*"
)
_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_DS_MLA_TOKEN_BYTES = 656  # Its other sizes keep the scales at the page's end.


@dataclass(frozen=True)
class Layer:
    planes: tuple[Plane, ...]
    module: Any
    # How many of the view's blocks make one of the scheduler's.
    split: int = 1
    # The module's attribute for each plane's scale, or none.
    scale_names: tuple[str, ...] = ()
    # Whether the planes have an axis of KV heads.
    has_heads: bool = True

    def scales(self) -> list[Any] | None:
        return [getattr(self.module, name) for name in self.scale_names] or None

    def scales_on_host(self) -> list[float]:
        """Enough to notice that they have changed, without waiting for a GPU."""
        names = (name.removesuffix("_float") + "_float" for name in self.scale_names)
        return [getattr(self.module, name) for name in names]


def _pages(name: str, view: torch.Tensor, by_head: bool) -> tuple[torch.Tensor, str]:
    """Each page, or each head's part of it, as one run of bytes; and the order within."""
    outer = 2 if by_head else 1
    inner = sorted((a for a in range(outer, 4) if view.shape[a] > 1), key=view.stride, reverse=True)
    run = view.permute(*range(outer), *(a for a in range(outer, 4) if a not in inner), *inner)
    if not run[(0,) * outer].is_contiguous():
        raise unsupported(
            f"layer {name}, whose pages are opaque and not contiguous",
            "; set VLLM_KV_CACHE_LAYOUT=LBHNC",
        )
    return run.flatten(outer).view(torch.uint8), "".join("BHNC"[axis] for axis in inner)


def ring_layer(name: str, view: torch.Tensor, spec: KVCacheSpec, module: Any, tp: int) -> Layer:
    """A request's one block, in which a token's place depends on the ring's size."""
    pages, order = _pages(name, view, by_head=False)
    tag = f"ring {dtype_name(spec.dtype)}{list(view.shape[1:])} {order}"
    plane = Plane(pages.unsqueeze(1), packing=tag, kv_heads=min(tp, spec.max_tp_shards or tp))
    return Layer((plane,), module, has_heads=False)


def attention_layer(
    name: str, view: torch.Tensor, spec: KVCacheSpec, module: Any, num_blocks: int, dealing: str
) -> Layer:
    """`dealing` says how context parallelism deals the layer's tokens, if it does."""
    entries = spec.block_size // spec.tokens_per_state
    if view.ndim != 4 or entries % view.shape[2] != 0:
        raise unsupported(f"layer {name}, whose cache has the shape {list(view.shape)}")
    split = entries // view.shape[2]
    is_compressed = spec.tokens_per_state != 1
    view = view[: num_blocks * split]  # The rest is only reserved.
    backend = module.get_attn_backend().get_name()
    stored = str(getattr(module, "kv_cache_dtype", "auto"))
    is_latent = spec.head_size_v == 0 or "MLA" in type(spec).__name__
    scale_names = ("_k_scale",) if is_latent else ("_k_scale", "_v_scale")
    is_scaled = spec.kv_quant_mode != 0 and all(hasattr(module, each) for each in scale_names)

    if _BY_TOKEN.fullmatch(backend) and spec.num_head_slots is None and not is_compressed:
        cells = view.transpose(1, 2)
        if stored.endswith("_per_token_head") or (
            stored == "fp8_ds_mla" and spec.state_content_size_bytes == _DS_MLA_TOKEN_BYTES
        ):
            return Layer((Plane(cells.view(torch.uint8), packing=stored),), module, split)
        is_plain = spec.kv_quant_mode == 0 and view.is_floating_point()
        if spec.state_content_bytes is None and (is_plain or (is_scaled and stored in _FP8)):
            arrays = [cells] if is_latent else cells.split([spec.head_size, spec.head_size_v], -1)
            holds = _FP8[stored] if view.dtype == torch.uint8 else None
            planes = tuple(Plane(array, dtype=holds) for array in arrays)
            return Layer(planes, module, split, scale_names if is_scaled else ())

    by_head = spec.num_head_slots is None and (backend == "CPU_ATTN" or view.shape[1] == 1)
    pages, order = _pages(name, view, by_head)
    # The CPU back end packs by instruction set.
    words = [backend, getattr(module, "isa", ""), dtype_name(spec.dtype), order]
    words.append(stored if spec.kv_quant_mode != 0 else "")
    if is_compressed:  # Ranks are dealt its entries, and not its tokens.
        words += [f"{spec.tokens_per_state} tokens an entry", dealing]
    tag = " ".join(filter(None, words))
    # A plane for each scale, so that the two sides' are compared.
    planes = tuple(Plane(part, packing=tag) for part in pages.chunk(len(scale_names), -1))
    on_host = tuple(f"{each}_float" for each in scale_names if is_scaled)
    return Layer(planes, module, split, on_host, by_head)
