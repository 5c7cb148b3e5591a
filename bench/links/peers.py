"""What many peers cost, and what a steady peer notices of others that come and go."""

import argparse
import contextlib
import itertools
import os
import resource
import select
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import kvlane
from links import hosts
from links.hosts import CABLES, LIBRARIES, Figures

MANY, VISITORS, LEAVERS = 200, 50, 12
READERS = 65536  # So that one ticket serves all of a round's pulls.


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def allow_all_descriptors() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def many(_options: argparse.Namespace) -> Figures:
    """One decode pulls from many prefills, and then many decodes pull from one prefill."""
    blocks = 128
    values = hosts.make_values(blocks)
    pool = np.zeros_like(values)
    allow_all_descriptors()
    for library in LIBRARIES:
        figures: dict[str, Any] = {"library": library, "peers": MANY}
        for lone in ("decode", "prefill"):
            with hosts.prefill_host() as other, contextlib.ExitStack() as stack:
                other(allow_all_descriptors)
                resident = []
                for peer in range(MANY):
                    if peer == 0 or lone == "decode":
                        prefill = other(hosts.start_prefill, blocks, transport=library)
                    if peer == 0 or lone == "prefill":
                        decode = stack.enter_context(
                            hosts.make_agent(pool, "10.0.0.2", transport=library)
                        )
                    hosts.pull(decode, other(hosts.offer, prefill, blocks), blocks)
                    hosts.check_and_clear(pool, values)
                    resident.append(resident_mib() if lone == "decode" else other(resident_mib))
            figures[f"{lone}_mib_per_peer"] = (resident[-1] - resident[0]) / (MANY - 1)
        yield figures


def arrive(count: int, ticket: str, settings: dict[str, Any]) -> None:
    pool = hosts.make_values(1)
    for _ in range(count):
        hosts.agents.append(hosts.make_agent(pool, "10.0.0.2", **settings))
        hosts.pull(hosts.agents[-1], ticket, 1)
        time.sleep(0.02)


def depart(seconds_apart: float, seconds_after: float = 0) -> None:
    while hosts.agents:
        hosts.agents.pop(0).close()
        time.sleep(seconds_apart)
    time.sleep(seconds_after)


def come_and_go(ticket: str, settings: dict[str, Any]) -> None:
    arrive(VISITORS, ticket, settings)
    depart(0.02)


class Steady:
    """A decode that pulls 64 KiB every 2 ms, while visitors in a third process do something."""

    def __init__(self, other: hosts.Helper, visitors: hosts.Helper, decode: kvlane.Agent) -> None:
        self.other, self.visitors, self.decode = other, visitors, decode
        self.ticket = ""

    def offer(self) -> None:
        self.ticket = self.other(hosts.offer, 0, 1, READERS)
        hosts.pull(self.decode, self.ticket, 1)

    def pull_during(self, function: Callable[..., None], *args: Any) -> list[float]:
        """Returns each pull's milliseconds."""
        self.visitors.begin(function, *args)
        assert self.visitors.process.stdout
        times = []
        while not select.select([self.visitors.process.stdout], [], [], 0.002)[0]:
            times.append(1e3 * hosts.pull(self.decode, self.ticket, 1)[0])
        self.visitors.result()
        return times


def keep_to(cores: set[int], pid: int, thread: str | None = None) -> None:
    """All threads of a process, or those of one name."""
    for task in Path(f"/proc/{pid}/task").iterdir():
        if thread in (None, (task / "comm").read_text().strip()):
            os.sched_setaffinity(int(task.name), cores)


@contextlib.contextmanager
def steady_peer(settings: dict[str, Any], crowded: bool) -> Iterator[Steady]:
    """The visitors stand for other hosts, and prefill's host is to have a core to spare. So unless
    it is `crowded`, the visitors and prefill's thread for setting links up get the last core."""
    cores = os.sched_getaffinity(0)
    with (
        hosts.prefill_host() as other,
        contextlib.closing(hosts.Helper([])) as visitors,
        hosts.make_agent(hosts.make_values(1), "10.0.0.2", **settings) as decode,
    ):
        visitors(allow_all_descriptors)
        other(allow_all_descriptors)
        other(hosts.start_prefill, 1, **settings)
        steady = Steady(other, visitors, decode)
        steady.offer()  # By now all threads have their names.
        if not crowded and len(cores) > 1:
            spare = {max(cores)}
            for pid in (os.getpid(), other.process.pid):
                keep_to(cores - spare, pid)
            keep_to(spare, other.process.pid, "kvlane-setup")
            keep_to(spare, visitors.process.pid)
        yield steady
    os.sched_setaffinity(0, cores)


def churn(options: argparse.Namespace) -> Figures:
    for library, cables in itertools.product(LIBRARIES, (1, 2, 4)):
        settings: dict[str, Any] = {"transport": library, "devices": CABLES[:cables]}
        quiet, busy = [], []
        with steady_peer(settings, options.crowded) as steady:
            for _ in range(options.rounds):
                steady.offer()
                quiet.append(float(np.percentile(steady.pull_during(time.sleep, 1.5), 99)))
                times = steady.pull_during(come_and_go, steady.ticket, settings)
                busy.append(float(np.percentile(times, 99)))
        ratios = [b / a for a, b in zip(quiet, busy, strict=True)]
        yield {
            "library": library,
            "cables": cables,
            "quiet_p99_ms": statistics.median(quiet),
            "busy_p99_ms": statistics.median(busy),
            "ratio": statistics.median(ratios),
            "greatest_ratio": max(ratios),
        }


def leave(options: argparse.Namespace) -> Figures:
    """The steady peer's longest pull, while peers with a link on each cable leave without pause."""
    for library in LIBRARIES:
        settings: dict[str, Any] = {"transport": library, "devices": CABLES}
        quiet, busy = [], []
        with steady_peer(settings, options.crowded) as steady:
            for _ in range(options.rounds):
                steady.offer()
                steady.visitors(arrive, LEAVERS, steady.ticket, settings)
                quiet.append(max(steady.pull_during(time.sleep, 1)))
                busy.append(max(steady.pull_during(depart, 0, 1)))
        yield {
            "library": library,
            "cables": len(CABLES),
            "quiet_longest_ms": statistics.median(quiet),
            "busy_longest_ms": statistics.median(busy),
            "worst_round_ms": max(busy),
        }
