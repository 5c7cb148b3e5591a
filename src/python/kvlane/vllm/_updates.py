"""The weight transfer back end `kvlane`, in the engine's core.

vLLM's executor reads no further answers after one worker's exception, and then takes those for the
answers to its next call. So the core runs each update as one call in which no worker raises. It
also sees to it that no answer comes from two versions, or from weights that are half written.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from .._errors import Error, invalid
from .._fleet.server import report
from ._scheduling import logger

_HALF_WRITTEN = "an update has failed midway, so this server answers nothing until one succeeds"


def _update_worker(worker: Any, info: Any, objection: Error | None) -> tuple[Error | None, bool]:
    engine, failure = worker.weight_transfer_engine, None
    engine.objection = objection
    try:
        worker.start_weight_update()
        worker.update_weights(info)
        worker.finish_weight_update()
    except Error as error:
        failure = error
    except Exception as error:
        logger.exception("The update has failed")
        failure = Error("io", repr(error))
    if failure is not None and not engine.is_half_written:
        # vLLM 0.36 takes the model for damaged until an update has finished.
        worker.start_weight_update()
        worker.finish_weight_update()
    return failure, engine.is_half_written


def refuse_tickets(update_info: object = None, *_: object) -> None:
    """For a server with another back end, or with none."""
    if isinstance(update_info, dict) and {"version", "tickets"} <= update_info.keys():
        way_out = """start it with --weight-transfer-config '{"backend": "kvlane"}'"""
        raise RuntimeError(report(Error("unsupported", f"this server takes no tickets; {way_out}")))


class Updates:
    """Its methods take the place of the workers' methods of those names."""

    STEPS = ("start_weight_update", "update_weights", "finish_weight_update")

    def __init__(self, core: Any, on_update: Callable[[str], None]) -> None:
        self._core, self._on_update = core, on_update
        self._has_clients = hasattr(core, "output_queue")  # Not in its caller's own process.
        self._is_half_written = False
        self._has_failed = False

    def start_weight_update(self) -> None:
        self._has_failed = False

    def update_weights(self, update_info: Any) -> None:
        self._has_failed = True
        if (error := self._write(update_info)) is not None:
            after = _HALF_WRITTEN if self._is_half_written else "nothing was written"
            raise RuntimeError(report(Error(error.kind, f"{error.message}; {after}")))
        self._has_failed = False
        # A pause that keeps requests asks for them to go on. One that waits leaves the preempted.
        if (scheduler := self._core.scheduler).pause_state != PauseState.PAUSED_ALL:
            begun = [each for each in scheduler.requests.values() if each.num_output_tokens]
            self._end(begun, "it was preempted, and its answer so far is of the old weights")
        self._core.reset_encoder_cache()
        self._on_update(update_info["version"])

    def finish_weight_update(self) -> None:
        if self._has_failed:  # vLLM would go on to give the old weights the new name.
            raise RuntimeError(report(invalid("the update has failed, so it can't be finished")))

    def _write(self, update_info: Any) -> Error | None:
        names = set(update_info) if isinstance(update_info, dict) else set()
        if names - {"timeout_seconds"} != {"version", "tickets"}:
            return invalid(
                "update_info must have version and tickets, and may have timeout_seconds"
            )
        scheduler, objection = self._core.scheduler, None
        if scheduler.has_unfinished_requests():
            objection = invalid(
                "requests are running, whose answers would mix versions; pause first"
            )
        self._is_half_written = True
        call = self._core.model_executor.collective_rpc
        errors, half_written = zip(
            *call(_update_worker, args=(update_info, objection)), strict=True
        )
        self._is_half_written = any(half_written)
        if self._is_half_written:
            self._end(list(scheduler.requests.values()), _HALF_WRITTEN)
        return next(filter(None, errors), None)

    def admit(self, request: Request) -> None:
        """The scheduler has it already, so that its prefill hears of its end."""
        if self._is_half_written:
            self._end([request], _HALF_WRITTEN)
            if not self._has_clients:
                raise Error("corrupt", _HALF_WRITTEN)

    def _end(self, requests: list[Request], reason: str) -> None:
        names = [request.request_id for request in requests]
        for request in self._core.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED):
            logger.warning("Request %r fails: %s", request.request_id, reason)
            if self._has_clients:
                self._core._send_error_outputs_to_client([request.request_id], request.client_index)
