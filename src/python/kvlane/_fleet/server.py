"""One server's HTTP routes, with a deadline."""

import http.client
import json
import re
import time
import typing
from collections.abc import Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from .._errors import Error, Kind, invalid

_MAX_ANSWER_BYTES = 1 << 20
_MAX_QUOTED_CHARACTERS = 2000
_REPORTED = re.compile(rf"\[kvlane ({'|'.join(typing.get_args(Kind))})\] (.*?) \[end\]", re.DOTALL)


def report(error: Error) -> str:
    """For an engine that passes on only an error's text, among words of its own."""
    return f"[kvlane {error.kind}] {error.message} [end]"


def _find_message(answer: Any) -> str:
    while isinstance(answer, dict) and (keys := answer.keys() & {"error", "message", "detail"}):
        answer = answer[min(keys)]
    return str(answer)


def read_report(answer: Any, context: str) -> Error:
    """The error that `report` wrote somewhere in an answer, or else one that quotes the answer."""
    message = _find_message(answer)
    if found := _REPORTED.search(message):
        return Error(typing.cast(Kind, found[1]), found[2])
    return Error("io", f"{context}: {message[:_MAX_QUOTED_CHARACTERS]}")


class Server:
    """It is asked directly, whatever proxy the environment names, since tickets are secrets."""

    def __init__(self, url: str, headers: Mapping[str, str], deadline: float) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError as error:
            raise invalid(f"{url!r} is no server's URL: {error}") from None
        if parts.scheme not in ("http", "https") or not self._host:
            raise invalid(f"{url!r} is no server's URL; give one like 'http://host:8000'")
        self.url = url
        self.deadline = deadline  # By time.monotonic().
        self._is_secure, self._root = parts.scheme == "https", parts.path.rstrip("/")
        self._headers = {"Content-Type": "application/json", **headers}

    @property
    def seconds_left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise Error("timed_out", "timeout_seconds ran out")
        return seconds

    def get(self, path: str) -> Any:
        return self._ask("GET", path, None)

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        return self._ask("POST", path, json.dumps(body or {}))

    def _ask(self, method: str, path: str, body: str | None) -> Any:
        connect = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        try:
            with closing(connect(self._host, self._port, timeout=self.seconds_left)) as connection:
                connection.request(method, self._root + path, body, self._headers)
                with connection.getresponse() as response:
                    text = response.read(_MAX_ANSWER_BYTES).decode(errors="replace")
        except TimeoutError:
            raise Error("timed_out", f"{path} gave no answer within timeout_seconds") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Error("peer_lost", f"{path}: {error}") from None
        try:
            answer = json.loads(text)
        except ValueError:
            answer = text
        if response.status == http.HTTPStatus.OK:
            return answer
        failure = read_report(answer, f"{path} answered {response.status}")
        kinds: dict[int, Kind] = {401: "denied", 403: "denied", 404: "unsupported"}
        raise Error(kinds.get(response.status, failure.kind), failure.message)
