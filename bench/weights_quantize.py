"""Times `kvlane weights quantize` beside llm-compressor without calibration, and beside cp.

The checkpoint is synthetic and warm, and the rounds are interleaved. kvlane flushes its output to
the disk, so cp is timed both without and with that. llm-compressor doesn't flush, and its time
leaves out its imports.
"""

import argparse
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from servers import COMMAND
from weights_load import MIB, spread, warm_free_memory, write_checkpoint

# llm-compressor has no scheme per tensor that needs no calibration.
SCHEMES = {"fp8_channel": "FP8_DYNAMIC", "fp8_block": "FP8_BLOCK", "mxfp8": "MXFP8"}
QUANTIZATIONS = ["fp8_tensor", *SCHEMES]


def start_llm_compressor(threads: int) -> None:
    import llmcompressor
    import torch

    llmcompressor.logger.remove()
    torch.set_num_threads(threads)


def with_llm_compressor(folder: Path, out: Path, quantization: str) -> None:
    """Its quickest way, which works on the files and builds no model."""
    import llmcompressor

    ignore = ["lm_head", "model.embed_tokens"]
    llmcompressor.model_free_ptq(folder, out, SCHEMES[quantization], ignore=ignore, device="cpu")


def with_kvlane(folder: Path, out: Path, quantization: str, threads: int, peaks: list[int]) -> None:
    flags = [f"--quantization={quantization}", f"--out={out}", f"--threads={threads}", "--quiet"]
    with subprocess.Popen([COMMAND, "weights", "quantize", folder, *flags]) as process:
        # A child's rusage would count this process's memory from before the exec.
        status = Path(f"/proc/{process.pid}/status")
        while process.poll() is None:
            lines = (line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
            peaks.extend(1024 * int(line.split()[1]) for line in lines)
            time.sleep(0.01)
    if process.returncode != 0:
        raise SystemExit("kvlane failed")


def with_cp(folder: Path, out: Path, flush: bool) -> None:
    subprocess.check_call(["cp", "-r", folder, out])
    if flush:
        subprocess.check_call(["sync", *out.iterdir()])


def measure(write: Callable[[], object], out: Path, warm_bytes: int) -> float:
    warm_free_memory(warm_bytes)
    start = time.perf_counter()
    write()
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    os.sync()
    return seconds


def report(quantization: str, seconds: dict[str, list[float]], peak: int) -> None:
    def ratio(first: str, second: str) -> str:
        return spread([a / b for a, b in zip(seconds[first], seconds[second], strict=True)])

    print(f"{quantization}\n  kvlane          {spread(seconds['kvlane'])} s, {peak // MIB} MiB")
    for way in ("cp", "cp and sync"):
        print(f"  {way:<16}{spread(seconds[way])} s; kvlane takes {ratio('kvlane', way)} times")
    if theirs := seconds.get("llm-compressor"):
        speed = ratio("llm-compressor", "kvlane")
        print(f"  llm-compressor  {spread(theirs)} s; kvlane's speed is {speed} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=5, help="of 0.5 GB each")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--quantization", choices=QUANTIZATIONS, action="append")
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"  # For llm-compressor's process.
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="kvlane-bench-") as name,
        ProcessPoolExecutor(1, context) as other,
    ):
        started = other.submit(start_llm_compressor, options.threads)
        folder, out = Path(name) / "wide", Path(name) / "out"
        folder.mkdir()
        write_checkpoint(folder, options.layers)
        started.result()
        size = sum(file.stat().st_size for file in folder.iterdir())
        print(f"{size / 1e9:.2f} GB of BF16, {options.threads} threads; median (least to most)")

        def theirs(quantization: str) -> None:
            other.submit(with_llm_compressor, folder, out, quantization).result()

        for quantization in options.quantization or QUANTIZATIONS:
            peaks: list[int] = []
            ways: list[tuple[str, Callable[[], object]]] = [
                ("kvlane", partial(with_kvlane, folder, out, quantization, options.threads, peaks)),
                ("cp", partial(with_cp, folder, out, False)),
                ("cp and sync", partial(with_cp, folder, out, True)),
            ]
            if quantization in SCHEMES:
                ways.append(("llm-compressor", partial(theirs, quantization)))
            seconds: dict[str, list[float]] = defaultdict(list)
            for turn in range(options.rounds):
                first = turn % len(ways)
                for label, write in ways[first:] + ways[:first]:
                    seconds[label].append(measure(write, out, size * 3 // 2))
            report(quantization, seconds, max(peaks))


if __name__ == "__main__":
    main()
