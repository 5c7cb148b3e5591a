"""Time and memory at ten times the tokens, the requests and the peers."""

import multiprocessing
import statistics
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import kvlane

ROUNDS = 7
BLOCK_SIZE = 16


@dataclass(frozen=True)
class Load:
    tokens: int  # Of 16 KiB each, in each request.
    requests: int = 1  # Of each peer, all at once.
    peers: int = 1
    shared_memory: bool = True

    def tables(self, seed: int) -> list[list[int]]:
        count = self.peers * self.requests
        blocks = np.random.default_rng(seed).permutation(count * self.tokens // BLOCK_SIZE)
        return list(blocks.reshape(count, -1).tolist())

    def pool(self) -> np.ndarray:
        blocks = self.peers * self.requests * self.tokens // BLOCK_SIZE
        return np.ones((4, 2, blocks, BLOCK_SIZE, 8, 128), np.float16)

    def agent(self, pool: np.ndarray) -> kvlane.Agent:
        cache = kvlane.Cache([tuple(layer) for layer in pool])
        return kvlane.Agent(cache, shared_memory=self.shared_memory)


def usage() -> np.ndarray:
    """Peak resident MiB, and descriptors."""
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return np.array([int(peak) / 1024, len(list(Path("/proc/self/fd").iterdir()))])


def prefill(load: Load, calls: Connection) -> None:
    pool = load.pool()
    before = usage()
    with load.agent(pool) as agent:
        while calls.recv():
            agent.poll()
            calls.send([agent.offer("a", table, load.tokens).ticket for table in load.tables(1)])
        calls.send(usage() - before)


def decode(load: Load, calls: Connection) -> None:
    pool = load.pool()
    before = usage()
    agents = [load.agent(pool) for _ in range(load.peers)]
    tables = load.tables(2)
    while tickets := calls.recv():
        start = time.perf_counter()
        pulls = [
            agents[i % load.peers].pull(ticket, table, load.tokens)
            for i, (ticket, table) in enumerate(zip(tickets, tables, strict=True))
        ]
        for pull in pulls:
            pull.wait()
        calls.send(time.perf_counter() - start)
        for agent in agents:
            agent.poll()
    calls.send(usage() - before)


class Pair:
    def __init__(self, load: Load) -> None:
        context = multiprocessing.get_context("spawn")
        self.ends = []
        for side in (prefill, decode):
            ours, theirs = context.Pipe()
            context.Process(target=side, args=(load, theirs), daemon=True).start()
            self.ends.append(ours)

    def seconds(self) -> float:
        self.ends[0].send(True)
        self.ends[1].send(self.ends[0].recv())
        return float(self.ends[1].recv())

    def finish(self) -> list[np.ndarray]:
        for end in self.ends:
            end.send(None)
        return [end.recv() for end in self.ends]


def compare(load: Load, what: str) -> None:
    count = getattr(load, what)
    small, large = Pair(load), Pair(replace(load, **{what: 10 * count}))
    ratios = [large.seconds() / small.seconds() for _ in range(1 + ROUNDS)][1:]
    (prefill_small, decode_small), (prefill_large, decode_large) = small.finish(), large.finish()
    print(
        f"{'one host' if load.shared_memory else 'TCP'}, {count:,} to {10 * count:,} {what}: "
        f"{statistics.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f}) times as long; "
        f"MiB of prefill {prefill_small[0]:.1f} to {prefill_large[0]:.1f}, "
        f"of decode {decode_small[0]:.1f} to {decode_large[0]:.1f}"
    )
    if what == "peers":
        mib, descriptors = (prefill_large - prefill_small) / (9 * count)
        print(f"  each further peer costs prefill {mib:.1f} MiB and {descriptors:.0f} descriptors")


if __name__ == "__main__":
    for shared_memory in (True, False):
        compare(Load(8192, shared_memory=shared_memory), "tokens")
        compare(Load(BLOCK_SIZE, requests=500, shared_memory=shared_memory), "requests")
        compare(Load(4096, peers=3, shared_memory=shared_memory), "peers")
