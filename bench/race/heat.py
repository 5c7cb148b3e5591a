"""One workload: every contestant takes a turn in each round."""

from dataclasses import dataclass, field, replace

from .field import Contestant
from .pair import FailedError, Pair, Sample
from .pools import POISON, Pools
from .workloads import Turn, Workload

# A short workload gets more rounds, up to so many times more, until it has moved this much in each.
MOST_REPEATS, ROUND_BYTES = 4, 128 << 20


@dataclass
class Heat:
    workload: Workload
    samples: dict[str, list[Sample]] = field(default_factory=dict)  # By contestant, then round.
    failures: dict[str, str] = field(default_factory=dict)


class Track:
    """The pools, and the processes that work on them."""

    def __init__(self, contestants: list[Contestant], pool_bytes: int, turn_seconds: float) -> None:
        self.contestants, self.turn_seconds = contestants, turn_seconds
        self.pools = Pools.allocate(pool_bytes)
        self.pairs: dict[str, Pair] = {}

    def close(self) -> None:
        while self.pairs:
            self.pairs.popitem()[1].end()

    def race(self, workload: Workload, rounds: int) -> Heat:
        heat = Heat(workload)
        rounds *= min(max(ROUND_BYTES // workload.bytes, 1), MOST_REPEATS)
        blocks: dict[str, int] = {}
        for seed in range(rounds + 1):
            turn = Turn.draw(workload, seed)
            # Each round runs the other way, so that nobody always follows the same one.
            for contestant in self.contestants[:: -1 if seed % 2 else 1]:
                name = contestant.name
                if name in heat.failures:
                    continue
                try:
                    if seed == 0:
                        blocks[name] = self._warm_up(contestant, turn)
                    else:
                        sample = self._measure(self.pairs[name], turn.first(blocks[name]))
                        heat.samples.setdefault(name, []).append(sample)
                except FailedError as error:
                    heat.failures[name] = str(error)
                    heat.samples.pop(name, None)
                    self.pairs.pop(name).end()
                    self.pools.target.fill(POISON)
        return heat

    def _warm_up(self, contestant: Contestant, turn: Turn) -> int:
        """Returns how many blocks it is to move: all, unless it is a peer that would take long."""
        if contestant.name not in self.pairs:
            self.pairs[contestant.name] = Pair(contestant, self.pools)
        pair, every = self.pairs[contestant.name], turn.workload.blocks
        pair.open(turn.workload)
        blocks = max(1, every // 64) if contestant.kind == "peer" else every
        done = []
        while True:
            done.append(pair.run(turn.first(blocks)))
            # The first run has paid for the connection.
            if blocks == every or (len(done) > 1 and done[-1].seconds > self.turn_seconds / 16):
                break
            blocks = min(every, blocks * (4 if len(done) > 1 else 1))
        self._check(contestant, turn.first(blocks))
        fit = int(blocks * self.turn_seconds / done[-1].seconds)
        return min(every, max(blocks, fit)) if contestant.kind == "peer" else every

    def _measure(self, pair: Pair, turn: Turn) -> Sample:
        before = pair.open(turn.workload) if turn.workload.first_contact else 0.0
        sample = pair.run(turn)
        self._check(pair.contestant, turn)
        return replace(sample, seconds=before + sample.seconds)

    def _check(self, contestant: Contestant, turn: Turn) -> None:
        mover = contestant.mover
        converted = mover.converts and turn.workload.fp8_scale is not None
        if not (
            self.pools.check_flat_and_poison(turn)
            if mover.flat
            else self.pools.check_and_poison(turn, converted=converted)
        ):
            raise FailedError("wrong bytes")
