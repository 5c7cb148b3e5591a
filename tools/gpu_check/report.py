"""The results so far: in a JSON file that is always whole, and at the end as a summary."""

import json
import platform
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from .steps import Result

# The exit status of each verdict.
VERDICTS = {"passed": 0, "failed": 1, "no GPU": 2, "incomplete": 3}
_MOST_OUTPUT = 20_000  # Characters of each of a step's outputs, from its end.
_FAILURES_SHOWN = 5
_LINES_SHOWN = 12


class Report:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._stages: dict[str, list[Result]] = {}
        self.gpu = ""
        self._write("incomplete")

    def add(self, stage: str, result: Result) -> None:
        result.output, result.errors = result.output[-_MOST_OUTPUT:], result.errors[-_MOST_OUTPUT:]
        self._stages.setdefault(stage, []).append(result)
        self._write("incomplete")
        if result.outcome != "passed":
            print(f"{result.outcome}: {result.name} ({result.reason})", flush=True)

    def _results(self) -> list[Result]:
        return [result for results in self._stages.values() for result in results]

    def _write(self, verdict: str) -> None:
        stages = {name: list(map(asdict, results)) for name, results in self._stages.items()}
        machine = {"gpu": self.gpu, "python": platform.python_version()}
        draft = self._file.with_name(self._file.name + ".partial")
        draft.write_text(json.dumps({"verdict": verdict, **machine, "stages": stages}, indent=1))
        draft.replace(self._file)

    def end_without_gpu(self) -> int:
        self._write("no GPU")
        return VERDICTS["no GPU"]

    def end(self) -> int:
        """Prints the summary, and returns the exit status."""
        results = self._results()
        failures = [result for result in results if result.outcome in ("failed", "timed out")]
        for result in failures[:_FAILURES_SHOWN]:
            print(f"\n--- {result.name}")
            for text in (result.output, result.errors):
                print(*text.splitlines(keepends=True)[-_LINES_SHOWN:], sep="", end="")
        print(f"\n{self.gpu}")
        for stage, own in self._stages.items():
            counts = Counter(result.outcome for result in own)
            print(f"{stage}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
            for result in own:
                if result.figures:
                    figures = ", ".join(f"{key} {value}" for key, value in result.figures.items())
                    print(f"  {result.name}\n    {figures}")
        whole = results and all(result.outcome == "passed" for result in results)
        verdict = "failed" if failures else "passed" if whole else "incomplete"
        self._write(verdict)
        print(f"\nthe GPU check: {verdict}; all results are in {self._file}")
        return VERDICTS[verdict]
