"""Every axis at once, through real agents, against an element-by-element oracle."""

import contextlib
import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import kvlane
from support import PATIENCE, transports

FLOATS = [
    "float32",
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
]
KINDS = ["full", "window", "latent", "token_scales", "pages", "state"]
OPAQUE_HEADS, PAGE_TOKENS, GUARD, POISON = 12, 8, 64, 0xA5


def convert(values, dtype, in_scale, out_scale):
    if values.dtype == dtype and in_scale == out_scale:
        return values
    most = np.float32(ml_dtypes.finfo(dtype).max)
    with np.errstate(all="ignore"):
        return np.clip(values.astype(np.float32) * in_scale / out_scale, -most, most).astype(dtype)


@dataclass
class Model:
    kinds: list
    kv_heads: int
    head_size: int
    window: int
    tokens: int

    def heads(self, kind):
        return {"latent": 1, "pages": OPAQUE_HEADS, "state": OPAQUE_HEADS}.get(kind, self.kv_heads)


class Side:
    """What the ranks of prefill, or of decode, have in common."""

    def __init__(self, model, random, prefill=None):
        self.model, self.random = model, random
        sizes = [n for n in (1, 2, 3, 4, 6) if model.kv_heads % n == 0 or n % model.kv_heads == 0]
        self.tp_size = int(random.choice(sizes))
        self.cp_size = int(random.choice([1, 1, 2, 3])) if self.tp_size < 3 else 1
        self.turn = int(random.choice([8, 16] if "pages" in model.kinds else [1, 3, 8, 16]))
        layers = len(model.kinds)
        cuts = [0, *(i for i in range(1, layers) if random.random() < 0.2), layers]
        self.stages = list(itertools.pairwise(cuts))
        self.groups = [str(kind) for kind in random.permutation(sorted(set(model.kinds)))]
        self.block_sizes = {kind: int(random.choice([1, 4, 16, 24, 64])) for kind in KINDS}
        self.block_sizes |= {"pages": PAGE_TOKENS, "state": model.tokens}
        # Prefill may keep all of a layer that decode keeps a window of.
        self.window = model.window if prefill else random.choice([None, model.window + 3])
        self.tables = {
            kind: random.permutation(self.blocks(kind))[:-2].tolist() for kind in self.groups
        }
        dtype = prefill.dtype if prefill and random.random() < 0.3 else str(random.choice(FLOATS))
        self.dtype = dtype
        self.scales = {
            (layer, plane): self.pick_scales(kind, prefill and prefill.scales[layer, plane])
            for layer, kind in enumerate(model.kinds)
            for plane in range(len(self.planes(kind)))
        }

    def blocks(self, kind):
        return -(-self.model.tokens // self.block_sizes[kind]) + 2

    def planes(self, kind):
        """Each one's dtype and head size."""
        size = self.model.head_size
        return {
            "full": [(self.dtype, size)] * 2,
            "window": [(self.dtype, size)] * 2,
            "latent": [(self.dtype, size + 5)],
            "token_scales": [("float8_e4m3fn", size + 1), ("float32", 1)],
        }.get(kind, [("uint8", 2 * size + 1)])

    def pick_scales(self, kind, prefills):
        heads = self.model.heads(kind)
        if kind not in KINDS[:3] or self.random.random() < 0.3:
            return np.ones(heads, np.float32)
        scales = self.random.lognormal(0, 2, self.random.choice([1, heads])).astype(np.float32)
        if prefills is not None and self.random.random() < 0.4:
            return np.where(self.random.random(heads) < 0.7, prefills, scales)
        return np.broadcast_to(scales, heads)


def allocate(random, count, shape, dtype, mappable):
    """`count` planes in one piece of memory, with any order, gaps and directions."""
    shape = np.array([count, *shape])
    order = [*random.permutation(len(shape) - 1), len(shape) - 1]
    if random.random() < 0.2:
        order = random.permutation(len(shape))
    padded = shape + (random.random(len(shape)) < 0.15)
    memory = np.full(2 * GUARD + padded.prod() * np.dtype(dtype).itemsize, POISON, np.uint8)
    if mappable:
        memory = np.asarray(kvlane.allocate(memory.shape, memory.dtype))
        memory[:] = POISON
    steps = np.where(random.random(len(shape)) < 0.1, -1, 1)

    def view(of):
        array = of[GUARD:-GUARD].view(dtype).reshape(padded[order]).transpose(np.argsort(order))
        return array[tuple(map(slice, shape))][tuple(slice(None, None, s) for s in steps)]

    expected = memory.copy()
    return memory, expected, list(zip(view(memory), view(expected), strict=True))


class Rank:
    def __init__(self, side, stage, rank, mappable):
        self.side, self.layers, self.rank = side, range(*stage), rank
        self.tp_rank, self.cp_rank = divmod(rank, side.cp_size)
        self.memories, self.planes = [], {}
        for layer in self.layers:
            kind = side.model.kinds[layer]
            tokens = [] if kind in ("pages", "state") else [side.block_sizes[kind]]
            views = []
            for (dtype, size), twins in itertools.groupby(side.planes(kind)):
                shape = [side.blocks(kind), *tokens, len(self.heads(kind)), size]
                *memories, pairs = allocate(side.random, len(list(twins)), shape, dtype, mappable)
                self.memories.append(memories)
                views += pairs
            self.planes[layer] = views

    def heads(self, kind):
        total = self.side.model.heads(kind)
        rank, size = self.tp_rank, self.side.tp_size
        if kind == "state":  # It has no tokens to deal, and so all ranks split its heads.
            rank, size = self.rank, size * self.side.cp_size
        first = rank * total // size
        return range(first, first + max(1, total // size))

    def positions(self, kind, tokens):
        """This rank's tokens among those, each with its local position."""
        size, turn = (1, 1) if kind == "state" else (self.side.cp_size, self.side.turn)
        own = (t for t in tokens if t // turn % size == self.cp_rank % size)
        return [(t, t // (turn * size) * turn + t % turn) for t in own]

    def cache(self):
        side, kinds = self.side, [self.side.model.kinds[layer] for layer in self.layers]
        groups = [
            kvlane.Group(
                [i for i, own in enumerate(kinds) if own == kind],
                window=side.window if kind == "window" else None,
                block_size=PAGE_TOKENS if kind == "pages" else None,
                kv_heads=1 if kind == "latent" else None,
            )
            for kind in side.groups
        ]
        layers, scales = [], []
        for layer, kind in zip(self.layers, kinds, strict=True):
            planes = self.planes[layer]
            layers.append(
                [kvlane.Plane(a, packing=kind if a.ndim == 3 else None) for a, _ in planes]
            )
            each = [side.scales[layer, p][self.heads(kind)] for p in range(len(planes))]
            scales.append([s[0] if len(set(s)) == 1 else s for s in each])
        return kvlane.Cache(
            layers,
            kv_heads=side.model.kv_heads,
            tp_rank=self.tp_rank,
            tp_size=side.tp_size,
            first_layer=self.layers.start,
            total_layers=len(side.model.kinds),
            scales=scales,
            groups=groups,
            cp_rank=self.cp_rank,
            cp_size=side.cp_size,
            cp_interleave=side.turn,
        )

    def tables(self, first_token, end_token, until=None):
        """With placeholders wherever kvlane may not look."""
        tables = []
        for kind in self.side.groups:
            span = self.span(kind, first_token, end_token)
            places = self.positions(kind, range(span.start, end_token if until is None else until))
            used = {local // self.side.block_sizes[kind] for _, local in places}
            tables.append([b if i in used else -1 for i, b in enumerate(self.side.tables[kind])])
        return tables

    def span(self, kind, first, end):
        window = self.side.window if kind == "window" else None
        return range(max(first, end - (window or end)), end)

    def places(self, layer, first, end):
        """For each plane, token and head: both views, the index in them, and that in the truth."""
        kind = self.side.model.kinds[layer]
        table, size = self.side.tables[kind], self.side.block_sizes[kind]
        for plane, views in enumerate(self.planes[layer]):
            for token, local in self.positions(kind, self.span(kind, first, end)):
                block, offset = divmod(local, size)
                for i, head in enumerate(self.heads(kind)):
                    if views[0].ndim == 3:
                        yield plane, views, (table[block], i), (token // size, head)
                    else:
                        yield plane, views, (table[block], offset, i), (token, head)

    def compute(self, truth, layer, end):
        for plane, (view, _), here, there in self.places(layer, 0, self.side.model.tokens):
            last = (
                there[0]
                if view.ndim == 4
                else (there[0] + 1) * self.side.block_sizes[self.side.model.kinds[layer]] - 1
            )
            if min(last, self.side.model.tokens - 1) < end:
                view[here] = truth[layer, plane][there]

    def assert_received(self, truth, prefill, first, end):
        for layer in self.layers:
            for plane, (view, expected), here, there in self.places(layer, first, end):
                scales = [side.scales[layer, plane][there[1]] for side in (prefill, self.side)]
                source = truth[layer, plane][there]
                values = convert(source, view.dtype, *scales)
                if source.dtype != view.dtype or scales[0] != scales[1]:  # Any NaN will do.
                    values = np.where(is_nan(values) & is_nan(view[here]), view[here], values)
                expected[here] = values
        for memory, expected in self.memories:
            assert np.array_equal(memory, expected)


def is_nan(values):
    with np.errstate(invalid="ignore"):
        return np.isnan(values.astype(np.float32))


def make_truth(model, prefill, random):
    truth = {}
    for layer, kind in enumerate(model.kinds):
        for plane, (dtype, size) in enumerate(prefill.planes(kind)):
            shape = (model.tokens, model.heads(kind), size)
            bits = np.frombuffer(random.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype)
            usual = np.abs(random.standard_normal(shape)).astype(dtype)
            truth[layer, plane] = np.where(random.random(shape) < 0.5, bits.reshape(shape), usual)
    return truth


def stream(rank, offer, truth, random, growing):
    """Until it is marked, what a layer will hold is poison."""
    tokens = rank.side.model.tokens
    for end in [*sorted(random.integers(0, tokens, random.integers(3))), tokens]:
        by_layer = random.random() < 0.5
        marks = {"num_tokens": end, "blocks": rank.tables(0, tokens, end) if growing else None}
        for layer in random.permutation(rank.layers):
            rank.compute(truth, layer, end)
            if by_layer:
                offer.mark_ready(layer=layer - rank.layers.start, **marks)
        if not by_layer:
            offer.mark_ready(**marks)


@pytest.mark.parametrize(
    ("seed", "path"), list(enumerate(["packed"] * 100 + ["mapped"] * 60 + ["direct"] * 40))
)
def test_any_cache_feeds_any_other(seed, path):
    random = np.random.default_rng(seed)
    kinds = [
        str(k)
        for k in random.choice(KINDS, random.integers(1, 5), p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.1])
    ]
    sizes = (int(random.choice(among)) for among in ([1, 2, 6, 12], [1, 7, 16, 40], [1, 5, 30]))
    model = Model(kinds, *sizes, tokens=int(random.integers(1, 100)))
    prefill = Side(model, random)
    decode = Side(model, random, prefill)
    if path == "direct":  # It can't convert.
        decode.dtype, decode.scales = prefill.dtype, prefill.scales
    truth = make_truth(model, prefill, random)
    end = max(1, model.tokens - (0 if "state" in kinds else int(random.integers(4))))
    first = int(random.integers(end)) * int(random.integers(2))
    by_id, streamed, shared_memory = (bool(flag) for flag in random.random(3) < [0.3, 0.5, 0.8])
    growing = streamed and bool(random.random() < 0.6)
    route = {"shared_memory": shared_memory or path == "mapped"}
    if path == "direct":
        route |= {"path": path, "transport": str(random.choice(transports()))}
    prompt = random.integers(0, 50000, model.tokens)

    with contextlib.ExitStack() as stack:

        def start(side, **options):
            ranks = [
                Rank(side, stage, r, path == "mapped")
                for stage in side.stages
                for r in range(side.tp_size * side.cp_size)
            ]
            caches = [rank.cache() for rank in ranks]
            agents = [kvlane.Agent(c, **route, **options) for c in caches]
            return ranks, caches, list(map(stack.enter_context, agents))

        def offer_all():
            options = {"token_ids": prompt, "ready": not streamed, "by_id": by_id}
            for rank in [] if streamed else sources:
                for layer in rank.layers:
                    rank.compute(truth, layer, model.tokens)
            tables = [[] if growing else rank.tables(0, model.tokens) for rank in sources]
            return [
                agent.offer("request", blocks, model.tokens, growing=growing, **options)
                for blocks, agent in zip(tables, senders, strict=True)
            ]

        sources, source_caches, senders = start(prefill)
        addresses = [agent.address for agent in senders]
        targets, target_caches, receivers = start(decode, peers=addresses)
        offers = [] if by_id else offer_all()
        pulls = []
        for rank, agent in zip(targets, receivers, strict=True):
            arguments = rank.tables(first, end), end
            options = {"skip_tokens": first, "token_ids": prompt, "timeout_seconds": PATIENCE}
            if by_id:
                pulls.append(agent.pull_by_id("request", addresses, *arguments, **options))
            else:
                pulls.append(agent.pull([o.ticket for o in offers][::-1], *arguments, **options))
        offers = offers or offer_all()
        for cache in source_caches + target_caches:
            cache.set_scales(None)
        for rank, offer in zip(sources, offers, strict=True) if streamed else ():
            stream(rank, offer, truth, random, growing)
        for handle in pulls + offers:
            handle.wait(PATIENCE)

    if path != "packed":
        assert all(path in pull.transport for pull in pulls if pull.bytes)
    for rank in targets:
        rank.assert_received(truth, prefill, first, end)
