"""Starts others' servers on loopback, for benchmarks and tests."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from fixtures import free_port
from servers import PATIENCE_SECONDS, Server, die_with_parent

ADDRESS = "--host=127.0.0.1", "--port={port}"
_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


def eventually(condition: Callable[[], object], seconds: float = PATIENCE_SECONDS) -> None:
    """Polls often at first, to catch a brief state, and then seldom, to leave servers the CPU."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > seconds:
            raise TimeoutError(f"the condition is still false after {seconds} s")
        time.sleep(min(0.005 + waited / 50, 0.1))


def halt(process: "subprocess.Popen[str]", number: int = signal.SIGSTOP) -> None:
    """Freezes or kills it. On busy cores its threads run on for a while, so this waits for them."""
    process.send_signal(number)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


class Program(Server):
    """A command that serves HTTP, with the processes that it starts. {port} stands for its port."""

    def __init__(
        self, *command: str | Path, env: dict[str, str] | None = None, port: int = 0
    ) -> None:
        self.port = port = port or free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.process = subprocess.Popen(
            [str(word).replace("{port}", str(port)) for word in command],
            stdout=sys.__stderr__,
            text=True,
            env={**os.environ, **_ENVIRONMENT, **(env or {})},
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def is_up(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with status {self.process.returncode}")
        with contextlib.suppress(OSError), self.open("/health"):
            return True
        return False

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def __exit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()


_Program = TypeVar("_Program", bound=Program)


@dataclass
class Pair(Generic[_Program]):
    prefill: _Program
    decode: _Program

    def __iter__(self) -> Iterator[_Program]:
        return iter((self.prefill, self.decode))

    def signal(self, number: int) -> None:
        for server in self:
            server.signal(number)
