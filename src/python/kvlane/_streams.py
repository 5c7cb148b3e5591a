"""Names the caller's work on a GPU that a call comes after, without importing its library."""

import sys
from typing import Any

from ._errors import invalid

_PER_THREAD_STREAM = 2


def current_stream(device: str) -> Any:
    """PyTorch's for that device, or None if it can't have queued anything there."""
    torch = sys.modules.get("torch")
    if device == "cpu" or torch is None or not torch.cuda.is_initialized():
        return None
    return torch.cuda.current_stream(device)


def _stream_address(stream: Any) -> int:
    if stream is None:
        return 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    address = getattr(stream, "cuda_stream", stream)
    # The driver would take a small number for an address, and crash.
    if type(address) is int and (
        0 <= address <= _PER_THREAD_STREAM or 1 << 16 <= address < 1 << 63
    ):
        return address
    raise invalid(f"after must be a CUDA stream, its address or a torch.cuda.Event, not {stream!r}")


def to_after(after: object, device: str) -> tuple[int, int]:
    """The addresses of a stream and of an event, for work on `device`."""
    event = getattr(after, "cuda_event", None)
    if event == 0:
        raise invalid("after is an event that has not been recorded")
    if after is None or event is not None:
        return _stream_address(current_stream(device)), event or 0
    return _stream_address(after), 0
