"""The Python API's own manners. The protocol's cases are in the C++ tests."""

import gc
import json
import os
import pickle
import signal
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

import kvlane
from support import PATIENCE, make_arrays, make_cache, refused


@pytest.fixture
def agent():
    with kvlane.Agent(make_cache(make_arrays(4))) as made:
        yield made


def hand_off(src, dst, blocks=(0,), tokens=16):
    with kvlane.Agent(src) as prefill, kvlane.Agent(dst) as decode:
        offer = prefill.offer("r", blocks, tokens)
        decode.pull([offer.ticket], blocks, tokens).wait(PATIENCE)
        offer.wait(PATIENCE)


def test_handles_report_through_poll(agent):
    request_id = 'a "label" / with\nanything \N{SNOWMAN}'
    offer = agent.offer(request_id, np.array([0, 1]), np.int64(20))
    assert json.dumps(offer.ticket) == f'"{offer.ticket}"'
    hold = agent.hold([offer.ticket])
    assert (offer.done(), offer.error, agent.poll(), agent.stats().requests) == (False, None, [], 2)

    pull = agent.pull(offer.ticket, [2, 3], 20)
    assert offer.wait(PATIENCE) is None
    ended = agent.poll()
    assert ended == [hold, pull, offer]
    assert [type(handle) for handle in ended] == [kvlane.Hold, kvlane.Pull, kvlane.Offer]
    assert {(handle.request_id, handle.error) for handle in ended} == {(request_id, None)}
    assert {pull: "found"}[ended[1]] == "found"
    assert (pull.bytes, pull.transport) == (20 * 4096, "ucx shared memory")
    assert agent.poll() == []


def test_wait_tells_still_running_from_failed(agent):
    offer = agent.offer("r", [0], 16)
    for timeout in (0, 0.01):
        with pytest.raises(TimeoutError):
            offer.wait(timeout_seconds=timeout)
    offer.cancel()
    assert offer.done()
    with refused("cancelled"):
        offer.wait()
    assert repr(offer) == "<kvlane.Offer 'r': cancelled>"
    error = pickle.loads(pickle.dumps(offer.error))
    assert (error.kind, str(error)) == ("cancelled", "the offer was cancelled")


def test_waiting_lets_other_threads_run(agent):
    offer = agent.offer("r", [0], 16)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # From here on the lock passes only when it is given up.
    try:
        threading.Timer(0.1, offer.cancel).start()
        with refused("cancelled"):
            offer.wait(10)
    finally:
        sys.setswitchinterval(interval)


def test_ctrl_c_interrupts_a_wait_and_leaves_the_request_running(agent, press_ctrl_c):
    offer = agent.offer("r", [0], 16)
    press_ctrl_c()
    with pytest.raises(KeyboardInterrupt):
        offer.wait()
    assert not offer.done()


def test_closing_cancels_and_refuses_more(agent):
    offer = agent.offer("r", [0], 16)
    agent.close()
    assert agent.poll() == [offer]
    assert offer.error.kind == "cancelled"
    assert agent.stats() == kvlane.AgentStats(0, 0, 0, 0)
    with refused("invalid_argument", "closed"):
        agent.offer("r", [0], 16)


def test_a_handle_keeps_its_agent_and_arrays_alive_and_no_longer():
    src, dst = make_arrays(1, seed=1).copy(), make_arrays(1)
    alive = weakref.ref(src)
    offer = kvlane.Agent(make_cache(src)).offer("r", [0], 16)
    del src
    gc.collect()
    kvlane.Agent(make_cache(dst)).pull(offer.ticket, [0], 16).wait(PATIENCE)
    assert np.array_equal(dst, make_arrays(1, seed=1))
    assert alive() is not None
    del offer
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_drop_the_agent_but_not_use_it(agent):
    offer = agent.offer("r", [0], 16)
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(20)
            with refused("invalid_argument", "fork"):
                agent.offer("r", [0], 16)
            with refused("invalid_argument", "fork"):
                offer.wait()
            offer.cancel()
            agent.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    agent.pull(offer.ticket, [1], 16).wait(PATIENCE)


def test_uint8_pairs_with_fp8_only_once_declared():
    src, dst = make_arrays(1, seed=1), make_arrays(1)
    fp8 = make_cache(src.view(ml_dtypes.float8_e4m3fn))
    with refused("mismatch", "dtype is float8_e4m3fn there and uint8 here"):
        hand_off(fp8, make_cache(dst))
    declared = [
        (kvlane.Plane(k, dtype="fp8"), kvlane.Plane(v, dtype=ml_dtypes.float8_e4m3fn))
        for k, v in dst
    ]
    hand_off(fp8, kvlane.Cache(declared))
    assert np.array_equal(dst, src)


def test_scales_packing_and_model_must_agree():
    def cache(packing="fp8_ds_mla", scale=0.1, model="m"):
        plane = kvlane.Plane(np.zeros((1, 16, 1, 656), np.uint8), packing=packing)
        return kvlane.Cache([(plane,)], model=model, scales=[(scale,)])

    hand_off(cache(), cache(scale=np.float32(0.1)))
    for words, other in [
        ("scale is 0.1 there and 0.2 here", cache(scale=0.2)),
        ('packing is "fp8_ds_mla" there and "" here', cache(packing=None)),
        ('model is "m" there and "n" here', cache(model="n")),
    ]:
        with refused("mismatch", words):
            hand_off(cache(), other)


