"""An agent and its process: environment, ports, signals and exit. For faults, see tests/faults."""

import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import kvlane
from programs import eventually
from support import PATIENCE, make_arrays, make_cache, sockets_of, transports


def pull_and_check(agent, arrays, peer, seed):
    arrays[:, :, :2] = 0
    pull = agent.pull(peer("agent.offer('r', [3, 1], 32).ticket"), [0, 1], 32)
    pull.wait(PATIENCE)
    assert np.array_equal(arrays[:, :, :2], make_arrays(4, seed)[:, :, [3, 1]])
    return pull


def test_a_reader_that_just_exits_still_releases_the_offer(remote):
    with kvlane.Agent(make_cache(make_arrays(4, seed=1))) as agent:
        offer, reader = agent.offer("r", [0], 16), remote()
        reader.send(f"agent.pull({offer.ticket!r}, [], 0), exit()")
        assert reader.process.wait(PATIENCE) == 0
        offer.wait(10)


@pytest.mark.parametrize(
    ("env", "transport"),
    [
        ({}, "ucx shared memory"),
        ({"UCX_TLS": "tcp"}, "ucx tcp/lo"),
        ({"UCX_TLS": "sm"}, "ucx shared memory"),
    ],
)
def test_ucx_variables_are_honoured(remote, env, transport):
    arrays = make_arrays(2)
    with kvlane.Agent(make_cache(arrays)) as agent:
        assert pull_and_check(agent, arrays, remote(seed=1, env=env), seed=1).transport == transport


@pytest.mark.parametrize("setting", ["UCX_TCP_RX_SEG_SIZE=64K", "UCX_TCP_TX_SEG_SIZE=1M"])
def test_one_tcp_segment_size_may_be_set_alone(remote, setting):
    options = {"env": dict([setting.split("=")]), "shared_memory": False, "blocks": 32}
    ticket = remote(seed=1, **options)("agent.offer('r', range(32), 512).ticket")
    reply = remote(**options)(f"agent.pull({ticket!r}, range(32), 512).wait(), int(arrays.sum())")
    assert reply == [None, make_arrays(32, seed=1).sum()]


def failure_of_pull(reader, offer):
    reader(f"(pull := agent.pull({offer.ticket!r}, [0, 1], 32))")
    with pytest.raises(kvlane.Error):
        offer.wait(PATIENCE)
    return reader("pull.cancel(), pull.error.kind, str(pull.error)")[1:]


def test_tcp_segments_too_large_for_the_reader_are_refused_by_name(remote):
    reader = remote(env={"UCX_TCP_RX_SEG_SIZE": "64K"}, shared_memory=False)
    with kvlane.Agent(make_cache(make_arrays(2))) as agent:
        kind, message = failure_of_pull(reader, agent.offer("r", [0, 1], 32))
    assert (kind, "UCX_TCP_RX_SEG_SIZE only 65536" in message) == ("mismatch", True)


def test_a_daemon_thread_inside_a_copy_does_not_spoil_the_exit():
    program = """
import threading, time, kvlane
def copy_forever(src=bytes(1 << 16), dst=bytearray(1 << 16)):
    while True:
        kvlane.insert_blocks_to_device(src, dst, range(1 << 16), range(1 << 16))
for _ in range(3):
    threading.Thread(target=copy_forever, daemon=True).start()
time.sleep(0.2)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=PATIENCE).returncode == 0


def test_importing_kvlane_leaves_sighup_alone():
    program = (
        "import signal; signal.signal(1, signal.SIG_DFL); import kvlane; signal.raise_signal(1)"
    )
    run = subprocess.run([sys.executable, "-c", program], timeout=PATIENCE)
    assert run.returncode == -signal.SIGHUP


@pytest.mark.parametrize("transport", transports())
def test_by_default_every_port_is_on_loopback(remote, monkeypatch, transport):
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.delenv("FI_TCP_IFACE")
    peer, arrays = remote(seed=1, shared_memory=False, transport=transport), make_arrays(2)
    with kvlane.Agent(make_cache(arrays)) as agent:
        pull_and_check(agent, arrays, peer, seed=1)
        hosts = [host for host, _, _ in sockets_of(peer.process.pid)]
    assert len(hosts) >= 4  # A listener and a connection each, for control and for data.
    assert set(hosts) == {"0100007F"}


@pytest.mark.parametrize(
    "greeting", [b"GET / HTTP/1.1\r\n\r\n", struct.pack("<I", 3) + b"abc", b"\0\0\0\0"]
)
def test_a_client_of_another_protocol_is_told_so_and_harms_nothing(remote, greeting):
    peer, arrays = remote(seed=1), make_arrays(2)
    host, port = peer("agent.address").split(":")
    with socket.create_connection((host, int(port)), PATIENCE) as client:
        client.sendall(greeting)
        assert b'"kind":"corrupt"' in client.makefile("rb").read()
    with kvlane.Agent(make_cache(arrays)) as agent:
        pull_and_check(agent, arrays, peer, seed=1)


@pytest.mark.parametrize("transport", transports())
def test_an_idle_agent_sleeps(remote, shared_memory, transport):
    def wakeups():
        lines = (
            line.split()
            for task in Path(f"/proc/{peer.process.pid}/task").iterdir()
            if task.name != str(peer.process.pid)
            for line in (task / "status").read_text().splitlines()
        )
        return sum(int(words[1]) for words in lines if words[0].endswith("ctxt_switches:"))

    def states():
        tasks = Path(f"/proc/{peer.process.pid}/task").iterdir()
        return {(task / "stat").read_text().rpartition(")")[2].split()[0] for task in tasks}

    peer, arrays = remote(seed=1, transport=transport), make_arrays(2)
    with kvlane.Agent(make_cache(arrays), shared_memory=shared_memory) as agent:
        pull_and_check(agent, arrays, peer, seed=1)
        time.sleep(0.3)
        before = wakeups()
        time.sleep(1)
        assert wakeups() - before < 10
        eventually(lambda: states() == {"S"}, PATIENCE)  # One look may meet a heartbeat.
