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


def report(decode: Server, tokens: int, seconds: float) -> None:
    pulled = decode.metric("kvlane_server_prompt_tokens_total", "pulled")
    size = decode.metric("kvlane_bytes_total", "received")
    taken = decode.metric("kvlane_request_duration_seconds_sum", "pull")
    routes = set(re.findall(r'transport="([^"]*)"', " ".join(decode.metrics())))
    print(f"  moved      the FP8 KV of {pulled:.0f} prompt tokens, {size / 1024:.0f} KiB")
    print(f"  in         {taken * 1e3:.1f} ms with first contact, {size / taken / 1e6:.0f} MB/s")
    print(f"  over       {', '.join(routes)}")
    print(f"  generated  {tokens} tokens, {tokens / seconds:.0f} a second")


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

        body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
        body = prefill.prefill(ROUTE, {**body, "max_tokens": 200 if fetched else 32})
        start = time.perf_counter()
        for chunk in decode.stream(ROUTE, body):
            if "error" in chunk:
                raise RuntimeError(chunk["error"]["message"])
            text = chunk["choices"][0]["delta"]["content"]
            print("".join(c for c in text if c.isprintable() or c == "\n"), end="", flush=True)
        seconds = time.perf_counter() - start
        print("\n")
        report(decode, int(decode.metric("kvlane_server_generated_tokens_total")), seconds)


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
