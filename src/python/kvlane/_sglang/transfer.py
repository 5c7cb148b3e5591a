"""What a sender and a receiver have in common.

Prefill must not compute a prompt before decode has pages for it, or each side could fill its pool
with requests that the other has no room for. So each request first has a *gate*: an offer of one
token that never becomes ready. Decode releases the gate once it has the pages, and cancels a pull
of the gate if it gives the request up before then.
"""

from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base.conn import KVPoll

from .._errors import Error

if TYPE_CHECKING:
    from .manager import Manager


class Transfer:
    kv_mgr: "Manager"
    bootstrap_room: int
    _req: Any
    _has_begun = False  # The KV's own offer or pull has, which fixes the weights that it is for.

    @property
    def _name(self) -> str:
        return str(self._req.rid)

    @property
    def _gate_name(self) -> str:
        return f"gate of {self._req.rid}"

    @property
    def _offer_id(self) -> str:
        return f"room {self.bootstrap_room}"

    @property
    def _gate_id(self) -> str:
        return f"gate {self.bootstrap_room}"

    @property
    def _status(self) -> KVPoll:
        return self.kv_mgr.check_status(self.bootstrap_room)

    def _token_ids(self) -> list[int] | None:
        """Of a request that decode had to retract, prefill also computes the answer so far."""
        if self._req.multimodal_inputs is not None:
            return None  # Each server may number a picture's tokens in its own way.
        return [*self._req.origin_input_ids, *self._req.output_ids[:-1]]

    def _fail(self, reason: str) -> None:
        if self._status not in (KVPoll.Failed, KVPoll.Success):
            self.kv_mgr.record_failure(self.bootstrap_room, reason)
            self.kv_mgr.update_status(self.bootstrap_room, KVPoll.Failed)

    def _stop(self) -> None:
        """Returns once kvlane leaves the request's pages alone."""
        self.kv_mgr.forget(self._gate_name, self._name)

    def outdate(self) -> None:
        if self._has_begun:
            self._fail("the weights were updated during the hand-off")
            self._stop()

    def _explain(self, error: Error) -> str:
        return f"kvlane: {error}"
