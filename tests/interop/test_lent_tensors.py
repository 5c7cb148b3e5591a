"""PyTorch tensors whose memory is not there, or is taken away."""

import contextlib
import mmap
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from torch import distributed
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import kvlane
from seeded_model import write_model
from support import PATIENCE, refused

SHAPE = (2, 64, 16, 8, 128)  # Large enough for malloc to give it back to the system.
MOVED = "layer 0, plane 0: its memory has been moved or freed"


@pytest.fixture(scope="module")
def mesh():
    # This back end has no peers and opens no socket.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return kvlane.load_shard(write_model(tmp_path_factory.mktemp("model")), quantization="fp8")


def resized(size, dtype=torch.float32, shape=(8, 4, 2, 2)):
    whole = torch.ones(shape, dtype=dtype)
    view = whole[1:]
    whole.untyped_storage().resize_(size)
    return view


def fake():
    with FakeTensorMode():
        return torch.ones(8, 4, 2, 2)[1:]


def in_closed_mapping():
    mapping = mmap.mmap(-1, 1 << 26)
    tensor = torch.frombuffer(mapping, dtype=torch.float32).view(-1, 4, 2, 2)
    mapping.close()
    return tensor


def spread(mesh):
    return distribute_tensor(torch.ones(8, 4, 2, 2), mesh, [Shard(1)], src_data_rank=None)


HOLLOW = {
    "a DTensor": (spread, "full_tensor()"),
    "a slice of a DTensor": (lambda mesh: spread(mesh)[1:], "full_tensor()"),
    "a DTensor's parameter": (lambda mesh: torch.nn.Parameter(spread(mesh))[2:], "full_tensor()"),
    "a freed storage": (lambda _: resized(0), "resized to 0"),
    "a freed storage of FP8": (lambda _: resized(0, torch.float8_e4m3fn), "resized to 0"),
    "a shrunk storage": (lambda _: resized(511), "needs 512 bytes"),
    "a fake tensor": (lambda _: fake(), "FakeTensor"),
    "a zero tensor": (lambda _: torch._efficientzerotensor(8, 4, 2, 2)[1:], ""),
    "a functional tensor": (lambda _: torch._to_functional_tensor(torch.ones(8, 4, 2, 2)[1:]), ""),
    "a nested tensor": (
        lambda _: torch.nested.as_nested_tensor(torch.ones(2, 4, 2, 2), layout=torch.jagged),
        "no dense storage",
    ),
    "a oneDNN tensor": (lambda _: torch.ones(8, 4, 2, 2).to_mkldnn(), "no dense storage"),
    "a lazy parameter": (lambda _: torch.nn.UninitializedParameter(), "no dense storage"),
    "a closed mapping": (lambda _: in_closed_mapping(), "not all of the array's memory"),
}


def every_way_in(shard, tensor):
    sound = torch.ones(7, 4, 2, 2)
    yield lambda: kvlane.insert_blocks_to_device(tensor, sound, [0], [0])
    yield lambda: kvlane.insert_blocks_to_device((sound,), (tensor,), [0], [0])
    yield lambda: kvlane.Cache([(tensor,)])
    with shard.update("1") as update:
        yield lambda: update.push("model.norm.weight", tensor)
        update.abort()
    yield lambda: kvlane.fp8_linear(shard, "model.layers.0.self_attn.o_proj", tensor)


@pytest.mark.parametrize("kind", HOLLOW)
def test_a_tensor_without_its_memory_is_refused_by_name(kind, mesh, shard):
    make, words = HOLLOW[kind]
    for call in every_way_in(shard, make(mesh)):
        with refused("invalid_argument", words):
            call()


def test_a_tensor_within_vmap_is_refused(shard):
    def within(tensor):
        for call in every_way_in(shard, tensor):
            with refused("invalid_argument", "can't share"):
                call()
        return tensor

    torch.vmap(within)(torch.ones(3, 7, 4, 2, 2))


