"""A contestant's two processes. Each has its own environment, and may crash or hang alone."""

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from .field import Contestant
from .mover import Mover
from .pools import Pools
from .workloads import Turn, Workload

TIMEOUT_SECONDS = 120


class FailedError(Exception):
    """The contestant didn't finish."""


@dataclass(frozen=True)
class Sample:
    bytes: int
    seconds: float
    cpu_seconds: float  # Of both processes.


def _cpu_seconds(*pids: int) -> float:
    # The id of a process's clock, as clock_getcpuclockid makes it.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


class _End:
    """Lives in the forked process."""

    def __init__(self, contestant: Contestant, pools: Pools, active: bool) -> None:
        self.contestant, self.pools, self.active = contestant, pools, active
        self.mover: Mover | None = None

    def open(self, workload: Workload) -> Any:
        if self.mover:
            self.mover.close()
        self.pools.touch(workload)
        self.mover = self.contestant.mover(
            workload, self.pools, self.active, **self.contestant.options
        )
        return None if self.active else self.mover.address()

    def connect(self, address: Any) -> float:
        assert self.mover
        start = time.perf_counter()
        self.mover.connect(address)
        return time.perf_counter() - start

    def invite(self, turn: Turn) -> Any:
        assert self.mover
        return self.mover.invite(turn)

    def run(self, turn: Turn, invitation: Any, peer: int) -> Sample:
        assert self.mover
        transfer = self.mover.prepare(turn, invitation)
        cpu, start = _cpu_seconds(os.getpid(), peer), time.perf_counter()
        transfer()
        seconds = time.perf_counter() - start
        return Sample(turn.bytes, seconds, _cpu_seconds(os.getpid(), peer) - cpu)

    def serve(self, calls: Connection, log: int) -> None:
        os.environ.update(self.contestant.environment)
        os.dup2(log, 1)
        os.dup2(log, 2)
        while True:
            method, arguments = calls.recv()
            try:
                calls.send(getattr(self, method)(*arguments))
            except Exception as error:
                calls.send(FailedError(f"{type(error).__name__}: {error}"))


class _Process:
    def __init__(self, end: _End) -> None:
        context = multiprocessing.get_context("fork")
        self.calls, theirs = context.Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = context.Process(target=end.serve, args=(theirs, self.log.fileno()))
        self.process.start()
        theirs.close()
        self.pid = self.process.pid or 0

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self.calls.send((method, arguments))
            late = FailedError(f"no answer in {TIMEOUT_SECONDS} s")
            answer = self.calls.recv() if self.calls.poll(TIMEOUT_SECONDS) else late
        except (EOFError, ConnectionError):
            answer = FailedError("its process died")
        if isinstance(answer, FailedError):
            self.log.seek(0)
            last = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise FailedError(f"{answer} (its last line: {last[:300]})" if last else answer)
        return answer

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.calls.close()
        self.log.close()


class Pair:
    def __init__(self, contestant: Contestant, pools: Pools) -> None:
        self.contestant = contestant
        self.passive, self.active = (_Process(_End(contestant, pools, a)) for a in (False, True))

    def open(self, workload: Workload) -> float:
        """Makes new agents, and returns the seconds that it took to introduce them."""
        with self.awake():
            address = self.passive.call("open", workload)
            self.active.call("open", workload)
            return float(self.active.call("connect", address))

    def run(self, turn: Turn) -> Sample:
        with self.awake():
            invitation = self.passive.call("invite", turn)
            sample: Sample = self.active.call("run", turn, invitation, self.passive.pid)
            return sample

    @contextmanager
    def awake(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def _signal(self, number: int) -> None:
        if self.contestant.mover.spins:
            for process in (self.passive, self.active):
                os.kill(process.pid, number)

    def end(self) -> None:
        self.passive.end()
        self.active.end()
