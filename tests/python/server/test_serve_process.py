"""The server's connections, limits, options and end."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import make_config, write_folder
from programs import eventually
from serving import (
    ENDLESS,
    GREEDY,
    TEXT,
    answer,
    await_idle,
    begin,
    connect,
    post,
    read_response,
    rejected,
)
from support import PATIENCE, ROOT, command


def test_a_full_pool_queues_up_to_the_limit_and_a_hang_up_frees_its_blocks(serve):
    server = serve(cache_tokens=60002, max_queued=2)
    running = begin(server, ENDLESS)
    eventually(lambda: server.metric("vllm:kv_cache_usage_perc") == 1)
    leaving, staying = (begin(server, {**GREEDY, "prompt": "a"}) for _ in range(2))
    eventually(lambda: server.ask("/get_load") == {"load": 3})
    with rejected(429, "queue of 2"):
        answer(server, {"prompt": "a"})
    leaving.close()
    eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
    running.close()
    assert read_response(staying)[0] == 200

    stream = server.stream(TEXT, ENDLESS)
    next(stream)
    stream.close()
    await_idle(server)
    assert server.metric("kvlane_server_generated_tokens_total") < 60000
    assert server.metric("kvlane_server_prompt_tokens_total") == 5


def test_connections_speak_http(serve):
    server, body = serve(), {**GREEDY, "prompt": "a"}
    with connect(server) as client:
        client.sendall(post(body) + post(body | {"stream": True}, headers="Connection: close\r\n"))
        both = client.makefile("rb").read()
        assert (both.count(b"HTTP/1.1 200 OK"), both.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")) == (
            2,
            True,
        )
    with connect(server) as client:
        head, text = post(body, headers="Expect: 100-continue\r\n").split(b"\r\n\r\n")
        client.sendall(head + b"\r\n\r\n")
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(text)
        assert read_response(client)[0] == 200
        chunked = f"POST {TEXT} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n{len(text):x}\r\n"
        for byte in chunked.encode() + text + b"\r\n0\r\n\r\n":
            client.send(bytes([byte]))
        assert read_response(client)[0] == 200
    with connect(server) as client:
        client.sendall(post(body | {"stream": True}, "1.0"))
        assert client.makefile("rb").read().endswith(b"\n\ndata: [DONE]\n\n")


def test_what_is_too_large_too_slow_or_not_http_is_cut_off(serve):
    server = serve(max_body_bytes=1000, idle_seconds=1, cache_tokens=60002)
    with rejected(413, "limit of 1000 bytes"):
        server.ask(TEXT, {"prompt": "x" * 3_000_000})
    for sent, status in [
        (b"hello there\r\n\r\n", 400),
        (post({}, headers="A: b\r\n" * 20000), 431),
    ]:
        with connect(server) as client:
            client.sendall(sent)
            assert read_response(client)[0] == status
    waiting = begin(server, ENDLESS)
    eventually(lambda: server.metric("vllm:num_requests_running") == 1)
    silent, partial = connect(server), connect(server)
    partial.sendall(post({"prompt": "x"})[:-1])
    assert silent.recv(1) == partial.recv(1) == b""
    assert server.metric("vllm:num_requests_running") == 1  # The model's time isn't idle time.
    waiting.close()


def test_an_api_key_guards_all_but_health_and_metrics(serve, seeded):
    server = serve(env={"KVLANE_API_KEY": "sesame\n"}, update_root=seeded)
    assert server.ask("/health")["status"] == "ok"
    assert server.metrics()
    for path, body in [("/v1/models", None), (TEXT, {"prompt": "x"}), ("/update_weights", {})]:
        for header in ("", "Bearer sesam", "Bearer sesamE", "sesame"):
            with rejected(401, "API key"):
                server.ask(path, body, {"Authorization": header})
    assert server.ask(TEXT, {"prompt": "x"}, {"Authorization": "bearer sesame"})["choices"]


def test_sigterm_finishes_requests_and_offers_and_takes_no_more(serve):
    server = serve(drain_seconds=3600, lease_seconds=3000)
    decode = serve(on_hand_off_failure="fail")
    offered = server.prefill(TEXT, {"prompt": "abc"})
    idle = connect(server)
    stream = server.stream(TEXT, ENDLESS | {"max_tokens": 1000})
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    with rejected(503, "shutting down"):
        eventually(lambda: not server.ask("/health"), PATIENCE)
    assert len(list(stream)) == 1000
    with rejected(503, "shutting down"):
        server.ask(TEXT, {"prompt": "x"})
    answer(decode, offered)
    assert (server.process.wait(PATIENCE), idle.recv(1)) == (0, b"")


@pytest.mark.parametrize("second_signal", [False, True])
def test_a_drain_ends_at_its_limit_or_at_a_second_signal(serve, second_signal):
    server = serve(
        cache_tokens=60100, lease_seconds=3000, drain_seconds=3600 if second_signal else 0.3
    )
    server.prefill(TEXT, {"prompt": "abc"})
    stream = server.stream(TEXT, ENDLESS)
    next(stream)
    queued = begin(server, ENDLESS)
    eventually(lambda: server.metric("vllm:num_requests_waiting") == 1)
    server.process.send_signal(signal.SIGTERM)
    if second_signal:
        server.process.send_signal(signal.SIGINT)
    assert list(stream)[-1]["error"]["code"] == "shutting_down"
    assert (read_response(queued)[0], server.process.wait(PATIENCE)) == (503, 0)


def test_the_configs_load_and_flags_override_them(serve, tmp_path):
    (tmp_path / "secret").write_text("a secret of some length")
    local = {"host": "127.0.0.1", "listen": "127.0.0.1:0", "secret_file": tmp_path / "secret"}
    prefill = serve(config=ROOT / "configs/prefill.toml", **local)
    for decode in (
        serve(config=ROOT / "configs/decode.toml", **local),
        serve(config=ROOT / "configs/multi-host.toml", role="decode", **local),
    ):
        answer(decode, prefill.prefill(TEXT, {"prompt": "abc"}))
        assert decode.ask("/health")["role"] == "decode"
        assert decode.metric("kvlane_bytes_total") == 2 * 2 * 2 * 48


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_may_be_saved_in_any_way(serve, tmp_path, encoding):
    file = tmp_path / "node.toml"
    file.write_bytes('served_model_name = "été"\r\nidle_seconds = 5\r\npeers = []'.encode(encoding))
    assert serve(config=file).ask("/v1/models")["data"][0]["id"] == "été"


@pytest.mark.parametrize(
    ("toml", "flags", "words"),
    [
        (
            "\nblocksize = 4",
            [],
            'line 2: unknown key "blocksize"; the nearest valid one is block_size',
        ),
        ("kv-cache-dtype = 'fp8'", [], "the nearest valid one is kv_cache_dtype"),
        ("[server]\nport = 1", [], "there are no sections"),
        ("port = '80'", [], "line 1: port must be a whole number from 0 to 65535"),
        ("role = 'router'", [], "must be one of prefill, decode, both"),
        ("tp = ", [], "line 1: "),
        ("", ["--idle-seconds", "soon"], "--idle-seconds: idle_seconds must be a number above 0"),
        ("", ["--allow-lossy", "no"], "must be true or false"),
        ("", ["--tp", "4"], "4"),
        ("", ["--kv-cache-dtype", "uint8"], "can't be of uint8"),
        ("", ["--update-root", "/nonexistent"], "is not a folder"),
    ],
)
def test_a_wrong_option_is_named(seeded, tmp_path, toml, flags, words):
    (tmp_path / "node.toml").write_text(toml)
    given = ["--config", tmp_path / "node.toml", "--model", seeded, "--port", "0", *flags]
    assert words in command("serve", *given, status=2)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (make_config("mixtral"), 'qwen3, not "mixtral"'),
        (make_config(hidden_act="gelu"), '"gelu"'),
        (make_config(rope_scaling={"rope_type": "longrope"}), '"longrope"'),
        (make_config(rope_scaling={"type": "linear"}), "rope_scaling: factor is missing"),
    ],
)
def test_a_model_that_it_cannot_run_is_named(tmp_path, config, words):
    assert words in command(
        "serve", "--model", write_folder(tmp_path, config), "--port=0", status=2
    )


def test_a_port_in_use_is_named(serve, seeded):
    port = serve().url.rpartition(":")[2]
    assert "in use" in command("serve", "--model", seeded, "--port", port, status=1)


def test_the_manual_has_every_option_and_metric(serve):
    manual = (ROOT / "docs/serving.md").read_text()
    flags = set(re.findall(r"--([a-z-]+)", command("serve", "--help"))) - {"help", "config"}
    names = {series.split("{")[0] for series in serve().metrics() if "rank=" not in series}
    names |= {flag.replace("-", "_") for flag in flags}
    assert {name for name in names if f"`{name}`" not in manual} == set()


def run_demo_without_the_hub(*arguments):
    # -S leaves out the installed packages, the hub's client among them.
    program = [sys.executable, "-S", "-u", ROOT / "tools/demo.py", *arguments]
    return subprocess.Popen(program, stdout=subprocess.PIPE, text=True, start_new_session=True)


def test_the_demo_falls_back_on_a_seeded_model():
    output = run_demo_without_the_hub("my", "prompt").communicate(timeout=PATIENCE)[0]
    for words in (
        "Can't get",
        "seeded",
        "> my prompt",
        "first contact",
        "warm hand-off",
        "ucx shared",
    ):
        assert words in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_demo_leaves_no_process_however_it_ends(number):
    demo = run_demo_without_the_hub("x" * 16000)
    next(line for line in demo.stdout if line.startswith("Prefill is at"))
    children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
    os.kill(demo.pid, number)
    demo.communicate(timeout=PATIENCE)
    assert len(children) == 2
    eventually(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in children))
