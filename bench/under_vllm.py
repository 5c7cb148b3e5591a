"""Times what a hand-off adds to the first token, on whole vLLM servers on the CPU."""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from demo import fetch_model
from links import hosts
from links.hosts import Figures
from programs import Pair, eventually
from vllm_servers import TEXT, Program, load_nixl_first, vllm

MODEL = "KVLANE_BENCH_MODEL"
FLAGS = "--dtype=bfloat16", "--max-model-len=2304", "--disable-uvicorn-access-log"
KVLANE = {"kv_connector": "KvlaneConnector", "kv_role": "kv_both"}
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
DURATION = "vllm:kvlane_request_duration_seconds_sum", 'kind="pull"'
CHUNKS, PORT = 8, 5600


@contextlib.contextmanager
def start(
    model: Path, flags: list[dict[str, Any]], *more: str, **env: str
) -> Iterator[Pair[Program]]:
    """Decode caches no prefix, so that it pulls all of each prompt."""
    own = ([*more], ["--no-enable-prefix-caching"])
    with contextlib.ExitStack() as stack:
        servers = []
        for number, (flag, arguments) in enumerate(zip(flags, own, strict=True)):
            ports = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(5700 + number)}
            servers.append(vllm(model, flag, *FLAGS, *arguments, env=env | ports))
            stack.push(servers[-1])
        eventually(lambda: all(server.is_up() for server in servers))
        yield Pair(*servers)


def request(tokens: int, seed: int) -> dict[str, Any]:
    prompt = random.Random(seed).choices(range(100, 40000), k=tokens)
    return {"model": "smol", "prompt": prompt, "max_tokens": 1, "temperature": 0}


@contextlib.contextmanager
def all_pulled(decode: Program, tokens: int) -> Iterator[None]:
    """But for the last token. A hand-off that fell back on computing must not be timed."""
    before = decode.prompt_tokens("external_kv_transfer")
    yield
    eventually(lambda: decode.prompt_tokens("external_kv_transfer") >= before + tokens - 1)


def time_added(pair: Pair[Program], body: dict[str, Any]) -> float:
    """Both legs' time, less that of prefill as one server. Prefill has the prompt cached."""
    start = time.perf_counter()
    pair.prefill.ask(TEXT, body)
    middle = time.perf_counter()
    second = pair.prefill.prefill(TEXT, body)
    pair.decode.ask(TEXT, second)
    return time.perf_counter() - middle - (middle - start)


def time_one_token(server: Program) -> float:
    """What no connector can save, since decode computes the prompt's last token."""
    start = time.perf_counter()
    server.ask(TEXT, request(1, 0))
    return time.perf_counter() - start


def spread(name: str, values: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {name: median, f"{name}_quartiles": [round(low, 2), round(high, 2)]}


def beside_nixl(model: Path, rounds: int) -> Figures:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pairs = {}
        for name, flag, env in (("kvlane", KVLANE, {}), ("nixl", NIXL, load_nixl_first(folder))):
            pairs[name] = stack.enter_context(start(model, [flag, flag], **env))
            pairs[name].signal(signal.SIGSTOP)  # NIXL's workers spin while they are idle.
        for tokens in (512, 2048):
            body, pulls, floors = request(tokens, tokens), [], []
            added: dict[str, list[float]] = {name: [] for name in pairs}
            for _ in range(2 + rounds):
                for name, pair in pairs.items():
                    pair.signal(signal.SIGCONT)
                    pair.prefill.ask(TEXT, body)
                    before = pair.decode.metric(*DURATION)
                    with all_pulled(pair.decode, tokens):
                        added[name].append(1e3 * time_added(pair, body))
                    if name == "kvlane":
                        pulls.append(1e3 * (pair.decode.metric(*DURATION) - before))
                        floors.append(1e3 * time_one_token(pair.decode))
                    time.sleep(0.3)  # For prefill to hear of the end.
                    pair.signal(signal.SIGSTOP)
            ours, theirs = (each[2:] for each in added.values())
            yield {
                "tokens": tokens,
                "one_token_ms": statistics.median(floors[2:]),
                "kvlane_added_ms": statistics.median(ours),
                "kvlane_pull_ms": statistics.median(pulls[2:]),
                "nixl_added_ms": statistics.median(theirs),
                **spread("ratio", [a / b for a, b in zip(ours, theirs, strict=True)]),
            }


def time_wait(
    pair: Pair[Program], body: dict[str, Any], transfer_id: str | None
) -> tuple[float, float]:
    """Prefill's seconds, and those from its end to decode's first token."""
    start = time.perf_counter()
    with all_pulled(pair.decode, len(body["prompt"])), ThreadPoolExecutor(1) as router:
        if transfer_id is None:
            second = router.submit(pair.decode.ask, TEXT, pair.prefill.prefill(TEXT, body))
        else:
            there = {"do_remote_decode": True, "transfer_id": transfer_id}
            here = {"do_remote_prefill": True, "transfer_id": transfer_id}
            here |= {"remote_host": "127.0.0.1", "remote_port": PORT, "tp_size": 1}
            second = router.submit(pair.decode.ask, TEXT, body | {"kv_transfer_params": here})
            pair.prefill.ask(TEXT, body | {"kv_transfer_params": there})
        middle = time.perf_counter()
        second.result()
        return middle - start, time.perf_counter() - middle


def streamed(model: Path, rounds: int) -> Figures:
    tokens = 2048
    extras: list[dict[str, Any]] = [{"listen": f"127.0.0.1:{PORT}"}, {}]
    flags = [KVLANE | {"kv_connector_extra_config": e | {"shared_memory": False}} for e in extras]
    with start(model, flags, f"--max-num-batched-tokens={tokens // CHUNKS}") as pair:
        seconds = min(time_wait(pair, request(tokens, -seed), None)[0] for seed in (1, 2))
        rate = int(8 * pair.decode.metric("vllm:kvlane_received_bytes_total") / 2 / seconds)
        hosts.shell(f"tc qdisc add dev lo root tbf rate {rate} burst 128kb latency 2s")
        whole, streams = [], []
        for n in range(rounds):
            whole.append(time_wait(pair, request(tokens, 100 + 2 * n), None))
            streams.append(time_wait(pair, request(tokens, 101 + 2 * n), f"t{n}"))
        hosts.shell("tc qdisc delete dev lo root")
    figures = {"link_mbit_per_s": rate / 1e6}
    for name, times in (("unstreamed", whole), ("streamed", streams)):
        figures[f"{name}_prefill_s"] = statistics.median(prefill for prefill, _ in times)
        figures[f"{name}_wait_s"] = statistics.median(wait for _, wait in times)
    yield figures | spread("ratio", [a[1] / b[1] for a, b in zip(streams, whole, strict=True)])


BENCHMARKS = {"nixl": beside_nixl, "streamed": streamed}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench vllm", description=__doc__)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, default="nixl", help="default: nixl")
    parser.add_argument("--rounds", type=int, default=9, help="default: 9")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if MODEL not in os.environ:
        os.environ[MODEL] = str(fetch_model() or sys.exit("the model can't be had from the hub"))
        sys.exit(subprocess.call([*hosts.apart(), sys.executable, *sys.argv]))
    hosts.shell("ip link set lo up")
    os.environ |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
    }
    hosts.print_figures(BENCHMARKS[options.name](Path(os.environ[MODEL]), options.rounds))


if __name__ == "__main__":
    main()
