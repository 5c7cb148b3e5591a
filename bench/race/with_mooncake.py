"""Mooncake's Transfer Engine. Without an RDMA card it has TCP only, on one host too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .mover import Mover
from .pools import Pools
from .workloads import Turn, Workload

# By default it queues 1,024 transfers for a peer, and fails those that wait long beyond them.
BATCH = 1024


class Mooncake(Mover):
    def __init__(self, workload: Workload, pools: Pools, active: bool) -> None:
        from mooncake.engine import TransferEngine  # It reads the environment.

        super().__init__(workload, pools, active)
        self.peer = ""
        self.engine = TransferEngine()
        _check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""), "initialize")
        self.here, self.there = self.ends(write=True)
        pool = self.here if active else self.there
        _check(self.engine.register_memory(pool.ctypes.data, pool.nbytes), "register_memory")

    def address(self) -> str:
        return f"127.0.0.1:{self.engine.get_rpc_port()}"

    def connect(self, address: str) -> None:
        self.peer = address

    def prepare(self, turn: Turn, invitation: None) -> Callable[[], None]:
        here, there = turn.runs()
        apart = (np.diff(here) != 1) | (np.diff(there) != 1)
        firsts = np.flatnonzero(np.concatenate([[True], apart]))
        size = self.workload.run_bytes
        columns = (
            self.here.ctypes.data + here[firsts] * size,
            self.there.ctypes.data + there[firsts] * size,
            np.diff(firsts, append=len(here)) * size,
        )
        batches: list[Any] = [
            [column[at : at + BATCH].tolist() for column in columns]
            for at in range(0, len(firsts), BATCH)
        ]

        def run() -> None:
            for batch in batches:
                _check(
                    self.engine.batch_transfer_sync_write(self.peer, *batch), "a batch of writes"
                )

        return run

    def close(self) -> None:
        del self.engine


def _check(status: int, call: str) -> None:
    if status != 0:
        raise RuntimeError(f"{call} returned {status}")
