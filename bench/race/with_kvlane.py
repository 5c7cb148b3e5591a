"""kvlane. All of its work on a request is timed, from the call of `pull` on."""

from collections.abc import Callable
from typing import Any

import ml_dtypes

import kvlane

from .mover import Mover
from .pools import Pools
from .workloads import Array, Turn, Workload


class Kvlane(Mover):
    converts = True
    package: Any = kvlane

    def __init__(self, workload: Workload, pools: Pools, active: bool, **options: Any) -> None:
        super().__init__(workload, pools, active)
        if not active:
            caches = [self._cache(pools.source, 0, 1, None)]
        else:
            size = workload.pool_bytes // workload.ranks
            caches = [
                self._cache(pools.target[rank * size :], rank, workload.ranks, workload.fp8_scale)
                for rank in range(workload.ranks)
            ]
        self.agents = [self.package.Agent(cache, **options) for cache in caches]

    def _cache(self, pool: Array, rank: int, ranks: int, scale: float | None) -> Any:
        work = self.workload
        values = pool.view(ml_dtypes.float8_e4m3fn if scale else ml_dtypes.bfloat16)
        block = (work.heads // ranks, work.block_size, work.head_size)
        planes = values[: work.pool_bytes // 2 // ranks].reshape(
            work.layers, work.planes_per_layer, work.pool_blocks, *block
        )
        return self.package.Cache(
            [tuple(layer) for layer in planes.swapaxes(3, 4)],
            kv_heads=work.heads,
            tp_rank=rank,
            tp_size=ranks,
            scales=[(scale,) * work.planes_per_layer] * work.layers if scale else None,
        )

    def invite(self, turn: Turn) -> list[str]:
        return [
            self.agents[0].offer("race", request.sources, self.workload.tokens).ticket
            for request in turn.requests()
        ]

    def connect(self, address: None) -> None:
        """A ticket has the address."""

    def prepare(self, turn: Turn, invitation: list[str]) -> Callable[[], None]:
        tables = [request.targets.tolist() for request in turn.requests()]

        def run() -> None:
            pulls = [
                agent.pull(ticket, blocks, self.workload.tokens)
                for ticket, blocks in zip(invitation, tables, strict=True)
                for agent in self.agents
            ]
            for pull in pulls:
                pull.wait()

        return run

    def close(self) -> None:
        for agent in self.agents:
            agent.close()
