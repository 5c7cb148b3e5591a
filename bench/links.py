"""Times a hand-off over one link and over two, between two network namespaces of its own.

Each link is a virtual cable whose rate the kernel limits. It needs unshare, ip and tc.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

import kvlane

CABLES = ("e0", "e1")
BLOCKS, BLOCK = 2048, (16, 8, 512)  # 128 MiB, in runs of 64 KiB.
LIBRARIES = ("ucx", "libfabric")
ROLE = "KVLANE_LINKS_ROLE"

Pool: TypeAlias = Any  # A NumPy array.


def shell(*commands: str) -> None:
    subprocess.run(["sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin\n" + "\n".join(commands)], check=True)


def apart(role: str) -> list[str]:
    """This program again, in a namespace without a way out. UCX finds its devices in /sys."""
    user = ["--map-root-user"] if os.geteuid() else []
    mount = ["sh", "-ec", 'mount -t sysfs sysfs /sys; exec "$@"', "-"]
    program = ["env", "-u", "UCX_NET_DEVICES", "-u", "FI_TCP_IFACE", f"{ROLE}={role}"]
    return ["unshare", "--net", "--mount", *user, *mount, *program, sys.executable, *sys.argv]


def bring_up(host: int, gigabits: float) -> None:
    shell("ip link set lo up")
    for number, cable in enumerate(CABLES):
        shell(
            f"ip address add 10.0.{number}.{host}/24 dev {cable}",
            f"ip link set {cable} up",
            f"tc qdisc add dev {cable} root tbf rate {gigabits}gbit burst 1mb latency 20ms",
        )
    for cable in CABLES:
        shell(f"until ip link show {cable} | grep -q 'state UP'; do sleep 0.05; done")


def make_agents(pool: Pool, host: int, lanes: int | None) -> Iterator[kvlane.Agent]:
    """For each library, one with one cable and one with both."""
    for library in LIBRARIES:
        for count in (1, 2):
            yield kvlane.Agent(
                kvlane.Cache([(pool,)]),
                f"10.0.0.{host}:0",
                transport=library,
                devices=CABLES[:count],
                lanes=lanes,
                shared_memory=False,
            )


def make_values() -> Pool:
    return np.random.default_rng(0).integers(0, 256, (BLOCKS, *BLOCK), np.uint8)


def prefill(options: argparse.Namespace) -> None:
    print(flush=True)  # Its namespace is there,
    input()  # and now its cables are.
    bring_up(1, options.gigabits)
    agents = list(make_agents(make_values(), 1, options.lanes))
    for line in sys.stdin:
        print(agents[int(line)].offer("bench", range(BLOCKS), BLOCKS * BLOCK[0]).ticket, flush=True)


def decode(options: argparse.Namespace) -> None:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(apart("prefill"), bufsize=1, **pipes) as other:
        assert other.stdin
        assert other.stdout
        other.stdout.readline()
        shell(*(f"ip link add {c} type veth peer name {c} netns {other.pid}" for c in CABLES))
        print(file=other.stdin)
        bring_up(2, options.gigabits)
        values, order = make_values(), np.random.default_rng(1).permutation(BLOCKS)
        pool = np.zeros_like(values)
        agents = list(make_agents(pool, 2, options.lanes))
        rates: list[list[float]] = [[] for _ in agents]
        routes = [""] * len(agents)
        for _ in range(1 + options.rounds):
            for index, agent in enumerate(agents):
                pool.fill(0)
                print(index, file=other.stdin)
                ticket, start = other.stdout.readline().strip(), time.perf_counter()
                pull = agent.pull(ticket, order, BLOCKS * BLOCK[0])
                pull.wait()
                rates[index].append(pool.nbytes * 8 / (time.perf_counter() - start) / 1e9)
                routes[index] = pull.transport
                if not np.array_equal(pool[order], values):
                    sys.exit("a byte is wrong")
    for index in range(0, len(agents), 2):
        one, two = (each[1:] for each in rates[index : index + 2])  # The first round warms up.
        ratios = [b / a for a, b in zip(one, two, strict=True)]
        figures = {
            "one_link_gbit_per_s": statistics.median(one),
            "two_links_gbit_per_s": statistics.median(two),
            "ratio": statistics.median(ratios),
            "least_ratio": min(ratios),
        }
        print(
            json.dumps({"route": routes[index + 1]} | {k: round(v, 2) for k, v in figures.items()})
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench links", description=__doc__)
    parser.add_argument("--gigabits", type=float, default=4, help="of each link; default: 4")
    parser.add_argument("--lanes", type=int, help="default: the agents' own choice")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    options = parser.parse_args()
    if ROLE not in os.environ:
        os.environ.pop("KVLANE_SECRET_FILE", None)
        os.environ["KVLANE_SECRET"] = secrets.token_hex()
        sys.exit(subprocess.call(apart("decode")))
    {"prefill": prefill, "decode": decode}[os.environ[ROLE]](options)


if __name__ == "__main__":
    main()
