"""Conversion, prompts, groups, streaming and pulls by id, case by case."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import kvlane
from checkpoints import LAYER, make_config, make_weights, write_folder
from kvlane import Group, Plane
from support import PATIENCE, refused

BF16, FP8, FNUZ = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
E5M2 = ml_dtypes.float8_e5m2


def plane(value=0, dtype=BF16, heads=2, size=8, block_size=4):
    return np.full((8, block_size, heads, size), value, dtype)


@pytest.fixture
def start():
    """Makes an agent, with its cache as `.cache`, and closes it after the test."""
    with contextlib.ExitStack() as stack:

        def make(*layers, agent=None, **options):
            cache = kvlane.Cache([x if isinstance(x, tuple) else (x,) for x in layers], **options)
            made = stack.enter_context(kvlane.Agent(cache, **(agent or {})))
            made.cache = cache
            return made

        yield make


def hand_off(prefill, decode, blocks=(0,), tokens=4, **options):
    pull = decode.pull(prefill.offer("r", blocks, tokens).ticket, blocks, tokens, **options)
    pull.wait(PATIENCE)
    return pull


def still_running(wait, *arguments):
    with pytest.raises(TimeoutError):
        wait(*arguments, 0.05)


@pytest.mark.parametrize(("source", "target"), [(BF16, FP8), (FP8, np.float32), (FP8, FNUZ)])
def test_the_narrower_type_goes_on_the_wire(start, source, target):
    into = plane(dtype=target)
    pull = hand_off(start(plane(3, source), scales=[[2]]), start(into, scales=[[0.25]]))
    assert (pull.bytes, set(into[0].flat)) == (4 * 2 * 8, {24})


def test_conversion_divides_clamps_and_keeps_nan(start):
    source, into = plane(dtype=np.float32), plane(dtype=FP8)
    source[0, 0, 0, :4] = [0.80859375, np.inf, -1e9, np.nan]
    hand_off(start(source), start(into, scales=[[np.float32(1.078125) / np.float32(448)]]))
    assert np.array_equal(into[0, 0, 0, :4].astype(float), [320, 448, -448, np.nan], equal_nan=True)


def test_a_lossy_conversion_is_logged_once_for_each_peer(start, capfd):
    decode = start(plane(dtype=FP8))
    for prefill in (start(plane()), start(plane()), start(plane(dtype=FP8))):
        for _ in range(3):
            hand_off(prefill, decode)
    assert (
        capfd.readouterr().err.count("bfloat16 with scale 1 to float8_e4m3fn with scale 1 is lossy")
        == 2
    )


@pytest.mark.parametrize("strict", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("source", "in_scale", "target", "out_scale", "lossy"),
    [
        (BF16, 1, FP8, 1, True),
        (BF16, 1, np.float16, 1, True),
        (np.float16, 1, BF16, 1, True),
        (FP8, 0.02, FP8, 0.03, True),
        (FP8, 1, FNUZ, 1, True),
        (FP8, 1000, np.float16, 1, True),
        (FP8, 0.02, FP8, 0.02, False),
        (FP8, 0.02, FNUZ, 0.04, False),
        (FP8, 0.02, BF16, 1, False),
        (E5M2, 1, np.float16, 1, False),
        (BF16, 1, np.float32, 1, False),
    ],
)
def test_either_side_may_forbid_a_loss(start, strict, source, in_scale, target, out_scale, lossy):
    into = plane(dtype=target)
    prefill = start(
        plane(1, source), scales=[[in_scale]], agent={"allow_lossy": strict != "prefill"}
    )
    decode = start(into, scales=[[out_scale]], agent={"allow_lossy": strict != "decode"})
    with refused("mismatch", "allow_lossy is off") if lossy else contextlib.nullcontext():
        hand_off(prefill, decode)
    assert into.astype(float).any() != lossy


def token_scaled(dtype, scale_heads=2):
    return plane(1, dtype), plane(0.5, np.float32, scale_heads, size=1)


def packed(array):
    return Plane(array, packing="mine")


@pytest.mark.parametrize(
    ("source", "target", "scales", "words"),
    [
        (token_scaled(FP8), plane(), None, "per-token scales need their planes on both"),
        (token_scaled(FP8), token_scaled(FNUZ), None, "per-token scales can't be converted"),
        (token_scaled(BF16), token_scaled(FP8), None, "per-token scales can't be converted"),
        (plane(dtype=np.uint8), plane(dtype=FP8), None, "uint8 there and float8_e4m3fn here"),
        (packed(plane()), packed(plane(dtype=FP8)), None, "can't be converted"),
        (
            packed(plane(dtype=FP8)),
            packed(plane(dtype=FP8)),
            [[0.5]],
            "scale is 0.5 there and 1 here",
        ),
        (plane(dtype=np.uint8), plane(dtype=np.uint8), [[0.5]], "can't be rescaled"),
        (packed(plane()), packed(plane()[:, 0]), None, "having a token axis is true there"),
    ],
)
def test_a_pairing_that_cannot_be_converted_is_refused_by_name(
    start, source, target, scales, words
):
    with refused("mismatch", words):
        hand_off(start(source, scales=scales), start(target))


def test_one_scale_for_all_of_a_ranks_heads_needs_the_same_split(start):
    ranks = [start(token_scaled(FP8, 1), kv_heads=4, tp_rank=r, tp_size=2) for r in range(2)]
    into = plane(dtype=FP8), plane(0, np.float32, 1, size=1)
    tickets = [rank.offer("r", [0], 4).ticket for rank in ranks]
    start(into, kv_heads=4, tp_rank=1, tp_size=2).pull(tickets, [0], 4).wait(PATIENCE)
    assert (into[1][0] == 0.5).all()
    whole = start((plane(dtype=FP8, heads=4), into[1]), kv_heads=4)
    with refused("mismatch", "needs the same tp_size"):
        whole.pull(tickets, [0], 4).wait(PATIENCE)


@pytest.mark.parametrize(("source", "target"), [(BF16, FP8), (FP8, FP8), (FP8, BF16)])
def test_work_in_flight_keeps_the_scales_that_it_began_with(start, source, target):
    into = plane(dtype=target)
    prefill, decode = start(plane(1, source)), start(into)
    rounds = [(2, 1), (1, 1), (8, [2, 4]), (2, 0.5), (1, 1)]
    offers, pulls = [], []
    for in_scale, _ in rounds:
        prefill.cache.set_scales([[in_scale]])
        offers.append(prefill.offer("r", [0], 4, ready=False))
    for block, (_, out_scale) in enumerate(rounds):
        decode.cache.set_scales([[out_scale]])
        pulls.append(decode.pull(offers[block].ticket, [block], 4))
    for agent in (prefill, decode):
        agent.cache.set_scales([[64]])
    for offer, pull in zip(offers[::-1], pulls[::-1], strict=True):
        offer.mark_ready()
        pull.wait(PATIENCE)
    assert into[:5, 0, :, 0].astype(float).tolist() == [[2, 2], [1, 1], [4, 2], [4, 4], [1, 1]]


@pytest.mark.parametrize(
    ("scales", "words"),
    [
        ([[1], [1]], "scales for 2 layers"),
        ([[1, 1]], "1 planes but 2 scales"),
        ([[[1, 2, 3]]], "one for each of this rank's 2 heads"),
        ([[np.float32([1, np.nan])]], "finite and above zero"),
        ([["1"]], "must be one number"),
    ],
)
def test_wrong_scales_leave_the_old_ones(start, scales, words):
    into = plane()
    prefill = start(plane(1), scales=[[3]])
    with refused("invalid_argument", words):
        prefill.cache.set_scales(scales)
    hand_off(prefill, start(into))
    assert (into[0] == 3).all()


def test_a_cache_takes_a_shards_kv_scales(start, tmp_path):
    config = make_config(num_hidden_layers=1)
    name, into = LAYER + "self_attn.k_scale", plane()
    shard = kvlane.load_shard(
        write_folder(tmp_path, config, make_weights(config) | {name: np.float32([2, 3])})
    )
    hand_off(start(plane(1, FP8), scales=[[shard.tensors[name]]]), start(into))
    assert into[0, 0, :, 0].astype(int).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("offered", "pulled", "agree"),
    [
        (range(8), range(7), True),
        (range(8), [*range(7), 99], True),
        (None, range(1, 8), True),
        (range(8), None, True),
        (range(8), [9, *range(1, 7)], False),
        (range(8), [0, 1, 2, 3, 4, 6, 5], False),
    ],
)
def test_prompts_are_compared_up_to_the_pulls_end(start, offered, pulled, agree):
    into = plane()
    offer = start(plane(1)).offer("r", [0, 1], 8, token_ids=offered)
    pull = start(into).pull(offer.ticket, [0, 1], 7, skip_tokens=3, token_ids=pulled)
    for handle in (pull, offer):
        with contextlib.nullcontext() if agree else refused("mismatch", "the prompt differs"):
            handle.wait(PATIENCE)
    assert into.astype(int).sum() == agree * 4 * 16


@pytest.mark.parametrize(
    ("cache", "offer", "kind", "words"),
    [
        ({"model": "other"}, {}, "mismatch", '"other" there'),
        ({"tp_rank": 0}, {}, "invalid_argument", "two tickets supply head 0"),
        ({}, {"weights_version": "new"}, "mismatch", "disagree on the weights version"),
        ({}, {"num_tokens": 3}, "invalid_argument", "different requests"),
        ({}, {"token_ids": [1, 2, 3, 5]}, "invalid_argument", "token ids differ"),
        ({"groups": [Group([0], window=2)]}, {}, "mismatch", "keeps the tokens from 2 on"),
    ],
)
def test_ranks_that_disagree_fail_before_any_byte(start, cache, offer, kind, words):
    into = plane(heads=4)
    decode, place = start(into), {"kv_heads": 4, "tp_size": 2}
    first, second = start(plane(1), **place), start(plane(1), **{"tp_rank": 1, **place, **cache})
    usual = {"num_tokens": 4, "token_ids": [1, 2, 3, 4]}
    offers = [first.offer("r", [0], **usual), second.offer("r", [0], **usual | offer)]
    for handle in (decode.pull([offer.ticket for offer in offers], [0], 4), *offers):
        with refused(kind, words):
            handle.wait(PATIENCE)
    assert not into.any()


def hybrid(value, **options):
    layers = plane(value), plane(value, block_size=2), packed(np.full((4, 10), value, np.uint8))
    return layers, {"groups": [Group([0]), Group([1], window=3), Group([2])], **options}


def test_one_groups_fault_fails_only_its_request(start):
    (sources, options), (targets, _) = hybrid(1), hybrid(0)
    prefill, decode = start(*sources, **options), start(*targets, **options)
    blocks = [[0, 1], [-1, -1, 5, 6], [3]]
    offers = [prefill.offer("r", blocks, 8) for _ in range(2)]
    short = decode.pull(offers[0].ticket, [[2, 3], [-1, -1, 0, 1], [0]], 7, skip_tokens=5)
    decode.pull(offers[1].ticket, blocks, 8).wait(PATIENCE)
    with refused("mismatch", "layer 2: its state is that after 8 tokens"):
        short.wait(PATIENCE)
    assert [int(np.sum(x != 0)) for x in (*targets[:2], targets[2].array)] == [8 * 16, 3 * 16, 10]


@pytest.mark.parametrize(
    ("blocks", "words"),
    [
        ([0, 1], "each of the cache's 3 groups, but has 1"),
        ([[0, 1], [0, 1, 2], [0]], "group 1: 8 tokens need 4 blocks of 2"),
        ([[0, 1], [0, 1, -1, 3], [0]], "group 1: block -1 is out of range"),
        ([[0, 1], [0, 1, 2, 3], [0, 1]], "group 2: a state takes one block"),
    ],
)
def test_each_group_needs_its_blocks(start, blocks, words):
    layers, options = hybrid(0)
    with refused("invalid_argument", words):
        start(*layers, **options).offer("r", blocks, 8)


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([Group([0])], "layer 1 is in no group"),
        ([Group([0, 1]), Group([1])], "layer 1 is in groups 0 and 1"),
        ([Group([0, 1, 2])], "a layer of group 0 is 2"),
        ([Group([0, 1], window=0)], "window is 0"),
        ([Group([0, 1], block_size=2)], "its group has 8 blocks of 2 tokens"),
        ([[0, 1]], "must be a kvlane.Group"),
    ],
)
def test_wrong_groups_are_named(start, groups, words):
    with refused("invalid_argument", words):
        start(plane(), plane(), groups=groups)


def test_groups_may_share_a_pool_but_not_a_block(start):
    pool = plane()
    prefill, decode = start(plane(1), plane(2)), start(pool, pool, groups=[Group([0]), Group([1])])
    ticket = prefill.offer("r", [0], 4).ticket
    with refused("invalid_argument", "block 3 of group 0 and block 3 of group 1"):
        decode.pull(ticket, [[3], [3]], 4)
    decode.pull(ticket, np.array([[3], [5]]), 4).wait(PATIENCE)
    assert pool[:, 0, 0, 0].astype(int).tolist() == [0, 0, 0, 1, 0, 2, 0, 0]


def test_shared_memory_is_compared_by_its_bytes_for_every_pair_of_groups(start):
    a, b = plane(), plane()
    groups = [Group([2]), Group([0]), Group([1, 3])]
    decode = start(
        a, a.reshape(4, 8, 2, 8), b.reshape(4, 8, 2, 8), b.reshape(4, 8, 2, 8), groups=groups
    )
    ticket = start(*(plane(i + 1) for i in range(4))).offer("r", [0], 4).ticket
    for blocks in ([[0], [2], [1]], [[0], [3], [1]], [[1], [0], [1]]):
        with refused("invalid_argument", "are the same memory"):
            decode.pull(ticket, blocks, 4)
    decode.pull(ticket, [[0], [1], [1]], 4).wait(PATIENCE)
    assert [x[:3, 0, 0, 0].astype(int).tolist() for x in (a, b)] == [[0, 1, 2], [3, 0, 4]]


def test_opaque_blocks_need_equal_block_sizes_and_splits(start):
    def pages(block_size, **place):
        return start(
            packed(np.zeros((8, 10), np.uint8)), groups=[Group([0], block_size=block_size)], **place
        )

    with refused("mismatch", "block size is 4 there and 8 here"):
        hand_off(pages(4), pages(8))
    with refused("mismatch", "needs the same tp_size"):
        hand_off(pages(4), pages(4, tp_size=2))


def test_decode_may_wait_for_a_single_layer(start, shared_memory):
    sources, targets = [plane(), plane(), plane()], [plane(), plane(), plane()]
    offer = start(*sources).offer("r", [0, 1], 7, ready=False)
    pull = start(*targets, agent={"shared_memory": shared_memory}).pull(offer.ticket, [4, 2], 7)
    still_running(pull.wait_layer, 1)
    sources[1][:] = 5
    offer.mark_ready(layer=1)
    offer.mark_ready(num_tokens=6)
    pull.wait_layer(1, PATIENCE)
    assert targets[1].astype(int).sum() == 5 * 7 * 16
    still_running(pull.wait_layer, 0)
    offer.cancel()
    for layer in (0, 1):
        with refused("cancelled"):
            pull.wait_layer(layer, PATIENCE)
    offer.mark_ready()


def test_an_offer_that_is_not_ready_holds_up_no_other(start):
    prefill, decode = start(plane(1)), start(plane())
    waiting = decode.pull(prefill.offer("late", [1], 4, ready=False).ticket, [1], 4)
    assert (hand_off(prefill, decode).bytes, waiting.done()) == (128, False)


def test_wrong_marks_are_named(start):
    agent = start(plane())
    offer = agent.offer("r", [0], 4, ready=False)
    for call, words in [
        (lambda: offer.mark_ready(layer=1), "layer is 1"),
        (lambda: offer.mark_ready(num_tokens=5), "num_tokens is 5"),
        (lambda: agent.offer("r", [0], 4).mark_ready(), "was made ready"),
        (lambda: agent.offer("r", [0], 4, token_ids=[1]), "fewer than num_tokens"),
        (lambda: agent.pull(offer.ticket, [1], 4).wait_layer(-1), "layer is -1"),
    ]:
        with refused("invalid_argument", words):
            call()


def test_a_pull_by_id_finds_only_offers_that_allow_it_on_configured_peers(start):
    prefill, stranger, into = start(plane(1)), start(plane(2)), plane()
    decode = start(into, agent={"peers": [prefill.address]})
    with refused("denied", "not among this agent's peers"):
        decode.pull_by_id("r", stranger.address, [0], 4)
    assert stranger.stats().peers == 0
    prefill.offer("hidden", [0], 4)
    with refused("timed_out", "with by_id"):
        decode.pull_by_id("hidden", prefill.address, [0], 4, timeout_seconds=0.1).wait(PATIENCE)
    early = decode.pull_by_id("r", prefill.address, [1], 4)
    still_running(early.wait)
    offer = prefill.offer("r", [0], 4, by_id=True, readers=2)
    with refused("invalid_argument", "must be unique"):
        prefill.offer("r", [0], 4, by_id=True)
    for handle in (early, decode.pull_by_id("r", prefill.address, [2], 4), offer):
        handle.wait(PATIENCE)
    assert into[:4, 0, 0, 0].astype(int).tolist() == [0, 1, 1, 0]


def test_ranks_repeat_a_pages_heads_if_its_group_counts_them(start):
    def rank(pages, **place):
        group = Group([0], block_size=4, kv_heads=1)
        return start(Plane(pages, packing="indexer"), groups=[group], **place)

    computed, empty = np.full((8, 1, 32), 7, np.uint8), np.zeros((8, 1, 32), np.uint8)
    prefill = [rank(computed, tp_rank=r, tp_size=2) for r in range(2)]
    pull = rank(empty).pull([agent.offer("r", [0], 4).ticket for agent in prefill], [3], 4)
    pull.wait(PATIENCE)
    assert (pull.bytes, empty.sum(), empty[3].sum()) == (32, 7 * 32, 7 * 32)


def test_a_latent_is_converted_beside_a_wide_plane_of_values(start):
    source = plane(3, heads=1, size=512), plane(5, heads=1, size=64)
    into = plane(dtype=FP8, heads=1, size=512), plane(heads=1, size=64)
    hand_off(start(source), start(into, scales=[[0.5, 1]]))
    assert [set(each[0].flat) for each in into] == [{6}, {5}]


@pytest.mark.parametrize(
    ("size", "role", "converts"),
    [(4, None, False), (32, None, False), (4, "values", True), (64, "scales", False)],
)
def test_a_plane_may_say_whether_it_holds_scales(start, size, role, converts):
    prefill = start((plane(3, size=512), plane(size=size)))
    decode = start((plane(dtype=FP8, size=512), Plane(plane(size=size), role=role)))
    with contextlib.nullcontext() if converts else refused("mismatch", "state its role"):
        assert hand_off(prefill, decode).bytes == 4 * 2 * (512 + 2 * size)


@pytest.mark.parametrize(("prefills", "decodes"), [(1, 4), (4, 2), (2, 1)])
def test_a_states_components_are_split_or_repeated_each_by_itself(start, prefills, decodes):
    """Mamba2's convolution: x has 8,192 channels, and B and C have two groups of 16 each."""
    random = np.random.default_rng(0)
    whole = [random.integers(1, 255, (1, count, 3), np.uint8) for count in (8192, 32, 32)]

    def parts(rank, size):
        shards = [size, min(size, 2), min(size, 2)]
        return [np.split(a, n, 1)[rank * n // size] for a, n in zip(whole, shards, strict=True)]

    def agent(arrays, rank, size):
        pairs = zip(arrays, whole, strict=True)
        planes = tuple(Plane(a, packing="conv", kv_heads=of.shape[1]) for a, of in pairs)
        return start(planes, tp_rank=rank, tp_size=size)

    offers = [agent(parts(r, prefills), r, prefills).offer("r", [0], 9) for r in range(prefills)]
    for rank in range(decodes):
        into = [np.zeros_like(part) for part in parts(rank, decodes)]
        agent(into, rank, decodes).pull([o.ticket for o in offers], [0], 9).wait(PATIENCE)
        assert all(map(np.array_equal, into, parts(rank, decodes)))


@pytest.mark.parametrize(("tokens", "moved"), [(7, 7), (8, 0), (13, 5)])
def test_a_chunked_window_begins_at_its_last_multiple(start, tokens, moved):
    groups, into = [Group([0], window=8, chunked=True)], plane()
    blocks = [-1] * ((tokens - moved) // 4) + [2, 3]
    pull = hand_off(start(plane(1), groups=groups), start(into, groups=groups), blocks, tokens)
    assert pull.bytes == into.astype(int).sum() * 2 == moved * 2 * 8 * 2


def test_a_group_that_is_not_dealt_is_whole_on_each_context_parallel_rank(start):
    groups, into = [Group([0]), Group([1], dealt=False)], [(plane(), plane()) for _ in range(2)]
    offer = start(plane(1), plane(2), groups=groups).offer("r", [[0], [0]], 3)
    for rank, layers in enumerate(into):
        decode = start(*layers, groups=groups, cp_rank=rank, cp_size=2)
        assert not offer.done()
        decode.pull(offer.ticket, [[0], [0]], 3).wait(PATIENCE)
    offer.wait(PATIENCE)
    written = [[layer[0, :, 0, 0].tolist() for layer in layers] for layers in into]
    assert written == [[[1, 1, 0, 0], [2, 2, 2, 0]], [[1, 0, 0, 0], [2, 2, 2, 0]]]


def test_opaque_pages_are_not_cut_to_be_dealt_anew(start):
    pages = Plane(np.zeros((8, 1, 64), np.uint8), packing="p", kv_heads=1)
    groups = [Group([0], block_size=4)]
    with refused("mismatch", "cp_interleave a multiple of the block size"):
        hand_off(start(pages, groups=groups), start(pages, groups=groups, cp_size=2))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cp_size": 0}, "cp_size is 0"),
        ({"cp_rank": 2, "cp_size": 2}, "cp_rank is 2"),
        ({"cp_interleave": 0}, "cp_interleave is 0"),
        ({"tp_size": 128, "cp_size": 64}, "tp_size times cp_size is 8192"),
        ({"groups": [Group([0], chunked=True)]}, "chunked, but has no window"),
    ],
)
def test_a_wrong_way_to_deal_or_keep_tokens_is_named(start, options, words):
    with refused("invalid_argument", words):
        start(plane(), **options)


def test_a_growing_offer_takes_only_blocks_that_continue_it(start):
    prefill, into = start(plane(1)), plane()
    with refused("invalid_argument", "begins without blocks"):
        prefill.offer("r", [0], 10, growing=True)
    with refused("invalid_argument", "only a growing offer"):
        prefill.offer("r", [0], 4, ready=False).mark_ready(blocks=[0])
    offer = prefill.offer("r", [], 10, growing=True)
    pull = start(into).pull(offer.ticket, [0, 1, 2], 10)
    offer.mark_ready(num_tokens=5, blocks=[7, 6])
    for blocks, words in [
        (None, "blocks for only 5 tokens"),
        ([7, 6], "10 tokens need 3 blocks"),
        ([7, 5, 4], "was block 6"),
        ([7, 6, 8], "block 8 is out of range"),
    ]:
        with refused("invalid_argument", words):
            offer.mark_ready(blocks=blocks)
    still_running(pull.wait)
    offer.mark_ready(blocks=[7, 6, 5])
    pull.wait(PATIENCE)
    assert into.astype(int).sum() == 10 * 2 * 8


def test_a_release_ends_the_offer_and_its_hold(start):
    offer, decode = start(plane()).offer("r", [0], 4), start(plane())
    for handle in (decode.hold(offer.ticket), decode.release(offer.ticket), offer):
        handle.wait(PATIENCE)


def test_an_offer_may_have_a_lease_of_its_own(start):
    prefill = start(plane(), agent={"lease_seconds": 0.1})
    lasting = prefill.offer("a", [0], 4, lease_seconds=PATIENCE)
    with refused("expired", "lease of 300 ms"):
        prefill.offer("b", [0], 4, lease_seconds=0.3).wait(PATIENCE)
    start(plane()).pull(lasting.ticket, [0], 4).wait(PATIENCE)


def test_a_hold_by_id_keeps_an_offer_that_comes_later(start):
    prefill, decode = start(plane(), agent={"lease_seconds": 0.5}), start(plane())
    # So that connecting takes nothing of the lease.
    first = prefill.offer("first", [0], 4, lease_seconds=PATIENCE)
    decode.pull(first.ticket, [0], 4).wait(PATIENCE)
    hold = decode.hold_by_id("r", prefill.introduction)
    still_running(hold.wait)
    offer = prefill.offer("r", [0], 4, by_id=True)
    with refused("expired"):
        prefill.offer("other", [0], 4, lease_seconds=1.2).wait(PATIENCE)
    for handle in (decode.pull_by_id("r", prefill.introduction, [0], 4), hold, offer):
        handle.wait(PATIENCE)


def test_only_the_secret_makes_an_introduction_count(start, tmp_path):
    def agent(secret):
        (tmp_path / secret).write_text(secret * 16)
        return start(plane(), agent={"secret_file": tmp_path / secret})

    prefill, decode = agent("a"), agent("a")
    prefill.offer("r", [0], 4, by_id=True)
    altered = prefill.introduction.replace("127.0.0.1", "127.0.0.2")
    for text in (altered, agent("b").introduction, start(plane()).introduction, prefill.address):
        with refused("denied"):
            decode.pull_by_id("r", text, [0], 4)
    with refused("invalid_argument", "not a whole introduction"):
        decode.pull_by_id("r", prefill.introduction[:-1], [0], 4)
    with refused("denied", "not on loopback"):
        start(plane()).hold_by_id("r", "kvi1/192.0.2.1:9/0/")
    decode.pull_by_id("r", prefill.introduction, [0], 4).wait(PATIENCE)


@pytest.mark.parametrize(
    ("network", "inside"),
    [("127.0.0.0/8", True), ("127.0.0.1/32", True), ("127.0.0.2/31", False), ("::/0", False)],
)
def test_peers_may_be_a_network(start, network, inside):
    prefill, decode = start(plane()), start(plane(), agent={"peers": [network]})
    offers = [prefill.offer(name, [0], 4, by_id=True) for name in "ab"]
    with contextlib.nullcontext() if inside else refused("denied", "among this agent's peers"):
        decode.pull_by_id("a", prefill.address, [0], 4).wait(PATIENCE)
    with contextlib.nullcontext() if inside else refused("denied", "among this agent's peers"):
        decode.pull(offers[1].ticket, [0], 4).wait(PATIENCE)
    with refused("denied"):
        decode.pull_by_id("a", prefill.address.replace("127.0.0.1", "localhost"), [0], 4)


@pytest.mark.parametrize("network", ["10.0.0.0/33", "10.0.0/8", "localhost/8", "::/", "/"])
def test_a_wrong_network_is_named(start, network):
    with refused("invalid_argument", f'peers: "{network}" is not a network'):
        start(plane(), agent={"peers": [network]})


def test_a_pull_by_id_may_wait_for_its_offer_less_than_for_its_bytes(start):
    prefill, decode = start(plane()), start(plane())
    offer = prefill.offer("slow", [0], 4, by_id=True, ready=False)
    pull = decode.pull_by_id("slow", prefill.introduction, [0], 4, offer_timeout_seconds=1.5)
    with refused("timed_out", "1600 ms before every rank had offered"):
        decode.pull_by_id("none", prefill.introduction, [1], 4, offer_timeout_seconds=1.6).wait()
    offer.mark_ready()
    pull.wait(PATIENCE)


@pytest.mark.parametrize("path", ["packed", "direct"])
def test_a_group_that_does_not_skip_gets_its_whole_window(start, path):
    options = {"groups": [Group([0]), Group([1], window=6, skips=False)], "agent": {"path": path}}
    source, into = plane(), (plane(), plane())
    source[1:4] = 1
    prefill, decode = start(source, source.copy(), **options), start(*into, **options)
    hand_off(prefill, decode, [[1, 2, 3]] * 2, 10, skip_tokens=8)
    assert [layer.astype(int).sum() // 16 for layer in into] == [2, 6]
    assert hand_off(prefill, decode, [[1, 2, 3]] * 2, 10, skip_tokens=10).bytes == 0
