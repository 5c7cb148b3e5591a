"""What the server's tests share."""

import contextlib
import http.client
import json
import os
import socket
import urllib.error

import pytest

from programs import eventually
from support import PATIENCE

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
# It runs for minutes, unless it is ended.
ENDLESS = {"prompt": "go", "max_tokens": 60000, "ignore_eos": True}


def prompt_of(length, seed=0):
    return [(seed * 131 + i * i * 7 + i) % 97 for i in range(length)]


def answer(server, body):
    """Its tokens, and their log-probabilities."""
    [choice] = server.ask(TEXT, {"logprobs": 0, **GREEDY, **body})["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@contextlib.contextmanager
def rejected(status, words=""):
    with pytest.raises(urllib.error.HTTPError) as caught:
        yield
    error = json.load(caught.value)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert (caught.value.code, words in error["message"]) == (status, True), error


def await_idle(*servers):
    """Until none has a block in use or pinned."""
    for name in ("kvlane_server_used_blocks", "kvlane_pinned_blocks", "kvlane_running_requests"):
        eventually(lambda name=name: not any(server.metric(name) for server in servers), PATIENCE)


def await_log(_capfd, count, wanted):
    """The wanted lines of the test so far, once there are `count`. A line may follow its reply."""

    # It reads capfd's file in place: readouterr empties it, and loses what is written meanwhile.
    def lines():
        whole, _, _ = os.pread(2, os.fstat(2).st_size, 0).rpartition(b"\n")
        return list(filter(wanted, whole.decode().splitlines()))

    eventually(lambda: len(lines()) >= count, PATIENCE)
    return lines()


def connect(server):
    host, port = server.url.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), PATIENCE)


def post(body, version="1.1", headers=""):
    text = json.dumps(body)
    return (
        f"POST {TEXT} HTTP/{version}\r\n{headers}Content-Length: {len(text)}\r\n\r\n{text}".encode()
    )


def begin(server, body):
    client = connect(server)
    client.sendall(post(body))
    return client


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()
