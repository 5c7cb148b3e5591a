"""What a pull of weights refuses, how an offer ends, and what a failure leaves behind."""

import gc
import threading
import weakref

import numpy as np
import pytest

import kvlane
from checkpoints import BF16, LAYER, make_config, make_weights, write_folder
from programs import eventually
from reference import snapshot
from support import PATIENCE, failure_of, make_arrays, make_cache, refused
from trainers import by_rows, offer, pull_into, tickets_of

CONFIG = make_config()
OLD, NEW = make_weights(CONFIG, 0), make_weights(CONFIG, 1)
DOWN, Q = LAYER + "mlp.down_proj.weight", LAYER + "self_attn.q_proj.weight"
OPTIONS = {"tp_rank": 0, "tp_size": 2, "quantization": "fp8_tensor"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("old"), CONFIG, OLD)


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    written = write_folder(tmp_path_factory.mktemp("new"), CONFIG, NEW)
    return snapshot(kvlane.load_shard(written, **OPTIONS))


@pytest.fixture
def shard(folder):
    return kvlane.load_shard(folder, version="0", **OPTIONS)


def changed(name, part):
    first, second = by_rows(NEW)
    return [first, second | {name: part}]


def without(name):
    return by_rows({other: array for other, array in NEW.items() if other != name})


@pytest.mark.parametrize(
    ("dealt", "words"),
    [
        (by_rows(NEW)[:1], "no offer holds [50:100, 0:256] of"),
        (
            changed(DOWN, kvlane.Slice(NEW[DOWN][128:, :383], (256, 384), (128, 0))),
            f'no offer holds [128:256, 383:384] of "{DOWN}"',
        ),
        (
            changed(DOWN, kvlane.Slice(NEW[DOWN][128:], (257, 384), (128, 0))),
            "is bfloat16 [257, 384] there, and bfloat16 [256, 384] in another offer",
        ),
        (changed(DOWN, NEW[DOWN].astype(np.float32)), "is float32 [256, 384] there"),
        (by_rows(NEW | {DOWN: NEW[DOWN].T}), "has shape [384, 256], but config.json makes it"),
        (by_rows(NEW | {"value_head.weight": NEW[DOWN]}), '"value_head.weight" is unknown'),
        (without(DOWN), f'"{DOWN}" is missing; pass the ticket of every rank'),
        (without(Q), f'"{Q}" is missing; it must come with'),
    ],
)
def test_wrong_offers_are_refused_before_the_first_write(shard, new, trainer, server, dealt, words):
    before = snapshot(shard)
    with shard.update("1") as update:
        with refused("mismatch", words):
            update.pull(server, tickets_of(offer(trainer, dealt)))
        assert snapshot(shard) == before
        update.pull(server, tickets_of(offer(trainer, by_rows(NEW))))
    assert snapshot(shard) == new


def test_versions_must_agree(shard, trainer, server):
    first, second = by_rows(NEW)
    mixed = [trainer.offer_weights("1", first), trainer.offer_weights("2", second)]
    with refused("mismatch", 'different versions, "1" and "2"'):
        pull_into(shard, server, mixed)
    with refused("mismatch", 'of version "1", and the update is to "2"'), shard.update("2") as u:
        u.pull(server, mixed[0].ticket)
    assert (shard.usable, shard.version) == (True, "0")


def test_a_partial_pull_leaves_the_rest(shard, folder, trainer, server):
    pushed = kvlane.load_shard(folder, **OPTIONS)
    with pushed.update("1") as update:
        update.push(DOWN, NEW[DOWN])
    pull_into(shard, server, offer(trainer, by_rows({DOWN: NEW[DOWN]})), partial=True)
    assert snapshot(shard) == snapshot(pushed)


def test_a_pull_counts_what_was_pushed(shard, new, trainer, server):
    with shard.update("1") as update:
        update.push(DOWN, NEW[DOWN])
        with refused("mismatch", "is repeated"):
            update.pull(server, tickets_of(offer(trainer, by_rows(NEW))))
        update.pull(server, tickets_of(offer(trainer, without(DOWN))))
    assert snapshot(shard) == new
    with refused("invalid_argument", "share their scale"), shard.update("1") as update:
        update.push(Q, NEW[Q])
        update.pull(server, tickets_of(offer(trainer, without(Q))))


@pytest.mark.parametrize("name", [DOWN, "lm_head.weight", "model.norm.weight"])
@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_block"])
def test_a_value_that_is_not_finite_fails_the_pull(folder, trainer, server, name, scheme):
    shard, spoiled = kvlane.load_shard(folder, quantization=scheme), NEW[name].copy()
    before = snapshot(shard)
    spoiled.reshape(-1)[-1] = np.nan
    with refused("corrupt", f'"{name}" holds a value that is not finite'):
        pull_into(shard, server, offer(trainer, by_rows(NEW | {name: spoiled})))
    assert not shard.usable or snapshot(shard) == before


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ([1], "must be a dict by name or a kvlane.Shard"),
        ({1: OLD[DOWN]}, "a tensor's name must be a str"),
        ({"w": kvlane.Slice(OLD[DOWN], (256, 384), (1, 0))}, "at offset [1, 0] is no slice"),
        ({"w": kvlane.Slice(OLD[DOWN], (256, 384), (-1, 0))}, "is no slice"),
        ({"w": kvlane.Slice(OLD[DOWN], (256 * 384,), (0,))}, "of a tensor of shape [98304]"),
        ({"w": kvlane.Slice(OLD[DOWN], (1 << 40, 1 << 40), (0, 0))}, "is no slice"),
        ({"w": OLD[DOWN], "module.w": NEW[DOWN]}, '"module.w" and "w" name the same tensor'),
    ],
)
def test_a_wrong_slice_is_refused(trainer, tensors, words):
    with refused("invalid_argument", words):
        trainer.offer_weights("1", tensors)


