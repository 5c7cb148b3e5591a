"""Times load_shard beside the latest release's, on warm checkpoints, in interleaved rounds."""

import argparse
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers

import kvlane
from race.with_release import load_release
from weights_load import QUANTIZATIONS, spread, warm_free_memory, write_checkpoint


def write_many_tensors(folder: Path) -> None:
    """As many as Qwen3-30B-A3B has, and so small that handling their names is much of a load."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=48, hidden_size=128, moe_intermediate_size=64, vocab_size=1024
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


def measure(package: ModuleType, folder: Path, options: dict[str, Any]) -> float:
    warm_free_memory(sum(file.stat().st_size for file in folder.iterdir()))
    start = time.perf_counter()
    shard = package.load_shard(folder, **options)
    seconds = time.perf_counter() - start
    del shard
    return seconds


def compare(label: str, rounds: int, folder: Path, **options: Any) -> None:
    today: list[float] = []
    released: list[float] = []
    ways = [(kvlane, today), (load_release(), released)]
    for _ in range(rounds):
        for package, seconds in ways:
            seconds.append(measure(package, folder, options))
        ways.reverse()
    speed = spread([theirs / ours for ours, theirs in zip(today, released, strict=True)])
    print(f"{label:<26}{spread(today)} s; {speed} times the release's speed", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=5, help="of 0.5 GB each")
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kvlane-bench-") as name:
        wide, fp8, many = (Path(name, part) for part in ("wide", "fp8", "many"))
        wide.mkdir()
        write_many_tensors(many)
        write_checkpoint(wide, options.layers)
        kvlane.quantize_model(wide, fp8, quantization="fp8_channel")
        compare("BF16 as it is", options.rounds, wide)
        for quantization in QUANTIZATIONS:
            compare(f"BF16 to {quantization}", options.rounds, wide, quantization=quantization)
        compare("FP8 as it is", options.rounds, fp8)
        compare("FP8, rank 1 of 2", options.rounds, fp8, tp_rank=1, tp_size=2)
        compare("many small tensors", options.rounds, many, quantization="fp8_channel")


if __name__ == "__main__":
    main()
