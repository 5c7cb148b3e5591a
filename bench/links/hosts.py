"""This process is decode's host. Prefill's is another process, in another namespace."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

import kvlane

CONTROL, CABLES = "control", ("e0", "e1", "e2", "e3")
LIBRARIES = ("ucx", "libfabric")
BLOCK = (16, 8, 512)  # 64 KiB.
ROLE = "KVLANE_LINKS_ROLE"

Pool: TypeAlias = Any  # A NumPy array.
Figures: TypeAlias = Iterator[dict[str, Any]]
P = ParamSpec("P")
T = TypeVar("T")


def print_figures(rows: Figures) -> None:
    for figures in rows:
        rounded = {k: round(v, 2) if isinstance(v, float) else v for k, v in figures.items()}
        print(json.dumps(rounded), flush=True)


def shell(*commands: str) -> None:
    subprocess.run(["sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin\n" + "\n".join(commands)], check=True)


def apart() -> list[str]:
    """Runs a command in a namespace without a way out. UCX finds its devices in /sys."""
    user = ["--map-root-user"] if os.geteuid() else []
    mount = ["sh", "-ec", 'mount -t sysfs sysfs /sys; exec "$@"', "-"]
    plain = ["env", "-u", "UCX_NET_DEVICES", "-u", "FI_TCP_IFACE"]
    return ["unshare", "--net", "--mount", *user, *mount, *plain]


class Helper:
    """Another process of this program, which calls the functions that it is sent."""

    def __init__(self, launcher: list[str]) -> None:
        command = [*launcher, "env", f"{ROLE}=helper", sys.executable, "-m", "links"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self(os.getpid)

    def begin(self, function: Callable[P, Any], *args: P.args, **kwargs: P.kwargs) -> None:
        assert self.process.stdin
        pickle.dump((function, args, kwargs), self.process.stdin)
        self.process.stdin.flush()

    def result(self) -> Any:
        assert self.process.stdout
        return pickle.load(self.process.stdout)

    def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        self.begin(function, *args, **kwargs)
        result: T = self.result()
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def help_out() -> None:
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            pickle.dump(function(*args, **kwargs), sys.stdout.buffer)
            sys.stdout.buffer.flush()


def bring_up(device: str, address: str, gigabits: float, queue_ms: int = 20) -> None:
    shell(
        "ip link set lo up", f"ip address add {address}/24 dev {device}", f"ip link set {device} up"
    )
    if gigabits:
        rate = f"rate {gigabits}gbit burst 1mb latency {queue_ms}ms"
        shell(f"tc qdisc add dev {device} root tbf {rate}")


@contextlib.contextmanager
def prefill_host(gigabits: float = 0) -> Iterator[Helper]:
    """It is 10.0.N.1 on cable number N, and this host is 10.0.N.2. The control cable is first."""
    with contextlib.closing(Helper(apart())) as other:
        cables = (CONTROL, *CABLES)
        for number, cable in enumerate(cables):
            shell(f"ip link add name {cable} type veth peer name {cable} netns {other.process.pid}")
            other(bring_up, cable, f"10.0.{number}.1", gigabits)
            bring_up(cable, f"10.0.{number}.2", gigabits)
        wait = [f"until ip link show {c} | grep -q 'state UP'; do sleep 0.05; done" for c in cables]
        shell(*wait)
        other(shell, *wait)
        yield other
        shell(*(f"ip link delete {cable}" for cable in cables))


def make_values(blocks: int) -> Pool:
    return np.random.default_rng(0).integers(0, 256, (blocks, *BLOCK), np.uint8)


def make_agent(pool: Pool, host: str, **options: Any) -> kvlane.Agent:
    return kvlane.Agent(kvlane.Cache([(pool,)]), f"{host}:0", shared_memory=False, **options)


agents: list[kvlane.Agent] = []  # In a helper.


def start_prefill(blocks: int, host: str = "10.0.0.1", **options: Any) -> int:
    agents.append(make_agent(make_values(blocks), host, **options))
    return len(agents) - 1


def offer(prefill: int, blocks: int, readers: int = 1) -> str:
    return agents[prefill].offer("bench", range(blocks), blocks * BLOCK[0], readers=readers).ticket


def pull(decode: kvlane.Agent, ticket: str, blocks: int) -> tuple[float, str]:
    """Returns the seconds and the route."""
    start = time.perf_counter()
    pulled = decode.pull(ticket, range(blocks), blocks * BLOCK[0])
    pulled.wait()
    return time.perf_counter() - start, pulled.transport


def check_and_clear(pool: Pool, values: Pool) -> None:
    if not np.array_equal(pool, values):
        sys.exit("a byte is wrong")
    pool.fill(0)
