"""What one more reader costs a prefill agent, in resident memory and descriptors."""

import multiprocessing
import os
from multiprocessing.connection import Connection
from pathlib import Path

import kvlane

BLOCKS = 256
WARM_UP_PEERS = 2
PEERS = 12


def make_agent(shared_memory: bool) -> kvlane.Agent:
    plane = memoryview(bytearray(BLOCKS << 15)).cast("B", (BLOCKS, 16, 8, 256))
    return kvlane.Agent(kvlane.Cache([(plane,)]), shared_memory=shared_memory)


def read(tickets: Connection, shared_memory: bool) -> None:
    agents = []
    while ticket := tickets.recv():
        agents.append(make_agent(shared_memory))
        agents[-1].pull(ticket, range(BLOCKS), BLOCKS * 16).wait()


def usage() -> tuple[float, int]:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(list(Path("/proc/self/fd").iterdir()))


def measure(shared_memory: bool) -> None:
    context = multiprocessing.get_context("spawn")
    theirs, ours = context.Pipe(duplex=False)
    readers = context.Process(target=read, args=(theirs, shared_memory))
    readers.start()
    with make_agent(shared_memory) as agent:
        samples = []
        for _ in range(WARM_UP_PEERS + PEERS):
            offer = agent.offer("request", range(BLOCKS), BLOCKS * 16)
            ours.send(offer.ticket)
            offer.wait()
            samples.append(usage())
    ours.send("")
    readers.join()
    mib, descriptors = (
        (last - first) / PEERS for first, last in zip(samples[-PEERS - 1], samples[-1], strict=True)
    )
    print(f"shared_memory={shared_memory}: {mib:.1f} MiB and {descriptors:.0f} descriptors a peer")


if __name__ == "__main__":
    measure(shared_memory=True)
    measure(shared_memory=False)