def test_no_other_argument_is_read_from_a_freed_storage():
    pool = torch.ones(8, 4, 2, 2)
    freed = resized(0, torch.int64, (2,))
    for call in (
        lambda: kvlane.insert_blocks_to_device(pool, pool, freed, [0]),
        lambda: kvlane.insert_blocks_to_device(pool, pool, [freed], [0]),
        lambda: kvlane.insert_blocks_to_device(pool, pool, [1], [0], after=freed),
        lambda: kvlane.Cache([(pool,)], scales=[(freed,)]),
        lambda: kvlane.Cache([(kvlane.Plane(pool, dtype=freed),)]),
        lambda: kvlane.Agent(kvlane.Cache([(pool,)]), lease_seconds=freed),
        lambda: kvlane.Agent(kvlane.Cache([(pool,)]), allow_lossy=freed),
        lambda: kvlane.load_shard(freed),
        lambda: kvlane.load_shard("model", device=freed),
    ):
        with refused("invalid_argument", "resized to 0"):
            call()


def test_a_tensor_in_read_only_pages_is_offered_and_never_written(tmp_path):
    np.save(tmp_path / "pool.npy", np.ones((8, 4, 2, 2), np.float32))
    with warnings.catch_warnings(action="ignore"):
        pool = torch.from_numpy(np.load(tmp_path / "pool.npy", mmap_mode="r"))
    dst = torch.zeros_like(pool)
    with refused("invalid_argument", "read-only"):
        kvlane.insert_blocks_to_device(dst, pool, [0], [0])
    with agent_on([pool]) as prefill, agent_on([dst]) as decode:
        ticket = prefill.offer("r", [0], 4).ticket
        with refused("invalid_argument", "read-only"):
            prefill.pull(ticket, [1], 4)
        decode.pull(ticket, [1], 4).wait(PATIENCE)
    assert dst[1].all()


def agent_on(pool):
    return kvlane.Agent(kvlane.Cache([tuple(pool)]))


