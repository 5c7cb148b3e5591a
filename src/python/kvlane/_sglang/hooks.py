"""Where the back end attaches to SGLang, which has no registry for one."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from enum import Enum
from importlib.metadata import version
from typing import Any

from .._errors import Error

_PREFILL = "sglang.srt.disaggregation.prefill.PrefillBootstrapQueue"
_DECODE = "sglang.srt.disaggregation.decode.DecodePreallocQueue"
SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
LOADER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"


def _add_member(enum: Any, name: str, value: object) -> Enum:
    member: Enum = enum._new_member_(enum, *([value] if issubclass(enum, int) else []))
    member._name_, member._value_ = name, value
    enum._member_map_[name] = enum._value2member_map_[value] = member
    return member


def _hooks() -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each is called with SGLang's own function, and then with that function's arguments."""
    from .manager import Manager, managers
    from .receiver import Receiver
    from .sender import Sender
    from .weights import Weights

    # SGLang gives a back end only addresses and page numbers. These three add pools and requests.
    def make_manager(call: Any, queue: Any) -> Any:
        if isinstance(manager := call(queue), Manager):
            manager.start(queue)
        return manager

    def make_sender(call: Any, queue: Any, req: Any, *rest: Any, **named: Any) -> None:
        call(queue, req, *rest, **named)
        if isinstance(req.disagg_kv_sender, Sender):
            req.disagg_kv_sender.start(req)

    def make_receiver(call: Any, *arguments: Any, **named: Any) -> Any:
        queued = call(*arguments, **named)
        if isinstance(queued.kv_receiver, Receiver):
            queued.kv_receiver.start(queued.req)
        return queued

    # Only the first pipeline stage polls, and it needs to hear from the others.
    def step(call: Any, scheduler: Any) -> None:
        for manager in managers:
            manager.step(is_idle=scheduler._sched_idled)
        call(scheduler)

    def tell(method: Any, call: Any, owner: Any, *arguments: Any, **named: Any) -> Any:
        result = call(owner, *arguments, **named)
        for manager in managers:
            method(manager.weights, next(iter(arguments), None), result)
        return result

    yield f"{_PREFILL}._init_kv_manager", make_manager
    yield f"{_DECODE}._init_kv_manager", make_manager
    yield f"{_PREFILL}.create_sender", make_sender
    yield f"{_DECODE}._create_receiver_and_enqueue", make_receiver
    yield f"{SCHEDULER}.increment_scheduler_iterations", step
    for target, method in {
        f"{_UPDATER}.begin_weight_update": Weights.session_began,
        f"{_UPDATER}.end_weight_update": Weights.session_ended,
        f"{_UPDATER}.flush_cache_after_weight_update": Weights.loaded,
        f"{LOADER}.update_weights_from_ipc": Weights.ipc_ended,
        f"{SCHEDULER}.flush_cache": Weights.flushed,
        f"{SCHEDULER}.load_lora_adapter": Weights.adapter_loaded,
        f"{SCHEDULER}.load_lora_adapter_from_tensors": Weights.adapter_loaded,
    }.items():
        yield target, functools.partial(tell, method)


def find_class(role: str) -> type:
    from sglang.srt.disaggregation.base.conn import KVArgs
    from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer

    from .manager import Manager
    from .receiver import Receiver
    from .sender import Sender

    own = {"manager": Manager, "sender": Sender, "receiver": Receiver}
    found: type = (own | {"kvargs": KVArgs, "bootstrap_server": CommonKVBootstrapServer})[role]
    return found


@contextlib.contextmanager
def _attaching() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(
            "unsupported",
            f"kvlane can't attach to SGLang {version('sglang')}: {error!r}; docs/sglang.md names "
            "the versions that it works with",
        ) from error


@_attaching()
def install(hooks: dict[str, Callable[..., Any]]) -> None:
    """Also after SGLang has applied its plug-ins' hooks."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

    unhooked = {target: pkgutil.resolve_name(target) for target in hooks}
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND, source=HookSource("kvlane", "kvlane"))
        # The registry skips a target that it has patched for another plug-in, and would repeat that
        # plug-in's hooks if it didn't.
        HookRegistry._apply_target(target, HookRegistry._hooks[target][-1:])
        HookRegistry._patched.add(target)
        if pkgutil.resolve_name(target) is unhooked[target]:
            raise LookupError(f"the hook on {target} had no effect")


@_attaching()
def attach() -> Enum:
    """Returns the new member of `TransferBackend`."""
    from sglang.srt.disaggregation.common.header import TransportId
    from sglang.srt.disaggregation.utils import KVClassType, TransferBackend, get_kv_class

    install(dict(_hooks()))
    # The common manager wants a number for its own messages, of which kvlane sends none.
    _add_member(TransportId, "KVLANE", 255)
    member = _add_member(TransferBackend, "KVLANE", "kvlane")
    get_kv_class(member, KVClassType.MANAGER)  # It raises if the entry point's own hook has failed.
    return member
