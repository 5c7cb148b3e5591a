"""Times links between two network namespaces. It needs unshare, ip and tc."""

import argparse
import os
import secrets
import subprocess
import sys

from links import cables, distance, hosts, peers

BENCHMARKS = {
    "two": cables.two,
    "pulled": cables.pulled,
    "distance": distance.distance,
    "peers": peers.many,
    "churn": peers.churn,
    "leave": peers.leave,
}


def main() -> None:
    if os.environ.get(hosts.ROLE) == "helper":
        return hosts.help_out()
    parser = argparse.ArgumentParser(prog="./dev bench links", description=__doc__)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, default="two", help="default: two")
    parser.add_argument("--gigabits", type=float, default=4, help="of each cable; default: 4")
    parser.add_argument("--lanes", type=int, help="for two; default: the agents' own choice")
    parser.add_argument("--round-trip-ms", type=float, default=40, help="for distance; default: 40")
    parser.add_argument("--staging-mib", type=int, default=512, help="for distance; default: 512")
    parser.add_argument(
        "--crowded", action="store_true", help="for churn and leave: all threads share all cores"
    )
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    options = parser.parse_args()
    if hosts.ROLE not in os.environ:
        os.environ.pop("KVLANE_SECRET_FILE", None)
        os.environ.setdefault("KVLANE_LOG", "error")
        os.environ |= {"KVLANE_SECRET": secrets.token_hex(), hosts.ROLE: "decode"}
        sys.exit(subprocess.call([*hosts.apart(), sys.executable, "-m", "links", *sys.argv[1:]]))
    hosts.print_figures(BENCHMARKS[options.name](options))
    return None


main()