def test_kv_and_weights_are_not_taken_for_each_other(shard, trainer, server):
    with kvlane.Agent(make_cache(make_arrays(1))) as agent:
        kv, weights = agent.offer("1", [0], 16), trainer.offer_weights("1", NEW)
        with refused("invalid_argument", "a ticket is of KV"):
            pull_into(shard, server, [kv])
        with refused("invalid_argument", "the tickets are of weights"):
            agent.pull(weights.ticket, [0], 16)
        for call in (lambda: server.pull(kv.ticket, [0], 16), lambda: server.offer("r", [0], 16)):
            with refused("invalid_argument", "has no cache"):
                call()


def test_an_offer_counts_whole_servers(folder, trainer, server):
    offers = offer(trainer, by_rows(NEW), readers=2)
    for rank, size in [(0, 2), (0, 1), (1, 2)]:
        assert not any(one.done() for one in offers)
        pull_into(kvlane.create_shard(folder, tp_rank=rank, tp_size=size), server, offers)
    assert [failure_of(one) for one in offers] == [None, None]
    with refused("expired", "the offer has ended"):
        pull_into(kvlane.create_shard(folder), server, offers)


def test_only_an_offer_with_readers_has_a_lease_and_any_may_have_a_timeout():
    with kvlane.Agent(None, lease_seconds=0.2) as agent:
        standing, timed = (agent.offer_weights("1", NEW, timeout_seconds=t) for t in (None, 0.3))
        assert failure_of(agent.offer_weights("1", NEW, readers=1))["kind"] == "expired"
        assert failure_of(timed)["kind"] == "timed_out"
        assert not standing.done()


def test_an_offer_keeps_its_arrays_until_it_ends(trainer):
    array = np.ones((4, 4), BF16)
    alive, made = weakref.ref(array), trainer.offer_weights("1", {"w": array})
    del array
    gc.collect()
    assert alive() is not None
    made.cancel()
    gc.collect()
    assert alive() is None


class TestAnotherProcess:
    # A pull reports its first modules while it has some of these tensors still to ask for.
    LARGE = make_config(
        "mixtral", num_hidden_layers=8, hidden_size=8, intermediate_size=8, num_local_experts=500
    )
    OFFER = (
        "agent.offer_weights('1', {n: np.ones(s, np.float32) for n, s in "
        f"__import__('checkpoints').tensor_shapes({LARGE}).items()}}).ticket"
    )

    @pytest.fixture
    def large(self, tmp_path):
        return kvlane.create_shard(write_folder(tmp_path, self.LARGE), quantization="fp8")

    def fill(self, shard, server, ticket, progress=None, **options):
        with shard.update("1", progress=progress) as update:
            update.pull(server, ticket, **options)

    def test_a_trainer_that_dies_leaves_the_shard_unusable_until_the_next_update(
        self, large, server, remote
    ):
        dying, other = remote(), remote()
        ticket = other(self.OFFER)
        self.fill(large, server, ticket)
        with refused("peer_lost"):
            self.fill(large, server, dying(self.OFFER), lambda *_: dying.process.kill())
        assert not large.usable
        with refused("corrupt", "an update failed midway"):
            _ = large.tensors
        self.fill(large, server, ticket)
        assert large.usable

    def test_a_frozen_trainer_costs_the_timeout_or_less(self, large, server, remote, press_ctrl_c):
        frozen = remote()
        ticket = frozen(self.OFFER)

        def abort_once_it_pulls(update):
            eventually(lambda: server.stats().requests)
            update.abort()

        def fill_until_ctrl_c():
            with large.update("1") as update:
                press_ctrl_c()
                update.pull(server, ticket, timeout_seconds=PATIENCE)

        with frozen.frozen():
            with refused("timed_out", "the pull reached its timeout of 100 ms"):
                self.fill(large, server, ticket, timeout_seconds=0.1)
            with refused("cancelled"), large.update("1") as update:
                threading.Thread(target=abort_once_it_pulls, args=[update]).start()
                update.pull(server, ticket, timeout_seconds=PATIENCE)
            with pytest.raises(KeyboardInterrupt):
                fill_until_ctrl_c()
        assert server.stats().requests == 0

    def test_a_stalled_server_holds_up_neither_another_nor_the_trainer(
        self, large, tmp_path, server, remote
    ):
        trainer = remote()
        ticket = trainer(self.OFFER.replace("agent.", "(made := agent.").replace(").ti", ")).ti"))
        second = kvlane.create_shard(tmp_path, quantization="fp8")

        def meanwhile(module, done, total):
            if done == 1:
                with kvlane.Agent(None) as agent:
                    self.fill(second, agent, ticket)
                assert trainer("made.cancel() or made.done()")

        with refused("cancelled", "the offer was cancelled"):
            self.fill(large, server, ticket, meanwhile)
        assert (second.usable, large.usable) == (True, False)


def test_an_offer_of_weights_is_ready_from_the_start(trainer):
    with refused("invalid_argument", "the offer was made ready"):
        trainer.offer_weights("1", NEW).mark_ready()
