"""Names the caller's work on a GPU that a call comes after, without importing its library."""

import sys
from typing import Any

from ._errors import invalid
from ._torch import check_readable, is_tensor

_PER_THREAD_STREAM = 2


def current_stream(device: str) -> Any:
    """PyTorch's for that device, or None if it can't have queued anything there."""
    torch = sys.modules.get("torch")
    if device == "cpu" or torch is None or not torch.cuda.is_initialized():
        return None
    return torch.cuda.current_stream(device)


def to_device(device: object) -> str:
    """As in PyTorch, "cuda" is the current one."""
    check_readable("device", device)
    stream = current_stream("cuda") if str(device) == "cuda" else None
    return str(device if stream is None else stream.device)


def default_device() -> str:
    """PyTorch's current GPU if it has begun to use one, and otherwise the CPU."""
    stream = current_stream("cuda")
    return "cpu" if stream is None else str(stream.device)


def _as_cuda_stream(after: Any) -> Any:
    """PyTorch's generic `Stream`, as from `torch.accelerator`, doesn't always tell its address."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(after, torch.Stream) or after.device.type != "cuda":
        return after
    return torch.cuda.Stream(
        stream_id=after.stream_id, device_index=after.device_index, device_type=after.device_type
    )


def _event_address(after: Any) -> int | None:
    """None for what is no CUDA event, and 0 for one that has not been recorded."""
    if hasattr(after, "cuda_event"):
        return int(after.cuda_event)
    generic = getattr(sys.modules.get("torch"), "Event", ())
    return after.event_id if isinstance(after, generic) and after.device.type == "cuda" else None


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
    check_readable("after", stream)
    raise invalid(f"after must be a CUDA stream, its address or a CUDA event, not {stream!r}")


def to_after(after: object, device: str) -> tuple[int, int]:
    """The addresses of a stream and of an event, for work on `device`."""
    event = _event_address(after)
    if event == 0:
        raise invalid("after is an event that has not been recorded")
    given = after is not None and event is None
    stream = _stream_address(_as_cuda_stream(after) if given else current_stream(device))
    if after is not None and device == "cpu":
        raise invalid("after is for GPU memory, and this is the host's; wait for that work first")
    place = str(getattr(after, "device", "")) if given else ""
    if place.startswith("cuda:") and place != device:
        raise invalid(f"after is a stream of {place}, and the memory is on {device}; give an event")
    return stream, event or 0


def gpu_tensors_in(cache: Any) -> list[Any]:
    """Of an array or of several, one of PyTorch's tensors for each storage on a GPU."""
    arrays = cache if isinstance(cache, tuple | list) else [cache]
    tensors = (array for array in arrays if is_tensor(array) and array.is_cuda)
    return list({tensor.untyped_storage()._cdata: tensor for tensor in tensors}.values())


def keep_for(after: object, tensors: list[Any], known: set[int]) -> None:
    """Keeps PyTorch from reusing the tensors' memory while a copy is queued in another stream.

    That lasts as long as the memory. `known` has the streams for which it has been done.
    """
    torch, stream = sys.modules.get("torch"), _as_cuda_stream(after)
    if torch is None or not isinstance(stream, torch.cuda.Stream) or stream.cuda_stream in known:
        return
    for tensor in tensors:
        tensor.record_stream(stream)
    known.add(stream.cuda_stream)
