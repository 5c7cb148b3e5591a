"""The race's judge: it must pass right bytes, and nothing else."""

from contextlib import closing
from dataclasses import replace

import pytest

from race.field import FIELD, OWN, Contestant
from race.heat import Track
from race.report import summarize, table
from race.with_kvlane import Kvlane
from race.workloads import Workload

SMALL = Workload("small", layers=2, planes_per_layer=2, heads=4, head_size=64, tokens=128)


class Spoils(Kvlane):
    def __init__(self, workload, pools, active, *, inside):
        super().__init__(workload, pools, active)
        self.inside = inside

    def prepare(self, turn, invitation):
        run = super().prepare(turn, invitation)
        blocks = range(turn.workload.pool_blocks)
        block = next(block for block in blocks if (block in turn.targets) == self.inside)

        def spoil():
            run()
            self.pools.target[block * turn.workload.run_bytes + 5] ^= 1

        return spoil


class Refuses(Kvlane):
    def connect(self, address):
        raise OSError("no such card")


def race(contestants, workload):
    with closing(Track(contestants, workload.pool_bytes, turn_seconds=60)) as track:
        return track.race(workload, rounds=1)


@pytest.mark.parametrize(
    "change", [{"ranks": 2}, {"fp8_scale": 0.0123}, {"requests": 3, "first_contact": True}], ids=str
)
def test_kvlane_and_the_ceilings_finish(change):
    contestants = [contestant for contestant in FIELD if contestant.kind != "peer"]
    summary = summarize(race(contestants, replace(SMALL, **change)))
    assert summary["failures"] == {}
    assert list(summary["contestants"]) == [contestant.name for contestant in contestants]
    assert summary["ratios"]["TCP"]["ceiling"]["name"] == "plain sockets"
    assert "times plain sockets" in table(summary)


def test_a_wrong_or_stray_byte_or_an_error_puts_only_that_contestant_out():
    contestants = [
        Contestant("wrong", "kvlane", (OWN,), Spoils, {"inside": True}),
        Contestant("stray", "kvlane", (OWN,), Spoils, {"inside": False}),
        Contestant("refuses", "kvlane", (OWN,), Refuses),
        FIELD[0],
    ]
    heat = race(contestants, SMALL)
    assert heat.failures == {
        "wrong": "wrong bytes",
        "stray": "wrong bytes",
        "refuses": "OSError: no such card",
    }
    assert list(heat.samples) == [FIELD[0].name]
