"""A hand-off between two processes on one GPU, by kvlane and by NIXL over UCX's cuda_ipc.

Both move the same scattered pages of the same two pools. NIXL's request is made before the clock
starts, while all of kvlane's work is timed. KVLANE_BENCH_DEVICE=cpu tries the script without a GPU.
"""

import contextlib
import multiprocessing
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

import cases
import kvlane

DEVICE = os.environ.get("KVLANE_BENCH_DEVICE", "cuda")
REQUEST_BYTES = 256 << 20
ROUNDS = 7
WAYS: dict[str, dict[str, Any]] = {"mapped": {"allow_direct": True}, "ring": {}}


class Side:
    """A pool of pages, twice as many as a request has, with kvlane's agents and NIXL's."""

    def __init__(self, page_bytes: int, seed: int) -> None:
        from nixl import nixl_agent, nixl_agent_config

        self.count = REQUEST_BYTES // page_bytes
        self.pool = torch.zeros(2 * self.count, 1, 1, page_bytes, dtype=torch.uint8, device=DEVICE)
        generator = torch.Generator().manual_seed(seed)
        self.pages = torch.randperm(2 * self.count, generator=generator)[: self.count].tolist()
        cache = kvlane.Cache([(self.pool,)])
        self.agents = {way: kvlane.Agent(cache, **options) for way, options in WAYS.items()}
        self.nixl = nixl_agent(uuid.uuid4().hex, nixl_agent_config())
        self.kind = "DRAM" if DEVICE == "cpu" else "VRAM"
        self.nixl.register_memory([(self.pool.data_ptr(), self.pool.nbytes, 0, "")], self.kind)
        self.runs = [(self.pool.data_ptr() + p * page_bytes, page_bytes, 0) for p in self.pages]

    def make_values(self) -> torch.Tensor:
        shape, generator = (self.count, *self.pool.shape[1:]), torch.Generator().manual_seed(0)
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(DEVICE)


def prefill(decode: Connection, page_bytes: int) -> None:
    side = Side(page_bytes, seed=1)
    side.pool[side.pages] = side.make_values()
    side.pool[0].cpu()  # It waits for the GPU.
    decode.send((side.nixl.get_agent_metadata(), side.runs))
    with contextlib.suppress(EOFError):
        while True:
            decode.send(side.agents[decode.recv()].offer("race", side.pages, side.count).ticket)


def compare(page_bytes: int) -> None:
    context = multiprocessing.get_context("spawn")
    other, theirs = context.Pipe()
    process = context.Process(target=prefill, args=(theirs, page_bytes), daemon=True)
    process.start()
    theirs.close()
    side = Side(page_bytes, seed=2)
    nixl, expected = side.nixl, side.make_values()
    metadata, their_runs = other.recv()
    lists = (nixl.get_xfer_descs(runs, side.kind) for runs in (side.runs, their_runs))
    request = nixl.initialize_xfer("READ", *lists, nixl.add_remote_agent(metadata))

    def with_nixl() -> None:
        state = nixl.transfer(request)
        while state == "PROC":
            state = nixl.check_xfer_state(request)

    def with_kvlane(way: str, ticket: str) -> None:
        side.agents[way].pull(ticket, side.pages, side.count).wait()

    def gb_per_s(transfer: Callable[[], None]) -> float:
        side.pool.zero_()[0].cpu()
        start = time.perf_counter()
        transfer()
        seconds = time.perf_counter() - start
        if not side.pool[side.pages].equal(expected):
            raise SystemExit("a byte is wrong")
        return REQUEST_BYTES / seconds / 1e9

    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(1 + ROUNDS):
        samples["nixl_gb_per_s"].append(gb_per_s(with_nixl))
        for way in WAYS:
            other.send(way)
            samples[f"{way}_gb_per_s"].append(gb_per_s(partial(with_kvlane, way, other.recv())))
            samples[f"{way}_ratio"].append(
                samples[f"{way}_gb_per_s"][-1] / samples["nixl_gb_per_s"][-1]
            )
    cases.report({name: values[1:] for name, values in samples.items()})  # The first warms up.
    for agent in side.agents.values():
        agent.close()
    other.close()
    process.join(10)


if __name__ == "__main__":
    cases.main(
        {
            "beside NIXL, 256 MiB in pages of 8 KiB": partial(compare, 8 << 10),
            "beside NIXL, 256 MiB in runs of 1 MiB": partial(compare, 1 << 20),
        }
    )
