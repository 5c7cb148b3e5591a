"""The server when it is short of descriptors or of a reader for its log, and its update key."""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess

import pytest

from fixtures import free_port
from programs import eventually
from seeded_model import write_model
from servers import COMMAND, Server, die_with_parent
from serving import ENDLESS, TEXT, answer, await_log, begin, connect, read_response, rejected
from support import PATIENCE, command


@pytest.fixture
def limited(serve, monkeypatch):
    """Starts a server under those limits of descriptors."""

    def start(soft, hard, **options):
        def prepare():
            die_with_parent()
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

        with monkeypatch.context() as patched:
            patched.setattr("servers.die_with_parent", prepare)
            return serve(on_hand_off_failure="fail", **options)

    return start


@pytest.mark.parametrize("hard", [256, 1024])
def test_idle_connections_stop_neither_health_nor_hand_offs(serve, limited, capfd, hard):
    prefill, decode = serve(), limited(256, hard)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(decode)) for _ in range(300)]
        assert decode.ask("/health")["status"] == "ok"
        answer(decode, prefill.prefill(TEXT, {"prompt": "abc"}))
        closed = select.select(idle, [], [], 0)[0]
        assert closed == idle[: len(closed)]
        assert len(closed) == 0 if hard == 1024 else 172 < len(closed) < 176
    words = [f"lets the server hold {hard // 2} connections", *["closes idle ones"] * (hard == 256)]
    logged = await_log(capfd, len(words), lambda line: " connections" in line)
    assert [w for w, line in zip(words, logged, strict=False) if w in line] == words
    assert sum("closes idle ones" in line for line in logged) == (hard == 256)


def test_when_every_connection_is_busy_the_next_is_refused_and_told_why(limited):
    server = limited(256, 256)
    with contextlib.ExitStack() as stack:
        for _ in range(128):
            stack.enter_context(connect(server)).sendall(b"POST /")
        for _ in range(200):  # These stay open, and still use up no descriptors.
            status, body = read_response(stack.enter_context(begin(server, ENDLESS)))
            assert (status, b"limit of 128 connections" in body) == (503, True)


def test_a_server_whose_output_nobody_reads_serves_and_stops(seeded):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    server, port = Server.__new__(Server), free_port()
    server.url = f"http://127.0.0.1:{port}"
    server.process = subprocess.Popen(
        [COMMAND, "serve", "--model", seeded, "--port", str(port)],
        stdout=writer,
        stderr=writer,
        preexec_fn=die_with_parent,
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with server, os.fdopen(reader), os.fdopen(writer, "w"):
        eventually(listens)
        for _ in range(3):
            answer(server, {"prompt": "abc", "kv_transfer_params": {"do_remote_prefill": True}})
        assert server.metric("kvlane_server_hand_offs_total", "recomputed") == 3
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("source", "api_key"), [("flag", ""), ("file", "sesame"), ("environment", "sesame")]
)
def test_an_update_key_opens_updates_and_nothing_else_does(serve, tmp_path, capfd, source, api_key):
    write_model(tmp_path / "step-1", seed=1)
    (tmp_path / "node.toml").write_text('update_key = "trainer"')
    given = {
        "flag": {"update_key": "trainer"},
        "file": {"config": tmp_path / "node.toml"},
        "environment": {"env": {"KVLANE_UPDATE_KEY": "trainer\r\n"}},
    }
    server = serve(
        update_root=tmp_path, **given[source], **({"api_key": api_key} if api_key else {})
    )
    update, trainer = {"folder": "step-1", "version": "1"}, {"Authorization": "Bearer trainer"}
    for header in ("", "Bearer ", "Bearer sesame", "Bearer traine"):
        with rejected(401, "update key"):
            server.ask("/update_weights", update, {"Authorization": header})
    assert server.ask("/update_weights", update, trainer) == {"weights_version": "1"}
    with rejected(401, "API key") if api_key else contextlib.nullcontext():
        server.ask(TEXT, {"prompt": "x"}, trainer)
    assert "set update_key" not in capfd.readouterr().err


def test_updates_without_a_key_of_their_own_are_warned_of(serve, seeded, capfd):
    serve(update_root=seeded, api_key="sesame")
    await_log(capfd, 1, lambda line: "even through a router; set update_key" in line)
    same = ["--api-key", "sesame", "--update-key", "sesame"]
    assert "equals api_key" in command("serve", "--model", seeded, "--port=0", *same, status=2)
