"""One rank's back end. SGLang's common manager keeps each request's status, and kvlane moves it."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sglang.srt.disaggregation.common.conn import CommonKVManager
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.runtime_context import get_parallel

from .._engine.commands import Command
from .._engine.metrics import Metrics
from .._engine.settings import MAX_SECONDS
from .._engine.stats import Stats
from .._engine.worker import Worker
from .._errors import Error
from .pool import Pool
from .prefills import Prefills
from .settings import Settings, check_supported
from .transfer import Transfer
from .weights import Weights

_REST_SECONDS = 0.005
_log = logging.getLogger("sglang.kvlane")

managers: list["Manager"] = []  # A scheduler's process has one.


class _Awaited(NamedTuple):
    transfer: Transfer
    on_end: Callable[[Error | None], None]


class Manager(CommonKVManager):
    """Only the scheduler's thread uses the worker."""

    def __init__(self, kv_args: Any, *arguments: Any) -> None:
        check_supported(kv_args)
        self._introduction: str | None = None
        self._awaited: dict[str, _Awaited] = {}
        self.pinned: set[str] = set()  # Offers that have their last chunk.
        self._shown_pinned = 0
        super().__init__(kv_args, *arguments)
        self.server_socket.close(linger=0)  # Anyone could write to it.

    def start(self, queue: Any) -> None:
        parallel, scheduler = get_parallel(), queue.scheduler
        settings = Settings.of(scheduler.model_config, self.kv_args.ib_device, self.kv_args.gpu_id)
        replica = self.system_dp_rank if self.system_dp_size > 1 else 0
        stage = replica * self.pp_size + self.pp_rank
        self._options = settings.agent_options(stage * parallel.tp_size + parallel.tp_rank)
        self.pool = Pool(queue, self.kv_args, settings)
        self.weights = Weights(self._outdate)
        self._stats = Stats()
        rank = self.pp_rank * self.attn_tp_size + self.attn_tp_rank
        self.worker = Worker(self.pool, self._options, rank, self._stats, _log)
        self._start_metrics(scheduler)
        report = self.worker.take_report()
        assert report is not None
        [(_, address, self._introduction)] = report.agents
        # An agent that wakes from sleep keeps its port, so that its peers find it again.
        host, _, port = self._options.get("listen", "127.0.0.1:0").rpartition(":")
        if port == "0":
            self._options["listen"] = f"{host}:{address.rpartition(':')[2]}"
        if self.disaggregation_mode == DisaggregationMode.PREFILL:
            self.patience_seconds = min(self.bootstrap_timeout, MAX_SECONDS)
            self.is_dummy_cp_rank = self.attn_cp_rank != 0
            self.register_to_bootstrap()
        else:
            self.patience_seconds = min(self.waiting_timeout, MAX_SECONDS)
            self.prefills = Prefills(self.prefill_info_table, _log)
            self._start_heartbeat_checker_thread()
        managers.append(self)

    def _start_metrics(self, scheduler: Any) -> None:
        self._metrics = None
        if scheduler.metrics_reporter.enable_metrics:
            labels = scheduler.metrics_collector.labels
            self._metrics, self._labels = Metrics("sglang", list(labels), {}), [*labels.values()]
            self._metrics.start(self._labels, can_decline=False)

    def register_to_bootstrap(self) -> None:
        """With the agent's introduction where SGLang's own back ends have their address."""
        if self._introduction is not None:
            self.local_ip = self._introduction
            super().register_to_bootstrap()

    def try_ensure_parallel_info(self, bootstrap_addr: str) -> bool:
        return self.prefills.learn(bootstrap_addr)

    def deregister_buffer_to_engine(self) -> None:
        self.worker.close()

    def register_buffer_to_engine(self) -> None:
        self.worker.open()

    def count_bytes(self, pages: Any, states: Iterable[Any]) -> int:
        """As SGLang has registered them."""
        items = zip(states, self.kv_args.state_item_lens, strict=False)
        in_states = sum(len(rows) * sum(sizes) for rows, sizes in items)
        return int(len(pages) * self.kv_item_lens_sum + in_states)

    def run(
        self,
        transfer: Transfer,
        name: str,
        on_end: Callable[[Error | None], None],
        *commands: Command,
    ) -> None:
        """`on_end` hears how the offer or pull of that name has ended, or why its hold failed."""
        self._awaited[name] = _Awaited(transfer, on_end)
        self.worker.run(list(commands))

    def forget(self, *names: str) -> None:
        """Ends them, and tells nobody."""
        for name in names:
            self._awaited.pop(name, None)
            self.pinned.discard(name)
            self.worker.stop(name)
        self._collect()  # Or their ends could be taken for those of a later request.

    def step(self, is_idle: bool) -> None:
        """An idle scheduler spins, on a core that a copy from host memory needs."""
        if is_idle and not self.pool.is_on_gpu:
            self.worker.rest(_REST_SECONDS)
        self.weights.follow_name()
        self._collect()

    def _collect(self) -> None:
        self.worker.take_report()
        ended = self.worker.take_ended()
        for name in ended.offers | ended.pulls | ended.errors.keys():
            self.pinned.discard(name)
            if (awaited := self._awaited.pop(name, None)) is not None:
                awaited.on_end(ended.errors.get(name))
        if len(self.pinned) != self._shown_pinned:
            self._shown_pinned = len(self.pinned)
            self._stats.pinned(self._shown_pinned)
        if (stats := self._stats.take()) is not None and self._metrics is not None:
            self._metrics.observe(self._labels, stats.data)

    def _outdate(self) -> None:
        for transfer in {each.transfer for each in self._awaited.values()}:
            transfer.outdate()
