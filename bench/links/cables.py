"""Two cables beside one, and one of the two pulled under load."""

import argparse
import itertools
import statistics
import threading
import time
from typing import Any

import numpy as np

import kvlane
from links import hosts
from links.hosts import CABLES, LIBRARIES, Figures


def two(options: argparse.Namespace) -> Figures:
    blocks = 2048
    values = hosts.make_values(blocks)
    pool = np.zeros_like(values)
    for library in LIBRARIES:
        with hosts.prefill_host(options.gigabits) as other:
            settings = [
                {"transport": library, "devices": CABLES[:count], "lanes": options.lanes}
                for count in (1, 2)
            ]
            prefills = [other(hosts.start_prefill, blocks, **each) for each in settings]
            decodes = [hosts.make_agent(pool, "10.0.0.2", **each) for each in settings]
            rates: list[list[float]] = [[], []]
            for _, index in itertools.product(range(1 + options.rounds), (0, 1)):
                ticket = other(hosts.offer, prefills[index], blocks)
                seconds, route = hosts.pull(decodes[index], ticket, blocks)
                rates[index].append(pool.nbytes * 8 / seconds / 1e9)
                hosts.check_and_clear(pool, values)
            for decode in decodes:
                decode.close()
        one, both = (each[1:] for each in rates)  # The first round warms up.
        ratios = [b / a for a, b in zip(one, both, strict=True)]
        yield {
            "route": route,
            "one_link_gbit_per_s": statistics.median(one),
            "two_links_gbit_per_s": statistics.median(both),
            "ratio": statistics.median(ratios),
            "least_ratio": min(ratios),
        }


def longest_pull(other: hosts.Helper, prefill: int, decode: kvlane.Agent, blocks: int) -> float:
    """Of those that follow each other for a second. One that fails ends the benchmark."""
    longest, end = 0.0, time.monotonic() + 1
    while time.monotonic() < end:
        seconds, _ = hosts.pull(decode, other(hosts.offer, prefill, blocks), blocks)
        longest = max(longest, seconds)
    return longest


def pulled(options: argparse.Namespace) -> Figures:
    blocks = 128
    values = hosts.make_values(blocks)
    pool = np.zeros_like(values)
    for library, path in itertools.product(LIBRARIES, ("packed", "direct")):
        settings: dict[str, Any] = {"transport": library, "devices": CABLES[:2], "path": path}
        with (
            hosts.prefill_host(options.gigabits) as other,
            hosts.make_agent(pool, "10.0.0.2", **settings) as decode,
        ):
            prefill = other(hosts.start_prefill, blocks, **settings)
            quiet, stalls = [], []
            for number in range(options.rounds):
                quiet.append(longest_pull(other, prefill, decode, blocks))
                cable = CABLES[number % 2]
                hand = threading.Timer(0.3, hosts.shell, [f"ip link set {cable} down"])
                hand.start()
                stalls.append(longest_pull(other, prefill, decode, blocks))
                hand.join()
                hosts.check_and_clear(pool, values)
                hosts.shell(f"ip link set {cable} up")
                while "+" not in hosts.pull(decode, other(hosts.offer, prefill, blocks), blocks)[1]:
                    continue
        yield {
            "library": library,
            "path": path,
            "longest_pull_ms": 1e3 * statistics.median(quiet),
            "with_a_cable_pulled_ms": 1e3 * statistics.median(stalls),
            "at_worst_ms": 1e3 * max(stalls),
        }
