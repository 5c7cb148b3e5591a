"""Races kvlane against NIXL, Mooncake and the machine's ceilings, and verifies every byte."""

import argparse
import json
import os
import re
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

from .field import FIELD, SLOWER, Contestant
from .heat import Track
from .launch import only_loopback, ucx_version
from .plot import plot
from .report import summarize, table
from .with_mooncake import Mooncake
from .with_release import FOLDER as RELEASE
from .workloads import MIB, workloads

GROUPS = list(workloads(256))
# For the processes, beside the two pools.
SPARE_BYTES = 3 << 30


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {GROUPS}; default: all")
    parser.add_argument("--workloads", default="", help="only those that match this expression")
    parser.add_argument("--contestants", default="", help="likewise")
    parser.add_argument("--everyone", action="store_true", help="the slower set-ups in all groups")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5, and up to 3 for long")
    parser.add_argument("--mib", type=int, default=256, help="a multiple of 64; default: 256")
    parser.add_argument(
        "--turn-seconds",
        type=float,
        default=0.3,
        help="a slower peer is timed on as much as it moves in that time; default: 0.3",
    )
    parser.add_argument("--out", type=Path, default=Path("build/race"), help="default: build/race")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()!r}; there are {', '.join(GROUPS)}")
    if options.rounds < 1 or options.mib < 64 or options.mib % 64 or not options.turn_seconds > 0:
        parser.error("--rounds and --turn-seconds must be positive, and --mib a multiple of 64")
    return options


def read_field(path: str, key: str) -> str:
    found = re.search(rf"^{key}\s*:\s*(.*)$", Path(path).read_text(), re.MULTILINE)
    return found[1] if found else ""


def describe_machine() -> dict[str, Any]:
    ours = ("nixl", "mooncake")
    installed = {d.name: d.version for d in metadata.distributions() if d.name.startswith(ours)}
    return {
        "cpu": read_field("/proc/cpuinfo", "model name"),
        "cores": len(os.sched_getaffinity(0)),
        "ucx": ucx_version(),
        **dict(sorted(installed.items())),
    }


def choose(pattern: str, left_out: dict[str, str]) -> list[Contestant]:
    chosen = [contestant for contestant in FIELD if re.search(pattern, contestant.name)]
    if only_loopback():
        return chosen
    left_out["Mooncake"] = "it listens on every interface, and no network namespace could be made"
    return [contestant for contestant in chosen if contestant.mover is not Mooncake]


def main() -> None:
    options = parse()
    left_out: dict[str, str] = {}
    heats: list[dict[str, Any]] = []
    results = {"machine": describe_machine(), "heats": heats, "left_out": left_out}
    print(", ".join(f"{key} {value}" for key, value in describe_machine().items()), end="\n\n")
    contestants = choose(options.contestants, left_out)
    free_bytes = int(read_field("/proc/meminfo", "MemAvailable").split()[0]) * 1024 - SPARE_BYTES
    options.out.mkdir(parents=True, exist_ok=True)

    for group, members in workloads(options.mib).items():
        if group not in (options.groups or GROUPS):
            continue
        chosen = [work for work in members if re.search(options.workloads, work.name)]
        for work in [work for work in chosen if 2 * work.pool_bytes > free_bytes]:
            left_out[work.name] = f"its pools need {2 * work.pool_bytes // MIB:,} MiB"
            chosen.remove(work)
        if not chosen:
            continue
        pool_bytes = max(work.pool_bytes for work in chosen)
        rounds = min(options.rounds, 3) if group == "long" else options.rounds
        everyone = options.everyone or group == "runs"
        starters = [one for one in contestants if everyone or not one.name.endswith(SLOWER)]
        with closing(Track(starters, pool_bytes, options.turn_seconds)) as track:
            for work in chosen:
                heats.append(summarize(track.race(work, rounds)))
                print(table(heats[-1]), flush=True)
        del track  # And its pools, before the next are made.
        if group == "runs" and not RELEASE:
            plot(heats, options.out / "race.svg")

    (options.out / "race.json").write_text(json.dumps(results, indent=1) + "\n")
    for name, why in left_out.items():
        print(f"Left out: {name}: {why}")
    print(f"The figures are in {options.out}.")
    if any(name.startswith("kvlane") for heat in heats for name in heat["failures"]):
        sys.exit("kvlane didn't finish.")
