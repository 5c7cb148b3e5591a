"""The commands of docs/sglang.md, on two hosts."""

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path

from namespaces import two_hosts
from programs import Program, eventually
from sglang_servers import DECODE_ON_THE_CPU, ENVIRONMENT, ON_THE_CPU
from support import ROOT

PAGE = (ROOT / "docs/sglang.md").read_text()


def test_an_operator_switches_to_kvlane(real_model, tmp_path, monkeypatch):
    secret, prefill, decode, router, ask, look = re.findall(r"```sh\n(.*?)\n```", PAGE, re.S)
    monkeypatch.chdir(tmp_path)
    # On one machine, only the network can show that the addresses are right.
    env = ENVIRONMENT | {"SGLANG_KVLANE_OPTIONS": '{"shared_memory": false}'}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with two_hosts() as (first, second), contextlib.ExitStack() as stack:

        def start(host, command, *flags):
            script = f"unset KVLANE_SECRET; {command} {shlex.join(flags)}"
            return stack.enter_context(Program(*host.launcher, "sh", "-c", script, env=env))

        def answers(command):
            assert all(program.process.poll() is None for program in programs)
            process = second.start("sh", "-c", command)
            return process.communicate()[0]

        first.run("sh", "-c", secret)
        programs = [
            start(first, prefill, *ON_THE_CPU),
            start(second, decode, *ON_THE_CPU, *DECODE_ON_THE_CPU),
            start(second, router),
        ]
        before = second.received("cable0")
        eventually(lambda: "Paris" in answers(ask))
        [line] = answers(look).splitlines()
        assert 'transport="ucx tcp/cable0"' in line
        assert second.received("cable0") - before > float(line.split()[-1]) > 30 * 23040
