"""The command line of the GPU's benchmarks: `--list` names the cases, and a name runs one."""

import argparse
import json
import statistics
from collections.abc import Callable, Mapping, Sequence


def report(samples: Mapping[str, Sequence[float]]) -> None:
    """Prints each median, and each ratio's least and largest value, as a line of JSON."""
    figures: dict[str, object] = {}
    for name, values in samples.items():
        figures[name] = round(statistics.median(values), 3)
        if name.endswith("ratio"):
            figures[f"{name}_range"] = [round(min(values), 3), round(max(values), 3)]
    print(json.dumps(figures), flush=True)


def main(cases: Mapping[str, Callable[[], None]]) -> None:
    parser = argparse.ArgumentParser()
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--list", action="store_true")
    choice.add_argument("case", nargs="?", choices=list(cases))
    if (case := parser.parse_args().case) is None:
        print(*cases, sep="\n")
    else:
        cases[case]()
