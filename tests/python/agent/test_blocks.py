import array
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import kvlane
from support import refused

FP8 = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2fnuz,
]
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16, np.uint8, *FP8]
E4M3 = ml_dtypes.float8_e4m3fn


@pytest.fixture(params=[kvlane.insert_blocks_to_device, kvlane.swap_out_blocks_to_host])
def copy(request):
    return request.param


def noise(shape, dtype=E4M3, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def bits(values):
    return values.view(f"u{values.itemsize}")


def copied(src, dst, src_indices, dst_indices, src_axis=0, dst_axis=0):
    """NumPy's answer, as bits."""
    expected = bits(dst).copy()
    blocks = np.moveaxis(bits(src), src_axis, 0)[src_indices]
    np.moveaxis(expected, dst_axis, 0)[dst_indices] = blocks
    return expected


@pytest.mark.parametrize("dtype", FP8)
def test_all_256_codes_survive_and_both_caches_keep_their_dtype(copy, dtype):
    src = np.arange(256, dtype=np.uint8).view(dtype).reshape(2, 128)
    dst = np.zeros((3, 128), dtype)
    assert copy(src, dst, [0, 1], [2, 0]) is None
    assert bits(dst).tolist() == [list(range(128, 256)), [0] * 128, list(range(128))]
    assert src.dtype == dst.dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_views_and_axes_agree_with_numpy(copy, dtype):
    rng = np.random.default_rng(1)

    def random_view(block_shape, blocks, seed):
        axis = rng.integers(len(block_shape) + 1)
        shape = np.insert(block_shape, axis, blocks)
        steps = rng.choice([1, 1, 1, 2, -1], len(shape))
        order = rng.permutation(len(shape))
        whole = noise((shape * abs(steps))[order], dtype, seed)
        select = tuple(slice(None, None, step) for step in steps)
        return whole, lambda base: base.transpose(np.argsort(order))[select], int(axis)

    for _ in range(60):
        block_shape = rng.integers(1, 7, rng.integers(0, 5))
        src, src_view, src_axis = random_view(block_shape, 5, 1)
        dst, dst_view, dst_axis = random_view(block_shape, 7, 2)
        count = rng.integers(0, 7)
        indices = rng.integers(0, 5, count), rng.permutation(7)[:count]
        expected = bits(dst).copy()
        dst_view(expected)[...] = copied(src_view(src), dst_view(dst), *indices, src_axis, dst_axis)
        copy(src_view(src), dst_view(dst), *indices, block_axis=(src_axis, dst_axis))
        assert np.array_equal(bits(dst), expected)


def test_tuples_with_scale_planes_and_none_entries(copy):
    def cache(seed):
        scales = noise((4, 16, 2, 1), np.float32, seed)
        return (noise((4, 16, 2, 8), seed=seed), None, noise((4, 16, 2, 4), seed=seed), scales)

    src, dst = cache(1), cache(2)
    expected = [copied(src[i], dst[i], [3, 3], [1, 0]) for i in (0, 2, 3)]
    copy(src, list(dst), [3, 3], [1, 0])
    for i, wanted in zip((0, 2, 3), expected, strict=True):
        assert np.array_equal(bits(dst[i]), wanted)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("padding", [(), (None, None)])
def test_stacked_array_to_and_from_a_tuple(axis, padding):
    # Every axis has length 2, so that only the bytes can tell a wrong one.
    host, k, v = noise((2, 2, 2, 2)), noise((2, 2, 2), seed=1), noise((2, 2, 2), seed=2)
    expected = [copied(host[i], x, [1], [0], axis, axis) for i, x in enumerate((k, v))]
    kvlane.insert_blocks_to_device(host, (k, v, *padding), [1], [0], block_axis=axis)
    assert np.array_equal([bits(k), bits(v)], expected)

    expected = [copied(x, host[i], [1], [0], axis, axis) for i, x in enumerate((k, v))]
    kvlane.swap_out_blocks_to_host((k, v, *padding), host, [1], [0], block_axis=axis)
    assert np.array_equal(bits(host), expected)


def test_plain_buffers_read_only_sources_and_any_kind_of_index(copy):
    dst = bytearray(4)
    copy(b"abcd", dst, range(2), np.array([3, 0], np.int32))
    assert dst == b"b\0\0a"
    floats = array.array("f", [0, 0])
    copy(np.broadcast_to(np.float32(1.5), 3), floats, (np.int64(2),), iter([1]))
    assert list(floats) == [0, 1.5]


def test_an_object_that_speaks_only_dlpack(copy):
    class Tensor:
        def __init__(self, values):
            self.__dlpack_device__ = values.__dlpack_device__
            self.values = values

        def __dlpack__(self, **options):
            return self.values.__dlpack__(**options)

    src, dst = np.ones((2, 3), np.float16), np.zeros((2, 3), np.float16)
    copy(Tensor(src), Tensor(dst), [0], [1])
    assert dst.tolist() == [[0] * 3, [1] * 3]
    dst.flags.writeable = False
    with refused("invalid_argument", "read-only"):
        copy(Tensor(src), Tensor(dst), [0], [1])


def test_no_temporary_is_made():
    src, dst = noise((64, 512, 512))[:, :, ::2], np.zeros((64, 512, 256), E4M3)
    tracemalloc.start()  # NumPy reports its buffers to it.
    kvlane.insert_blocks_to_device(src, dst, range(64), range(64))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < dst[0].nbytes
    assert np.array_equal(bits(dst), bits(src))


def test_blocks_move_within_one_cache_unless_they_overlap(copy):
    cache = noise((6, 2, 8))
    expected = copied(cache, cache, [0, 1, 2], [4, 5, 2])
    copy(cache, cache, [0, 1, 2], [4, 5, 2])
    assert np.array_equal(bits(cache), expected)
    for src, dst, src_indices, dst_indices in [
        (cache, cache, [0, 1], [1, 0]),
        (cache[1:], cache, [0, 2], [2, 1]),
        ((cache[:, 0], cache[:, 1]), (cache[:, 1], cache[:, 0]), [0], [0]),
    ]:
        with refused("invalid_argument", "overlaps a source block"):
            copy(src, dst, src_indices, dst_indices)
    assert np.array_equal(bits(cache), expected)


def read_only(values):
    view = values.view()
    view.flags.writeable = False
    return view


BAD_CALLS = {
    "2 source and 1 destination": lambda k, v: {"dst_block_indices": [0]},
    "block index 4 is out of range": lambda k, v: {"src_block_indices": [0, 4]},
    "block index -1 is out of range": lambda k, v: {"dst_block_indices": [0, -1]},
    "doesn't fit 64 bits": lambda k, v: {"dst_block_indices": [0, 2**63]},
    "it doesn't fit 64 bits": lambda k, v: {"dst_block_indices": [0, -(2**63)]},
    "index 1 is repeated": lambda k, v: {"dst_block_indices": [1, 1]},
    "[1] must be an integer, not float": lambda k, v: {"dst_block_indices": [0, 1.0]},
    "must be an integer, not bool": lambda k, v: {"dst_block_indices": np.array([True, False])},
    "must be a list, not set": lambda k, v: {"dst_block_indices": {0, 1}},
    "entry 1: dtype is float8_e4m3fn in the source and uint8": lambda k, v: {
        "dst_cache": (k, bits(v))
    },
    "and float8_e5m2 in": lambda k, v: {"dst_cache": (k, v.view(ml_dtypes.float8_e5m2))},
    "[2, 8] in the source and [8, 2]": lambda k, v: {"dst_cache": (k, v.swapaxes(1, 2))},
    "entry 1: destination: the array is read-only": lambda k, v: {"dst_cache": (k, read_only(v))},
    "elements overlap": lambda k, v: {
        "dst_cache": (k, np.lib.stride_tricks.as_strided(bits(v), v.shape, (0, 8, 1)).view(E4M3))
    },
    "same memory as an earlier entry": lambda k, v: {"dst_cache": (k, k)},
    "destination is absent": lambda k, v: {"dst_cache": (k, None)},
    "2 entries and the destination 3": lambda k, v: {"dst_cache": (k, v, None)},
    "must stack as many on axis 0": lambda k, v: {"dst_cache": k},
    "dst_cache[1]: can't share the memory of this str": lambda k, v: {"dst_cache": (k, "v")},
    "block_axis 3 is not an axis": lambda k, v: {"block_axis": 3},
    "not 3 values": lambda k, v: {"block_axis": (0, 0, 0)},
    "threads is -1": lambda k, v: {"threads": -1},
}


@pytest.mark.parametrize("words", BAD_CALLS)
def test_errors_come_before_any_write(copy, words):
    k, v = np.zeros((2, 4, 2, 8), E4M3)
    arguments = {
        "src_cache": tuple(noise((2, 4, 2, 8))),
        "dst_cache": (k, v),
        "src_block_indices": [0, 1],
        "dst_block_indices": [2, 3],
    }
    with refused("invalid_argument", words):
        copy(**arguments | BAD_CALLS[words](k, v))
    assert not bits(k).any()
    assert not bits(v).any()


@pytest.mark.parametrize("dtype", ["int8", "float64", ">f4", "object", ml_dtypes.float8_e4m3])
def test_other_dtypes_are_refused_by_name(copy, dtype):
    with refused("unsupported", str(np.dtype(dtype))):
        copy(np.zeros(2, dtype), np.zeros(2, dtype), [0], [0])


def test_a_device_is_refused_by_name_and_never_touched(copy):
    class OnGpu:
        def __dlpack_device__(self):
            return 10, 3

    with refused("unsupported", "dst_cache: the array is on device rocm:3"):
        copy(noise((2, 2)), OnGpu(), [0], [0])


def test_two_entries_may_share_a_destination_only_if_they_write_the_same(copy):
    src, dst = np.arange(36, dtype=np.float32).reshape(4, 3, 3), np.zeros((4, 3, 3), np.float32)
    for sources, targets in [
        ((src, src.swapaxes(1, 2)), (dst, dst)),
        ((src[:, :2],) * 2, (dst[:, :2], dst[:, 1:])),
    ]:
        with refused("invalid_argument", "entry 1: the destination is the same memory"):
            copy(sources, targets, [0], [1])
    assert not dst.any()
    copy((src[:, :2], src[:, 1:]), (dst[:, :2], dst[:, 1:]), [0], [1])
    assert np.array_equal(dst[1], src[0])
