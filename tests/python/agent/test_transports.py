"""Choosing a library, a path, devices and ports. For each route's faults, see tests/faults."""

import os

import numpy as np
import pytest

import kvlane
from support import PATIENCE, make_arrays, make_cache, refused, sockets_of, transports

TRANSPORTS = transports()
both_libraries = pytest.mark.skipif(len(TRANSPORTS) < 2, reason="this build has one transport")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")
USER, OTHER_USER = 61001, 61002


def hand_off(prefill, decode):
    """Returns what carried it."""
    ticket = prefill("agent.offer('r', [3, 1], 32).ticket")
    decode(f"(pull := agent.pull({ticket!r}, [0, 1], 32)).wait({PATIENCE})")
    assert decode("np.array_equal(arrays[:, :, :2], make_arrays(4, 1)[:, :, [3, 1]])")
    return decode("pull.transport")


def test_an_allocation_is_zeroed_and_outlives_its_handle():
    tensor = kvlane.allocate((3, 5), np.float16)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 5), "float16", "cpu")
    first, second = np.asarray(tensor), np.from_dlpack(tensor)
    del tensor
    first[1, 2] = 7
    assert (second.sum(), second[1, 2]) == (7, 7)


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [((0, 4), "uint8", "no element"), ((-1,), "uint8", "-1"), ((4,), "int4", "int4")],
)
def test_a_wrong_allocation_is_named(shape, dtype, words):
    with pytest.raises(kvlane.Error, match=words):
        kvlane.allocate(shape, dtype)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("prefill", "decode", "route"),
    [
        ({"mappable": True}, {}, "mapped memory"),
        ({}, {"mappable": True}, "{} shared memory"),
        ({"mappable": True, "path": "packed"}, {}, "{} shared memory"),
        ({"mappable": True}, {"path": "packed"}, "{} shared memory"),
        ({"mappable": True}, {"shared_memory": False}, "{} tcp/lo"),
        ({"allow_direct": True}, {"allow_direct": True, "shared_memory": False}, "{} tcp/lo"),
        ({"allow_direct": True}, {"path": "direct", "shared_memory": False}, "{} tcp/lo direct"),
        ({"path": "direct"}, {"allow_direct": True, "shared_memory": False}, "{} tcp/lo direct"),
    ],
)
def test_the_path_follows_from_both_sides(remote, transport, prefill, decode, route):
    sides = remote(seed=1, transport=transport, **prefill), remote(transport=transport, **decode)
    assert hand_off(*sides) == route.format(transport)


def test_direct_needs_the_consent_of_both_and_says_so_once(remote, capfd):
    sides = remote(seed=1), remote(path="direct")
    assert [hand_off(*sides) for _ in range(2)] == [f"{TRANSPORTS[0]} shared memory"] * 2
    assert capfd.readouterr().err.count("both sides must set allow_direct") == 1


def test_a_cache_that_is_only_partly_mappable_is_packed():
    k, v = np.asarray(kvlane.allocate((2, 4, 1, 8), "uint8")), np.ones((2, 4, 1, 8), np.uint8)
    with kvlane.Agent(kvlane.Cache([(k, v)])) as agent:
        v[1] = 0
        pull = agent.pull(agent.offer("r", [0], 4).ticket, [1], 4)
        pull.wait(PATIENCE)
    assert (v.all(), pull.transport.endswith("shared memory")) == (True, True)


@as_root
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("options", "reader", "route", "warning"),
    [
        ({"mappable": True}, USER, "mapped memory", ""),
        ({}, USER, "shared memory", ""),
        ({"mappable": True}, OTHER_USER, "tcp/lo", "the peer's cache: can't map shared memory"),
    ],
)
def test_without_root(remote, capfd, transport, options, reader, route, warning):
    prefill = remote(seed=1, user=USER, transport=transport, **options)
    assert hand_off(prefill, remote(user=reader, transport=transport)).endswith(route)
    log = capfd.readouterr().err
    assert warning in log if warning else log == ""


# A process that has changed its user can't be traced, as under Yama or in most containers.
@as_root
@pytest.mark.skipif("ucx" not in TRANSPORTS, reason="this build has no UCX")
def test_where_cma_is_forbidden_direct_falls_back(remote, capfd):
    options = {"user": USER, "path": "direct", "transport": "ucx"}
    route = hand_off(remote(seed=1, **options), remote(**options))
    # UCX may notice that by itself, and read through its queue.
    packed = "not direct: can't read the peer's memory by cma" in capfd.readouterr().err
    assert route == ("ucx shared memory" if packed else "ucx sysv/memory direct")


@as_root
@pytest.mark.skipif("libfabric" not in TRANSPORTS, reason="this build has no libfabric")
def test_a_link_that_needs_cma_is_packed_without_it(remote, capfd):
    options = {"user": USER, "path": "direct", "provider": "shm"}
    assert hand_off(remote(seed=1, **options), remote(**options)) == "libfabric shm/shm"
    assert "not direct: can't read the peer's memory by cma" in capfd.readouterr().err


@both_libraries
@pytest.mark.parametrize(
    ("prefill", "decode", "library"),
    [
        ("auto", "auto", "ucx"),
        ("auto", "libfabric", "libfabric"),
        ("libfabric", "auto", "libfabric"),
    ],
)
def test_auto_meets_either_library(remote, prefill, decode, library):
    sides = remote(seed=1, transport=prefill), remote(transport=decode, shared_memory=False)
    assert hand_off(*sides) == f"{library} tcp/lo"


@both_libraries
@pytest.mark.parametrize(
    ("there", "here", "words"),
    [
        ({"transport": "ucx"}, {"transport": "libfabric"}, "no transport in common"),
        ({"provider": "shm"}, {"provider": "tcp"}, "set `provider` alike on both"),
    ],
)
def test_peers_with_nothing_in_common_are_told_so(remote, there, here, words):
    ticket = remote(**there)("agent.offer('r', [0], 16).ticket")
    with kvlane.Agent(make_cache(make_arrays(1)), **here) as agent, refused("mismatch", words):
        agent.pull(ticket, [0], 16).wait(PATIENCE)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_data_ports_stay_in_their_range(remote, transport):
    options = {"transport": transport, "shared_memory": False, "data_ports": "29310-29349"}
    prefill = remote(seed=1, **options)
    for _ in range(2):
        hand_off(prefill, remote(**options))
    listening = {port for _, port, listens in sockets_of(prefill.process.pid) if listens}
    listening.remove(int(prefill("agent.address").split(":")[1]))
    assert len(listening) == 2
    assert listening <= set(range(29310, 29350))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_device_that_is_not_there_is_named(transport):
    with pytest.raises(kvlane.Error, match="mlx9_9"):
        kvlane.Agent(make_cache(make_arrays(1)), transport=transport, devices=["lo", "mlx9_9"])
