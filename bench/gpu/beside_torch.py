"""PyTorch's gather and index_copy_, and kvlane's Python module if it loads, against a flat copy."""

import importlib
import statistics
import time
from collections.abc import Callable

import torch

PLANES, BLOCK = 64, (16, 8, 128)
ROUNDS = 15


def seconds_of(work: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def make_pool(device: str, blocks: int) -> list[torch.Tensor]:
    shape, pinned = (2 * blocks, *BLOCK), device == "cpu"
    return [
        torch.empty(shape, dtype=torch.bfloat16, device=device, pin_memory=pinned)
        for _ in range(PLANES)
    ]


def compare(title: str, source: str, target: str, blocks: int, calls: int) -> None:
    src, dst = make_pool(source, blocks), make_pool(target, blocks)
    for plane in src:
        plane.copy_(torch.randn(plane.shape, device="cuda"))
    picked, placed = (torch.randperm(2 * blocks)[:blocks] for _ in range(2))
    picked_there, placed_there = picked.to(source), placed.to(target)
    flat_src, flat_dst = (
        torch.empty(PLANES * blocks, *BLOCK, dtype=torch.bfloat16, device=d, pin_memory=d == "cpu")
        for d in (source, target)
    )

    def with_torch() -> None:
        for old, new in zip(src, dst, strict=True):
            new.index_copy_(0, placed_there, old[picked_there].to(target))

    ways: dict[str, Callable[[], object]] = {"PyTorch": with_torch}
    try:
        insert = importlib.import_module("kvlane").insert_blocks_to_device
        lists = picked.tolist(), placed.tolist()
        ways["kvlane"] = lambda: insert(src, dst, *lists)
    except ImportError:
        pass
    ratios: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(ROUNDS + 1):
        for name, way in ways.items():
            flat = seconds_of(lambda: flat_dst.copy_(flat_src, non_blocking=True), calls)
            ratios[name].append(flat / seconds_of(way, calls))
    for name, way in ways.items():
        for plane in dst:
            plane.zero_()
        way()
        if not all(a[picked].cuda().equal(b[placed].cuda()) for a, b in zip(src, dst, strict=True)):
            raise SystemExit(f"{name} copied a wrong byte")
    cells = (f"{name} {statistics.median(values[1:]):.2f}" for name, values in ratios.items())
    print(f"{title:<52}{', '.join(cells)}", flush=True)


if __name__ == "__main__":
    print("\nfrom Python, over a flat copy's speed")
    compare("within the GPU, 1 GiB, 8 calls queued", "cuda", "cuda", 512, 8)
    compare("pinned to GPU, 256 MiB", "cpu", "cuda", 128, 1)
    compare("GPU to pinned, 256 MiB", "cuda", "cpu", 128, 1)
