"""What vLLM tells no connector: updates of the weights, pauses, a lack of blocks, and the fate of a
failed pull.

All pass through a method of the engine's core or of its scheduler, whichever route or weight
transfer engine began them. Those methods are wrapped, in a process that has the connector or
kvlane's own weight transfer engine.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vllm import __version__ as vllm_version
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from .._engine.version import Version
from ._loads import Loads
from ._prefill import Prefill
from ._scheduling import logger
from ._turns import Turns
from ._updates import Updates, refuse_tickets

# vLLM's own calls, and the names that trainers give those of their worker extensions.
_CHANGES_WEIGHTS = re.compile(r"(update|load|reset)_(\w+_)?(weights?|param)")
_OPENS_UPDATE = re.compile(r"start_(\w+_)?weight_update")


class Events(NamedTuple):
    """The parts of one connector that must hear of them."""

    weights: Version
    loads: Loads
    pinning: tuple[Prefill, Turns]


def _listeners(scheduler: Scheduler) -> Iterator[Events]:
    connectors = [scheduler.connector]
    for connector in connectors:
        connectors.extend(getattr(connector, "_connectors", ()))  # A MultiConnector's.
        if hasattr(connector, "_kvlane"):
            yield connector._kvlane


def _forget_prefixes(scheduler: Scheduler) -> None:
    """Their KV would pass for the new weights'. vLLM's own reset fails while a block is in use."""
    pool = scheduler.kv_cache_manager.block_pool
    pool.evict_blocks(set(range(pool.num_gpu_blocks)))


def _own_updates(core: Any) -> Updates | None:
    """If kvlane is the weight transfer engine."""

    def on_update(name: str) -> None:
        core.set_weight_version(name)
        for listener in _listeners(core.scheduler):
            listener.weights.replace(name)
        _forget_prefixes(core.scheduler)

    if not hasattr(core, "_kvlane_updates"):
        backend = getattr(core.scheduler.vllm_config.weight_transfer_config, "backend", None)
        core._kvlane_updates = Updates(core, on_update) if backend == "kvlane" else None
    updates: Updates | None = core._kvlane_updates
    return updates


def _add_request(
    call: Callable[..., Any], core: Any, request: Any, *rest: Any, **named: Any
) -> None:
    call(core, request, *rest, **named)
    if (updates := _own_updates(core)) is not None:
        updates.admit(request)


def _collective_rpc(
    call: Callable[..., Any], core: Any, method: Any, *rest: Any, **named: Any
) -> Any:
    name = method if isinstance(method, str) else getattr(method, "__name__", "")
    if name in Updates.STEPS:
        given = dict(zip(("timeout", "args", "kwargs"), rest, strict=False)) | named
        args, kwargs = given.get("args") or (), given.get("kwargs") or {}
        if (updates := _own_updates(core)) is not None:
            return [getattr(updates, name)(*args, **kwargs)]
        refuse_tickets(*args, *kwargs.values())
    opens, writes = _OPENS_UPDATE.fullmatch(name), _CHANGES_WEIGHTS.search(name)
    versions = [each.weights for each in _listeners(core.scheduler)]
    if not (versions and (opens or writes or name == "finish_weight_update")):
        return call(core, method, *rest, **named)
    # An update may come in any number of parts. One that raises as it writes stays unfinished.
    is_part = name == "update_weights" and any(version.is_updating for version in versions)
    for version in versions if writes else ():
        version.begin_update()
    result = call(core, method, *rest, **named)
    for version in versions:
        if opens:
            version.begin_update()
        elif not is_part:
            version.finish_update()
            _forget_prefixes(core.scheduler)
    return result


def _set_weight_version(call: Callable[..., Any], core: Any, weight_version: str) -> Any:
    if weight_version != core.get_weight_version():
        for listener in _listeners(core.scheduler):
            listener.weights.rename(str(weight_version))
    return call(core, weight_version)


def _add_lora(call: Callable[..., Any], core: Any, lora_request: Any) -> Any:
    result = call(core, lora_request)
    for listener in _listeners(core.scheduler):
        # Each API server loads the adapters of --lora-modules, and they all say the same.
        origin = lora_request.lora_int_id, lora_request.lora_path
        if listener.weights.load_adapter(lora_request.lora_name, origin, lora_request.load_inplace):
            _forget_prefixes(core.scheduler)
    return result


def _set_pause_state(call: Callable[..., Any], scheduler: Any, pause_state: Any) -> Any:
    for listener in _listeners(scheduler):
        for part in listener.pinning:
            part.set_paused(pause_state.name != "UNPAUSED")
    return call(scheduler, pause_state)


def _handle_failed_recving(call: Callable[..., Any], scheduler: Any, failed: set[str]) -> Any:
    """Whatever kv_load_failure_policy says, a pull that only saves work fails no request."""
    listeners = list(_listeners(scheduler))
    spared = {
        name for name in failed if any(each.loads.is_loading_turn(name) for each in listeners)
    }
    policy, scheduler.recompute_kv_load_failures = scheduler.recompute_kv_load_failures, True
    try:
        call(scheduler, spared)
    finally:
        scheduler.recompute_kv_load_failures = policy
    return call(scheduler, failed - spared)


def _get_new_block_ids_to_zero(call: Callable[..., Any], scheduler: Any) -> Any:
    """For vLLM 0.31, which doesn't ask `get_loaded_kv_cache_group_ids`."""
    for listener in _listeners(scheduler):
        scheduler._skip_zero_block_ids -= listener.loads.blocks_of_new_pulls()
    return call(scheduler)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> bool:
    if (method := getattr(owner, name, None)) is None:
        return False
    if not hasattr(method, "tells_kvlane"):

        @functools.wraps(method)
        def wrapped(self: object, /, *arguments: Any, **named: Any) -> Any:
            return wrapper(method, self, *arguments, **named)

        vars(wrapped)["tells_kvlane"] = True
        setattr(owner, name, wrapped)
    return True


def on_shortage(blocks: KVCacheManager, react: Callable[[], object]) -> None:
    allocate = blocks.allocate_slots

    def allocate_slots(*arguments: Any, **named: Any) -> Any:
        if (allocated := allocate(*arguments, **named)) is None:
            react()
        return allocated

    blocks.allocate_slots = allocate_slots


def listen(config: VllmConfig) -> None:
    _wrap(Scheduler, "set_pause_state", _set_pause_state)
    _wrap(Scheduler, "_handle_failed_recving", _handle_failed_recving)
    if not hasattr(KVConnectorBase_V1, "get_loaded_kv_cache_group_ids"):
        _wrap(Scheduler, "_get_new_block_ids_to_zero", _get_new_block_ids_to_zero)
    _wrap(EngineCore, "set_weight_version", _set_weight_version)
    _wrap(EngineCore, "add_lora", _add_lora)
    _wrap(EngineCore, "add_request", _add_request)
    if not _wrap(EngineCore, "collective_rpc", _collective_rpc) and config.weight_transfer_config:
        logger.warning(
            "On vLLM %s, kvlane can't learn of an update of the weights. Pause both prefill and "
            "decode until both are updated, or decode may answer from other weights' KV.",
            vllm_version,
        )
