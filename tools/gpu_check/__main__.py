"""Runs kvlane's tests and benchmarks on this machine's first GPU.

It exits with 0 only if every step has run and passed. Otherwise it exits with 1 if one failed, with
2 if there is no GPU, and with 3 if one was left out.
"""

import argparse
import os
import sys
import time
from functools import partial
from pathlib import Path

from .report import Report
from .stages import Bundle, Stage, has_nixl
from .steps import Result, run_step, run_steps

SET_UP = "set-up"
MOST_AT_ONCE = 6


def run_stage(stage: Stage, deadline: float, report: Report) -> None:
    print(f"{stage.name}, for up to {deadline - time.monotonic():.0f} s", flush=True)
    listed = run_step(stage.listing, deadline)
    if listed.outcome != "passed":
        return report.add(stage.name, listed)
    if not (steps := list(stage.expand(listed.output.splitlines()))):
        return report.add(stage.name, Result(stage.name, "failed", "it lists nothing"))
    at_once = max(1, min(MOST_AT_ONCE, len(os.sched_getaffinity(0)) // 2))
    ended = partial(report.add, stage.name)
    return run_steps(steps, deadline, 1 if stage.measures else at_once, ended)


def check(bundle: Bundle, options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    report = Report(options.out)
    driver = run_step(bundle.probe_gpu(), deadline)
    report.gpu = driver.output.strip()
    print(report.gpu, flush=True)
    if report.gpu.startswith("no GPU"):
        return report.end_without_gpu()
    report.add(SET_UP, driver)
    if "stand-in" in report.gpu or options.trial:
        report.add(SET_UP, Result("a GPU's figures", "left out", "a stand-in or a trial has none"))
    report.add(SET_UP, run_step(bundle.probe_module(), deadline))
    torch = run_step(bundle.probe_torch(), deadline)
    if torch.outcome == "failed":
        torch.outcome, torch.reason = "left out", "".join(torch.errors.splitlines()[-1:])
    report.add(SET_UP, torch)

    if not has_nixl():
        print("NIXL is not installed, so there is no race against it", flush=True)
    stages = []
    for stage in bundle.stages(options.weights):
        if stage.needs_torch and torch.outcome != "passed":
            report.add(stage.name, Result(stage.name, "left out", "it needs PyTorch with CUDA"))
        else:
            stages.append(stage)
    # Time that a stage leaves goes to those after it.
    for index, stage in enumerate(stages):
        now, shares = time.monotonic(), sum(later.share for later in stages[index:])
        run_stage(stage, now + (deadline - now) * stage.share / shares, report)
    return report.end()


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("bundle", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, default="gpu-check.json", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=560, help="in all; default: %(default)s")
    parser.add_argument(
        "--weights", action="store_true", help="time a load too; needs safetensors and ml_dtypes"
    )
    parser.add_argument("--trial", action="store_true", help="with tiny C++ benchmarks")
    options = parser.parse_args()
    for name in ("KVLANE_SECRET", "KVLANE_SECRET_FILE", "PYTORCH_ALLOC_CONF"):
        os.environ.pop(name, None)
    return check(Bundle(options.bundle.resolve(), options.trial), options)


if __name__ == "__main__":
    sys.exit(main())
