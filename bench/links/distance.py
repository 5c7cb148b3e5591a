"""A long round trip, made by a process that holds back the packets between two TUN devices."""

import argparse
import collections
import contextlib
import fcntl
import os
import select
import socket
import statistics
import struct
import time
from pathlib import Path

import numpy as np

from links import hosts
from links.hosts import LIBRARIES, Figures

TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
BLOCKS = 8192  # 512 MiB.
THERE, HERE = "10.1.0.1", "10.1.0.2"

ends: list[int] = []  # In the delaying process.
streams: list[tuple[socket.socket, hosts.Pool]] = []  # On prefill's host.


def make_devices() -> None:
    for name in (b"near", b"far"):
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH", name, TUN_WITHOUT_HEADER))


def delay_packets(seconds: float) -> None:
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        wait = max(0, held[0][0] - time.monotonic()) if held else None
        for end in select.select(ends, [], [], wait)[0]:
            held.append((time.monotonic() + seconds, sum(ends) - end, os.read(end, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


def tune(device: str, address: str, gigabits: float) -> None:
    hosts.shell(f"ip link set {device} mtu 65000 txqueuelen 10000")
    hosts.bring_up(device, address, gigabits, queue_ms=400)
    for name in ("tcp_rmem", "tcp_wmem"):
        Path("/proc/sys/net/ipv4", name).write_text(f"4096 131072 {256 << 20}")
    Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle").write_text("0")


def open_stream(port: int) -> None:
    streams.append((socket.create_connection((HERE, port)), hosts.make_values(BLOCKS)))


def send_when_asked() -> None:
    stream, values = streams[-1]
    stream.recv(1)
    stream.sendall(values.data)


def time_stream(other: hosts.Helper, stream: socket.socket, pool: hosts.Pool) -> float:
    other.begin(send_when_asked)
    start, rest = time.perf_counter(), pool.data.cast("B")
    stream.send(b"?")
    while rest:
        rest = rest[stream.recv_into(rest) :]
    seconds = time.perf_counter() - start
    other.result()
    return seconds


def distance(options: argparse.Namespace) -> Figures:
    values = hosts.make_values(BLOCKS)
    pool = np.zeros_like(values)
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(hosts.prefill_host())
        line = stack.enter_context(contextlib.closing(hosts.Helper([])))
        line(make_devices)
        hosts.shell(f"ip link set far netns {other.process.pid}")
        tune("near", HERE, options.gigabits)
        other(tune, "far", THERE, options.gigabits)
        line.begin(delay_packets, options.round_trip_ms / 2000)
        listener = stack.enter_context(socket.create_server((HERE, 0)))
        other(open_stream, listener.getsockname()[1])
        stream = stack.enter_context(listener.accept()[0])
        for library in LIBRARIES:
            settings = {"transport": library, "staging_bytes": options.staging_mib << 20}
            prefill = other(hosts.start_prefill, BLOCKS, THERE, **settings)
            ours, plain = [], []
            with hosts.make_agent(pool, HERE, **settings) as decode:
                for _ in range(1 + options.rounds):
                    seconds, route = hosts.pull(decode, other(hosts.offer, prefill, BLOCKS), BLOCKS)
                    ours.append(seconds)
                    hosts.check_and_clear(pool, values)
                    plain.append(time_stream(other, stream, pool))
                    hosts.check_and_clear(pool, values)
            ratios = [b / a for a, b in zip(ours[1:], plain[1:], strict=True)]
            yield {
                "route": route,
                "gbit_per_s": pool.nbytes * 8e-9 / statistics.median(ours[1:]),
                "one_stream_gbit_per_s": pool.nbytes * 8e-9 / statistics.median(plain[1:]),
                "ratio": statistics.median(ratios),
                "least_ratio": min(ratios),
            }
