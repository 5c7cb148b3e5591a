"""The entry points by which serving engines find kvlane.

An engine runs them in each of its processes, whichever connector it uses. So they are apart from
the package `kvlane`, whose import loads UCX.
"""

import contextlib
import functools
import sys
from typing import Any

_CONNECTOR = "KvlaneConnector"
_BACK_END = "kvlane"
_SGLANGS_UPDATE = (
    "sglang.srt.managers.scheduler_components.weight_updater."
    "SchedulerWeightUpdaterManager.plugin_weight_update"
)


def _register_weight_transfer() -> None:
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.v1.core.sched.scheduler import Scheduler

    engine = "kvlane.vllm._transfer", "KvlaneWeightTransferEngine"
    WeightTransferEngineFactory.register_engine(_BACK_END, *engine)
    make_scheduler = Scheduler.__init__

    # The engine lives in the workers. The core, which has the scheduler, must hear of it too.
    @functools.wraps(make_scheduler)
    def make(self: Any, *arguments: Any, **named: Any) -> None:
        make_scheduler(self, *arguments, **named)
        if getattr(self.vllm_config.weight_transfer_config, "backend", None) == _BACK_END:
            from kvlane.vllm._events import listen

            listen(self.vllm_config)

    Scheduler.__init__ = make


def register_with_vllm() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    with contextlib.suppress(ValueError):  # It is registered already.
        KVConnectorFactory.register_connector(_CONNECTOR, "kvlane.vllm", _CONNECTOR)
        _register_weight_transfer()

    # Dynamo, where it is installed, then passes prefill's answer to decode as it does NIXL's.
    with contextlib.suppress(ImportError):
        from dynamo.vllm.kv_connector_protocols import KV_CONNECTOR_PROTOCOLS

        KV_CONNECTOR_PROTOCOLS.setdefault(_CONNECTOR, KV_CONNECTOR_PROTOCOLS["NixlConnector"])


def register_with_sglang() -> None:
    """kvlane attaches itself only in a process that looks its name up, or is sent an update."""

    def look_up(_: type, name: object) -> object:
        if name != _BACK_END:
            return earlier(name)
        from kvlane._sglang.hooks import attach

        return attach()

    def get_class(call: Any, transfer_backend: Any, class_type: Any) -> Any:
        if transfer_backend.value != _BACK_END:
            return call(transfer_backend, class_type)
        from kvlane._sglang.hooks import find_class

        return find_class(class_type.value)

    def update_weights(call: Any, updater: Any, request: Any) -> Any:
        if request.handler != _BACK_END:
            return call(updater, request)
        from kvlane._sglang.updates import update

        return update(call, updater, request)

    try:
        from sglang.srt.disaggregation.utils import TransferBackend
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType
        from sglang.srt.server_args import add_disagg_transfer_backend_choices

        earlier, TransferBackend._missing_ = TransferBackend._missing_, classmethod(look_up)
        target = "sglang.srt.disaggregation.utils.get_kv_class"
        HookRegistry.register(target, get_class, HookType.AROUND)
        HookRegistry.register(_SGLANGS_UPDATE, update_weights, HookType.AROUND)
        add_disagg_transfer_backend_choices([_BACK_END])
    except Exception as error:
        # SGLang only logs a plug-in's exception, which is right if kvlane wasn't asked for.
        if any(word.rpartition("=")[2] == _BACK_END for word in sys.argv):
            sys.exit(f"kvlane can't attach to this version of SGLang: {error!r}")
        raise
