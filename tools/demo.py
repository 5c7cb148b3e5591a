"""Answers a prompt with a prefill and a decode server, on FP8 weights and an FP8 cache."""

import argparse
import contextlib
import re
import sys
import tempfile
import time
from pathlib import Path

from seeded_model import write_model
from servers import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue? Answer in two or three sentences."
LONG_PROMPT_TOKENS = 2048
ROUTE = "/v1/chat/completions"


def fetch_model() -> Path | None:
    try:
        from huggingface_hub import snapshot_download

        print(f"Fetching {MODEL} (270 MB, once).", flush=True)
        folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
        # Offline, the client returns whatever part of it there is.
        (folder / "model.safetensors").stat()
    except Exception as error:  # The client has many of its own.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        print(f"Can't get {MODEL} from the hub: {reason}")
        print("So this is a small model with seeded weights, and its answer is noise.")
        return None
    return folder


def pulled(decode: Server) -> tuple[float, float]:
    """The bytes and the seconds of all its pulls so far."""
    size = decode.metric("kvlane_bytes_total", "received")
    return size, decode.metric("kvlane_request_duration_seconds_sum", "pull")


def hand_off(prefill: Server, decode: Server, tokens: int) -> tuple[float, float]:
    """Of a prompt of that many tokens. Returns the pull's bytes and seconds."""
    body = {"prompt": [100 + i % 100 for i in range(tokens)], "max_tokens": 1}
    size, seconds = pulled(decode)
    decode.ask("/v1/completions", prefill.prefill("/v1/completions", body))
    return pulled(decode)[0] - size, pulled(decode)[1] - seconds


def answer(prefill: Server, decode: Server, prompt: str, max_tokens: int) -> float:
    """Prints it as it comes, and returns its tokens a second."""
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
    body = prefill.prefill(ROUTE, {**body, "max_tokens": max_tokens})
    before = decode.metric("kvlane_server_generated_tokens_total")
    start = time.perf_counter()
    for chunk in decode.stream(ROUTE, body):
        if "error" in chunk:
            raise RuntimeError(chunk["error"]["message"])
        text = chunk["choices"][0]["delta"].get("content") or ""
        print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)
    seconds = time.perf_counter() - start
    return (decode.metric("kvlane_server_generated_tokens_total") - before) / seconds


def run(prompt: str) -> None:
    with contextlib.ExitStack() as stack:
        fetched = fetch_model()
        model = fetched or write_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        options = {"model": model, "quantization": "fp8", "kv_cache_dtype": "fp8"}
        prefill, decode = (
            stack.enter_context(
                Server({"KVLANE_API_KEY": ""}, role=role, on_hand_off_failure="fail", **options)
            )
            for role in ("prefill", "decode")
        )
        print(f"Prefill is at {prefill.url}, and decode at {decode.url}.\n\n> {prompt}\n")
        # So that first contact doesn't also pay for the first pages of decode's cache.
        decode.ask("/v1/completions", {"prompt": [100], "max_tokens": 1})
        _, contact_seconds = hand_off(prefill, decode, 2)
        speed = answer(prefill, decode, prompt, 200 if fetched else 32)
        print(f"\n\nDecode wrote that at {speed:.0f} tokens a second, from prefill's FP8 KV cache.")

        tokens = min(LONG_PROMPT_TOKENS, decode.ask("/v1/models")["data"][0]["max_model_len"] - 1)
        print(f"Timing the hand-off of a prompt of {tokens} tokens.\n", flush=True)
        size, seconds = hand_off(prefill, decode, tokens)
        routes = set(re.findall(r'transport="([^"]*)"', " ".join(decode.metrics())))
        print(f"  first contact  {contact_seconds * 1e3:.1f} ms, once for each pair of servers")
        print(
            f"  warm hand-off  {size / 2**20:.1f} MiB in {seconds * 1e3:.1f} ms,"
            f" {size / seconds / 1e9:.1f} GB/s"
        )
        print(f"  transport      {', '.join(routes)}")


def main() -> int:
    parser = argparse.ArgumentParser("./dev demo", description=__doc__)
    parser.add_argument("prompt", nargs="*")
    try:
        run(" ".join(parser.parse_args().prompt) or PROMPT)
    except KeyboardInterrupt:
        print()
        return 130
    except (OSError, RuntimeError) as error:
        detail = error.read().decode() if hasattr(error, "read") else ""
        print(f"demo: {error} {detail}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
