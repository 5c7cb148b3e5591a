"""Hand-offs between an agent of a release and one of today's code, each way."""

import time

import numpy as np
import pytest

from checkpoints import BF16, FP8

TOKEN_BYTES = 3 * 2 * 4 * 128
LIBRARIES = ["ucx", "libfabric"]
DIRECT = {"path": "direct", "shared_memory": False}


def random_cache(blocks, seed):
    shape = (3, 2, blocks, 16, 4, 128)
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def tokens_of(arrays, table):
    """[layer, plane, token, head, dim]"""
    return arrays[:, :, table].reshape(*arrays.shape[:2], -1, *arrays.shape[-2:])


def copy_tokens(source, table, target, target_table, tokens):
    places, size = np.array(tokens), target.shape[3]
    where = np.array(target_table)[places // size], places % size
    target[:, :, where[0], where[1]] = tokens_of(source, table)[:, :, places]


@pytest.fixture
def pair(make, versions):
    def start(there=None, here=None, blocks=4, kind="Rank", **both):
        return [
            make(version, kind, random_cache(blocks, seed), **both | (options or {}))
            for seed, (version, options) in enumerate(zip(versions, (there, here), strict=True))
        ]

    return start


def assert_copied(decode, table, target_table, tokens, blocks=4):
    """And that nothing else was written."""
    right = random_cache(blocks, 1)
    copy_tokens(random_cache(blocks, 0), table, right, target_table, tokens)
    assert np.array_equal(decode.contents(), right)


@pytest.mark.parametrize("secret", [False, True], ids=["open", "secret"])
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("options", "route"),
    [
        pytest.param({"path": "packed"}, "{} shared memory", id="packed_in_memory"),
        pytest.param({"path": "packed", "shared_memory": False}, "{} tcp/lo", id="packed_tcp"),
        pytest.param(DIRECT, "{} tcp/lo direct", id="direct"),
        pytest.param({"mappable": True}, "mapped memory", id="mapped"),
    ],
)
def test_every_path(pair, secret_file, options, route, library, secret):
    """With 6 MiB, so that every slot of a link is used again."""
    trust = {"secret_file": secret_file} if secret else {}
    prefill, decode = pair(blocks=140, transport=library, **options, **trust)
    table, target = (np.random.default_rng(i).permutation(140)[:130].tolist() for i in range(2))
    request = {"weights_version": "step 7", "token_ids": list(range(2075))}
    decode.pull(prefill.offer(table, 2075, **request), target, 2070, skip_tokens=21, **request)
    assert decode.received() == (route.format(library), 2049 * TOKEN_BYTES)
    assert prefill.outcome("offer") == "ok"
    assert_copied(decode, table, target, range(21, 2070), blocks=140)


def test_the_defaults_meet(pair):
    prefill, decode = pair()
    decode.pull(prefill.offer([3, 1], 20), [0, 2], 20)
    assert decode.received() == ("ucx shared memory", 20 * TOKEN_BYTES)
    assert_copied(decode, [3, 1], [0, 2], range(20))


@pytest.mark.parametrize("options", [{}, {"shared_memory": False}, {"mappable": True}], ids=str)
@pytest.mark.parametrize(("there", "here"), [(BF16, FP8), (FP8, BF16)], ids=["narrow", "widen"])
def test_two_stages_feed_two_ranks_of_another_type_and_block_size(
    make, versions, there, here, options
):
    # Whole numbers up to 8, and scales that are powers of two: every type holds them exactly.
    real = np.random.default_rng(0).integers(-8, 9, (4, 2, 4, 16, 4, 32)).astype(np.float32)
    head_scales = np.float32([0.5, 2, 0.25, 4])

    def start(version, values, dtype, heads, **cache):
        scales = head_scales[heads] if dtype == FP8 else np.ones(4, np.float32)[heads]
        cache |= {"kv_heads": 4, "scales": [(scales.tolist(),) * 2] * len(values)}
        stored = (values[..., heads, :] / scales[:, None]).astype(dtype)
        return make(version, "Rank", stored, cache, **options), scales

    stages = [
        start(versions[0], real[i : i + 2], there, slice(4), first_layer=i, total_layers=4)[0]
        for i in (0, 2)
    ]
    tickets = [stage.offer([2, 0, 3], 41) for stage in stages]
    right = np.zeros((4, 2, 3, 24, 4, 32), np.float32)
    empty = right.copy()
    copy_tokens(real, [2, 0, 3], right, [2, 1], range(41))
    for number, heads in enumerate([slice(2), slice(2, 4)]):
        rank, scales = start(versions[1], empty, here, heads, tp_rank=number, tp_size=2)
        rank.pull(tickets, [2, 1], 41)
        rank.received()
        got = rank.contents().astype(np.float32) * scales[:, None]
        assert np.array_equal(got, right[..., heads, :])
    assert [stage.outcome("offer") for stage in stages] == ["ok", "ok"]


