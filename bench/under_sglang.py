"""Times a prompt's transfer and first token beside Mooncake, on whole SGLang servers over TCP."""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from demo import fetch_model
from links.hosts import Figures
from programs import Pair, eventually
from sglang_servers import ENVIRONMENT, Sglang, generate

TOKENS = 2048
BACK_ENDS = "kvlane", "mooncake_tcp"
LATENCY = "sglang:kv_transfer_latency_ms"
CASES = {16: (False, True), 1: (True,)}  # Whether pages of that size are scattered.
# With its defaults, Mooncake fails a transfer of scattered pages because its queue is full.
MOONCAKE = {
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "120000",
    "MC_TRANSFER_TIMEOUT": "120",
}
_rooms = itertools.count(1)


def flush(server: Sglang) -> None:
    server.open("/flush_cache?timeout=30", {}).close()


def hand_off(pair: Pair[Sglang], prompt: list[int]) -> tuple[float, float]:
    """Posts both legs as a router does. Returns the ms of the transfer, and to the first token."""
    flush(pair.decode)
    before = pair.prefill.metrics()
    fields = {"bootstrap_host": "127.0.0.1", "bootstrap_port": pair.prefill.bootstrap_port}
    fields["bootstrap_room"] = next(_rooms)
    with ThreadPoolExecutor(1) as thread:
        start = time.perf_counter()
        first_leg = thread.submit(generate, pair.prefill, prompt, 1, **fields)
        answer = generate(pair.decode, prompt, 1, **fields)
        first_token = time.perf_counter() - start
    if answer["output_ids"] != first_leg.result()["output_ids"]:
        raise RuntimeError("the hand-off has failed")
    [name] = (name for name in pair.prefill.metrics() if name.startswith(f"{LATENCY}_sum"))
    return pair.prefill.metrics()[name] - before.get(name, 0), 1e3 * first_token


def compare(name: str, ours: list[float], theirs: list[float]) -> dict[str, object]:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    low, median, high = (
        round(each, 3) for each in statistics.quantiles(ratios, method="inclusive")
    )
    return {
        f"kvlane_{name}_ms": round(statistics.median(ours), 1),
        f"mooncake_{name}_ms": round(statistics.median(theirs), 1),
        f"{name}_ratio": median,
        f"{name}_ratio_quartiles": [low, high],
    }


def race(pairs: list[Pair[Sglang]], rounds: int) -> dict[str, object]:
    """A first round warms up, and leaves the prompt in prefill's cache."""
    prompt = random.Random(0).choices(range(100, 40000), k=TOKENS)
    times: list[list[tuple[float, float]]] = [[] for _ in pairs]
    for turn in range(1 + rounds):
        for pair, own in zip(pairs, times, strict=True):
            pair.signal(signal.SIGCONT)
            if turn == 0:
                flush(pair.prefill)
            own.append(hand_off(pair, prompt))
            pair.signal(signal.SIGSTOP)
    transfers, first_tokens = ([[each[i] for each in own[1:]] for own in times] for i in (0, 1))
    return compare("transfer", *transfers) | compare("first_token", *first_tokens)


def measure(model: Path, page_size: int, rounds: int) -> Figures:
    with contextlib.ExitStack() as stack:
        switch = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "scatter"
        env = MOONCAKE | {
            "PYTHONPATH": os.pathsep.join([ENVIRONMENT["PYTHONPATH"], str(Path(__file__).parent)]),
            "KVLANE_BENCH_SCATTER": str(switch),
            "SGLANG_KVLANE_OPTIONS": '{"shared_memory": false}',
            "SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0",  # So that all of it is timed.
        }
        flags = "--dtype=bfloat16", f"--page-size={page_size}", "--chunked-prefill-size=4096"

        def start(mode: str, back_end: str) -> Sglang:
            server = Sglang(
                model, mode, *flags, back_end=back_end, launcher="scattered_sglang", env=env
            )
            stack.push(server)
            return server

        pairs = [Pair(start("prefill", each), start("decode", each)) for each in BACK_ENDS]
        eventually(lambda: all(server.is_up() for pair in pairs for server in pair))
        for is_scattered in CASES[page_size]:
            if is_scattered:
                switch.touch()
            yield {"page_size": page_size, "scattered": is_scattered, **race(pairs, rounds)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench sglang", description=__doc__)
    parser.add_argument("--page-size", type=int, choices=CASES, help="default: both")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    model = fetch_model() or sys.exit("the model can't be had from the hub")
    for page_size in [options.page_size] if options.page_size else CASES:
        for figures in measure(model, page_size, options.rounds):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
