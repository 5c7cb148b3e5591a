"""Stand-ins for a trainer's ranks: agents that offer slices of NumPy arrays."""

import itertools

import numpy as np

import kvlane
from checkpoints import make_config

LAYOUTS = {"plain": {}, "marlin": {"layout": "marlin"}, "fnuz": {"fp8_dtype": "float8_e4m3fnuz"}}
MOE = make_config("qwen2_moe", hidden_size=160, head_dim=32, moe_intermediate_size=192)


def cut(array, edges):
    """The slices between `edges`, which lists the inner ones of each axis."""
    bounds = [
        list(itertools.pairwise([0, *inner, length]))
        for inner, length in zip(edges, array.shape, strict=True)
    ]
    return [
        kvlane.Slice(
            array[(*(slice(*side) for side in box), ...)], array.shape, [side[0] for side in box]
        )
        for box in itertools.product(*bounds)
    ]


def by_rows(tensors, ranks=2):
    """As FSDP2 deals them: for each rank, a dict."""
    dealt = [{} for _ in range(ranks)]
    for name, array in tensors.items():
        if array.ndim == 0:
            dealt[0][name] = array
            continue
        step = -(-len(array) // ranks)
        rows = [min(len(array), step * rank) for rank in range(1, ranks)]
        for own, part in zip(dealt, cut(array, [rows] + [[]] * (array.ndim - 1)), strict=True):
            own[name] = part
    return dealt


def at_random(tensors, seed=0, ranks=4):
    """Each tensor is cut anywhere on any two axes, into four slices, which may be empty."""
    random = np.random.default_rng(seed)
    dealt = [{} for _ in range(ranks)]
    for name, array in tensors.items():
        edges = [[] for _ in array.shape]
        for axis in random.permutation(array.ndim)[:2]:
            edges[axis] = [int(random.integers(array.shape[axis] + 1))]
        for rank, part in zip(random.permutation(ranks), cut(array, edges), strict=False):
            dealt[rank][name] = part
    return dealt


def offer(agent, dealt, version="1", **options):
    """One agent speaks for all ranks, which saves the tests their links."""
    return [agent.offer_weights(version, own, **options) for own in dealt]


def tickets_of(offers):
    return [one.ticket for one in offers]


def filled_from(folder, **options):
    """A load whose unquantized tensors have the dtypes of a created shard, and not the files'."""
    shard = kvlane.create_shard(folder, **options)
    with shard.update("") as update:
        update.load(folder)
    return shard


def pull_into(shard, agent, offers, **options):
    with shard.update(offers[0].request_id) as update:
        return update.pull(agent, tickets_of(offers), **options)
