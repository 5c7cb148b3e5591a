"""A recurrent state as planes that TP sizes can be changed along.

A convolution's state has several parts side by side, and each is split over the ranks by itself.
So each part is a plane, whose heads are runs of its channels.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from .._arguments import dtype_name
from .._cache import Plane

_MOST_HEADS = 3840  # Within kvlane's limit, and a multiple of every usual TP size.


def _conv_parts(pool: Any, channels: int, model: Any) -> list[int]:
    """This rank's channels of each part, or none if nothing says how they lie."""
    ranks, temporal = get_parallel().attn_tp_size, pool.mamba_cache.temporal
    if stated := pool.conv_shard_groups:
        return [each // ranks for each in stated] if sum(stated) == channels * ranks else []
    if temporal.numel() == 0:
        return [channels]
    if any(type(module).__name__ == "MambaMixer2" for module in model.modules()):
        x = math.prod(temporal.shape[2:4])
        return [x, (channels - x) // 2, (channels - x) // 2]  # Then B and C.
    return []


def _split(state: torch.Tensor, axis: int, parts: list[int], tag: str) -> Iterator[Plane]:
    ranks = get_parallel().attn_tp_size
    heads = [math.gcd(channels * ranks, _MOST_HEADS) for channels in parts]
    if not parts or any(each % ranks for each in heads):
        yield Plane(state.flatten(1).view(torch.uint8), packing=tag)  # For equal TP sizes only.
        return
    slots, outer = len(state), math.prod(state.shape[1 : 1 + axis])
    for row in state.view(slots, outer, sum(parts), -1).view(torch.uint8).unbind(1):
        for part, kv_heads in zip(row.split(parts, 1), heads, strict=True):
            yield Plane(part.view(slots, kv_heads // ranks, -1), packing=tag, kv_heads=kv_heads)


def state_planes(pool: Any, model: Any) -> Iterator[tuple[int, Plane]]:
    """With the layer of each."""
    conv_parts: dict[int, list[int]] = {}
    for name, state, axis, layer in pool._iter_transfer_state_entries():
        tag = f"{name} {dtype_name(state.dtype)}"
        if axis is None:
            whole = state.view(len(state), 1, -1).view(torch.uint8)
            yield layer, Plane(whole, packing=tag, kv_heads=1)
            continue
        parts = [channels := state.shape[1 + axis]]
        if name == "conv":
            if channels not in conv_parts:
                conv_parts[channels] = _conv_parts(pool, channels, model)
            parts = conv_parts[channels]
        for plane in _split(state, axis, parts, tag):
            yield layer, plane
