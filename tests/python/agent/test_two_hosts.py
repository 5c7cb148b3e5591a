"""`kvlane bench --listen` and `--connect`, between network namespaces with two cables."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from support import PATIENCE, ROOT, transports

CABLES = ["cable0", "cable1"]


class Host:
    """Its namespace has no name and no way out, and goes with its process."""

    def __init__(self, stack):
        self.stack = stack
        self.holder = self.spawn("unshare", "--net", "sh", "-c", "echo; exec cat")
        if not self.holder.stdout.readline():
            pytest.skip("it needs the right to make network namespaces")

    def spawn(self, *command):
        env = {k: v for k, v in os.environ.items() if k not in ("UCX_NET_DEVICES", "FI_TCP_IFACE")}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env["KVLANE_SECRET"] = "the secret of two hosts"
        process = self.stack.enter_context(subprocess.Popen(command, text=True, env=env, **pipes))
        self.stack.callback(process.kill)
        return process

    def start(self, *command):
        # UCX looks for devices in /sys, which shows those of the namespace that mounted it.
        own_sys = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sys /sys && exec "$@"', "-"]
        return self.spawn("nsenter", "--net", f"--target={self.holder.pid}", *own_sys, *command)

    def run(self, *command):
        process = self.start(*command)
        output, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, errors
        return output

    def received(self, cable):
        lines = Path(f"/proc/{self.holder.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if cable in line)


@pytest.fixture
def hosts():
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("it needs iproute2 and util-linux")
    with contextlib.ExitStack() as stack:
        pair = Host(stack), Host(stack)
        for net, cable in enumerate(CABLES):
            add = f"ip link add {cable} type veth peer name {cable} netns {pair[1].holder.pid}"
            pair[0].run(*add.split())
            for number, host in enumerate(pair, 1):
                host.run("ip", "address", "add", f"10.0.{net}.{number}/24", "dev", cable)
                host.run("ip", "link", "set", cable, "up")
        for host in pair:
            host.run("ip", "link", "set", "lo", "up")
            while host.run("ip", "link").count("state UP") < len(CABLES):
                time.sleep(0.05)
        yield pair


@pytest.mark.parametrize("transport", transports())
@pytest.mark.parametrize("path", ["packed", "direct"])
def test_a_link_uses_every_device_that_is_named(hosts, transport, path):
    prefill, decode = hosts
    bench = [ROOT / "build/kvlane", "bench", f"--transport={transport}", f"--path={path}"]
    bench += ["--devices", ",".join(CABLES), "--data-ports=7200-7209"]
    listener = prefill.start(*bench, "--listen=0.0.0.0:7100")
    assert "Waiting on" in listener.stderr.readline()

    flags = ["--mib=32", "--block-size=256", "--rounds=1", "--json"]
    (row,) = json.loads(decode.run(*bench, "--connect=10.0.0.1:7100", *flags))["results"]

    assert listener.wait(PATIENCE) == 0
    assert row["path"].startswith(transport)
    assert row["path"].endswith("direct") == (path == "direct")
    assert all(f"tcp/{cable}" in row["path"] for cable in CABLES)
    received = [decode.received(cable) for cable in CABLES]
    assert min(received) > row["bytes"] / 4
