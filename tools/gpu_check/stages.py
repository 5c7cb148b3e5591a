"""What the check runs, in stages that each have a share of its time."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from .steps import Step

# A stream's work goes into one of so many hardware queues. The first is CUDA's default.
QUEUES = ("8", "1", "32")
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# Those that end an exporter or an importer, on the two routes that share a GPU's memory.
_ENDINGS = ("PrefillIsKilled", "DecodeIsKilledOrFrozenDuring", "EitherSideShuts", "PrefillCloses")
FAULTS = ":".join(
    [f"GpuRoutes/Faults.{test}*/gpu_{route}" for test in _ENDINGS for route in ("ring", "mapped")]
    + ["GpuRoutes/Faults.AfterARestart*/gpu_ucx_tcp"]
)


def has_nixl() -> bool:
    return find_spec("nixl") is not None


@dataclass(frozen=True)
class Stage:
    """`listing` is a command, and `expand` turns its lines into the stage's steps."""

    name: str
    share: float
    listing: Step
    expand: Callable[[list[str]], Iterator[Step]]
    measures: bool = False  # Then nothing runs beside a step.
    needs_torch: bool = False


class Bundle:
    def __init__(self, folder: Path, trial: bool) -> None:
        self._folder = folder
        self._trial = ["--trial"] if trial else []
        self._programs = self._environment("lib", "lib/openssl") | {"KVLANE_TEST_GPU": "1"}
        # Python keeps the OpenSSL that it was built for.
        self._scripts = self._environment("lib") | ALLOCATOR
        self._scripts |= {"PYTHONPATH": str(folder / "python"), "PYTHONUNBUFFERED": "1"}

    def _environment(self, *libraries: str) -> dict[str, str]:
        path = [*(str(self._folder / name) for name in libraries), os.getenv("LD_LIBRARY_PATH")]
        return {
            "LD_LIBRARY_PATH": ":".join(filter(None, path)),
            "UCX_NET_DEVICES": "lo",
            "FI_TCP_IFACE": "lo",
            "CUDA_DEVICE_MAX_CONNECTIONS": QUEUES[0],
        }

    def _program(self, name: str, *arguments: str) -> list[str]:
        return [str(self._folder / name), *arguments]

    def _script(self, name: str, *arguments: str) -> list[str]:
        return [sys.executable, *self._program(name, *arguments)]

    def probe_gpu(self) -> Step:
        return Step("the driver", self._program("gpu_bench", "--probe"), self._programs, 30)

    def probe_module(self) -> Step:
        command = [sys.executable, "-c", "import kvlane"]
        return Step("kvlane's Python module loads", command, self._scripts, 20)

    def probe_torch(self) -> Step:
        program = (
            "import json, torch; torch.zeros(1, device='cuda').item();"
            "print(json.dumps({'pytorch': torch.__version__, 'cuda': torch.version.cuda}))"
        )
        return Step("PyTorch uses the GPU", [sys.executable, "-c", program], self._scripts, 60)

    def _cpp_tests(self, program: str, seconds: float, lines: list[str]) -> Iterator[Step]:
        names = []
        for line in lines:
            if not line.startswith(" "):
                suite = line.split()[0]
            elif "StandIn" not in (name := suite + line.split()[0]):
                names.append(name)
        for name, label, settings in _with_queues(names):
            command = self._program(program, f"--gtest_filter={name}")
            yield Step(label, command, {**self._programs, **settings}, seconds)

    def _cpp_stage(self, stage: str, program: str, wanted: str, seconds: float) -> Stage:
        command = self._program(program, "--gtest_list_tests", f"--gtest_filter={wanted}")
        listing = Step(stage, command, self._programs, 30)
        return Stage(stage, 2, listing, partial(self._cpp_tests, program, seconds))

    def _python_tests(self, names: list[str]) -> Iterator[Step]:
        expandable = [(name, f"{name}, expandable segments", EXPANDABLE) for name in names]
        for name, label, settings in [*_with_queues(names), *expandable]:
            command = self._script("test_torch_cuda.py", name)
            yield Step(label, command, {**self._scripts, **settings}, 40)

    def _cpp_benchmarks(self, names: list[str]) -> Iterator[Step]:
        for name in names:
            command = self._program("gpu_bench", name, *self._trial)
            yield Step(name, command, self._programs, 60, measures=True)

    def _python_benchmarks(self, stage: str, share: float, script: str) -> Stage:
        def expand(names: list[str]) -> Iterator[Step]:
            for name in names:
                yield Step(name, self._script(script, name), self._scripts, 60, measures=True)

        listing = Step(stage, self._script(script, "--list"), self._scripts, 30)
        return Stage(stage, share, listing, expand, measures=True, needs_torch=True)

    def stages(self, weights: bool) -> Iterator[Stage]:
        """Those that teach most come first."""
        yield self._cpp_stage("C++ tests", "device_test", "*", 40)
        yield self._cpp_stage("faults between processes", "faults_test", FAULTS, 90)
        listing = self._script("test_torch_cuda.py", "--list")
        step = Step("Python tests", listing, self._scripts, 30)
        yield Stage(step.name, 2, step, self._python_tests, needs_torch=True)
        yield self._python_benchmarks("a busy GPU", 2, "busy_prefill.py")
        step = Step("C++ benchmarks", self._program("gpu_bench", "--list"), self._programs, 30)
        yield Stage(step.name, 3, step, self._cpp_benchmarks, measures=True)
        yield self._python_benchmarks("Python benchmarks", 1, "beside_torch.py")
        if has_nixl():
            yield self._python_benchmarks("beside NIXL", 2, "beside_nixl.py")
        if weights:
            command = self._script("weights_load.py", "--rounds", "3", "--json")
            settings = self._scripts | {"KVLANE_BENCH_DEVICE": "cuda"}
            load = Step("a model's load", command, settings, 600, measures=True)
            step = Step("weights", self._script("weights_load.py", "--help"), settings, 30)
            yield Stage(step.name, 4, step, lambda _: iter([load]), measures=True, needs_torch=True)


def _with_queues(names: Sequence[str]) -> Iterator[tuple[str, str, Mapping[str, str]]]:
    """Each test with its label and settings; and those of streams again, with other queues."""
    yield from ((name, name, {}) for name in names)
    for queues in QUEUES[1:]:
        for name in names:
            if "stream" in name.lower():
                settings = {"CUDA_DEVICE_MAX_CONNECTIONS": queues}
                yield name, f"{name}, hardware queues: {queues}", settings
