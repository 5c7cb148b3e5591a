"""The package that connectors share, driven as a scheduler would, without any engine."""

import contextlib
import logging
import pickle

import numpy as np
import prometheus_client
import pytest

from kvlane._engine.claims import Claims
from kvlane._engine.commands import Cancel, Ended, Grow, Keep, Offer, Pull, Source
from kvlane._engine.metrics import Metrics
from kvlane._engine.params import Identity
from kvlane._engine.stats import Stats
from kvlane._engine.worker import Worker
from programs import eventually
from support import BLOCK_SIZE, PATIENCE, make_arrays, make_cache

TABLES, TOKENS = {0: [2, 0, 3]}, 3 * BLOCK_SIZE


class Side:
    def __init__(self, seed=None, **options):
        self.arrays = make_arrays(4, seed)
        self.cache = make_cache(self.arrays)
        self.stats, self.ended = Stats(), Ended()
        self.worker = Worker(self, options, 0, self.stats, logging.getLogger("engine"))

    def blocks(self, tables):
        return [tables[0]]

    def follow_scales(self):
        pass

    def step(self, *commands):
        sent = pickle.loads(pickle.dumps(list(commands)))
        self.worker.withdraw(sent)
        self.worker.run(sent)
        self.worker.mark_computed()
        for name, found in vars(self.worker.take_ended()).items():
            assert name == "errors" or not found & getattr(self.ended, name)
            getattr(self.ended, name).update(found)

    def until(self, condition):
        eventually(lambda: self.step() or condition(), PATIENCE)

    def offer(self):
        self.step(Offer("there", "both", 0, TABLES, TOKENS, "v1"), Keep("there"))
        return Source(tuple(ticket for _, _, ticket in self.worker.take_report().tickets))

    def outcomes(self):
        return [(kind, outcome) for kind, outcome, _ in self.stats.data.get("ended", ())]


@pytest.fixture
def pair():
    sides = Side(seed=1), Side()
    with contextlib.closing(sides[0].worker), contextlib.closing(sides[1].worker):
        yield sides


def pull(source, version="v1", tables=TABLES):
    return Pull("here", "both", source, tables, TOKENS, 0, version, PATIENCE)


def test_a_hand_off_ends_once_on_each_side_under_one_id(pair, caplog):
    prefill, decode = pair
    caplog.set_level(logging.INFO, "engine")
    commands = []
    claims = Claims(commands)
    assert claims.hold("here", "both", [prefill.offer()])
    decode.step(*commands, pull(claims.hand_over("here")))
    decode.until(lambda: decode.ended.pulls)
    prefill.until(lambda: prefill.ended.offers)
    assert (prefill.ended, decode.ended) == (Ended(offers={"there"}), Ended(pulls={"here"}))
    assert np.array_equal(decode.arrays[:, :, TABLES[0]], prefill.arrays[:, :, TABLES[0]])
    assert not decode.arrays[:, :, 1].any()
    assert "Hand-off 'both', request 'there': the offer took" in caplog.text
    assert "Hand-off 'both', request 'here': the pull took" in caplog.text


def test_a_pull_waits_for_an_offer_that_grows(pair):
    prefill, decode = pair
    identity = Identity(1, 1)
    identity.learn(prefill.worker.take_report())
    decode.step(pull(Source(Identity.parse(identity.format()), "both")))
    prefill.step(Offer("there", "both", 0, None, TOKENS, "v1", by_id=True))
    for count, block in enumerate(TABLES[0], 1):
        assert not decode.ended.pulls
        assert not decode.arrays[:, :, block].any()
        prefill.step(Grow("there", {0: TABLES[0][:count]}, count * BLOCK_SIZE))
        mine, theirs = decode.arrays[:, :, block], prefill.arrays[:, :, block]
        decode.until(lambda: np.array_equal(mine, theirs))  # noqa: B023
    decode.until(lambda: decode.ended.pulls)
    assert decode.outcomes() == [("pull", "ok")]


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [({"version": "v2"}, "mismatch"), ({"tables": {0: [9]}}, "invalid_argument")],
)
def test_a_failed_pull_frees_prefills_blocks(pair, changes, outcome):
    prefill, decode = pair
    decode.step(pull(prefill.offer(), **changes))
    decode.until(lambda: decode.ended.failed_pulls)
    prefill.until(lambda: prefill.ended.offers)
    assert decode.outcomes()[0] == ("pull", outcome)
    assert ("offer", "expired") not in prefill.outcomes()


def test_each_offer_is_claimed_once_and_released_if_it_is_not_pulled(pair):
    prefill, decode = pair
    commands, source = [], prefill.offer()
    claims = Claims(commands)
    assert claims.hold("first", "both", [source])
    assert not claims.hold("retry", "both", [source])
    claims.release("retry")
    claims.release("first")
    assert [type(command).__name__ for command in commands] == ["Hold", "Release"]
    decode.step(*commands)
    prefill.until(lambda: prefill.ended.offers)
    assert prefill.outcomes() == [("offer", "ok")]


def test_a_cancel_or_a_sleep_ends_what_runs(pair):
    prefill, _ = pair
    source = prefill.offer()
    prefill.step(Cancel("there"))
    assert prefill.ended.offers == {"there"}
    prefill.worker.close()
    prefill.step(pull(source))
    assert prefill.ended.failed_pulls == {"here"}
    prefill.worker.open()
    assert prefill.offer() != source


def test_workers_observations_add_up_in_prometheus(pair):
    prefill, decode = pair
    decode.step(pull(prefill.offer()))
    decode.until(lambda: decode.ended.pulls)
    stats = decode.stats.take()
    assert decode.stats.take() is None
    metrics = Metrics("some", ["engine"], {})
    metrics.start(["0"])
    metrics.observe(["0"], stats.aggregate(stats).data)

    def value(name, **labels):
        return prometheus_client.REGISTRY.get_sample_value(
            f"some:kvlane_{name}", {"engine": "0", **labels}
        )

    assert value("requests_total", kind="pull", outcome="ok") == 2
    assert value("requests_total", kind="pull", outcome="peer_lost") == 0
    assert value("received_bytes_total", transport=stats.data["received"][0][0]) == 2 * 3 * 65536


@pytest.mark.parametrize("version", ["v1", "other"])
def test_a_rest_ends_with_the_pull_and_leaves_its_report(pair, version):
    prefill, decode = pair
    source = prefill.offer()
    prefill.worker.rest(0.01)
    assert not prefill.worker.take_ended().offers
    decode.worker.run([pull(source, version)])
    decode.worker.rest(PATIENCE)
    ended = decode.worker.take_ended()
    assert (ended.pulls, bool(ended.failed_pulls)) == ({"here"}, version == "other")
