"""Decode's side of one request."""

from typing import Any

from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVReceiver
from sglang.srt.disaggregation.utils import pre_alloc_fill_len

from .._engine.commands import Cancel, Hold, Pull, Release, Source
from .._errors import Error
from .transfer import Transfer


class Receiver(Transfer, CommonKVReceiver):
    """SGLang may call `abort` on another thread. So that only marks it, and `poll` stops it."""

    def start(self, req: Any) -> None:
        self._req = req
        self._ranks: tuple[str, ...] = ()
        self._owes_gate = False
        self._row = -1

    def init(self, prefill_dp_rank: int) -> None:
        try:
            self._ranks = self.kv_mgr.prefills.find(self, prefill_dp_rank)
        except Error as error:
            self._fail(self._explain(error))
            return
        self.prefill_info = self.kv_mgr.prefill_info_table.get(self.bootstrap_addr)
        self._owes_gate = True
        name = self._gate_name
        hold = Hold(name, self._gate_id, Source(self._ranks, self._gate_id), is_signal=True)
        self.kv_mgr.update_status(self.bootstrap_room, KVPoll.WaitingForInput)
        self.kv_mgr.run(self, name, self._hold_failed, hold)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        if self._status == KVPoll.Failed:
            return
        manager, tokens = self.kv_mgr, pre_alloc_fill_len(self._req)
        gate, patience = Source(self._ranks, self._gate_id), manager.patience_seconds
        opening = Release(self._gate_name, self._gate_id, gate, patience, is_signal=True)
        pull = Pull(
            self._name,
            self._offer_id,
            Source(self._ranks, self._offer_id),
            manager.pool.whole_tables(tokens, kv_indices, state_indices or (), aux_index),
            tokens,
            # The metadata comes with the last token. If decode has that, it goes to the padding.
            min(decode_prefix_len or 0, tokens - 1),
            manager.weights.label(self._req),
            patience,
            token_ids=self._token_ids(),
        )
        self._row, self._owes_gate, self._has_begun = aux_index, False, True
        manager.run(self, self._name, self._pull_ended, opening, pull)

    def _hold_failed(self, error: Error | None) -> None:
        if error is not None and not self._has_begun:
            self._fail(self._explain(error))

    def _pull_ended(self, error: Error | None) -> None:
        if error is not None:
            self._fail(self._explain(error))
        elif self._status != KVPoll.Failed:
            self.kv_mgr.pool.metadata.unpack(self._row)
            self.kv_mgr.update_status(self.bootstrap_room, KVPoll.Success)

    def _explain(self, error: Error) -> str:
        advice = ""
        if error.kind in ("peer_lost", "denied"):
            advice = self.kv_mgr.prefills.doubt(self.bootstrap_addr, self._ranks)
        return super()._explain(error) + advice

    def _stop(self) -> None:
        if self._owes_gate:
            self._owes_gate, name, manager = False, self._gate_name, self.kv_mgr
            gate, tables = Source(self._ranks, self._gate_id), manager.pool.padding_tables()
            patience = manager.patience_seconds
            pull = Pull(name, self._gate_id, gate, tables, 1, 0, "", patience, is_signal=True)
            manager.worker.run([pull, Cancel(name)])
        super()._stop()

    def poll(self) -> KVPoll:
        if (status := super().poll()) == KVPoll.Failed:
            self._stop()
        return status

    def clear(self) -> None:
        self._stop()
        super().clear()
