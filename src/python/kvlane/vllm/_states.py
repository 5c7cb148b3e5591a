"""A recurrent layer's `[block, 1, 1, byte]` view as planes that TP sizes can be changed along.

A convolution's state has several parts side by side, and each is split over the ranks by itself.
So each part is a plane, whose heads are its channels.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import KVCacheSpec

from .._arguments import dtype_name
from .._cache import Plane

# The parts of the convolution before a state of [head, channel, state]. One has all its channels,
# and the others share the rest.
_CONV_PARTS = {"MAMBA2": ("xBC", "x"), "GDN_ATTN": ("qkv", "v")}


class _Part(NamedTuple):
    name: str
    array: torch.Tensor  # [block, channel, value]
    most_shards: int | None = None  # Further ranks repeat them.


def _most_shards(spec: Any, path: list[str]) -> int | None:
    shards: int | None = (
        _most_shards(spec.components[path[0]], path[1:]) if path else spec.max_tp_shards
    )
    return shards


def _declared_parts(view: torch.Tensor, spec: Any) -> Iterator[_Part]:
    dtypes = dict(zip(spec.components, spec.dtypes, strict=True))
    for name, part in spec.slice_for_tp_transfer(view).items():
        path = name.split("/")
        typed = part.view(dtypes[path[0]] if dtypes[path[0]].itemsize > 1 else torch.uint8)
        yield _Part(name, typed.view(*typed.shape[:2], -1), _most_shards(spec, path))


def _parts_by_shape(view: torch.Tensor, spec: Any, module: Any) -> Iterator[_Part]:
    """Before vLLM 0.36, which declares none. The names are those of its declarations."""
    states, pages = [], view.flatten(1)
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size, alignment = math.prod(shape) * dtype.itemsize, getattr(spec, "state_alignment", 1)
        states.append(pages[:, :size].view(dtype).unflatten(1, shape))
        pages = pages[:, size + -size % alignment :]
    kind, ranks = spec.mamba_type.name, [len(shape) for shape in spec.shapes]
    conv = states[0] if is_conv_state_dim_first() else states[0].transpose(1, -1)
    if kind == "SHORT_CONV" and ranks == [2]:
        yield _Part("conv/conv", conv)
    elif kind == "LINEAR" and ranks == [3]:
        yield _Part("temporal", states[0].flatten(2))
    elif kind in _CONV_PARTS and ranks == [2, 3]:
        (names, widest), channels = _CONV_PARTS[kind], math.prod(spec.shapes[1][:2])
        sizes = [channels if name == widest else (conv.shape[1] - channels) // 2 for name in names]
        groups = getattr(getattr(module, "norm", None), "n_groups", None)  # Only Mamba2 has them.
        for name, part in zip(names, conv.split(sizes, 1), strict=True):
            yield _Part(f"conv/{name}", part, None if name == widest else groups)
        yield _Part("temporal", states[1].flatten(2))


def state_planes(view: torch.Tensor, spec: KVCacheSpec, module: Any, tp: int) -> tuple[Plane, ...]:
    kind, parts = spec.mamba_type.name, []
    if not hasattr(spec, "component_specs"):
        parts = [] if spec.tp_replicated else list(_parts_by_shape(view, spec, module))
    elif spec.component_specs:
        parts = list(_declared_parts(view, spec))
    if parts:
        return tuple(
            Plane(array, packing=f"{kind} {name}", kv_heads=array.shape[1] * min(tp, most or tp))
            for name, array, most in parts
        )
    # Nothing says how TP splits it, so its shapes must be equal on both sides.
    states = zip(spec.dtypes, spec.shapes, strict=True)
    tag = " ".join([kind, *(f"{dtype_name(dtype)}{list(shape)}" for dtype, shape in states)])
    whole = view.view(torch.uint8).flatten(1).unsqueeze(1)
    return (Plane(whole, packing=tag, kv_heads=1 if spec.tp_replicated else tp),)
