"""The GPU check's runner: on made-up steps, and on the real benchmarks with the stand-in driver."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import stand_in
from gpu_check.__main__ import check
from gpu_check.stages import Bundle, Stage
from gpu_check.steps import Step, run_step
from support import ROOT

PROGRAMS = {
    "passes": "print('{\"speed\": 3}')",
    "fails": "raise SystemExit('a wrong byte')",
    "crashes": "import os; os.kill(os.getpid(), 9)",
    "hangs": "import os, time; print(os.fork(), flush=True); time.sleep(600)",
    "skips": "print('[  SKIPPED ] 1 test')",
    "is silent": "",
}


def step(name, program=None, **options):
    command = [sys.executable, "-c", PROGRAMS[name] if program is None else program]
    return Step(name, command, {}, 2 if name == "hangs" else 60, **options)


class MadeUp(Bundle):
    def __init__(self, names, gpu="cuda:0: a GPU", torch="passes", module="passes"):
        self.probe_gpu = lambda: step("driver", f"print({gpu!r})")
        self.probe_torch, self.probe_module = lambda: step(torch), lambda: step(module)
        self.names = names

    def stages(self, weights):
        listing = step("list", f"print(*{self.names}, sep='\\n', end='')")
        yield Stage("first", 1, listing, lambda names: (step(n, measures=True) for n in names))
        yield Stage("last", 1, step("passes"), lambda _: [step("passes")], needs_torch=True)


def run(bundle, folder, seconds=600):
    out = folder / "results.json"
    status = check(bundle, argparse.Namespace(out=out, seconds=seconds, weights=False, trial=False))
    report = json.loads(out.read_text())
    return status, report["verdict"], report["stages"]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_no_failure_ends_the_run_and_all_figures_are_kept(tmp_path, capsys):
    names = ["fails", "crashes", "hangs", "is silent", "skips", "passes"]
    status, verdict, stages = run(MadeUp(names), tmp_path)
    assert (status, verdict) == (1, "failed")
    outcomes = [result["outcome"] for result in stages["first"]]
    assert outcomes == ["failed", "failed", "timed out", "failed", "left out", "passed"]
    assert stages["first"][-1]["figures"] == stages["last"][0]["figures"] == {"speed": 3}
    child, deadline = max(map(int, stages["first"][2]["output"].split())), time.monotonic() + 60
    while not has_ended(child):
        assert time.monotonic() < deadline
    summary = capsys.readouterr().out
    assert all(words in summary for words in ("a wrong byte", "speed 3", "the GPU check: failed"))


@pytest.mark.parametrize(
    ("bundle", "expected"),
    [
        (MadeUp(["passes"]), (0, "passed")),
        (MadeUp(["passes", "skips"]), (3, "incomplete")),
        (MadeUp(["passes"], torch="fails"), (3, "incomplete")),
        (MadeUp(["passes"], gpu="cuda:0: a stand-in driver"), (3, "incomplete")),
        (MadeUp(["passes"], module="fails"), (1, "failed")),
        (MadeUp([]), (1, "failed")),
        (MadeUp(["passes"], gpu="no GPU: there is no driver"), (2, "no GPU")),
    ],
)
def test_it_has_passed_only_if_nothing_is_left_out(tmp_path, bundle, expected):
    assert run(bundle, tmp_path)[:2] == expected


def test_a_step_is_left_out_once_its_stages_time_is_up():
    assert run_step(step("passes"), time.monotonic()).outcome == "left out"


@pytest.fixture
def stages(tmp_path):
    """Of a bundle that has the build's programs, and the stand-in for its driver."""
    (tmp_path / "lib").symlink_to(stand_in.LIBRARY.parent)
    for program in ("tests/device_test", "tests/faults_test", "bench/gpu_bench"):
        (tmp_path / Path(program).name).symlink_to(ROOT / "build" / program)
    return {stage.name: stage for stage in Bundle(tmp_path, trial=True).stages(weights=False)}


def steps_of(stage):
    return list(stage.expand(run_step(stage.listing, time.monotonic() + 60).output.splitlines()))


def test_stream_tests_run_with_each_number_of_queues_and_none_needs_the_stand_in(stages):
    queues = {}
    for each in steps_of(stages["C++ tests"]):
        name = each.command[1].removeprefix("--gtest_filter=")
        queues.setdefault(name, set()).add(each.environment["CUDA_DEVICE_MAX_CONNECTIONS"])
    assert queues["DeviceWeights.AnUpdateAndAPushWaitForTheCallersStream"] == {"1", "8", "32"}
    assert queues["Kernels.DivisorsDivide"] == {"8"}
    assert not [name for name in queues if "StandIn" in name]


def test_faults_run_on_both_routes_that_share_memory(stages):
    assert len(steps_of(stages["faults between processes"])) == 9


def test_each_route_is_counted_and_allocates_nothing_once_its_link_is_up():
    command = [ROOT / "build/bench/gpu_bench", "--costs", "--json", "--fallbacks", "--trial"]
    settings = os.environ | {"LD_LIBRARY_PATH": str(stand_in.LIBRARY.parent)}
    routes = json.loads(subprocess.check_output(command, env=settings))
    assert {route["one_host"] for route in routes} == {False, True}
    for route in routes:
        assert route["driver_calls_per_gib"] > 0 < route["cpu_ms_per_gib"]
        assert route["allocations_after_link_up"] == 0


def test_every_cpp_benchmark_verifies_its_bytes_and_prints_its_figures(stages):
    results = [run_step(each, time.monotonic() + 60) for each in steps_of(stages["C++ benchmarks"])]
    assert len({result.name for result in results}) == 15
    assert [result for result in results if result.outcome != "passed"] == []
    assert all({"gb_per_s", "ratio", "ratio_range"} < result.figures.keys() for result in results)
