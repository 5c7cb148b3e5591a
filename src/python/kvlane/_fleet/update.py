"""Updates all servers at once, in an order that spares their requests.

KV carries its weights' version, so no order could mix two versions. But a hand-off between two
versions fails. So decode pauses after prefill, when it has pulled all KV of the old weights, and
prefill resumes after decode, which then takes KV of the new weights.
"""

import re
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

from .._agent import Agent
from .._arguments import to_seconds, to_text, to_texts
from .._errors import Error, invalid
from .kinds import find_steps
from .ranks import while_offered
from .server import Server

_MAX_SECONDS = 24 * 3600
# A server waits for the other side for this long at most, and for a quarter of the timeout at most.
_PATIENCE_SECONDS = 10
# A server that was late is still resumed. The call returns this long after the deadline at most.
_GRACE_SECONDS = 1


class _Job:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.outcome: Error | None = Error("timed_out", "no answer within timeout_seconds")
        self.paused = threading.Event()  # Or it never will be.
        self.ended = threading.Event()


def _wait(events: Iterable[threading.Event], until: float) -> None:
    for event in events:
        event.wait(max(until - time.monotonic(), 0))


def _run(
    job: _Job, version: str, tickets: list[str], prefills: list[_Job], decodes: list[_Job]
) -> None:
    server, failure = job.server, None
    try:
        seconds = server.seconds_left
        patience = min(_PATIENCE_SECONDS, seconds / 4)
        steps = find_steps(server)
        if job in decodes:
            _wait((each.paused for each in prefills), time.monotonic() + patience)
        try:
            # Otherwise decode waits for the update. Two SGLang servers that drained at once could
            # each hold back one leg of a request for which the other waits.
            if steps.pause is not None:
                steps.pause(server)
                job.paused.set()
            steps.update(server, version, tickets)
        except Error as error:
            job.outcome = failure = error
        job.paused.set()
        if job in prefills:
            _wait(
                (each.ended for each in decodes), min(time.monotonic() + patience, server.deadline)
            )
        server.deadline = time.monotonic() + seconds
        steps.resume(server)
        job.outcome = failure
    except Error as error:
        job.outcome = failure or error
    finally:
        job.paused.set()
        job.ended.set()


def _to_headers(headers: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise invalid(f"headers must be a mapping, not {type(headers).__name__}")
    for name, value in headers.items():
        text = to_text("a header's name", name) + to_text(f"header {name!r}", value)
        if not (text.isascii() and text.isprintable()):
            raise invalid(f"header {name!r} must be printable ASCII, without a line's end")
        if not re.fullmatch(r"[^ :]+", name):
            raise invalid(f"header {name!r} must have a name without spaces or colons")
    return dict(headers)


def update_servers(
    agent: Agent,
    version: str,
    tensors: Any,
    *,
    prefill: Iterable[str] = (),
    decode: Iterable[str] = (),
    group: Any = None,
    timeout_seconds: float = 300,
    headers: Mapping[str, str] | None = None,
    previous: tuple[str, Mapping[str, object]] | None = None,
) -> dict[str, Error | None]:
    """Offers `tensors` and `previous` as `agent.offer_weights` does, and has the servers pull.

    A server that is not disaggregated counts as decode. If the weights are spread over ranks, all
    ranks call this with their torch.distributed `group`. `headers` go with each HTTP request.
    Returns each URL's error, or None if that server now answers with the new weights.
    """
    version = to_text("version", version)
    seconds = to_seconds("timeout_seconds", timeout_seconds, _MAX_SECONDS)
    if not isinstance(agent, Agent):
        raise invalid(f"agent must be a kvlane.Agent, not {type(agent).__name__}")
    sent = _to_headers({} if headers is None else headers)
    prefills, decodes = (
        [_Job(Server(url, sent, 0)) for url in to_texts(name, urls)]
        for name, urls in (("prefill", prefill), ("decode", decode))
    )
    jobs = prefills + decodes
    if not jobs or len({job.server.url.rstrip("/") for job in jobs}) != len(jobs):
        raise invalid("prefill and decode must name at least one server, and each server only once")

    def run_all(tickets: list[str]) -> dict[str, Error | None]:
        deadline = time.monotonic() + seconds
        for job in jobs:
            job.server.deadline = deadline
            arguments = job, version, tickets, prefills, decodes
            threading.Thread(target=_run, args=arguments, name="kvlane-update", daemon=True).start()
        _wait((job.ended for job in jobs), deadline + _GRACE_SECONDS)
        return {job.server.url: job.outcome for job in jobs}

    return while_offered(agent, version, tensors, group, run_all, previous)
