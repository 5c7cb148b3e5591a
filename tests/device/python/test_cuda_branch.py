"""The Python package on arrays that are said to be on a GPU. Work runs only when it is waited for,
so a call that doesn't come after the right stream gets zeros."""

import numpy as np
import pytest

import kvlane
from stand_in import Array, Stream, counting, pinned
from support import PATIENCE, refused

SHAPE = (4, 2, 2, 8)
VALUES = np.arange(1, 1 + np.prod(SHAPE), dtype=np.float32).reshape(SHAPE)
NORM = "model.norm.weight"

AFTERS = {
    "the current stream": lambda torch, stream: None,
    "a stream": lambda torch, stream: stream,
    "a generic stream": lambda torch, stream: torch.Stream(stream.stream_id, 0),
    "another library's stream": lambda torch, stream: stream.real,
    "an address": lambda torch, stream: stream.cuda_stream,
    "an event": lambda torch, stream: torch.cuda.Event(stream),
    "a generic event": lambda torch, stream: torch.Event(stream),
}


@pytest.fixture(params=AFTERS)
def late(request, torch):
    """Makes a tensor whose values are still queued, and what names that work."""

    def make(values):
        by_default = request.param == "the current stream"
        stream = torch.cuda.current_stream("cuda:0") if by_default else torch.cuda.Stream()
        tensor = torch.Tensor(values.shape)
        tensor.real.write(values, stream.real)
        return tensor, AFTERS[request.param](torch, stream)

    return make


def agent_on(array):
    return kvlane.Agent(kvlane.Cache([(array,)]))


@pytest.mark.parametrize("streamed", [False, True])
def test_an_offer_comes_after_the_callers_work(late, streamed):
    (src, after), dst = late(VALUES), Array(SHAPE, device=1)
    with agent_on(src) as prefill, agent_on(dst) as decode:
        offer = prefill.offer("r", [3, 1], 4, ready=not streamed, after=0 if streamed else after)
        if streamed:
            offer.mark_ready(after=after)
        decode.pull(offer.ticket, [0, 2], 4).wait(PATIENCE)
    assert np.array_equal(dst.read()[[0, 2]], VALUES[[3, 1]])


def test_a_pull_comes_after_the_callers_work(late, driver):
    dst, after = late(-VALUES)
    with agent_on(VALUES) as prefill, agent_on(dst) as decode:
        decode.pull(prefill.offer("r", [3], 2).ticket, [0], 2, after=after).wait(PATIENCE)
    driver.stand_in_finish_all()
    assert np.array_equal(dst.real.read()[:2], [VALUES[3], -VALUES[1]])


@pytest.mark.parametrize("place", [np.array, pinned])
def test_a_block_copy_comes_after_the_callers_work(late, place):
    (src, after), dst = late(VALUES), place(np.zeros_like(VALUES))
    kvlane.swap_out_blocks_to_host(src, dst, [2], [1], after=after)
    assert np.array_equal(dst[1], VALUES[2])


def test_a_push_comes_after_the_callers_work_and_parks_no_wait(late, seeded):
    shard = kvlane.load_shard(seeded, device="cuda:0", quantization="fp8")
    values = np.arange(shard.tensors[NORM].shape[0], dtype=np.float32)
    tensor, after = late(values)
    with counting("cuStreamWaitEvent") as waits, shard.update("1") as update:
        update.push(NORM, tensor, after=after)
    assert np.array_equal(np.asarray(shard.tensors[NORM]), values)
    assert waits == [0]


@pytest.mark.parametrize("generic", [False, True])
def test_a_copy_within_a_gpu_is_only_queued_and_its_tensors_are_kept_for_it(torch, generic):
    src, dst, stream = torch.Tensor(SHAPE), torch.Tensor(SHAPE), torch.cuda.Stream()
    src.real.write(VALUES).synchronize()
    after = torch.Stream(stream.stream_id, 0) if generic else stream
    kvlane.insert_blocks_to_device((src,), (dst,), [2], [1], after=after)
    assert not dst.real.read().any()
    assert np.array_equal(dst.real.read(stream.real)[1], VALUES[2])
    assert [kept.cuda_stream for kept in src.streams + dst.streams] == [stream.cuda_stream] * 2


