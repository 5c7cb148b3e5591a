"""The server on a real model: its decoding beside transformers', or its perplexity."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

from demo import MODEL, fetch_model
from servers import Server

PROMPT = list(range(100, 228))
NEW_TOKENS = 64


def tokens_per_second(generate: Callable[[int], object]) -> float:
    """What the tokens after the first add, so that the prompt doesn't count."""
    times = []
    for tokens in (1, 1 + NEW_TOKENS):
        start = time.perf_counter()
        generate(tokens)
        times.append(time.perf_counter() - start)
    return NEW_TOKENS / (times[1] - times[0])


def with_kvlane(server: Server, tokens: int) -> object:
    body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return server.ask("/v1/completions", body)


def with_transformers(generate: Callable[..., object], tokens: int) -> object:
    return generate(
        torch.tensor([PROMPT]), max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False
    )


def time_decoding(folder: str, rounds: int) -> None:
    load = transformers.AutoModelForCausalLM.from_pretrained
    with (
        Server(model=folder) as wide,
        Server(model=folder, quantization="fp8", kv_cache_dtype="fp8") as narrow,
    ):
        theirs = {
            f"transformers, {dtype}": partial(with_transformers, load(folder, dtype=dtype).generate)
            for dtype in ("float32", "bfloat16")
        }
        ours = {
            "kvlane, BF16": partial(with_kvlane, wide),
            "kvlane, FP8": partial(with_kvlane, narrow),
        }
        # The first round only warms up.
        runs = [
            {name: tokens_per_second(run) for name, run in (theirs | ours).items()}
            for _ in range(rounds + 1)
        ][1:]
    print(f"{torch.get_num_threads()} threads; each ratio is to the faster of transformers' two")
    for name in runs[0]:
        speed = statistics.median(run[name] for run in runs)
        ratios = [run[name] / max(run[other] for other in theirs) for run in runs]
        spread = f"({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"{name:24}{speed:6.1f} tokens/s  {statistics.median(ratios):.2f} {spread}")


def perplexity(server: Server, windows: list[list[int]]) -> float:
    body = {"prompt": windows, "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = server.ask("/v1/completions", body)["choices"]
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"][1:]]
    return math.exp(-statistics.fmean(scores))


def tabulate_perplexity(folder: str, file: Path, count: int) -> None:
    text = " ".join(file.read_text("utf-8").split())
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(text[: 20 * 1024 * count])
    if len(tokens) < 1024 * count:
        raise SystemExit(f"{file} has only {len(tokens)} tokens; lower --windows")
    windows = [tokens[1024 * i : 1024 * (i + 1)] for i in range(count)]
    settings = [{"kv_cache_dtype": "auto"}, {"kv_cache_dtype": "fp8"}]
    settings += [
        {"quantization": f"fp8_{granularity}", "execution": execution}
        for granularity in ("tensor", "channel", "block")
        for execution in ("weight_only", "w8a8")
    ]
    settings.append({"quantization": "fp8_channel", "execution": "w8a8", "kv_cache_dtype": "fp8"})
    for options in settings:
        print(f"{', '.join(options.values()):32}", end="")
        for tp in (1, 3):
            with Server(None, model=folder, tp=tp, **options) as server:
                print(f"  TP {tp}: {perplexity(server, windows):.3f}", end="", flush=True)
        print()


def main() -> None:
    parser = argparse.ArgumentParser("./dev bench serve", description=__doc__)
    parser.add_argument("--model", help=f"a folder [{MODEL}, from the hub]")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", type=Path, metavar="TEXT", help="in place of timing")
    parser.add_argument("--windows", type=int, default=4, help="of 1,024 tokens of that text")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    folder = args.model or str(fetch_model() or sys.exit("give a model's folder with --model"))
    if args.perplexity:
        tabulate_perplexity(folder, args.perplexity, args.windows)
    else:
        time_decoding(folder, args.rounds)


if __name__ == "__main__":
    main()
