"""Two network namespaces, and the cables between them."""

import contextlib
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from support import PATIENCE

CABLES = ["cable0", "cable1"]  # On the nets 10.0.0 and 10.0.1.
CONTROL = "control"  # On 10.0.2.


class Host:
    """Its namespace has no name and no way out, and goes with its process."""

    def __init__(self, stack):
        self.stack = stack
        self.holder = self.spawn("unshare", "--net", "sh", "-c", "echo; exec cat")
        if not self.holder.stdout.readline():
            pytest.skip("it needs the right to make network namespaces")

    def spawn(self, *command):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self.stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self.stack.callback(process.kill)
        return process

    @property
    def launcher(self):
        # UCX looks for devices in /sys, which shows those of the namespace that mounted it.
        own_sys = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sys /sys && exec "$@"', "-"]
        plain = ["env", "-u", "UCX_NET_DEVICES", "-u", "FI_TCP_IFACE", f"KVLANE_SECRET={'s' * 32}"]
        return ["nsenter", "--net", f"--target={self.holder.pid}", *own_sys, *plain]

    def start(self, *command):
        return self.spawn(*self.launcher, *command)

    def run(self, *command):
        process = self.start(*command)
        output, errors = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, errors
        return output

    def received(self, cable):
        lines = Path(f"/proc/{self.holder.pid}/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if cable in line)


def lay_cable(pair, cable, net):
    add = f"ip link add name {cable} type veth peer name {cable} netns {pair[1].holder.pid}"
    pair[0].run(*add.split())
    for number, host in enumerate(pair, 1):
        host.run("ip", "address", "add", f"10.0.{net}.{number}/24", "dev", cable)
        host.run("ip", "link", "set", cable, "up")


@contextlib.contextmanager
def two_hosts():
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        pytest.skip("it needs iproute2 and util-linux")
    with contextlib.ExitStack() as stack:
        pair = Host(stack), Host(stack)
        for net, cable in enumerate([*CABLES, CONTROL]):
            lay_cable(pair, cable, net)
        for host in pair:
            host.run("ip", "link", "set", "lo", "up")
            while host.run("ip", "link").count("state UP") <= len(CABLES):
                time.sleep(0.05)
        yield pair
