"""What each rank should hold of a request, written and read through SGLang's accessors."""

import zlib

import torch

from pools import CONV_PARTS, KV_HEADS, LAYERS, WINDOW

# Every dtype here holds these exactly, under any scale that is a power of two.
VALUES = torch.tensor([-3, -2, -1.5, -1, -0.5, 0.5, 1, 1.5, 2, 3])


def marked(request, name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{request.room} {name}".encode()))
    return VALUES[torch.randint(len(VALUES), shape, generator=generator)]


def _attention(rank, request, pool, layer, name):
    """Yields a buffer, its slots, what they should hold, and the first token that decode needs."""
    slots, first, tp = rank.slots(request), 0, rank.server.tp
    if getattr(pool, "layers_mapping", {}).get(layer, (0, False))[1]:
        slots, first = pool.full_to_swa_index_mapping[slots].long(), max(0, len(slots) - WINDOW)
    inner = getattr(pool, "full_kv_pool", pool)
    if hasattr(inner, "kv_lora_rank"):
        buffer = pool.get_key_buffer(layer)
        yield buffer, slots, marked(request, name, (len(slots), *buffer.shape[1:])), first
        return
    scales = [1, 1]
    if (scale := rank.server.scale) and inner.dtype.itemsize == 1:
        scales = [scale * 2**layer, scale * 2]
    buffers = pool.get_key_buffer(layer), pool.get_value_buffer(layer)
    for plane, buffer, scale in zip("kv", buffers, scales, strict=True):
        whole = marked(request, name + plane, (len(slots), KV_HEADS, buffer.shape[2]))
        own = whole.narrow(1, rank.tp_rank * KV_HEADS // tp, buffer.shape[1])
        yield buffer, slots, own / scale, first


def _state(rank, request, layer):
    row, tp = rank.reqs[request.room].kv.req_pool_idx, rank.server.tp
    slot = rank.requests.req_index_to_mamba_index_mapping[row].long().reshape(1)
    pool, family = rank.requests.mamba_pool, rank.server.family.__name__
    index = pool.mamba_layer_ids.index(layer)
    temporal = pool.mamba_cache.temporal[index]
    whole = marked(request, f"state {layer}", (1, temporal.shape[1] * tp, *temporal.shape[2:]))
    yield temporal, slot, whole.chunk(tp, 1)[rank.tp_rank], 0
    whole = marked(request, f"conv {layer}", (1, sum(CONV_PARTS[family]), 3))
    own = torch.cat(
        [part.chunk(tp, 1)[rank.tp_rank] for part in whole.split(CONV_PARTS[family], 1)], 1
    )
    yield pool.mamba_cache.conv[0][index], slot, own.mT if family == "kda" else own, 0


def _pieces(rank, request, has_drafts=True):
    for layer in rank.layers:
        if rank.allocator.state is not None and layer % 2 == 0:
            yield from _state(rank, request, layer)
        else:
            yield from _attention(rank, request, rank.pool, layer, f"layer {layer}")
    if rank.draft is not None and has_drafts:
        yield from _attention(rank, request, rank.draft, 0, f"layer {LAYERS}")


def write(leg):
    for rank, _ in leg.each():
        for buffer, slots, values, _ in _pieces(rank, leg.request):
            buffer.view(torch.uint8)[slots] = values.to(buffer.dtype).contiguous().view(torch.uint8)


def check(leg, prefix=0, has_drafts=True):
    """Those tokens have arrived, and nothing else has changed but the padding's page."""
    for rank, _ in leg.each():
        for buffer, slots, values, first in _pieces(rank, leg.request, has_drafts):
            is_state = len(slots) < len(leg.request.prompt)
            first, padding = (0, 1) if is_state else (max(first, prefix), rank.server.page)
            expected = torch.zeros(buffer.shape)
            expected[slots[first:]] = values[first:].to(buffer.dtype).float()
            assert torch.equal(buffer.float()[padding:], expected[padding:])


def arrived_tokens(leg):
    rank = leg.ranks[0]
    keys = rank.pool.get_key_buffer(rank.layers[-1]).float()[rank.slots(leg.request)]
    return int(keys.flatten(1).all(1).sum())
