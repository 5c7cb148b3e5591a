"""Block copies between two whole caches."""

import numpy as np
import pytest

import kvlane
from support import make_cache, refused

SHAPE = (3, 2, 6, 4, 2, 8)  # Layer, K or V, block, token, head, dim.
GROUPS = [kvlane.Group([0, 2]), kvlane.Group([1], window=4)]


def random_pool(seed=0):
    return np.random.default_rng(seed).random(SHAPE, np.float32)


@pytest.mark.parametrize("copy", [kvlane.insert_blocks_to_device, kvlane.swap_out_blocks_to_host])
def test_every_plane_is_copied_whatever_its_strides(copy):
    src = random_pool()
    dst = np.zeros((9, 3, 2, 2, 4, 8), np.float32).transpose(1, 2, 0, 4, 3, 5)
    expected = dst.copy()
    expected[:, :, [8, 0, 3]] = src[:, :, [5, 1, 1]]
    caches = make_cache(src, scales=[(2, [3, 3])] * 3), make_cache(dst, scales=[([2, 2], 3)] * 3)
    copy(*caches, [5, 1, 1], np.array([8, 0, 3]))
    copy(*caches, [], [])
    assert np.array_equal(dst, expected)


def test_no_array_is_shared_again(monkeypatch):
    src, dst = random_pool(), random_pool(1)
    caches = make_cache(src), make_cache(dst)
    monkeypatch.delattr(kvlane._core, "Array")
    kvlane.insert_blocks_to_device(*caches, [0], [1])
    assert np.array_equal(dst[:, :, 1], src[:, :, 0])


def test_each_group_has_its_own_blocks():
    src, dst = random_pool(), random_pool(1)
    expected = dst.copy()
    expected[::2, :, [1, 2]], expected[1, :, 5] = src[::2, :, [4, 3]], src[1, :, 0]
    caches = make_cache(src, groups=GROUPS), make_cache(dst, groups=GROUPS)
    kvlane.insert_blocks_to_device(*caches, [[4, 3], [0]], [[1, 2], [5]])
    assert np.array_equal(dst, expected)
    with refused("invalid_argument", "a list for each of the caches' 2 groups"):
        kvlane.insert_blocks_to_device(*caches, [0], [1])
    with refused("invalid_argument", "group 1: destination block index 5 is repeated"):
        kvlane.insert_blocks_to_device(*caches, [[], [0, 1]], [[], [5, 5]])


def test_groups_in_one_memory_may_not_write_one_block():
    dst = random_pool(1)
    caches = (
        make_cache(random_pool(), groups=GROUPS),
        make_cache([dst[0], dst[0], dst[2]], groups=GROUPS),
    )
    with refused("invalid_argument", "are the same memory"):
        kvlane.insert_blocks_to_device(*caches, [[0], [1]], [[2], [2]])


def test_a_cache_may_be_copied_within_itself():
    pool = random_pool()
    cache = make_cache(pool)
    kvlane.insert_blocks_to_device(cache, cache, [0], [3])
    assert np.array_equal(pool[:, :, 3], random_pool()[:, :, 0])
    with refused("invalid_argument", "overlaps a source block"):
        kvlane.insert_blocks_to_device(cache, cache, [0, 1], [1, 2])


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda dst: make_cache(dst[:2]), {}, "3 layers and the destination 2"),
        (lambda dst: make_cache(dst[:, :1]), {}, "2 planes in the source and 1"),
        (lambda dst: make_cache(dst[..., :4]), {}, "layer 0, plane 0: block shape"),
        (lambda dst: make_cache(dst[:, :, :2]), {}, "block index 2 is out of range"),
        (lambda dst: make_cache(dst.view(np.int32)), {}, "float32 in the source and int32"),
        (
            lambda dst: make_cache(dst, scales=[None, None, (1, [1, 2])]),
            {},
            "2, plane 1: the scale",
        ),
        (lambda dst: make_cache(dst, groups=GROUPS), {}, "group their layers differently"),
        (
            lambda dst: make_cache([(kvlane.Plane(k, packing="x"), v) for k, v in dst]),
            {},
            "packing",
        ),
        (lambda dst: make_cache([dst[0]] * 3), {}, "same memory as an earlier one"),
        (lambda dst: dst, {}, "the other must be one too"),
        (make_cache, {"block_axis": 1}, "block_axis is for arrays"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(make, options, words):
    dst = np.zeros(SHAPE, np.float32)
    with refused("invalid_argument", words):
        kvlane.insert_blocks_to_device(make_cache(random_pool()), make(dst), [0], [2], **options)
    assert not dst.any()
