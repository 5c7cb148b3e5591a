"""vLLM's hooks, each passed on to the side that it concerns."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig, kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from .._engine.commands import Command, Report
from .._engine.params import Identity
from .._engine.version import Version
from .._engine.worker import Worker
from ._events import Events, listen, on_shortage
from ._groups import read_groups
from ._loads import Loads
from ._metrics import PrometheusMetrics, Stats
from ._pool import Pool
from ._prefill import Prefill
from ._scheduling import Scheduling, logger
from ._settings import Settings, number_worker
from ._turns import Turns

Verdict = tuple[bool, dict[str, Any] | None]
# While it waits for a transfer, vLLM takes an empty step each millisecond. On the CPU those steps
# would take the cores from the copies. A request that arrives meanwhile waits for this long.
_REST_SECONDS = 0.005


@dataclass
class Commands(KVConnectorMetadata):
    in_order: list[Command]
    may_rest: bool


class Reports(Report, KVConnectorWorkerMetadata):
    def aggregate(self, other: "Reports") -> "Reports":
        return Reports(self.tickets + other.tickets, self.agents + other.agents)


class KvlaneConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in the scheduler, and one in each worker."""

    if hasattr(KVConnectorBase_V1, "_cache_hit_source"):  # Not in vLLM 0.31.
        _cache_hit_source = type(KVConnectorBase_V1._cache_hit_source).P2P
    supports_transfer_polling = True
    requires_kv_delivery = True

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        self._groups = read_groups(vllm_config, kv_cache_config)
        self._stats = Stats()
        self._worker: Worker | None = None
        parallel = vllm_config.parallel_config
        identity = Identity(parallel.world_size, parallel.pipeline_parallel_size)
        version = Version(self._settings.weights_version)
        self._shared = Scheduling(
            vllm_config, self._settings, self._groups, self._stats, version, identity
        )
        self._prefill = Prefill(self._shared, kv_cache_config)
        self._loads = Loads(self._shared)
        self._turns = Turns(self._shared)
        self._kvlane = Events(version, self._loads, (self._prefill, self._turns))
        self._reported_pinned = 0
        # Data-parallel ranks may step together, so that one would hold up the others.
        self._rests = current_platform.is_cpu() and parallel.data_parallel_size == 1
        if role == KVConnectorRole.SCHEDULER:
            listen(vllm_config)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> int:
        # A transport may register the cache, which takes whole physical allocations.
        access: int = kv_transfer.KVCacheAccess.REGISTERS
        return access

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        # A pull always brings the whole state, but of a window only what follows the hit.
        return not any(group.window for group in self._groups)

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: KVCacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        on_shortage(kv_cache_manager, self._turns.make_room)

    def on_new_request(self, request: Request) -> None:
        if self._kv_transfer_config.kv_role != "kv_consumer":
            self._prefill.add(request)  # First, since it may shorten the prompt.
        self._loads.add(request)
        self._turns.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self._loads.may_pull(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._loads.count_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM doesn't clear the blocks of groups named here, and a pull writes only its tokens.
        # The rest of a block may have held a state, whose bytes can be NaN to an attention kernel.
        # But a window that isn't named is computed again.
        return tuple(group.index for group in self._groups if group.is_replayed)

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._loads.has(request):
            self._loads.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def has_pending_block_frees(self) -> bool:
        # vLLM asks when it would otherwise preempt a request.
        return self._turns.make_room()

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Commands:
        self._prefill.plan(scheduler_output, self._kv_cache_manager)
        is_empty = scheduler_output.total_num_scheduled_tokens == 0
        commands = Commands(self._shared.commands.copy(), is_empty and self._rests)
        self._shared.commands.clear()
        return commands

    def has_pending_push_work(self) -> bool:
        return bool(self._shared.commands)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(report := connector_output.kv_connector_worker_meta, Reports):
            self._shared.identity.learn(report)
            self._prefill.receive(report)
        for request_id in connector_output.finished_sending or ():
            self._prefill.forget(request_id)
            self._turns.forget(request_id)

    def request_finished(self, request: Request, block_ids: list[int]) -> Verdict:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> Verdict:
        self._loads.finish(request)
        if (turn := self._turns.finish(request, block_ids)) is not None:
            return True, turn
        return self._prefill.finish(request, block_ids)

    def reset_cache(self) -> bool:
        self._prefill.withdraw_all()
        self._turns.withdraw_all()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, num_blocks = self._vllm_config, self._kv_cache_config.num_blocks
        pool = Pool(config, self._groups, num_blocks, kv_caches, self._settings.model)
        self.shutdown()
        rank, number = number_worker(config)
        logger.info("kvlane serves %r", self._settings.model)
        self._worker = Worker(pool, self._settings.agent_options(number), rank, self._stats, logger)

    def handle_preemptions(self, kv_connector_metadata: Commands) -> None:
        if self._worker is not None:
            self._worker.withdraw(kv_connector_metadata.in_order)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        if self._worker is not None:
            commands = self._get_connector_metadata()
            self._worker.run(commands.in_order)
            if commands.may_rest:
                self._worker.rest(_REST_SECONDS)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its pull has ended."""

    def save_kv_layer(self, layer_name: str, *args: object, **kwargs: object) -> None:
        """CUDA graphs skip this hook, so a chunk is sent from the step's end on."""

    def wait_for_save(self) -> None:
        if self._worker is not None:
            self._worker.mark_computed()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if self._worker is None:
            return KVConnectorTransferResults()
        ended = self._worker.take_ended()
        return KVConnectorTransferResults(
            finished_sending=ended.offers,
            finished_recving=ended.pulls,
            failed_recving=ended.failed_pulls,
        )

    def build_connector_worker_meta(self) -> Reports | None:
        report = None if self._worker is None else self._worker.take_report()
        return None if report is None else Reports(report.tickets, report.agents)

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()

    unregister_kv_caches = shutdown

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.open()

    # In both, and in the API server.

    def get_kv_connector_stats(self) -> Stats | None:
        pinned = self._prefill.pinned_requests + self._turns.pinned_requests
        if pinned != self._reported_pinned:
            self._reported_pinned = pinned
            self._stats.pinned(pinned)
        return self._stats.take()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> PrometheusMetrics:
        return PrometheusMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)
