"""Times load_shard with online quantization, beside safetensors with PyTorch and a plain read.

The checkpoint is synthetic and warm. Each measurement has a fresh process, and the rounds are
interleaved. A last pass checks that kvlane and PyTorch made the same bytes.
KVLANE_BENCH_DEVICE=cuda loads onto a GPU.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy
import safetensors.torch
import torch

import kvlane

# Llama-3.1-8B's layers, and a vocabulary that is as large a share of the whole as there.
HIDDEN, WIDTH, KEYS, VOCABULARY_PER_LAYER = 4096, 14336, 1024, 4096
MATRICES = {
    "self_attn.qkv_proj": {
        "q_proj": (HIDDEN, HIDDEN),
        "k_proj": (KEYS, HIDDEN),
        "v_proj": (KEYS, HIDDEN),
    },
    "self_attn.o_proj": {"o_proj": (HIDDEN, HIDDEN)},
    "mlp.gate_up_proj": {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN)},
    "mlp.down_proj": {"down_proj": (HIDDEN, WIDTH)},
}
QUANTIZATIONS = ["fp8_tensor", "fp8_channel", "fp8_block"]
MIB = 1 << 20
# The measuring processes read it too.
DEVICE = os.environ.get("KVLANE_BENCH_DEVICE", "cpu")

Load = Callable[[Path, str, int], object]


def modules(layer: int) -> Iterator[tuple[str, dict[str, tuple[int, int]]]]:
    for name, parts in MATRICES.items():
        parent = f"model.layers.{layer}.{name.split('.')[0]}"
        yield f"model.layers.{layer}.{name}", {f"{parent}.{p}.weight": s for p, s in parts.items()}


def write_config(folder: Path, layers: int) -> None:
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": VOCABULARY_PER_LAYER * layers,
    }
    (folder / "config.json").write_text(json.dumps(config))


def tensor_shapes(layers: int) -> dict[str, dict[str, tuple[int, ...]]]:
    """By file, and then by name."""
    table = (VOCABULARY_PER_LAYER * layers, HIDDEN)
    files: dict[str, dict[str, tuple[int, ...]]] = {
        "rest": {
            "model.embed_tokens.weight": table,
            "lm_head.weight": table,
            "model.norm.weight": (HIDDEN,),
        }
    }
    for layer in range(layers):
        shapes = files[f"layer-{layer}"] = {}
        for _, parts in modules(layer):
            shapes.update(parts)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (HIDDEN,)
    return files


def write_checkpoint(folder: Path, layers: int) -> None:
    write_config(folder, layers)
    files = tensor_shapes(layers)
    torch.manual_seed(0)
    for file, shapes in files.items():
        tensors = {name: (torch.randn(shape) * 0.02).bfloat16() for name, shape in shapes.items()}
        safetensors.torch.save_file(tensors, folder / f"{file}.safetensors")
    places = {name: f"{file}.safetensors" for file, shapes in files.items() for name in shapes}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    os.sync()


def quantize(weight: torch.Tensor, quantization: str) -> tuple[torch.Tensor, torch.Tensor]:
    """In place where it can be, which spares PyTorch its largest temporaries."""
    rows, columns = weight.shape
    blocks = quantization == "fp8_block"
    shape = (rows // 128, 128, columns // 128, 128) if blocks else (rows, columns)
    axes = {"fp8_tensor": (0, 1), "fp8_channel": (1,), "fp8_block": (1, 3)}[quantization]
    grid = weight.view(shape)
    scale = (
        torch.maximum(grid.amax(axes, keepdim=True), -grid.amin(axes, keepdim=True)).float() / 448
    )
    values = grid.float()
    values = values.div_(scale) if quantization == "fp8_channel" else values.mul_(1 / scale)
    return values.clamp_(-448, 448).to(torch.float8_e4m3fn).view(rows, columns), scale


def with_pytorch(
    folder: Path, quantization: str, threads: int, device: str = DEVICE
) -> dict[str, torch.Tensor]:
    torch.set_num_threads(threads)
    shard = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors = safetensors.torch.load_file(file, device=device)
        for name, parts in modules(int(file.stem[6:])) if file.stem != "rest" else ():
            pieces = [tensors.pop(part) for part in parts]
            fused = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
            shard[f"{name}.weight"], shard[f"{name}.weight_scale"] = quantize(fused, quantization)
        shard |= {name: tensor.clone() for name, tensor in tensors.items()}
    return shard


def with_kvlane(folder: Path, quantization: str, threads: int) -> kvlane.Shard:
    return kvlane.load_shard(folder, quantization=quantization, threads=threads, device=DEVICE)


def only_read(folder: Path, _: str, threads: int) -> object:
    """As fast as it goes: on as many threads, into the huge pages that NumPy asks for."""
    buffers = []
    with ThreadPoolExecutor(threads) as pool:
        for path in folder.glob("*.safetensors"):
            buffers.append(numpy.empty(size := path.stat().st_size, numpy.uint8))
            step = -(-size // threads)
            with path.open("rb") as file:
                reads = [
                    pool.submit(os.preadv, file.fileno(), [buffers[-1][at : at + step].data], at)
                    for at in range(0, size, step)
                ]
                if sum(read.result() for read in reads) != size:
                    raise OSError(f"{path} was read only in part")
    return buffers


def memory(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(load: Load, folder: Path, quantization: str, threads: int) -> tuple[float, int]:
    """Seconds, and the memory added at the peak."""
    quantize(torch.ones(128, 128, dtype=torch.bfloat16, device=DEVICE), quantization)  # Starts it.
    before, start = memory("VmRSS"), time.perf_counter()
    kept = load(folder, quantization, threads)
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    result = time.perf_counter() - start, memory("VmHWM") - before
    del kept
    return result


def warm_free_memory(size: int) -> None:
    """A virtual machine returns idle free pages to its host, and getting them back would be most
    of what is measured."""
    numpy.ones(size, numpy.uint8)


def verify(folder: Path, quantization: str, threads: int) -> None:
    ours = with_kvlane(folder, quantization, threads).tensors
    for name, theirs in with_pytorch(folder, quantization, threads, "cpu").items():
        if numpy.asarray(ours[name]).tobytes() != theirs.view(torch.uint8).numpy().tobytes():
            raise SystemExit(f"{quantization}: {name} differs from PyTorch's")


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def print_figures(quantization: str, runs: dict[Load, list[tuple[float, int]]]) -> None:
    figures = {
        f"{quantization}_{load.__name__}_seconds": [round(run[0], 3) for run in results]
        for load, results in runs.items()
    }
    print(json.dumps(figures))


def report(folder: Path, quantization: str, runs: dict[Load, list[tuple[float, int]]]) -> None:
    seconds = {load: [run[0] for run in results] for load, results in runs.items()}
    layer = sum(2 * r * c for parts in MATRICES.values() for r, c in parts.values())
    shard = kvlane.inspect_model(folder, quantization=quantization).weight_bytes
    peak = max(run[1] for run in runs[with_kvlane])
    print(f"{quantization}\n  kvlane, seconds          {spread(seconds[with_kvlane])}")
    for label, other in (("safetensors and PyTorch", with_pytorch), ("reading alone", only_read)):
        ratios = [a / b for a, b in zip(seconds[other], seconds[with_kvlane], strict=True)]
        print(f"  {label:<24} {spread(seconds[other])}; kvlane's speed is {spread(ratios)} times")
    if DEVICE != "cpu":
        print(f"  peak host memory         {peak // MIB} MiB")
        return
    print(
        f"  peak memory              the shard's {shard // MIB} MiB and {(peak - shard) // MIB} MiB"
        f" more; the budget is {layer // MIB + 128} MiB more"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=5, help="of 0.5 GB each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--cold-memory", action="store_true", help="don't touch free memory first")
    parser.add_argument("--json", action="store_true", help="print each round's seconds too")
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="kvlane-bench-") as name:
        folder = Path(name)
        write_checkpoint(folder, options.layers)
        size = sum(file.stat().st_size for file in folder.iterdir())
        print(f"{size / 1e9:.2f} GB of BF16, {options.threads} threads; median (least to most)")
        for quantization in QUANTIZATIONS:
            loads: list[Load] = [with_kvlane, only_read, with_pytorch]
            runs: dict[Load, list[tuple[float, int]]] = {load: [] for load in loads}
            for turn in range(options.rounds):
                for load in loads[turn % 3 :] + loads[: turn % 3]:
                    with ProcessPoolExecutor(1, context) as process:
                        process.submit(int).result()  # It has started, and imported all.
                        warm_free_memory(0 if options.cold_memory else size * 3 // 2)
                        run = process.submit(measure, load, folder, quantization, options.threads)
                        runs[load].append(run.result())
            verify(folder, quantization, options.threads)
            report(folder, quantization, runs)
            if options.json:
                print_figures(quantization, runs)


if __name__ == "__main__":
    main()
