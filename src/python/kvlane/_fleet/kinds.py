"""How each kind of server is paused, updated and resumed."""

import re
from collections.abc import Callable
from typing import NamedTuple, cast

from .._errors import Error, Kind
from .server import Server


class Steps(NamedTuple):
    """Each raises `Error` if it fails."""

    # Returns once no answer is under way. Requests that come later must wait, and not fail.
    # None if `update` does all that itself, and resumes too.
    pause: Callable[[Server], object] | None
    update: Callable[[Server, str, list[str]], object]  # With the version and the tickets.
    # It follows a failure too, so a server must itself refuse to use half-written weights.
    resume: Callable[[Server], object] = lambda _: None


def _pause_vllm(server: Server) -> None:
    try:
        server.post("/pause?mode=wait&clear_cache=false")
    except Error as error:
        if error.kind != "unsupported":
            raise
        raise Error(error.kind, f"{error}; start vLLM with VLLM_SERVER_DEV_MODE=1") from None


def _update_vllm(server: Server, version: str, tickets: list[str]) -> None:
    # No /start_weight_update: kvlane needs none, and another back end would unload its model.
    info = {"version": version, "tickets": tickets, "timeout_seconds": server.seconds_left}
    server.post("/update_weights", {"update_info": info})
    server.post("/finish_weight_update", {"weight_version": version})


def _update_kvlane(server: Server, version: str, tickets: list[str]) -> None:
    body = {"version": version, "tickets": tickets, "timeout_seconds": server.seconds_left}
    try:
        server.post("/update_weights", body)
    except Error as error:
        if found := re.search(r"the update failed \((\w+)\): (.*)", error.message, re.DOTALL):
            raise Error(cast(Kind, found[1]), found[2]) from None
        raise


def _update_sglang(server: Server, version: str, tickets: list[str]) -> None:
    # A draft model may have tensors of the same names, which are not the trainer's.
    body = {"handler": "kvlane", "weight_version": version, "selector": "target"}
    payload = {"tickets": tickets, "timeout_seconds": server.seconds_left}
    server.post("/plugin_weight_update", body | {"payload": payload})


# By the `owned_by` of a server's /v1/models.
_KINDS = {
    "kvlane": Steps(None, _update_kvlane),
    "sglang": Steps(None, _update_sglang),
    "vllm": Steps(_pause_vllm, _update_vllm, lambda server: server.post("/resume")),
}


def find_steps(server: Server) -> Steps:
    models = server.get("/v1/models")
    try:
        return _KINDS[models["data"][0]["owned_by"]]
    except (LookupError, TypeError):
        raise Error(
            "unsupported",
            f"/v1/models names no owner among {', '.join(_KINDS)}; give each server's own URL",
        ) from None
