"""The two pools that all contestants share, and the check of every byte."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import kvlane

from .workloads import MIB, Array, Turn, Workload

POISON = 0xFF  # No source byte pair, and no FP8 code that one becomes.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


@dataclass(frozen=True)
class Pools:
    """Shared memory, so that forked processes all work on the very same pages."""

    source: Array
    target: Array

    @staticmethod
    def allocate(size: int) -> "Pools":
        source, target = (np.asarray(kvlane.allocate((size,), "uint8")) for _ in range(2))
        random = np.random.default_rng(0)
        noise = random.integers(0, 1 << 64, MIB // 8, np.uint64)
        for at in range(0, size // 8, len(noise)):
            words = source.view(np.uint64)[at : at + len(noise)]
            np.add(noise[: len(words)], random.integers(1 << 64, dtype=np.uint64), out=words)
            # As BF16 these lie between 1/128 and 2, so FP8 tells them apart too.
            words &= np.uint64(0x83FF83FF83FF83FF)
            words |= np.uint64(0x3C003C003C003C00)
        target.fill(POISON)
        return Pools(source, target)

    def touch(self, workload: Workload) -> None:
        """Maps the pages into this process, so that no turn pays for that."""
        for pool in (self.source, self.target):
            pool[: workload.pool_bytes : 4096].max()

    def check_and_poison(self, turn: Turn, *, converted: bool) -> bool:
        """Whether the turn's runs have arrived, and nothing else has."""
        work = turn.workload
        source = self.source[: work.pool_bytes].reshape(-1, work.run_bytes)
        run_bytes = work.run_bytes // (2 if converted else 1)
        target = self.target[: work.pool_bytes].reshape(-1, run_bytes)
        origin = np.full(len(target), -1)
        sources, targets = turn.runs()
        origin[targets] = sources
        codes = _fp8_codes(work.fp8_scale) if converted and work.fp8_scale else None

        step = max(1, MIB // 2 // run_bytes)
        poison = np.full((step, run_bytes), POISON, np.uint8)

        def check(at: int) -> bool:
            found, origins = target[at : at + step], origin[at : at + step]
            written = np.flatnonzero(origins >= 0)
            values = source.take(origins[written], axis=0)
            expected = values if codes is None else codes.take(values.view(np.uint16))
            right = _equal(found.take(written, axis=0), expected)
            found[written] = POISON
            if right and _equal(found, poison):
                return True
            found.fill(POISON)
            return False

        # The threads end here, so that no later fork happens beside them.
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            return all(list(threads.map(check, range(0, len(target), step))))

    def check_flat_and_poison(self, turn: Turn) -> bool:
        """The same for as many bytes in one run."""
        right = _equal(self.target[: turn.bytes], self.source)
        self.target[: turn.bytes].fill(POISON)
        return right


def _equal(found: Array, expected: Array) -> bool:
    """To the start of `expected`."""
    return bool(_memcmp(found.ctypes.data, expected.ctypes.data, found.nbytes) == 0)


def _fp8_codes(scale: float) -> Array:
    values = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    with np.errstate(all="ignore"):
        scaled = values.astype(np.float32) / np.float32(scale)
        return scaled.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
