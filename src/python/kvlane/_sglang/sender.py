"""Prefill's side of one request."""

from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll, KVTransferMetric
from sglang.srt.disaggregation.common.conn import CommonKVSender
from sglang.srt.disaggregation.utils import ABORT_REASON_DECODE

from .._engine.commands import Grow, Keep, Offer
from .._errors import Error
from .transfer import Transfer


class Sender(Transfer, CommonKVSender):
    """It offers the whole prompt. Decode leaves out the prefix that it has."""

    _next_send_wait_event: object

    def start(self, req: Any) -> None:
        self._req = req
        self._pages: list[int] = []
        self._bytes = 0
        self._is_sent = False
        self._is_taken = self.kv_mgr.is_dummy_cp_rank  # The first such rank has the same KV.
        if self._status == KVPoll.Bootstrapping:
            self._offer_gate()

    def _offer_gate(self) -> None:
        name, lease = self._gate_name, self.kv_mgr.patience_seconds
        gate = Offer(
            name, self._gate_id, 0, None, 1, "", by_id=True, lease_seconds=lease, is_signal=True
        )
        self.kv_mgr.run(self, name, self._gate_ended, gate, Keep(name))

    def _gate_ended(self, error: Error | None) -> None:
        if error is not None:
            self._fail(self._explain(error))
        elif self._status == KVPoll.Bootstrapping:
            self._has_begun, token_ids = True, self._token_ids()
            tokens, version = len(self._req.origin_input_ids), self.kv_mgr.weights.label(self._req)
            offer = Offer(
                self._name, self._offer_id, 0, None, tokens, version, True, token_ids=token_ids
            )
            self.kv_mgr.update_status(self.bootstrap_room, KVPoll.WaitingForInput)
            self.kv_mgr.run(self, self._name, self._offer_ended, offer, Keep(self._name))

    def _offer_ended(self, error: Error | None) -> None:
        """That may be before the last chunk, on a rank from which decode needs nothing."""
        if error is not None:
            self._fail(self._explain(error))
        self._is_taken = True
        self._succeed_if_done()

    def _succeed_if_done(self) -> None:
        if self._is_sent and self._is_taken:
            self.kv_mgr.update_status(self.bootstrap_room, KVPoll.Success)
        elif self._is_sent and self._status != KVPoll.Failed:
            self.kv_mgr.pinned.add(self._name)

    def _explain(self, error: Error) -> str:
        return str(ABORT_REASON_DECODE) if error.kind == "cancelled" else super()._explain(error)

    def send(
        self, kv_indices: Any, state_indices: Any = None, num_kv_tokens: int | None = None
    ) -> None:
        pool, tokens = self.kv_mgr.pool, len(self._req.origin_input_ids)
        after, self._next_send_wait_event = self._next_send_wait_event, None
        self._pages += kv_indices.tolist()
        self._is_sent = len(self._pages) == self.num_kv_indices
        self._bytes += self.kv_mgr.count_bytes(kv_indices, state_indices or ())
        if self._is_sent:
            pool.metadata.pack(self.aux_index)
            tables = pool.whole_tables(tokens, self._pages, state_indices or (), self.aux_index)
        else:
            tables = pool.early_tables(self._pages)
            tokens = min(len(self._pages) * pool.page_size, pool.most_early(tokens))
        if tokens > 0:
            self.kv_mgr.worker.run([Grow(self._name, tables, tokens)])
            self.kv_mgr.worker.mark_computed(after if pool.is_on_gpu else None)
        self._succeed_if_done()

    def get_transfer_metric(self) -> KVTransferMetric:
        return KVTransferMetric(transfer_total_bytes=self._bytes)

    def outdate(self) -> None:
        self._has_begun |= self._req.kv.holds_kv  # SGLang may compute before the gate opens.
        super().outdate()

    def abort(self) -> None:
        super().abort()
        self._stop()

    def clear(self) -> None:
        self._stop()
        super().clear()
