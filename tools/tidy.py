"""Runs clang-tidy on C++ files in parallel, and skips those that have passed as they are now.

Headers are checked through the sources that include them; one that none includes is an error.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Checked:
    inputs: set[Path]
    complaints: str


def inputs_of(command: str, directory: str) -> set[Path]:
    """The source and every header that it includes, as the compiler finds them."""
    words = shlex.split(command)
    output = words.index("-o")
    del words[output : output + 2]
    rule = subprocess.run(
        [*words, "-M", "-MT", "x"], cwd=directory, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return {Path(directory, name).resolve() for name in shlex.split(rule.replace("\\\n", " "))[1:]}


def check(entry: dict[str, str], tidy: list[str], version: bytes, cache: Path) -> Checked:
    inputs = inputs_of(entry["command"], entry["directory"])
    # Without the checkout's own path, so that another clone finds the same stamps.
    digest = hashlib.sha256(version + entry["command"].replace(str(ROOT), "").encode())
    configs = (folder / ".clang-tidy" for folder in Path(entry["file"]).parents)
    contents = [path.read_bytes() for path in (*inputs, *filter(Path.exists, configs))]
    for content in sorted(contents):
        digest.update(content)
    stamp = cache / digest.hexdigest()
    if stamp.exists():
        return Checked(inputs, "")

    run = subprocess.run([*tidy, entry["file"]], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        return Checked(inputs, run.stdout or run.stderr or f"clang-tidy died on {entry['file']}")
    stamp.touch()
    return Checked(inputs, "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    parser.add_argument("--clang-tidy", default="clang-tidy")
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()

    args.cache.mkdir(parents=True, exist_ok=True)
    files = {file.resolve() for file in args.files if file.suffix != ".cu"}
    database = json.loads((args.build / "compile_commands.json").read_text())
    entries = [entry for entry in database if Path(entry["file"]).resolve() in files]
    tidy = [args.clang_tidy, "-p", str(args.build), "--quiet"]
    version = subprocess.check_output([args.clang_tidy, "--version"])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda entry: check(entry, tidy, version, args.cache), entries))

    complaints = [result.complaints for result in results if result.complaints]
    unchecked = files.difference(*(result.inputs for result in results))
    complaints += [f"{file} is in no build target, so it wasn't checked" for file in unchecked]
    print(*complaints, f"clang-tidy: {len(files)} files, {len(complaints)} with errors", sep="\n")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
