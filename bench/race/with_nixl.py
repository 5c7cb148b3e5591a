"""NIXL on UCX. Descriptors are prepared and merged, and requests made, before the clock starts."""

import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from .mover import Mover
from .pools import Pools
from .workloads import Array, Turn, Workload


class Nixl(Mover):
    spins = True

    def __init__(
        self,
        workload: Workload,
        pools: Pools,
        active: bool,
        *,
        write: bool = False,
        batch: int | None = None,
        in_flight: int | None = None,
        own_thread: bool = True,
    ) -> None:
        from nixl import nixl_agent, nixl_agent_config  # It reads the environment.

        super().__init__(workload, pools, active)
        self.write, self.batch, self.in_flight = write, batch, in_flight
        config = nixl_agent_config(enable_prog_thread=own_thread or not active)
        self.agent = nixl_agent(uuid.uuid4().hex, config)
        self.here, self.there = self.ends(write)
        pool = self.here if active else self.there
        self.agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
        self.lists = [self._prepare_list("", self.here)] if active else []

    def _prepare_list(self, owner: str, pool: Array) -> Any:
        size = self.workload.run_bytes
        runs = np.array([[pool.ctypes.data, size, 0, size, pool.nbytes // size]], np.uint64)
        return self.agent.prep_xfer_dlist(owner, runs, "DRAM")

    def address(self) -> Any:
        return self.agent.get_agent_metadata()

    def connect(self, address: bytes) -> None:
        self.lists.append(self._prepare_list(self.agent.add_remote_agent(address), self.there))

    def prepare(self, turn: Turn, invitation: None) -> Callable[[], None]:
        handles = []
        for request in turn.requests():
            here, there = (
                runs.astype(np.int32) for runs in request.runs()[:: 1 if self.write else -1]
            )
            step = self.batch or len(here)
            handles += [
                self.agent.make_prepped_xfer(
                    "WRITE" if self.write else "READ",
                    self.lists[0],
                    here[at : at + step],
                    self.lists[1],
                    there[at : at + step],
                )
                for at in range(0, len(here), step)
            ]

        def run() -> None:
            posted: deque[Any] = deque()
            for handle in handles:
                if len(posted) == self.in_flight:
                    self._wait(posted.popleft())
                self.agent.transfer(handle)
                posted.append(handle)
            for handle in posted:
                self._wait(handle)

        return run

    def _wait(self, handle: Any) -> None:
        while (state := self.agent.check_xfer_state(handle)) == "PROC":
            pass
        if state != "DONE":
            raise RuntimeError("a transfer failed")

    def close(self) -> None:
        for prepared in self.lists:
            prepared.release()
        self.lists.clear()
        del self.agent
