"""Hand-offs out of a GPU that is running large matrix products, and what each costs the other.

Each round times the hand-offs alone, the products alone, and both at once. Decode is another
process. With its cache on the same GPU the two processes take turns on it, which a decode with a
GPU of its own would not; so there is also a case with decode's cache in host memory.
"""

import contextlib
import multiprocessing
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

import cases
import kvlane

SHAPE = (32, 2, 256, 16, 8, 128)  # Llama-3.1-8B's layers, K or V, blocks, tokens, heads and dims.
BLOCKS = 128
TOKENS = BLOCKS * SHAPE[3]
REQUEST_BYTES = 256 << 20
SIDE = 8192  # Of the matrices.
ROUNDS = 7
WINDOW_SECONDS = 0.4


def draw_blocks(seed: int) -> list[int]:
    order = torch.randperm(SHAPE[2], generator=torch.Generator().manual_seed(seed))
    return list(order[:BLOCKS].tolist())


def make_request() -> torch.Tensor:
    shape = (*SHAPE[:2], BLOCKS, *SHAPE[3:])
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def make_agent(pool: torch.Tensor, options: dict[str, Any]) -> kvlane.Agent:
    cache = kvlane.Cache([tuple(layer) for layer in pool])
    return kvlane.Agent(cache, **options)


def decode(prefill: Connection, device: str, options: dict[str, Any]) -> None:
    """Pulls each ticket. For None, says whether the last pull's bytes are right, and wipes them."""
    pool = torch.zeros(SHAPE, dtype=torch.bfloat16, device=device)
    blocks, expected = draw_blocks(2), make_request().to(device)
    with make_agent(pool, options) as agent, contextlib.suppress(EOFError):
        while True:
            if (ticket := prefill.recv()) is not None:
                agent.pull(ticket, blocks, TOKENS).wait()
                prefill.send(True)
                continue
            right = pool[:, :, blocks].equal(expected)
            wiped = not pool.zero_().any()  # Asking waits for the GPU.
            prefill.send(right and wiped)


class Products:
    """Keeps the GPU's queue filled from a thread and a stream of its own, as an engine does."""

    BATCH = 4

    def __init__(self) -> None:
        self._a, self._b, self._out = torch.randn(3, SIDE, SIDE, device="cuda").bfloat16()
        self._stream = torch.cuda.Stream()
        self._ends: list[float] = []  # Of each batch.

    def _run(self, started: threading.Event, stop: threading.Event) -> None:
        queued: deque[torch.cuda.Event] = deque()
        with torch.cuda.stream(self._stream):
            while not stop.is_set():
                for _ in range(self.BATCH):
                    torch.mm(self._a, self._b, out=self._out)
                queued.append(self._stream.record_event())
                if len(queued) > 2:
                    queued.popleft().synchronize()
                    self._ends.append(time.perf_counter())
                    started.set()
        self._stream.synchronize()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        started, stop = threading.Event(), threading.Event()
        with ThreadPoolExecutor(1) as thread:
            run = thread.submit(self._run, started, stop)
            run.add_done_callback(lambda _: started.set())
            started.wait()
            self._ends.clear()
            try:
                yield
            finally:
                stop.set()
            run.result()

    def tflop_per_s(self) -> float:
        """Of the last run, from its first batch's end to its last one's."""
        operations = (len(self._ends) - 1) * self.BATCH * 2 * SIDE**3
        return operations / (self._ends[-1] - self._ends[0]) / 1e12


def time_hand_offs(agent: kvlane.Agent, other: Connection, blocks: list[int]) -> float:
    """In GB/s, over hand-offs that follow each other for a window."""
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < WINDOW_SECONDS:
        offer = agent.offer("bench", blocks, TOKENS)
        other.send(offer.ticket)
        other.recv()
        offer.wait()
        count += 1
    return count * REQUEST_BYTES / seconds / 1e9


def verify(other: Connection) -> None:
    other.send(None)
    if not other.recv():
        raise SystemExit("a byte is wrong")


def compare(device: str, options: dict[str, Any]) -> None:
    context = multiprocessing.get_context("spawn")
    other, theirs = context.Pipe()
    process = context.Process(target=decode, args=(theirs, device, options), daemon=True)
    process.start()
    theirs.close()
    pool, blocks = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda"), draw_blocks(1)
    pool[:, :, blocks] = make_request().to(pool.device)
    products = Products()
    torch.cuda.synchronize()
    samples: dict[str, list[float]] = defaultdict(list)
    with make_agent(pool, options) as agent, other:
        for _ in range(1 + ROUNDS):
            idle = time_hand_offs(agent, other, blocks)
            verify(other)
            with products.running():
                time.sleep(WINDOW_SECONDS)
            alone = products.tflop_per_s()
            with products.running():
                busy = time_hand_offs(agent, other, blocks)
            beside = products.tflop_per_s()
            verify(other)
            for name, value in {
                "idle_gb_per_s": idle,
                "busy_gb_per_s": busy,
                "hand_off_ratio": busy / idle,
                "products_alone_tflop_per_s": alone,
                "products_beside_tflop_per_s": beside,
                "products_ratio": beside / alone,
            }.items():
                samples[name].append(value)
    process.join()
    cases.report({name: values[1:] for name, values in samples.items()})  # The first warms up.


if __name__ == "__main__":
    cases.main(
        {
            "busy prefill to a host cache: shared memory": partial(compare, "cpu", {}),
            "busy prefill to a host cache: TCP": partial(compare, "cpu", {"shared_memory": False}),
            "busy prefill to a cache on its GPU: the ring": partial(compare, "cuda", {}),
            "busy prefill to a cache on its GPU: mapped": partial(
                compare, "cuda", {"allow_direct": True}
            ),
        }
    )
