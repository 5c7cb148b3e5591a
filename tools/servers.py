"""Starts `kvlane serve` processes and talks to them, for the demo, benchmarks and tests."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

COMMAND = Path(__file__).parents[1] / "build/kvlane"
PATIENCE_SECONDS = 300

# The servers are on loopback, whatever proxy the environment names.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    pr_set_pdeathsig = 1
    _prctl(pr_set_pdeathsig, signal.SIGKILL)


class Server(contextlib.AbstractContextManager["Server"]):
    """Keywords are its flags. It takes a free port, and can't outlive this process."""

    command = COMMAND

    def __init__(self, env: dict[str, str] | None = None, **options: object) -> None:
        flags = [f"--{k.replace('_', '-')}={v}" for k, v in {"port": 0, **options}.items()]
        self.process = subprocess.Popen(
            [self.command, "serve", *flags],
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
            preexec_fn=die_with_parent,
        )
        assert self.process.stdout is not None
        with self.process.stdout as output:
            ready = output.readline()
        if not ready:
            raise RuntimeError(f"the server exited with status {self.process.wait()}")
        self.url = ready.split()[-1]

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def open(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        request = urllib.request.Request(self.url + path, data, headers)
        return _opener.open(request, timeout=PATIENCE_SECONDS)

    def ask(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        with self.open(path, body, headers) as response:
            return json.load(response)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self.open(path, {**body, "stream": True}) as response:
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])
        raise ConnectionError("the stream was cut")

    def prefill(
        self, path: str, body: dict[str, Any], headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """A router's first leg. Returns the body for the second."""
        leg = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        answer = self.ask(path, body | leg, headers)
        return {**body, "kv_transfer_params": answer["kv_transfer_params"]}

    def metrics(self) -> dict[str, float]:
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        series = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in series}

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series of that name whose labels have that text."""
        found = self.metrics().items()
        return sum(value for key, value in found if key.split("{")[0] == name and label in key)
