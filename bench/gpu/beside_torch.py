"""Block copies from Python, by kvlane and by PyTorch's gather and index_copy_, over a flat copy."""

import time
from collections.abc import Callable
from functools import partial

import torch

import cases
import kvlane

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


def compare(source: str, target: str, blocks: int, calls: int) -> None:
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

    lists = picked.tolist(), placed.tolist()
    caches = [kvlane.Cache([(plane,) for plane in pool]) for pool in (src, dst)]
    ways: dict[str, Callable[[], object]] = {
        "kvlane": lambda: kvlane.insert_blocks_to_device(src, dst, *lists),
        "kvlane_caches": lambda: kvlane.insert_blocks_to_device(caches[0], caches[1], *lists),
        "pytorch": with_torch,
    }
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
    cases.report({f"{name}_ratio": values[1:] for name, values in ratios.items()})


if __name__ == "__main__":
    cases.main(
        {
            "from Python, 1 GiB: within the GPU, 8 calls queued": partial(
                compare, "cuda", "cuda", 512, 8
            ),
            "from Python, 256 MiB: pinned to GPU": partial(compare, "cpu", "cuda", 128, 1),
            "from Python, 256 MiB: GPU to pinned": partial(compare, "cuda", "cpu", 128, 1),
        }
    )
