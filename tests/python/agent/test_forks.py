"""Forked children of a process that has agents. tests/agent has their sockets on every route."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

import kvlane
from support import PATIENCE, make_arrays, make_cache, transports

PRELUDE = """
import os, signal, sys, threading, time, warnings
import kvlane
from support import *
warnings.simplefilter("ignore", DeprecationWarning)
options = {"transport": sys.argv[1], "shared_memory": sys.argv[2] == "True"}

def pair(**options):
    return [kvlane.Agent(make_cache(make_arrays(2)), **options) for _ in range(2)]

def hand_off(prefill, decode):
    pull = decode.pull(prefill.offer("r", [0], 16).ticket, [1], 16)
    pull.wait(PATIENCE)
    return pull

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

prefill, decode = pair(**options)
ended = hand_off(prefill, decode)
"""


def run(program, transport, shared_memory):
    path = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r})"
    arguments = [sys.executable, "-c", path + PRELUDE + program, transport, str(shared_memory)]
    ran = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE)
    assert ran.returncode == 0, ran.stderr
    return ran


@pytest.mark.parametrize("transport", transports())
def test_no_call_hangs_in_a_child_that_was_forked_under_load(transport, shared_memory):
    program = """
running, stop, count = prefill.offer("running", [0], 16), threading.Event(), 0

def load():
    global count
    while not stop.is_set():
        hand_off(prefill, decode)
        count += 1

def try_everything():
    for call in (
        prefill.poll, decode.stats, decode.metrics, running.wait, running.mark_ready,
        lambda: prefill.offer("r", [0], 16), lambda: decode.hold(running.ticket),
        lambda: decode.pull(running.ticket, [], 0),
    ):
        with refused("invalid_argument", "fork"):
            call()
    running.cancel()
    assert (running.done(), running.error, ended.error, ended.bytes) == (False, None, None, 65536)
    kvlane.allocate((4,), "uint8")
    decode.close()

loader = threading.Thread(target=load, daemon=True)
loader.start()
for _ in range(5):
    in_a_child(try_everything)
before = count
while count == before and loader.is_alive():
    time.sleep(0.001)
stop.set()
loader.join()
assert count > before and not running.done()
"""
    assert run(program, transport, shared_memory).stderr == ""


@pytest.mark.parametrize("end", ["agent.close()", "os.kill(os.getpid(), 9)"])
@pytest.mark.parametrize("transport", transports())
def test_a_child_that_lives_on_keeps_no_port_and_no_peer_waiting(remote, transport, end):
    peer = remote(transport=transport, shared_memory=False)
    host, port = peer("agent.address").split(":")
    with kvlane.Agent(make_cache(make_arrays(1)), peer_timeout_seconds=3600) as agent:
        agent.pull(peer("agent.offer('r', [0], 16).ticket"), [0], 16).wait(PATIENCE)
        hold = agent.hold(peer("agent.offer('r', [0], 16).ticket"))
        # The child lives until the fixture closes the pipe that both read.
        waits = "__import__('select').poll()"
        child = peer(
            f"os.fork() or ((p := {waits}).register(0, 0), p.poll({PATIENCE}000), os._exit(0))"
        )
        peer.send(end)
        with pytest.raises(kvlane.Error):
            hold.wait(PATIENCE / 2)
    if "kill" in end:
        peer.process.wait()
    else:
        peer.process.stdout.readline()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, int(port)), PATIENCE)
    kvlane.Agent(make_cache(make_arrays(1)), f"{host}:{port}").close()
    assert Path(f"/proc/{child}/exe").exists()


@pytest.mark.parametrize("transport", ["auto", *transports()])
def test_a_child_makes_agents_of_its_own(transport, shared_memory):
    program = """
def own():
    try:
        print(hand_off(*pair(**options)).transport)
    except kvlane.Error as error:
        print(error)

in_a_child(own)
hand_off(prefill, decode)
hand_off(*pair(**options))
"""
    said = run(program, transport, shared_memory).stdout
    library = transports()[0] if transport == "auto" else transport
    if shared_memory:
        assert said == f"{library} shared memory\n"
    elif transport == "ucx" or transports() == ["ucx"]:
        assert "forked while its parent had a UCX link" in said
    else:
        assert said == "libfabric tcp/lo\n"


@pytest.mark.skipif("ucx" not in transports(), reason="this build has no UCX")
def test_a_childs_ucx_link_that_turns_out_to_need_tcp_fails_by_name():
    program = """
def own():
    peer = Remote(shared_memory=False, env={"UCX_TLS": "tcp"})
    with refused("unsupported", "forked while"):
        pair()[0].pull(peer("agent.offer('r', [0], 16).ticket"), [0], 16).wait(PATIENCE)
    peer.process.communicate()

in_a_child(own)
hand_off(prefill, decode)
"""
    run(program, "ucx", True)
