"""Starts SGLang servers on the CPU, and SGLang's router, for benchmarks and tests."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fixtures import free_port
from programs import ADDRESS, Program, eventually

ON_THE_CPU = [
    "--device=cpu",
    "--attention-backend=torch_native",
    "--max-total-tokens=4096",
    "--disable-overlap-schedule",
    "--grammar-backend=none",
    "--skip-server-warmup",
    "--sleep-on-idle",
    "--enable-metrics",
    "--log-level=warning",
]
DECODE_ON_THE_CPU = ["--disaggregation-decode-retraction-backup=cpu_tensor"]
ENVIRONMENT = {
    # It holds a stand-in for the one thing that SGLang takes from vLLM on this kind of CPU.
    "PYTHONPATH": os.pathsep.join(
        [str(Path(__file__).with_name("sglang_on_cpu")), *filter(None, [os.getenv("PYTHONPATH")])]
    ),
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",  # Or it wants a NUMA node for each rank.
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
_ADMIN_KEY = secrets.token_hex(16)  # SGLang pauses and updates only for an administrator.
ADMIN = {"Authorization": f"Bearer {_ADMIN_KEY}"}


class Sglang(Program):
    """`mode` is "prefill", "decode", or "null" for a server that does both."""

    def __init__(
        self,
        model: Path,
        mode: str,
        *flags: str,
        back_end: str = "kvlane",
        port: int = 0,
        bootstrap_port: int = 0,
        launcher: str = "sglang.launch_server",
        env: dict[str, str] | None = None,
    ) -> None:
        self.bootstrap_port = bootstrap_port or free_port()
        own = [f"--model-path={model}", f"--disaggregation-mode={mode}", *ADDRESS, *ON_THE_CPU]
        own += [f"--admin-api-key={_ADMIN_KEY}"]
        if mode != "null":
            own += [f"--disaggregation-transfer-backend={back_end}"]
            own += [f"--disaggregation-bootstrap-port={self.bootstrap_port}"]
        if mode == "decode":
            own += DECODE_ON_THE_CPU
        command = sys.executable, "-m", launcher, *own, *flags
        super().__init__(*command, env=ENVIRONMENT | (env or {}), port=port)

    def open(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        return super().open(path, body, ADMIN | (headers or {}))

    def ended(self, kind: str, outcome: str) -> float:
        """kvlane's requests, on all of its ranks."""
        series = self.metrics().items()
        words = "sglang:kvlane_requests_total{", f'kind="{kind}"', f'outcome="{outcome}"'
        return sum(value for key, value in series if all(word in key for word in words))


def generate(server: Program, prompt: str | list[int], tokens: int, **fields: Any) -> Any:
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    body = {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling}
    return server.ask("/generate", body | fields)


@contextlib.contextmanager
def router(prefill: Sglang, decode: Sglang, *flags: str) -> Iterator[Program]:
    eventually(lambda: prefill.is_up() and decode.is_up())
    own = ["--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
    own += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--log-level=error"]
    command = sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"
    program = Program(*command, *ADDRESS, *own, *flags)
    with program:
        eventually(lambda: program.is_up() and has_both(program))
        yield program


def has_both(router: Program) -> bool:
    return sum(worker["is_healthy"] for worker in router.ask("/workers")["workers"]) == 2
