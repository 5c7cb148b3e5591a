import math
import time
from typing import TYPE_CHECKING

from . import _core
from ._arguments import Blocks, to_flag, to_float, to_int, to_optional_int, to_tables
from ._errors import Error
from ._streams import to_after

if TYPE_CHECKING:
    from ._agent import Agent

# Python runs signal handlers only between calls, so a wait is made of short ones.
_SLICE_SECONDS = 0.05


class Handle:
    """A request that an agent is working on, or has ended. Dropping it doesn't stop the work."""

    def __init__(self, core: _core.Handle, agent: "Agent") -> None:
        self._core = core
        self._agent = agent  # An agent that nobody refers to is closed.

    @property
    def request_id(self) -> str:
        """The label that the offer was given."""
        return self._core.request_id()

    @property
    def error(self) -> Error | None:
        """Why the request failed; None while it runs, and after it has succeeded."""
        return self._core.error() or (self._fault() if self.done() else None)

    def _fault(self) -> Error | None:
        """Why a request that has moved its bytes has failed all the same."""
        return None

    def done(self) -> bool:
        """Whether it has ended, in any way. The agent then no longer touches its blocks."""
        if done := self._core.done():
            self._agent._borrower.settle([self._core])
        return done

    def wait(self, timeout_seconds: float | None = None) -> None:
        """Raises `kvlane.Error` unless it succeeded, or `TimeoutError` if it is still running.

        After a `TimeoutError` or Ctrl-C the request goes on, and keeps its blocks.
        """
        self._wait(None, timeout_seconds)

    def _wait(self, layer: int | None, timeout_seconds: float | None) -> None:
        left = math.inf if timeout_seconds is None else to_float("timeout_seconds", timeout_seconds)
        deadline = time.monotonic() + left
        try:
            while not self._core.wait_for(layer, min(left, _SLICE_SECONDS)):
                if left <= 0:
                    what = "has not ended" if layer is None else f"has not brought layer {layer}"
                    raise TimeoutError(f"{self!r} {what} within {timeout_seconds} s")
                left = deadline - time.monotonic()
        finally:
            self._agent._borrower.settle([self._core] if self._core.done() else [])
        if fault := self._fault():
            raise Error(fault.kind, fault.message)

    def cancel(self, wait: bool = True) -> None:
        """Ends it as cancelled, unless it has ended. With `wait`, returns once it is done."""
        self._core.cancel(to_flag("wait", wait))
        self.done()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._core.id() == other._core.id()

    def __hash__(self) -> int:
        return self._core.id()

    def __repr__(self) -> str:
        state = "running"
        if self.done():
            state = "succeeded" if (error := self.error) is None else error.kind
        return f"<kvlane.{type(self).__name__} {self.request_id!r}: {state}>"


class Offer(Handle):
    """Succeeds when every reader has taken the blocks, or needed none of them."""

    @property
    def ticket(self) -> str:
        """What decode needs in order to pull: printable ASCII that JSON doesn't escape."""
        return self._core.ticket()

    def mark_ready(
        self,
        *,
        layer: int | None = None,
        num_tokens: int | None = None,
        after: object = None,
        blocks: Blocks | None = None,
    ) -> None:
        """For an offer made with `ready=False`: those tokens are written, and won't change.

        `layer` indexes the cache's layers, and `num_tokens` counts from token 0. Each defaults to
        all. News renews the lease. Once the offer has ended, it does nothing. On a GPU they count
        as ready after `after`, by default PyTorch's current stream; the call doesn't wait for that.
        A growing offer needs the `blocks` from token 0, for at least those tokens.
        """
        if not self._core.done():
            self._agent._borrower.check()
        self._core.mark_ready(
            to_optional_int("layer", layer),
            to_optional_int("num_tokens", num_tokens),
            to_after(after, self._agent._device),
            None if blocks is None else to_tables("blocks", blocks),
        )


class Hold(Handle):
    """Succeeds when a pull of the same tickets takes over. Cancelling only stops the renewals."""


class Pull(Handle):
    """Succeeds when every requested token has been written and verified."""

    def _fault(self) -> Error | None:
        return self._agent._borrower.faults.get(self._core.id())

    def wait_layer(self, layer: int, timeout_seconds: float | None = None) -> None:
        """Like `wait`, but returns as soon as that one of the cache's layers has arrived."""
        self._wait(to_int("layer", layer), timeout_seconds)

    @property
    def bytes(self) -> int:
        """Once done: the bytes received."""
        return self._core.bytes()

    @property
    def transport(self) -> str:
        """Once done: what carried them, such as "ucx tcp/lo"."""
        return self._core.transport()
