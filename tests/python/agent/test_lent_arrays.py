"""Arrays whose memory is not there, or is taken away. tests/interop has PyTorch's."""

import mmap
from multiprocessing.shared_memory import SharedMemory

import ml_dtypes  # noqa: F401 (It teaches NumPy the names of its types.)
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import kvlane
from support import PATIENCE, refused

SHAPE = (64, 16, 8, 128)
SIZE = int(np.prod(SHAPE))
MOVED = "layer 0, plane 0: its memory has been moved or freed"


def owning():
    array = np.zeros(SHAPE, np.uint8)
    return array[:], lambda: array.resize(4 * SIZE, refcheck=False)


def in_mapping():
    mapping = mmap.mmap(-1, SIZE)
    return np.ndarray(SHAPE, np.uint8, mapping), mapping.close


def in_bytearray():
    memory = bytearray(SIZE)
    return as_strided(np.ndarray(SHAPE, np.uint8, memory)), memory.clear


@pytest.fixture(params=[owning, in_mapping, in_bytearray])
def pool(request):
    """An array, and what takes its memory away."""
    return request.param()


def agent_on(array):
    return kvlane.Agent(kvlane.Cache([(array,)]))


def test_a_cache_whose_memory_has_gone_is_refused_and_still_releases_offers(pool):
    array, take_away = pool
    cache = kvlane.Cache([(array,)])
    with agent_on(np.ones(SHAPE, np.uint8)) as prefill, kvlane.Agent(cache) as decode:
        decode.pull(prefill.offer("r", [0], 16).ticket, [1], 16).wait(PATIENCE)
        take_away()
        offer = prefill.offer("r", [0], 16)
        for call in (
            lambda: decode.pull(offer.ticket, [1], 16),
            lambda: decode.offer("r", [1], 16),
            lambda: kvlane.Agent(cache),
        ):
            with refused("invalid_argument", MOVED):
                call()
        decode.pull(offer.ticket, [], 0).wait(PATIENCE)
        offer.wait(PATIENCE)


def test_the_memory_stays_while_a_request_runs(pool):
    array, take_away = pool
    array[3], dst = 7, np.zeros(SHAPE, np.uint8)
    with agent_on(array) as prefill, agent_on(dst) as decode:
        offer = prefill.offer("r", [3], 16)
        with pytest.raises((ValueError, BufferError)):
            take_away()
        decode.pull(offer.ticket, [1], 16).wait(PATIENCE)
        offer.wait(PATIENCE)
        take_away()
    assert (dst[1] == 7).all()


def test_shared_memory_can_be_closed_after_its_agent_though_the_cache_lives_on():
    shared = SharedMemory(create=True, size=SIZE)
    shared.unlink()
    with agent_on(np.ndarray(SHAPE, np.uint8, shared.buf)) as agent:
        offer = agent.offer("r", [3], 16)
    shared.close()
    assert offer.error.kind == "cancelled"


def test_a_mapped_file_that_has_been_cut_short_is_refused(tmp_path):
    array = np.memmap(tmp_path / "pool", np.uint8, "w+", shape=SHAPE)
    with agent_on(array) as agent:
        (tmp_path / "pool").write_bytes(b"")
        with refused("invalid_argument", MOVED):
            agent.offer("r", [0], 16)
    with refused("invalid_argument", "src_cache: not all of the array's memory is there"):
        kvlane.insert_blocks_to_device(array, np.zeros(SHAPE, np.uint8), [0], [0])


@pytest.mark.parametrize("step", [1 << 40, -(1 << 40)])
def test_strides_that_reach_beyond_the_memory_are_refused(step):
    dst = np.zeros((2, 4), np.uint8)
    with refused("invalid_argument", "not all of the array's memory is there"):
        kvlane.insert_blocks_to_device(as_strided(dst.copy(), strides=(step, 1)), dst, [1], [0])


def test_a_shard_whose_memory_has_gone_is_refused(seeded, tmp_path):
    mappings = {}

    def allocate(name, dtype, shape):
        dtype = np.dtype(dtype)
        mappings[name] = mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize)
        return np.ndarray(shape, dtype, mappings[name])

    def close_one(*_):
        with pytest.raises(BufferError):
            next(iter(mappings.values())).close()

    shard = kvlane.load_shard(seeded, allocate=allocate, progress=close_one, quantization="fp8")
    norm = shard.tensors["model.norm.weight"]
    values, update = np.array(norm), shard.update("1")
    mappings["model.norm.weight"].close()
    for call in (
        lambda: update.push("model.norm.weight", values),
        lambda: update.load(seeded),
        update.commit,
        lambda: shard.update("2"),
        lambda: shard.save(tmp_path / "shard"),
        lambda: np.asarray(norm),
        norm.__dlpack__,
        lambda: kvlane.fp8_linear(shard, "lm_head", values[None]),
    ):
        with refused("invalid_argument", "allocate('model.norm.weight'): its memory has been"):
            call()
