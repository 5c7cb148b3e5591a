"""`update_servers`, on mocks that have vLLM's routes and really pull."""

import contextlib
import http.server
import json
import socket
import threading

import numpy as np
import pytest

import kvlane
from kvlane._fleet.server import report
from kvlane._reading import Box, WeightReader
from support import PATIENCE, refused

TENSORS = {"weight": np.arange(6, dtype=np.float32)}
STEPS = ["pause", "update_weights", "finish_weight_update", "resume"]


class Mock(http.server.ThreadingHTTPServer):
    """`hooks` run before the routes of their names, and may return a status and an answer."""

    def __init__(self, agent, owner="vllm", **hooks):
        super().__init__(("127.0.0.1", 0), Handler)
        self.agent, self.owner, self.hooks = agent, owner, hooks
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.weight = np.zeros(6, np.float32)
        self.steps, self.keys = [], set()
        self.reached = {step: threading.Event() for step in STEPS}

    def answer(self, route, body):
        if route == "v1/models":
            return 200, {"data": [{"owned_by": self.owner}]}
        self.steps.append(route)
        self.reached[route].set()
        if isinstance(answer := self.hooks.get(route, bool)(), tuple):
            return answer
        if route == "update_weights":
            self.pull(body["update_info"])
        return 200, {}

    def pull(self, info):
        self.info = info
        with WeightReader(self.agent, info["version"], info["tickets"]) as reader:
            reader.read([Box("weight", (0,), self.weight)])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.keys.add(self.headers["Authorization"])
        status, answer = self.server.answer(self.path[1:].split("?")[0], json.loads(body or "{}"))
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def start(server):
    def start(**options):
        mock = stack.enter_context(Mock(server, **options))
        threading.Thread(target=mock.serve_forever, args=[0.005]).start()
        stack.callback(mock.shutdown)
        return mock

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def dead():
    """The URL of a port that is taken, and on which nothing listens."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unheard.getsockname()[1]}"


@pytest.fixture
def update(trainer):
    def update(prefill, decode, **options):
        urls = [[getattr(each, "url", each) for each in side] for side in (prefill, decode)]
        return kvlane.update_servers(
            trainer, "step-1", TENSORS, prefill=urls[0], decode=urls[1], **options
        )

    return update


def test_decode_pauses_after_prefill_and_resumes_before_it(start, update, dead, monkeypatch):
    monkeypatch.setenv("http_proxy", dead)
    early = []
    prefill = start(pause=lambda: early.append(decodes[0].reached["pause"].wait(0.1)))
    decodes = [start(resume=lambda: early.append(prefill.reached["resume"].wait(0.1))), start()]
    outcomes = update([prefill], decodes, headers={"Authorization": "Bearer key"})
    assert outcomes == {mock.url: None for mock in (prefill, *decodes)}
    assert early == [False, False]
    for mock in (prefill, *decodes):
        assert (mock.steps, mock.keys) == (STEPS, {"Bearer key"})
        assert mock.weight.tolist() == TENSORS["weight"].tolist()
    with pytest.raises(kvlane.Error):  # The offer has ended, so the trainer may go on.
        prefill.pull(prefill.info)


def test_each_server_has_its_own_outcome(start, update, dead):
    wrong = kvlane.Error("mismatch", "'weight' has another shape")
    good, router = start(), start(owner="a router")
    refusing = start(update_weights=lambda: (500, {"error": {"message": f"So: {report(wrong)}!"}}))
    stuck = start(resume=lambda: (500, {"error": "no engine"}))
    closed = start(pause=lambda: (404, {"detail": "Not Found"}), resume=lambda: (404, {}))
    locked = start(pause=lambda: (401, "no key"))
    outcomes = update([dead, refusing], [good, router, stuck, closed, locked])
    kinds = [error and error.kind for error in outcomes.values()]
    assert kinds == ["peer_lost", "mismatch", None, "unsupported", "io", "unsupported", "denied"]
    assert str(outcomes[refusing.url]) == str(wrong)
    assert str(outcomes[stuck.url]) == "/resume answered 500: no engine"
    assert "VLLM_SERVER_DEV_MODE=1" in str(outcomes[closed.url])
    assert refusing.steps == [*STEPS[:2], "resume"]
    assert router.steps == []


def test_slow_servers_hold_up_no_other_and_are_resumed(start, update):
    returned = threading.Event()
    slow = [start(**{step: lambda: returned.wait(PATIENCE) and (500, {})}) for step in STEPS[:2]]
    good = [start(), start()]
    outcomes = update([slow[0], good[0]], [slow[1], good[1]], timeout_seconds=3)
    returned.set()
    assert [error and error.kind for error in outcomes.values()] == ["timed_out", None] * 2
    assert all(mock.reached["resume"].wait(PATIENCE) for mock in slow)
    assert slow[0].steps == ["pause", "resume"]


def test_bad_arguments_are_refused(trainer, dead):
    for options, words in [
        ({"decode": []}, "at least one server"),
        ({"decode": dead}, "decode must be a list"),
        ({"decode": [dead.removeprefix("http://")]}, "is no server's URL"),
        ({"decode": [f"{dead}port"]}, "is no server's URL"),
        ({"prefill": [f"{dead}/"]}, "only once"),
        ({"timeout_seconds": float("nan")}, "timeout_seconds is nan"),
        ({"headers": {"Authorization": 7}}, "header 'Authorization' must be a str"),
        ({"headers": {"Authorization": "key\n"}}, "header 'Authorization' must be printable"),
        ({"headers": {"Authorization:": "key"}}, "a name without spaces or colons"),
        ({"group": 0}, "group must be"),
    ]:
        with refused("invalid_argument", words):
            kvlane.update_servers(trainer, "step-1", TENSORS, **{"decode": [dead]} | options)
