"""Caches with known contents, and kvlane in other processes."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import kvlane

ROOT = Path(__file__).parents[2]
PATIENCE = 60
BLOCK_SIZE = 16


def make_arrays(blocks, seed=None, heads=8, head_size=128):
    """[layer, plane, block, token, head, dim]: 64 KiB a block, random or else zero."""
    shape = (2, 2, blocks, BLOCK_SIZE, heads, head_size)
    if seed is None:
        return np.zeros(shape, np.uint8)
    return np.frombuffer(np.random.default_rng(seed).bytes(np.prod(shape)), np.uint8).reshape(shape)


def make_cache(arrays, **options):
    return kvlane.Cache([tuple(layer) for layer in arrays], **options)


@contextlib.contextmanager
def refused(kind, words=""):
    with pytest.raises(kvlane.Error) as caught:
        yield
    assert (caught.value.kind, words in str(caught.value)) == (kind, True), caught.value


def command(*arguments, status=0, env=None, quiet=True):
    """What the kvlane command prints. A `quiet` success prints nothing to standard error."""
    run = subprocess.run(
        [ROOT / "build/kvlane", *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=120,
        check=False,
    )
    assert run.returncode == status, run.stderr
    assert status != 0 or not quiet or run.stderr == ""
    return run.stdout + run.stderr


@functools.cache
def transports():
    """Those in this build."""

    def is_built_in(transport):
        try:
            kvlane.Agent(make_cache(make_arrays(1)), transport=transport).close()
        except kvlane.Error as error:
            return "this build has no" not in str(error)
        return True

    return list(filter(is_built_in, ["ucx", "libfabric"]))


def sockets_of(pid):
    """For each of its TCP sockets: the host in hexadecimal, the port, and whether it listens."""
    own = {str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    rows = [(*row[1].split(":"), row[3]) for row in rows if f"socket:[{row[9]}]" in own]
    return [(host, int(port, 16), state == "0A") for host, port, state in rows]


class Remote:
    """Another process, which evaluates expressions on `agent` and `arrays`.

    Beside the agent's options it takes `mappable`, `writable` (seeded arrays are not), and the
    number of a `user` and group to become.
    """

    def __init__(self, blocks=4, seed=None, env=None, launcher=(), **options):
        self.process = subprocess.Popen(
            [*launcher, sys.executable, __file__, json.dumps([blocks, seed, options])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, **(env or {})},
        )

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def __call__(self, expression):
        self.send(expression)
        return json.loads(self.process.stdout.readline())

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)
        yield
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def remote():
    """Starts agents in processes of their own, and ends them after the test."""
    started = []

    def start(**options):
        started.append(Remote(**options))
        return started[-1]

    yield start
    for peer in started:
        peer.process.kill()
        peer.process.communicate()


def digest(arrays):
    return zlib.crc32(arrays)


def failure_of(request):
    """Waits for it. None, if it has succeeded."""
    try:
        request.wait()
    except kvlane.Error as error:
        return {"kind": error.kind, "recovery": error.recovery, "message": str(error)}
    return None


def memory_of(pid, field):
    """A line of its status, such as VmRSS, in MiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def serve():
    blocks, seed, options = json.loads(sys.argv[1])
    arrays = make_arrays(blocks, seed)
    if user := options.pop("user", None):
        make_arrays(1, seed=1)  # That user may be unable to read NumPy's modules.
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    if options.pop("writable", False):
        arrays = arrays.copy()
    if options.pop("mappable", False):
        private, arrays = arrays, np.asarray(kvlane.allocate(arrays.shape, arrays.dtype))
        arrays[:] = private
    # Never closed, as in a program that just ends.
    another = functools.partial(kvlane.Agent, make_cache(arrays), **options)
    names = {**globals(), "arrays": arrays, "agent": another(), "another_agent": another}
    for line in sys.stdin:
        print(json.dumps(eval(line, names), default=repr), flush=True)


if __name__ == "__main__":
    serve()
