"""vLLM's hooks, each passed on to the side that it concerns."""

from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig, kv_transfer
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ._decode import Decode
from ._groups import read_groups
from ._messages import Command, Commands, Tickets
from ._metrics import PrometheusMetrics, Stats
from ._pool import Pool
from ._prefill import Prefill
from ._settings import Settings
from ._worker import Worker

Verdict = tuple[bool, dict[str, Any] | None]


class KvlaneConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in the scheduler, and one in each worker."""

    _cache_hit_source = CacheHitSource.P2P
    supports_transfer_polling = True
    requires_kv_delivery = True

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = Settings.of(vllm_config)
        self._groups = read_groups(kv_cache_config)
        self._stats = Stats()
        self._worker: Worker | None = None
        self._commands: list[Command] = []
        self._prefill = Prefill(vllm_config, kv_cache_config, self._groups, self._commands)
        self._decode = Decode(vllm_config, self._groups, self._commands, self._stats)
        self._reported_pinned = 0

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

    def on_new_request(self, request: Request) -> None:
        self._decode.add(request)
        if self._kv_transfer_config.kv_role != "kv_consumer":
            self._prefill.add(request)

    def may_load_async(self, request: Request) -> bool:
        return self._decode.may_pull(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._decode.count_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        # vLLM doesn't clear the blocks of groups named here, and a pull writes only its tokens.
        # The rest of a block may have held a state, whose bytes can be NaN to an attention kernel.
        return ()

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._decode.has(request):
            self._decode.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Commands:
        self._prefill.plan(scheduler_output, self._kv_cache_manager)
        commands = Commands(self._commands.copy())
        self._commands.clear()
        return commands

    def has_pending_push_work(self) -> bool:
        return bool(self._commands)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if isinstance(connector_output.kv_connector_worker_meta, Tickets):
            self._prefill.receive(connector_output.kv_connector_worker_meta)
        for request_id in connector_output.finished_sending or ():
            self._prefill.forget(request_id)

    def request_finished(self, request: Request, block_ids: list[int]) -> Verdict:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> Verdict:
        self._decode.finish(request)
        return self._prefill.finish(request, block_ids)

    def reset_cache(self) -> bool:
        self._prefill.withdraw_all()
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        config, num_blocks = self._vllm_config, self._kv_cache_config.num_blocks
        pool = Pool(config, self._groups, num_blocks, kv_caches, self._settings.model)
        self.shutdown()
        self._worker = Worker(config, self._settings, pool, self._stats)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        if self._worker is not None:
            self._worker.run(self._get_connector_metadata().in_order)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once its pull has ended."""

    def save_kv_layer(self, layer_name: str, *args: object, **kwargs: object) -> None:
        """CUDA graphs skip this hook, and decode has no ticket before the step's end."""

    def wait_for_save(self) -> None:
        if self._worker is not None:
            self._worker.mark_computed()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return KVConnectorTransferResults() if self._worker is None else self._worker.take_results()

    def build_connector_worker_meta(self) -> Tickets | None:
        return None if self._worker is None else self._worker.take_tickets()

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()

    unregister_kv_caches = shutdown

    def restore_kv_caches(self) -> None:
        if self._worker is not None:
            self._worker.open()

    # In both, and in the API server.

    def get_kv_connector_stats(self) -> Stats | None:
        if self._prefill.pinned_requests != self._reported_pinned:
            self._reported_pinned = self._prefill.pinned_requests
            self._stats.pinned(self._reported_pinned)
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
