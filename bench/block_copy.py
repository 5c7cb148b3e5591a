"""A block copy beside the best flat copy, on idle cores and right after a call of PyTorch."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import kvlane

BLOCK_BYTES = 32 << 10
CORES = min(len(os.sched_getaffinity(0)), 8)


def seconds_of(copy: Callable[[], object], *, after_torch: bool) -> float:
    time.sleep(0.25)  # PyTorch's workers spin for up to 0.2 s.
    if after_torch:
        torch.ones(1 << 20).exp_()
    start = time.perf_counter()
    copy()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench blocks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="default: 15")
    parser.add_argument("--mib", type=int, default=256, help="default: 256")
    options = parser.parse_args()

    count = (options.mib << 20) // BLOCK_BYTES
    source, target = (
        torch.from_dlpack(kvlane.allocate((2 * count, BLOCK_BYTES), "uint8")) for _ in range(2)
    )
    source.random_()
    tables = [torch.randperm(2 * count)[:count].numpy() for _ in range(2)]
    blocks = partial(kvlane.insert_blocks_to_device, source, target, *tables)
    halves = source.view(2, -1), target.view(2, -1)
    flat = partial(kvlane.insert_blocks_to_device, *halves, [0], [0])
    blocks()
    if not torch.equal(source[tables[0]], target[tables[1]]):
        raise SystemExit("the blocks differ")

    cases: dict[str, tuple[Callable[[], object], bool]] = {
        "flat, with streaming stores": (flat, False),
        "flat, by PyTorch": (lambda: target[:count].copy_(source[:count]), False),
        "blocks": (blocks, False),
        "blocks, right after PyTorch": (blocks, True),
        "blocks, on one thread": (partial(blocks, threads=1), False),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(options.rounds):
        for name, (copy, after_torch) in cases.items():
            times[name].append(seconds_of(copy, after_torch=after_torch))

    best = min(list(times.values())[:2], key=statistics.median)
    print(f"{options.mib} MiB in blocks of {BLOCK_BYTES >> 10} KiB, on {CORES} cores")
    print(f"  {'':30}{'GB/s':>6}  of the best flat copy")
    for name, taken in times.items():
        rate = (options.mib << 20) / statistics.median(taken) / 1e9
        ratios = [theirs / ours for ours, theirs in zip(taken, best, strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {name:30}{rate:6.1f}  {spread}")


if __name__ == "__main__":
    main()