MOVES = {
    "share_memory_": lambda pool: pool.share_memory_(),
    "resize_": lambda pool: pool.resize_(4, *SHAPE[1:]),
    "resize_ in place": lambda pool: pool.resize_(2, 32, *SHAPE[2:]),
    "a freed storage": lambda pool: pool.untyped_storage().resize_(0),
    "a grown storage": lambda pool: pool.untyped_storage().resize_(1 << 25),
    "set_": lambda pool: pool.set_(torch.zeros_like(pool)),
    "data": lambda pool: setattr(pool, "data", torch.zeros_like(pool)),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_cache_that_has_moved_is_refused(move):
    pool = torch.zeros(SHAPE)
    with agent_on(torch.ones(SHAPE)) as prefill, agent_on(pool) as decode:
        first = decode.pull(prefill.offer("r", [0], 16).ticket, [1], 16)
        first.wait(PATIENCE)
        MOVES[move](pool)
        with refused("invalid_argument", MOVED):
            decode.pull(prefill.offer("r", [0], 16).ticket, [1], 16)
        with refused("invalid_argument", MOVED):
            decode.offer("r", [1], 16)
        assert first.error is None


@pytest.mark.parametrize("move", MOVES)
def test_a_copy_of_two_caches_refuses_one_that_has_moved(move):
    pools = torch.ones(SHAPE), torch.zeros(SHAPE)
    caches = [kvlane.Cache([tuple(pool)]) for pool in pools]
    MOVES[move](pools[1])
    for order in (caches, caches[::-1]):
        with refused("invalid_argument", MOVED):
            kvlane.insert_blocks_to_device(*order, [0], [1])


def test_a_numpy_view_of_a_tensor_that_has_moved_is_refused():
    pool = torch.zeros(SHAPE)
    with agent_on(pool.numpy()) as agent:
        pool.share_memory_()
        with refused("invalid_argument", MOVED):
            agent.offer("r", [1], 16)


def test_a_numpy_view_that_its_tensor_has_left_behind_is_refused():
    pool = torch.zeros(8, 4, 2, 2)  # Small, so that its old memory stays mapped.
    view = pool.numpy()
    pool.share_memory_()
    with refused("invalid_argument", MOVED):
        kvlane.Cache([(view,)])


def test_indices_in_a_closed_mapping_are_refused():
    pool, mapping = torch.ones(8, 4), mmap.mmap(-1, 1 << 26)
    indices = torch.frombuffer(mapping, dtype=torch.int64), np.ndarray(1, int, mapping)
    mapping.close()
    for each in indices:
        with refused("invalid_argument", "its mapping closed"):
            kvlane.insert_blocks_to_device(pool, pool, each[:1], [0])


def test_a_move_fails_only_the_pulls_that_it_meets():
    pool = torch.zeros(SHAPE)
    with agent_on(torch.ones(SHAPE)) as prefill, agent_on(pool) as decode:
        busy, home = decode.offer("r", [0], 16), pool.data
        before = decode.pull(prefill.offer("r", [0], 16).ticket, [1], 16)
        before.wait(PATIENCE)
        pool.data = torch.zeros(SHAPE)
        busy.cancel()
        pool.data = home
        decode.pull(prefill.offer("r", [0], 16).ticket, [1], 16).wait(PATIENCE)
        assert before.error is None


def test_a_push_checks_its_own_layer_and_a_commit_all(tmp_path):
    held = {}
    shard = kvlane.load_shard(
        write_model(tmp_path),
        allocate=lambda n, dtype, shape: held.setdefault(
            n, torch.empty(shape, dtype=getattr(torch, dtype))
        ),
    )
    update, name = shard.update("1"), "model.layers.{}.input_layernorm.weight"
    held[name.format(1)].untyped_storage().resize_(0)
    update.push(name.format(0), torch.ones(96))
    for call in (
        lambda: update.push("module." + name.format(1), torch.ones(96)),
        lambda: kvlane.fp8_linear(shard, "model.layers.1.mlp.down_proj", torch.ones(1, 192)),
        update.commit,
    ):
        with refused("invalid_argument", "moved or freed"):
            call()


@pytest.mark.parametrize("move", ["share_memory_", "set_", "data"])
def test_an_offer_keeps_its_bytes_and_a_pull_fails_if_the_cache_moves_under_it(move):
    src, dst, lost = torch.randn(SHAPE), torch.zeros(SHAPE), torch.zeros(SHAPE)
    wanted, blocks = src.clone(), range(64)
    with agent_on(src) as prefill, agent_on(dst) as decode, agent_on(lost) as other:
        offer = prefill.offer("r", blocks, 1024, readers=2)
        MOVES[move](src)
        decode.pull(offer.ticket, blocks, 1024).wait(PATIENCE)
        assert dst.equal(wanted)
        late = decode.offer("r", blocks, 1024, ready=False)
        pull = other.pull(late.ticket, blocks, 1024)
        MOVES[move](lost)
        late.mark_ready()
        with refused("invalid_argument", MOVED):
            pull.wait(PATIENCE)
        assert [handle.error.kind for handle in other.poll()] == ["invalid_argument"]


def test_a_storage_is_not_resized_while_any_agent_has_a_request_and_is_as_before_afterwards():
    pool = torch.ones(SHAPE)
    storage, address = pool.untyped_storage(), pool.data_ptr()
    with agent_on(pool) as first, agent_on(pool) as second:
        offers = [agent.offer("r", [0], 16) for agent in (first, second)]
        for offer in offers:
            with pytest.raises(RuntimeError, match="not resizable"):
                storage.resize_(0)
            offer.cancel()
    del first, second, offers, offer
    assert (pool.data_ptr(), bool(pool.all()), storage.resizable()) == (address, True, True)


def test_a_pool_in_shared_memory_stays_shared():
    pool = torch.ones(SHAPE).share_memory_()
    with agent_on(pool) as agent:
        offer = agent.offer("r", [0], 16)
        assert pool.is_shared()
        pool.share_memory_()
        agent.pull(offer.ticket, [1], 16).wait(PATIENCE)


def test_another_thread_that_resizes_a_storage_during_copies_crashes_nothing():
    src, dst = torch.ones(2, 64, 1 << 17)
    src, stop, outcomes = src.clone(), threading.Event(), set()

    def resize():
        while not stop.wait(0.0005):
            try:
                src.untyped_storage().resize_(0).resize_(dst.nbytes)
            except RuntimeError:
                outcomes.add("the storage stayed")

    thread = threading.Thread(target=resize)
    thread.start()
    try:
        deadline = time.monotonic() + PATIENCE
        while not outcomes and time.monotonic() < deadline:
            with contextlib.suppress(kvlane.Error):
                kvlane.insert_blocks_to_device(src, dst, range(64), range(64))
    finally:
        stop.set()
        thread.join()
    assert outcomes
