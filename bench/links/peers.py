"""What many peers cost, and what a steady peer notices of others that come and go."""

import argparse
import contextlib
import itertools
import resource
import select
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

import kvlane
from links import hosts
from links.hosts import CABLES, LIBRARIES, Figures

MANY, VISITORS = 200, 50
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


def come_and_go(ticket: str, settings: dict[str, Any]) -> None:
    pool = hosts.make_values(1)
    visitors: list[kvlane.Agent] = []
    for _ in range(VISITORS):
        visitors.append(hosts.make_agent(pool, "10.0.0.2", **settings))
        hosts.pull(visitors[-1], ticket, 1)
        time.sleep(0.02)
    for visitor in visitors:
        visitor.close()
        time.sleep(0.02)


def p99_until_done(helper: hosts.Helper, decode: kvlane.Agent, ticket: str) -> float:
    assert helper.process.stdout
    seconds = []
    while not select.select([helper.process.stdout], [], [], 0.002)[0]:
        seconds.append(hosts.pull(decode, ticket, 1)[0])
    helper.result()
    return float(np.percentile(seconds, 99))


def churn(options: argparse.Namespace) -> Figures:
    for library, cables in itertools.product(LIBRARIES, (1, 2)):
        settings: dict[str, Any] = {"transport": library, "devices": CABLES[:cables]}
        with (
            hosts.prefill_host() as other,
            # The visitors stand for other hosts, and so get only the time that nobody else wants.
            contextlib.closing(hosts.Helper(["chrt", "--idle", "0"])) as visitors,
            hosts.make_agent(hosts.make_values(1), "10.0.0.2", **settings) as decode,
        ):
            visitors(allow_all_descriptors)
            other(allow_all_descriptors)
            prefill = other(hosts.start_prefill, 1, **settings)
            quiet, busy = [], []
            for _ in range(options.rounds):
                ticket = other(hosts.offer, prefill, 1, READERS)
                hosts.pull(decode, ticket, 1)
                visitors.begin(time.sleep, 3)
                quiet.append(p99_until_done(visitors, decode, ticket))
                visitors.begin(come_and_go, ticket, settings)
                busy.append(p99_until_done(visitors, decode, ticket))
        ratios = [b / a for a, b in zip(quiet, busy, strict=True)]
        yield {
            "library": library,
            "cables": cables,
            "quiet_p99_ms": 1e3 * statistics.median(quiet),
            "busy_p99_ms": 1e3 * statistics.median(busy),
            "ratio": statistics.median(ratios),
            "greatest_ratio": max(ratios),
        }
