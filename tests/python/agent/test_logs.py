"""The log, when nobody reads it, at exit and after a fork."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support import PATIENCE, transports

PRELUDE = f"""
import os, sys, time, warnings
sys.path.append({str(Path(__file__).parents[1])!r})
import kvlane
from support import make_arrays, make_cache
warnings.simplefilter("ignore", DeprecationWarning)

def lapse(count, label="r"):
    agent = kvlane.Agent(make_cache(make_arrays(1)), lease_seconds=0.01)
    offers = [agent.offer(label, [0], 16) for _ in range(count)]
    while agent.stats().requests:
        time.sleep(0.01)
    return agent, offers
"""


@contextlib.contextmanager
def started(program, env=None, **streams):
    arguments = [sys.executable, "-c", PRELUDE + program]
    with subprocess.Popen(arguments, env=os.environ | (env or {}), text=True, **streams) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def log_of(program, env=None):
    with started(program, env, stderr=subprocess.PIPE) as process:
        log = process.stderr.read()
        assert process.wait() == 0, log
    return log


@pytest.mark.parametrize("blocking", [True, False])
def test_an_agent_goes_on_while_nobody_reads_and_then_says_what_it_dropped(blocking):
    program = f"""
os.set_blocking(2, {blocking})
for _ in range(2):
    agent, offers = lapse(1000)
    assert {{offer.error.kind for offer in offers}} == {{"expired"}}
print("went on", flush=True)
"""
    with started(program, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "went on\n"
        log = process.stderr.read()
    dropped = sum(map(int, re.findall(r"dropped (\d+) log lines", log)))
    assert (dropped > 0, dropped + log.count("failed (expired)")) == (True, 2000)


def test_a_burst_loses_no_line_and_the_last_get_out_at_exit(tmp_path):
    with (tmp_path / "log").open("w") as log, started("lapse(10000)", stderr=log) as process:
        assert process.wait() == 0
    assert (tmp_path / "log").read_text().count("failed (expired)") == 10000


def test_a_child_writes_its_own_lines_and_not_its_parents():
    program = """
agent, _ = lapse(2000, "parent")
if os.fork() == 0:
    agent, [offer] = lapse(1, "child")
    offer.error
    os._exit(0)
os.wait()
"""
    log = log_of(program)
    assert (log.count('request "parent"'), log.count('request "child"')) == (2000, 1)


@pytest.mark.parametrize("transport", transports())
def test_a_librarys_own_lines_are_written_but_never_waited_for(transport):
    program = f"""
reader, writer = os.pipe()
kept = os.dup(2)
os.set_blocking(writer, False)
os.write(writer, b"\\n" * (1 << 20))
os.set_blocking(writer, True)
for stream in (1, 2):
    os.dup2(writer, stream)
options = {{"transport": {transport!r}, "shared_memory": False}}
prefill, decode = (kvlane.Agent(make_cache(make_arrays(1)), **options) for _ in range(2))
decode.pull(prefill.offer("r", [0], 16).ticket, [0], 16).wait()
for stream in (1, 2):
    os.dup2(kept, stream)
os.close(writer)
while os.read(reader, 1 << 16):
    pass
"""
    level = {"UCX_LOG_LEVEL": "debug"} if transport == "ucx" else {"FI_LOG_LEVEL": "info"}
    name = "UCX" if transport == "ucx" else transport
    assert f"[kvlane] [debug] {name}: " in log_of(program, level)
