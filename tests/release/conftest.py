"""Each release and today's code, in processes of their own. `./dev test release` builds them."""

import contextlib
import functools
import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from fixtures import isolate_environment
from servers import die_with_parent

HERE = Path(__file__).parent
COMMITS = [line for line in (HERE / "releases.txt").read_text().split("\n") if line[:1].isalnum()]

isolate_environment()


class Version:
    """A built tree of kvlane's sources, with program.py running on it."""

    def __init__(self, root):
        self.root, self.command = root, root / "build/kvlane"
        self.numbers = itertools.count()
        self.process = subprocess.Popen(
            [sys.executable, HERE / "program.py", root],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(root / "build/python")},
            preexec_fn=die_with_parent,
        )

    def call(self, number, name, /, *arguments, **options):
        pickle.dump((number, name, arguments, options), self.process.stdin)
        self.process.stdin.flush()
        assert self.process.stdout.peek(1), f"{self.root}: exited with {self.process.wait()}"
        result, failure = pickle.load(self.process.stdout)
        assert failure is None, f"{self.root}: {failure}"
        return result

    def close(self):
        self.process.kill()
        self.process.communicate()


class Proxy:
    """An object of one of program.py's classes."""

    def __init__(self, version, kind, /, *arguments, **options):
        self._call = functools.partial(version.call, next(version.numbers))
        self._call(kind, *arguments, **options)

    def __getattr__(self, method):
        return functools.partial(self._call, method)


@pytest.fixture(scope="session")
def today():
    with contextlib.closing(Version(HERE.parents[1])) as version:
        yield version


@pytest.fixture(scope="session", params=COMMITS, ids=lambda commit: commit[:7])
def release(request):
    root = Path(os.environ["KVLANE_TEST_RELEASES"]).resolve() / request.param
    with contextlib.closing(Version(root)) as version:
        yield version


@pytest.fixture(params=["to_today", "to_release"])
def versions(request, release, today):
    """Prefill's and decode's."""
    return (release, today) if request.param == "to_today" else (today, release)


@pytest.fixture
def make():
    """`make(version, kind, ...)` makes an object there, which is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(Proxy(*a, **k)))


@pytest.fixture
def secret_file(tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdef" * 2 + "\n")
    return tmp_path / "secret"
