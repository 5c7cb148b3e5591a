"""Starts vLLM servers on the CPU, and vllm-router, for benchmarks and tests."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fixtures import free_port
from servers import PATIENCE_SECONDS, Server, die_with_parent

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_ADDRESS = "--host=127.0.0.1", "--port={port}"
_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the servers are stuck")
        time.sleep(0.1)


def load_nixl_first(folder: Path) -> dict[str, str]:
    """The environment for it, since it crashes if it is loaded after conda-forge's PyTorch."""
    spec = importlib.util.find_spec("nixl_cu13")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("nixl is not installed")
    [library] = Path(spec.origin).parent.glob("_bindings.*so")
    (folder / "sitecustomize.py").write_text(f"import ctypes\nctypes.CDLL({str(library)!r})\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.getenv("PYTHONPATH")])])}


class Program(Server):
    """A command that serves HTTP, with the processes that it starts. {port} stands for its port."""

    def __init__(self, *command: str | Path, env: dict[str, str] | None = None) -> None:
        port = free_port()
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

    def ended(self, kind: str, outcome: str) -> float:
        labels = f'kind="{kind}",model_name="smol",outcome="{outcome}"'
        return self.metric("vllm:kvlane_requests_total", labels)

    def prompt_tokens(self, source: str) -> float:
        return self.metric("vllm:prompt_tokens_by_source_total", f'source="{source}"')


def vllm(
    model: Path, flag: dict[str, Any], *arguments: str, env: dict[str, str] | None = None
) -> Program:
    """`flag` is that of the connector."""
    flags = ["--block-size=32", "--kv-cache-memory-bytes=256M", "--served-model-name=smol"]
    if "--pipeline-parallel-size=2" in arguments:
        # On the CPU a later stage gets its buffers in a warm-up that only a compiled model has.
        flags += ["--compilation-config", json.dumps({"mode": 1, "backend": "eager"})]
    else:
        flags += ["--enforce-eager"]
    flags += ["--kv-transfer-config", json.dumps(flag)]
    # The command `vllm serve` looks for a distribution of that name, which vllm-cpu isn't.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *_ADDRESS]
    return Program(*command, "--model", model, *flags, *arguments, env=env)


@contextlib.contextmanager
def fleet(prefill: Program, decode: Program) -> Iterator[tuple[Program, Program, Program]]:
    with prefill, decode:
        eventually(lambda: prefill.is_up() and decode.is_up())
        flags = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
        flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        router = Program("vllm-router", *_ADDRESS, *flags, "--log-level=error")
        with router:
            eventually(router.is_up)
            yield router, prefill, decode
