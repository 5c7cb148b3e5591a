"""What the machine's memory does with as many bytes in one run, unchecked."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import kvlane

from .mover import Mover
from .pools import Pools
from .workloads import Turn, Workload

CORES = min(len(os.sched_getaffinity(0)), 8)


class FlatCopy(Mover):
    """With `streaming`, by kvlane's kernel: glibc streams its stores only in very long copies."""

    flat = True

    def __init__(
        self, workload: Workload, pools: Pools, active: bool, *, threads: int, streaming: bool
    ) -> None:
        super().__init__(workload, pools, active)
        self.threads, self.streaming = threads, streaming
        self.helpers = ThreadPoolExecutor(threads)

    def connect(self, address: None) -> None:
        """There is no peer."""

    def prepare(self, turn: Turn, invitation: None) -> Callable[[], None]:
        source, target = self.pools.source[: turn.bytes], self.pools.target[: turn.bytes]
        if self.streaming:
            return lambda: kvlane.insert_blocks_to_device(
                source[None], target[None], [0], [0], threads=self.threads
            )

        def copy(part: int) -> None:
            begin, end = (turn.bytes * edge // self.threads for edge in (part, part + 1))
            ctypes.memmove(target.ctypes.data + begin, source.ctypes.data + begin, end - begin)

        def run() -> None:
            others = self.helpers.map(copy, range(1, self.threads))
            copy(0)
            list(others)

        return run

    def close(self) -> None:
        self.helpers.shutdown()
