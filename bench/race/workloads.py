"""What is moved: a cache's shape, and requests in blocks at random places."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tomllib

Array: TypeAlias = Any
MODELS = Path(__file__).parents[2] / "configs/models"
MIB = 1 << 20
# A pool has twice a workload's blocks, but no more than this to spare.
MOST_SPARE_BYTES = 512 * MIB


@dataclass(frozen=True)
class Workload:
    """BF16 blocks, head-major, so that a rank's share of one is a single run.

    The source is `[plane, block, rank, run]` and the target `[rank, plane, block, run]`.
    """

    name: str
    layers: int
    planes_per_layer: int
    heads: int
    head_size: int
    tokens: int  # Of each request.
    block_size: int = 16
    requests: int = 1
    ranks: int = 1  # Of decode.
    fp8_scale: float | None = None  # Decode holds FP8, if the contestant can convert.
    first_contact: bool = False

    @property
    def planes(self) -> int:
        return self.layers * self.planes_per_layer

    @property
    def run_bytes(self) -> int:
        return 2 * self.block_size * self.head_size * self.heads // self.ranks

    @property
    def block_bytes(self) -> int:
        return self.planes * self.ranks * self.run_bytes

    @property
    def blocks(self) -> int:
        return self.requests * self.tokens // self.block_size

    @property
    def bytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def pool_blocks(self) -> int:
        return self.blocks + min(self.blocks, MOST_SPARE_BYTES // self.block_bytes)

    @property
    def pool_bytes(self) -> int:
        return self.pool_blocks * self.block_bytes


@dataclass(frozen=True)
class Turn:
    """The blocks of one measurement. Every contestant of a round gets the same."""

    workload: Workload
    sources: Array
    targets: Array

    @staticmethod
    def draw(workload: Workload, seed: int) -> "Turn":
        random = np.random.default_rng(seed)
        sources, targets = (
            random.permutation(workload.pool_blocks)[: workload.blocks] for _ in range(2)
        )
        return Turn(workload, sources, targets)

    @property
    def bytes(self) -> int:
        return len(self.sources) * self.workload.block_bytes

    def first(self, blocks: int) -> "Turn":
        return Turn(self.workload, self.sources[:blocks], self.targets[:blocks])

    def requests(self) -> list["Turn"]:
        each = self.workload.blocks // self.workload.requests
        return [
            Turn(self.workload, self.sources[at : at + each], self.targets[at : at + each])
            for at in range(0, len(self.sources), each)
        ]

    def runs(self) -> tuple[Array, Array]:
        """Each run's number in the source and in the target, in the order that merges best."""
        work, order = self.workload, np.argsort(self.sources)
        rank = np.arange(work.ranks)[:, None, None]
        plane = np.arange(work.planes)[None, :, None]
        sources = (plane * work.pool_blocks + self.sources[order]) * work.ranks + rank
        targets = (rank * work.planes + plane) * work.pool_blocks + self.targets[order]
        return sources.ravel(), targets.ravel()


def _model(name: str, tokens: int) -> Workload:
    shape = tomllib.loads((MODELS / f"{name}.toml").read_text())
    sizes = (shape[key] for key in ("layers", "planes", "kv_heads", "head_size"))
    layers, planes, heads, head_size = sizes
    return Workload(f"{name}, {tokens:,} tokens", layers, planes, heads, head_size, tokens)


def workloads(mib: int) -> dict[str, list[Workload]]:
    """By group. `mib` is the size of those that have none of their own."""
    llama = _model("llama-3.1-8b", mib * 8)
    narrow = replace(llama, heads=1, tokens=mib * 64)
    models = ("llama-3.1-8b", "qwen3-32b", "deepseek-v3")
    return {
        "runs": [
            replace(narrow, name="256 B", block_size=1),
            replace(narrow, name="4 KiB"),
            replace(llama, name="32 KiB"),
            replace(llama, name="1 MiB", block_size=512),
        ],
        "models": [_model(name, tokens) for tokens in (128, 2048) for name in models],
        "others": [
            replace(llama, name="TP 1 to 4", ranks=4),
            replace(llama, name="BF16 to FP8", fp8_scale=0.0123),
            replace(llama, name="64 requests at once", requests=64, tokens=mib // 4),
            replace(llama, name="first contact", tokens=16, first_contact=True),
        ],
        "long": [_model(name, 32768) for name in models],
    }