def test_a_read_only_cache_can_be_offered_but_not_pulled_into():
    cache = make_cache(make_arrays(1, seed=1))
    assert (cache.num_blocks, cache.block_size) == (1, 16)
    with refused("invalid_argument", "layer 0, plane 0: the array is read-only"):
        hand_off(cache, cache)


K = np.zeros((4, 16, 2, 8), np.float16)


def test_a_cache_whose_layers_are_one_array_cannot_be_pulled_into():
    cache = kvlane.Cache([(K,)] * 2)
    with refused("invalid_argument", "layer 1 is the same memory"):
        hand_off(cache, cache)


def test_a_forgotten_kv_heads_is_warned_of(capfd):
    kvlane.Cache([(K,)], tp_size=2, kv_heads=4)
    kvlane.Cache([(K[:, :, :1],)], tp_size=2)
    assert capfd.readouterr().err == ""
    kvlane.Cache([(K,)], tp_size=2)
    assert "state kv_heads" in capfd.readouterr().err


def test_a_description_too_long_to_send_is_refused_at_the_start():
    cache = kvlane.Cache([(kvlane.Plane(K, packing="p" * 1000),) * 8] * 1024)
    with refused("invalid_argument", "description is over the limit"):
        kvlane.Agent(cache)


@pytest.mark.parametrize(
    ("layers", "options", "words"),
    [
        ([], {}, "number of layers is 0"),
        ([()], {}, "planes in layer 0 is 0"),
        (K, {}, "not one array"),
        ([K], {}, "layer 0 must be a tuple of planes"),
        ([(K, None)], {}, "layer 0, plane 1: can't share the memory of this NoneType"),
        ([(K[0],)], {}, "[block, token, head, dim]"),
        ([(K, K[:3])], {}, "its group has 4 blocks of 16"),
        ([(K[:, :0],)], {}, "block size is 0"),
        ([(kvlane.Plane(K, dtype="bfloat16"),)], {}, "can't be declared to hold bfloat16"),
        ([(K,)], {"kv_heads": 8, "tp_size": 2}, "gives a rank 4"),
        ([(K,)], {"kv_heads": 7, "tp_size": 3}, "don't split evenly"),
        ([(K,)], {"tp_rank": 1}, "tp_rank is 1"),
        ([(K,)], {"tp_size": 0, "kv_heads": 2}, "tp_size is 0"),
        ([(K,)], {"first_layer": 2, "total_layers": 2}, "total_layers is 2"),
        ([(K, K)], {"scales": [(1.0,)]}, "2 planes but 1 scales"),
        ([(K,)], {"scales": [(float("nan"),)]}, "scale is nan"),
        ([(K,)], {"scales": [(np.ones(3),)]}, "there are 3 scales"),
        ([(K,)], {"model": 3}, "model must be a str"),
    ],
)
def test_a_bad_cache_is_refused_by_name(layers, options, words):
    with refused("invalid_argument", words):
        kvlane.Cache(layers, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_a_tensor_that_cannot_become_a_list_says_so(dtype):
    with refused("unsupported", f"tolist can't read {dtype}"):
        kvlane.allocate([2], dtype).tolist()


def test_bad_requests_are_refused_by_name_and_start_nothing(agent):
    offer = agent.offer("r", [0], 16)
    ticket, other = offer.ticket, agent.offer("other", [0], 16).ticket
    for words, call in {
        "17 tokens need 2 blocks": lambda: agent.offer("r", [0], 17),
        "block 4 is out of range": lambda: agent.offer("r", [4], 16),
        "readers is 0": lambda: agent.offer("r", [0], 16, readers=0),
        "limit is 1024": lambda: agent.offer("r" * 1025, [0], 16),
        "not valid Unicode": lambda: agent.offer("\ud800", [0], 16),
        "number of tickets is 0": lambda: agent.hold([]),
        "not a whole ticket": lambda: agent.hold(ticket[:-1]),
        "tickets must be a list, not bytes": lambda: agent.hold(ticket.encode()),
        "two tickets are from the agent": lambda: agent.pull([ticket, ticket], [1], 16),
        "different requests": lambda: agent.pull([ticket, other], [1], 16),
        "block 1 is repeated": lambda: agent.pull(ticket, [1, 1], 32),
        "skip_tokens is 17": lambda: agent.pull(ticket, [1], 16, skip_tokens=17),
        "timeout_seconds is 0": lambda: agent.pull(ticket, [1], 16, timeout_seconds=0),
        "must be one number": lambda: agent.pull(ticket, [1], 16, timeout_seconds=None),
        "wait must be True or False": lambda: offer.cancel(wait="false"),
        "dtype '\\ud800' is not valid Unicode": lambda: kvlane.allocate([1], "\ud800"),
        "must be a kvlane.Cache": lambda: kvlane.Agent([(K,)]),
    }.items():
        with refused("invalid_argument", words):
            call()
    stats = agent.stats()
    assert (stats.requests, stats.peers, stats.staging_bytes) == (2, 0, 0)
