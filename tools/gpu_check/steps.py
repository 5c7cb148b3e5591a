"""A step is one test or one benchmark, in a process of its own and with a time limit."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Literal

Outcome = Literal["passed", "failed", "timed out", "left out"]

# As GoogleTest and unittest say that a test was skipped, or that there is none of that name.
_SKIPPED = re.compile(r"^\[  SKIPPED \]|^\[  PASSED  \] 0 tests|^OK \(skipped", re.MULTILINE)


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    limit_seconds: float
    measures: bool = False  # Then it must print figures.


@dataclass
class Result:
    name: str
    outcome: Outcome
    reason: str = ""
    seconds: float = 0
    figures: dict[str, object] = field(default_factory=dict)
    output: str = ""
    errors: str = ""


def _figures_in(output: str) -> dict[str, object]:
    """Each line that is a JSON object holds some."""
    figures: dict[str, object] = {}
    for line in re.findall(r"^\{.*\}$", output, re.MULTILINE):
        with contextlib.suppress(ValueError):
            figures |= json.loads(line)
    return figures


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """None at the limit. Either way, all that the process has started is ended."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in a driver may never end.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)


def _log() -> IO[str]:
    """A file and no pipe, which whatever outlives the process could keep open."""
    return tempfile.TemporaryFile("w+", errors="replace")


def run_step(step: Step, deadline: float) -> Result:
    start = time.monotonic()
    if (seconds := min(step.limit_seconds, deadline - start)) <= 0:
        return Result(step.name, "left out", "its stage's time was up")
    with _log() as out, _log() as err:
        try:
            process = subprocess.Popen(
                step.command,
                env=os.environ | dict(step.environment),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        except OSError as error:
            return Result(step.name, "failed", str(error))
        status = _wait(process, seconds)
        out.seek(0)
        err.seek(0)
        output, errors = out.read(), err.read()
    figures = _figures_in(output)
    outcome: Outcome = "failed"
    if status is None:
        outcome, reason = "timed out", f"it ran for {seconds:.0f} s"
    elif status != 0:
        reason = f"exit status {status}" if status > 0 else str(signal.strsignal(-status))
    elif _SKIPPED.search(f"{output}\n{errors}"):
        outcome, reason = "left out", "it was skipped"
    elif step.measures and not figures:
        reason = "it printed no figure"
    else:
        outcome, reason = "passed", ""
    taken = round(time.monotonic() - start, 1)
    return Result(step.name, outcome, reason, taken, figures, output, errors)


def run_steps(
    steps: Sequence[Step], deadline: float, at_once: int, ended: Callable[[Result], None]
) -> None:
    with ThreadPoolExecutor(at_once) as pool:
        for result in pool.map(lambda step: run_step(step, deadline), steps):
            ended(result)
