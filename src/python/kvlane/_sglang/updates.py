"""Takes a trainer's weights through SGLang's route /plugin_weight_update.

SGLang lets running requests finish before each call, and holds back new ones until it ends. So a
call that opens and closes its own session is a whole update, and no request sees a part of it.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from sglang.srt.disaggregation.utils import prepare_abort
from sglang.srt.managers.io_struct import (
    BeginWeightUpdateReqInput,
    EndWeightUpdateReqInput,
    PluginWeightUpdateReqOutput,
)
from sglang.srt.runtime_context import get_disagg, get_parallel

from .._agent import Agent
from .._engine.checkpoint import FP8, Checkpoint
from .._engine.incoming import Incoming
from .._errors import Error, invalid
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


class _RefusedError(Exception):
    """On all ranks alike, with SGLang's message."""


def _find_checkpoint(runner: Any) -> Checkpoint:
    model = runner.model_config
    if Path(model.model_path).is_dir():
        return Checkpoint(model.model_path)
    cache = runner.load_config.download_dir
    return Checkpoint(
        snapshot_download(
            model.model_path, revision=model.revision, cache_dir=cache, local_files_only=True
        )
    )


def _start_agent(runner: Any) -> Agent:
    """It only pulls, so it leaves any fixed port to the agent for KV."""
    cards = get_disagg().disaggregation_ib_device
    options = Settings.of(runner.model_config, cards, runner.gpu_id).agent_options(
        get_parallel().tp_rank
    )
    if (listen := options.get("listen")) is not None:
        options["listen"] = re.sub(r"^(\[.*\]|[^:]*):\d+$", r"\1:0", listen)
    return Agent(None, device="cpu", **options)


class _Updates:
    """A scheduler's process has one, from its first update on."""

    def __init__(self) -> None:
        self._agent: Agent | None = None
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
        checkpoint = _find_checkpoint(runner)
        for _, each in updater._select_runners(request.selector):
            layouts.check_loadable(each.model, any(x == FP8 for x, _ in checkpoint.forms.values()))
        self._agent = self._agent or _start_agent(runner)
        place = {"rank": parallel.tp_rank, "ranks": parallel.tp_size}
        reader = WeightReader(self._agent, request.weight_version, **place, **request.payload)
        stack.push(functools.partial(self._close, reader, request.weight_version))
        self._tensors = Tensors(Incoming(checkpoint, stack.enter_context(reader)))

    def _close(self, reader: WeightReader, version: str, failure: object, *_: object) -> None:
        self._tensors = None
        if failure is None:
            _log.info("The weights %r came as %d bytes", version, reader.pull.bytes)

    def _load(self, call: Any, updater: Any, request: Any) -> Any:
        models = [runner.model for _, runner in updater._select_runners(request.selector)]
        self._is_damaged = True
        with layouts.Reloading(models) as reloading:
            _on_all_ranks(updater, reloading.begin)
            # A cache that can't be flushed has not damaged the weights.
            reply = _checked(call(updater, msgspec.structs.replace(request, flush_cache=False)))
            _on_all_ranks(updater, reloading.finish)
        self._is_damaged = False
        for manager in managers:
            manager.weights.replaced()
        success, message = updater.flush_cache_after_weight_update(request, True, reply.message)
        return msgspec.structs.replace(reply, success=success, message=message)

    def run(self, call: Any, updater: Any, request: Any) -> Any:
        with contextlib.ExitStack() as stack:
            _on_all_ranks(updater, lambda: self._open(stack, updater, request))
            if updater._session is not None:
                return self._load(call, updater, request)
            _checked(
                updater.begin_weight_update(BeginWeightUpdateReqInput(selector=request.selector))
            )
            try:
                reply = self._load(call, updater, request)
            finally:
                ending = updater.end_weight_update(EndWeightUpdateReqInput())
            self._is_damaged = not ending.success
            _checked(ending)
            return reply


def _checked(reply: Any) -> Any:
    if not reply.success:
        raise _RefusedError(reply.message)
    return reply


def _on_all_ranks(updater: Any, step: Callable[[], None]) -> None:
    """If the step fails on any rank, it does on all."""
    message = None
    try:
        step()
    except Exception as error:
        message = report(error) if isinstance(error, Error) else repr(error)
    success, message, _ = updater._agree_across_tp_ranks(error=message, count=0)
    if not success:
        raise _RefusedError(message)


_updates = functools.cache(_Updates)


def update(call: Any, updater: Any, request: Any) -> Any:
    """Around the scheduler's `plugin_weight_update`."""
    try:
        return _updates().run(call, updater, request)
    except (_RefusedError, Error) as error:
        _log.error("The update of the weights to %r failed: %s", request.weight_version, error)
        return PluginWeightUpdateReqOutput(success=False, message=str(error))
