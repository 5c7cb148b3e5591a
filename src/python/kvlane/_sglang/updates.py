"""Takes a trainer's weights through SGLang's route /plugin_weight_update.

SGLang lets running requests finish before each call, and holds back new ones until it ends. So a
call that opens and closes its own session is a whole update, and no request sees a part of it.
"""

import contextlib
import functools
import logging
from http import HTTPStatus
from typing import Any

import msgspec
from sglang.srt.disaggregation.utils import prepare_abort
from sglang.srt.managers.io_struct import (
    BeginWeightUpdateReqInput,
    EndWeightUpdateReqInput,
    PluginWeightUpdateReqOutput,
)
from sglang.srt.runtime_context import get_disagg, get_parallel

from .._agent import Agent
from .._engine.checkpoint import FP8, Checkpoint, find_folder
from .._engine.incoming import Incoming
from .._engine.settings import without_ports
from .._errors import Error, invalid
from .._fleet.ranks import together
from .._fleet.server import report
from .._reading import WeightReader
from . import hooks, layouts
from .manager import managers
from .settings import Settings, unsupported
from .slices import Tensors

_HANDLER = "kvlane"
_PAYLOAD = {"tickets", "timeout_seconds"}
_PLATFORM = "sglang.srt.platforms.interface.SRTPlatform"
_UNUSABLE = "an update of the weights failed midway; update them through kvlane again"
_log = logging.getLogger("sglang.kvlane")


def _start_agent(runner: Any) -> Agent:
    cards = get_disagg().disaggregation_ib_device
    settings = Settings.of(runner.model_config, cards, runner.gpu_id)
    return Agent(
        None, device="cpu", **without_ports(settings.agent_options(get_parallel().tp_rank))
    )


def _read_checkpoint(runner: Any) -> Checkpoint:
    model = runner.model_config
    folder = find_folder(model.model_path, model.revision, runner.load_config.download_dir)
    return Checkpoint(folder)


def _checked(reply: Any) -> Any:
    """SGLang's replies are the same on all ranks."""
    if not reply.success:
        raise RuntimeError(reply.message)
    return reply


class _Updates:
    """A scheduler's process has one, from its first update on."""

    def __init__(self) -> None:
        self._agent: Agent | None = None
        self._checkpoint: Checkpoint | None = None
        self._tensors: Tensors | None = None
        self._is_damaged = False
        hooks.install(
            {
                f"{_PLATFORM}.get_weight_update_handlers": self._add_handler,
                f"{hooks.LOADER}.end_weight_update": self._end_session,
                f"{hooks.SCHEDULER}._add_request_to_queue": self._admit,
            }
        )

    def _add_handler(self, call: Any, platform: Any) -> Any:
        return call(platform) | {_HANDLER: lambda context, payload: self._tensors}

    @staticmethod
    def _end_session(call: Any, loader: Any, **named: Any) -> Any:
        with layouts.spared(loader.get_model()):
            return call(loader, **named)

    def _admit(self, call: Any, scheduler: Any, req: Any, *rest: Any, **named: Any) -> None:
        if not self._is_damaged:
            call(scheduler, req, *rest, **named)
            return
        prepare_abort(req, _UNUSABLE, status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        scheduler.request_retirer.retire_unadmitted(req)

    def _open(self, stack: contextlib.ExitStack, updater: Any, request: Any) -> None:
        """All that can refuse an update before it has changed anything."""
        parallel, runner = get_parallel(), updater.tp_worker.model_runner
        if parallel.pp_size > 1:
            raise unsupported("updates with --pp-size above 1", ": SGLang hears only one stage")
        if not request.weight_version:
            raise invalid("give the tickets' version as weight_version")
        if "tickets" not in request.payload or request.payload.keys() - _PAYLOAD:
            raise invalid(
                f"the payload has {sorted(request.payload)}; it takes tickets and timeout_seconds"
            )
        checkpoint = self._checkpoint = self._checkpoint or _read_checkpoint(runner)
        for _, each in updater._select_runners(request.selector):
            layouts.check_loadable(each.model, any(x == FP8 for x, _ in checkpoint.forms.values()))
        self._agent = self._agent or _start_agent(runner)
        place = {"rank": parallel.tp_rank, "ranks": parallel.tp_size}
        reader = WeightReader(self._agent, request.weight_version, **place, **request.payload)
        stack.callback(self._close, reader, request.weight_version)
        self._tensors = Tensors(Incoming(checkpoint, stack.enter_context(reader)))

    def _close(self, reader: WeightReader, version: str) -> None:
        self._tensors = None
        if (pull := reader.pull) is not None:
            _log.info("Weights %r: pulled %d bytes over %s", version, pull.bytes, pull.transport)

    def _load(self, call: Any, updater: Any, request: Any) -> Any:
        models = [runner.model for _, runner in updater._select_runners(request.selector)]
        self._is_damaged = True
        with layouts.Reloading(models) as reloading:
            with together(updater.tp_cpu_group):
                reloading.begin()
            # A cache that can't be flushed has not damaged the weights.
            reply = _checked(call(updater, msgspec.structs.replace(request, flush_cache=False)))
            with together(updater.tp_cpu_group):
                reloading.finish()
        self._is_damaged = False
        for manager in managers:
            manager.weights.replaced()
        success, message = updater.flush_cache_after_weight_update(request, True, reply.message)
        return msgspec.structs.replace(reply, success=success, message=message)

    def run(self, call: Any, updater: Any, request: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with together(updater.tp_cpu_group):
                self._open(stack, updater, request)
            if updater._session is not None:
                return self._load(call, updater, request)
            _checked(
                updater.begin_weight_update(BeginWeightUpdateReqInput(selector=request.selector))
            )
            try:
                return self._load(call, updater, request)
            finally:
                was_damaged, self._is_damaged = self._is_damaged, True
                _checked(updater.end_weight_update(EndWeightUpdateReqInput()))
                self._is_damaged = was_damaged


_updates = functools.cache(_Updates)


def update(call: Any, updater: Any, request: Any) -> Any:
    """Around the scheduler's `plugin_weight_update`."""
    try:
        return _updates().run(call, updater, request)
    except Exception as error:  # It would end the scheduler.
        _log.error("The update of the weights to %r failed: %s", request.weight_version, error)
        message = report(error) if isinstance(error, Error) else str(error)
        return PluginWeightUpdateReqOutput(success=False, message=message)