@pytest.mark.parametrize("options", [{}, DIRECT], ids=["packed", "direct"])
def test_a_window_and_a_state(pair, options):
    prefill, decode = pair(kind="HybridRank", **options)
    ticket = prefill.offer([[3, 0, 1], [-1, 2, 0], [1]], 40)
    decode.pull(ticket, [[0, 1, 2], [-1, 3, 1], [2]], 40)
    assert decode.received()[1] == (40 + 20 + 16) * TOKEN_BYTES // 3
    source, right = random_cache(4, 0), random_cache(4, 1)
    copy_tokens(source[:1], [3, 0, 1], right[:1], [0, 1, 2], range(40))
    copy_tokens(source[1:2], [0, 2, 0], right[1:2], [0, 3, 1], range(20, 40))
    right[2, :, 2] = source[2, :, 1]
    assert np.array_equal(decode.contents(), right)


@pytest.mark.parametrize("options", [{}, DIRECT], ids=["packed", "direct"])
def test_a_pull_by_id_waits_for_an_offer_that_streams(make, versions, options):
    prefill = make(versions[0], "Rank", random_cache(4, 0), **options)
    decode = make(versions[1], "Rank", random_cache(4, 1), peers=prefill.address(), **options)
    decode.pull_by_id(prefill.address(), [0, 2, 3], 40)
    prefill.offer([3, 1, 0], 40, ready=False, by_id=True)
    prefill.call("offer", "mark_ready", num_tokens=16)
    prefill.call("offer", "mark_ready", layer=1)
    decode.call("pull", "wait_layer", 1, 20)
    assert not decode.call("pull", "done")
    prefill.call("offer", "mark_ready")
    assert (decode.outcome("pull"), prefill.outcome("offer")) == ("ok", "ok")
    assert_copied(decode, [3, 1, 0], [0, 2, 3], range(40))


def test_a_hold_and_heartbeats_outlast_the_lease_until_a_release(pair):
    prefill, decode = pair(lease_seconds=2, peer_timeout_seconds=2)
    ticket = prefill.offer([0], 16)
    decode.hold(ticket)
    time.sleep(2.5)
    assert not prefill.call("offer", "done")
    decode.pull(ticket, [], 0)
    assert (decode.outcome("hold"), prefill.outcome("offer")) == ("ok", "ok")


def test_a_lapsed_offer_is_refused(pair):
    prefill, decode = pair(lease_seconds=0.05)
    ticket = prefill.offer([0], 16)
    assert prefill.outcome("offer") == "expired"
    assert decode.refusal(ticket, [0], 16) == "expired"


@pytest.mark.parametrize("kind", ["offer", "pull"])
def test_either_side_cancels_midway(pair, kind):
    prefill, decode = pair()
    decode.pull(prefill.offer([0], 16, ready=False), [0], 16)
    prefill.call("offer", "mark_ready", layer=0)
    decode.call("pull", "wait_layer", 0, 20)
    (prefill if kind == "offer" else decode).call(kind, "cancel")
    assert (prefill.outcome("offer"), decode.outcome("pull")) == ("cancelled", "cancelled")


@pytest.mark.parametrize(
    ("here", "asked"),
    [
        ({"cache": {"model": "another"}}, {}),
        ({}, {"weights_version": "another"}),
        ({}, {"token_ids": [2] * 16}),
    ],
    ids=["model", "version", "prompt"],
)
def test_what_differs_is_a_mismatch(pair, here, asked):
    prefill, decode = pair(here=here)
    ticket = prefill.offer([0], 16, token_ids=[1] * 16)
    assert decode.refusal(ticket, [0], 16, **asked) == "mismatch"
    assert np.array_equal(decode.contents(), random_cache(4, 1))


@pytest.mark.parametrize("has_another", [False, True])
def test_a_peer_without_the_secret_is_denied(pair, secret_file, has_another):
    another = secret_file.with_name("another")
    another.write_text("fedcba9876543210" * 2)
    prefill, decode = pair({"secret_file": secret_file}, has_another and {"secret_file": another})
    assert decode.refusal(prefill.offer([0], 16), [0], 16) == "denied"