def test_two_caches_are_copied_in_one_launch_that_comes_after_the_callers_work(late, driver, torch):
    others = [torch.Tensor(SHAPE) for _ in range(7)]
    (tensor, after), dst = late(VALUES), [torch.Tensor(SHAPE) for _ in range(8)]
    caches = [kvlane.Cache([(plane,) for plane in side]) for side in ([*others, tensor], dst)]
    with counting("cuLaunchKernel") as launches:
        kvlane.insert_blocks_to_device(*caches, [2, 0], [1, 3], after=after)
    driver.stand_in_finish_all()
    assert launches == [1]
    assert np.array_equal(dst[-1].real.read()[[1, 3]], VALUES[[2, 0]])


def test_what_names_no_work_of_that_gpu_is_refused(torch):
    cases = [
        (torch.cuda.Event(), "has not been recorded"),
        (torch.Event(), "has not been recorded"),
        (torch.Stream(0, 0, device_type=0), "must be a CUDA stream"),
        (torch.cuda.Stream(1), "a stream of cuda:1, and the memory is on cuda:0"),
    ]
    with agent_on(Array(SHAPE)) as agent:
        for after, words in cases:
            with refused("invalid_argument", words):
                agent.offer("r", [0], 2, after=after)
        with refused("io", "cuEventRecord"):
            agent.offer("r", [0], 2, after=Stream(1))


@pytest.mark.parametrize(
    ("claimed", "words"), [((1, 0), "not all of the array's memory"), ((2, 1), "not all of it")]
)
def test_an_array_that_is_not_where_it_claims_is_refused(claimed, words):
    array = Array(SHAPE)
    array.claimed = claimed
    with refused("invalid_argument", words):
        kvlane.Cache([(array,)])


def test_a_cache_on_a_gpu_that_has_been_freed_is_refused(torch):
    pool = torch.Tensor(SHAPE)
    with agent_on(pool) as agent:
        pool.real.nbytes = 0
        with refused("invalid_argument", "layer 0, plane 0: its memory has been moved or freed"):
            agent.offer("r", [0], 2)


def test_a_shard_is_on_pytorchs_current_gpu_and_equals_the_hosts(torch, seeded):
    host = kvlane.load_shard(seeded, quantization="fp8_block")
    shard = kvlane.load_shard(seeded, quantization="fp8_block", device="cuda")
    for name, tensor in shard.tensors.items():
        assert (tensor.device, tensor.__dlpack_device__()) == ("cuda:1", (2, 1))
        assert np.asarray(tensor).tobytes() == np.asarray(host.tensors[name]).tobytes()
    assert shard.tensors["model.layers.0.self_attn.k_scale"].tolist() == [1]
    with refused("invalid_argument", "NumPy can't share"):
        np.asarray(shard.tensors[NORM], copy=False)


@pytest.mark.parametrize(("device", "place"), [("cuda:0", "cuda:0"), ("cuda", "cuda:1")])
def test_an_array_that_is_allocated_on_a_gpu_is_mapped(torch, device, place):
    src, dst = kvlane.allocate(SHAPE, "float32", device=device), Array(SHAPE)
    assert (src.device, np.asarray(src).any()) == (place, False)
    kvlane.insert_blocks_to_device(VALUES, src, range(4), range(4))
    with agent_on(src) as prefill, agent_on(dst) as decode:
        pull = decode.pull(prefill.offer("r", [3, 1], 4).ticket, [0, 2], 4)
        pull.wait(PATIENCE)
    assert pull.transport == "mapped device memory"
    assert np.array_equal(dst.read()[[0, 2]], VALUES[[3, 1]])


def test_a_scalar_on_a_gpu_is_copied_to_the_host():
    scalar = kvlane.allocate((), "float32", device="cuda:0")
    assert (scalar.tolist(), np.asarray(scalar).shape) == (0, ())


def test_a_copy_between_two_gpus_comes_after_the_current_stream_of_each(torch, driver):
    src, dst = torch.Tensor(SHAPE), torch.Tensor(SHAPE, device=1)
    src.real.write(VALUES, torch.cuda.current_stream("cuda:0").real)
    dst.real.write(-VALUES, torch.cuda.current_stream("cuda:1").real)
    kvlane.insert_blocks_to_device(src, dst, [3], [0])
    driver.stand_in_finish_all()
    assert np.array_equal(dst.real.read()[:2], [VALUES[3], -VALUES[1]])
