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


def to_device(device: object) -> str:
    """As in PyTorch, "cuda" is the current one."""
    stream = current_stream("cuda") if str(device) == "cuda" else None
    return str(device if stream is None else stream.device)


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
    stream = _stream_address(after if after is not None and not event else current_stream(device))
    if after is not None and device == "cpu":
        raise invalid("after is for GPU memory, and this is the host's; wait for that work first")
    return stream, event or 0


def keep_for(after: object, *caches: object) -> None:
    """Keeps PyTorch from reusing a tensor's memory while a copy is queued in another stream."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(after, torch.cuda.Stream):
        return
    for cache in caches:
        for array in cache if isinstance(cache, tuple | list) else [cache]:
            if isinstance(array, torch.Tensor) and array.is_cuda:
                array.record_stream(after)
