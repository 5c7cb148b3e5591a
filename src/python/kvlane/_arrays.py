"""Shares the memory of NumPy, PyTorch and other arrays, without importing any of them."""

import sys
from typing import Any

from . import _core
from ._arguments import dtype_name
from ._errors import Error, naming
from ._torch import check_shareable, is_tensor

# By DLDeviceType in dlpack.h. Pinned memory (3 and 11) is host memory like any other.
_DEVICES = {1, 2, 3, 11}
_DEVICE_NAMES = {4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm", 13: "cuda_managed", 14: "xpu"}


def _check_device(array: Any) -> None:
    if not hasattr(array, "__dlpack_device__"):
        return
    try:
        kind, index = array.__dlpack_device__()
    except (ValueError, RuntimeError, BufferError):  # DLPack has no number for the device.
        device = getattr(array, "device", "unknown")
    else:
        if kind in _DEVICES:
            return
        device = f"{_DEVICE_NAMES.get(kind, f'type {int(kind)}')}:{index}"
    raise Error("unsupported", f"the array is on device {device}; kvlane supports cpu and cuda")


def _export(array: Any, written: bool) -> _core.Array:
    numpy = sys.modules.get("numpy")  # Whoever has one of its arrays has imported it.
    if numpy is not None and isinstance(array, numpy.ndarray):
        dtype = array.dtype
        # NumPy exports neither ml_dtypes' types nor a byte order, so name the type beside it.
        if not dtype.isnative or dtype.hasobject or dtype.itemsize not in (1, 2, 4, 8):
            raise Error("unsupported", f"dtype {dtype} is not supported")
        return _core.Array(array.view(f"u{dtype.itemsize}"), dtype.name, written)
    if not is_tensor(array):
        return _core.Array(array, None, written)
    if array.is_neg():
        raise Error("unsupported", "the tensor is negated lazily; call resolve_neg() on it")
    # PyTorch exports no tensor that tracks gradients, and older ones none of FP8.
    torch, array = sys.modules["torch"], array.detach()
    name = dtype_name(array.dtype) if dtype_name(array.dtype).startswith("float8") else None
    array = array if name is None else array.view(torch.uint8)
    # Its __dlpack__ refuses any GPU but the current one, and may add a wait to a stream.
    exported = torch.utils.dlpack.to_dlpack(array) if array.is_cuda else array
    return _core.Array(exported, name, written)


def share(name: str, array: Any, written: bool) -> _core.Array:
    """For a `Loan`, without which the memory may go at any time."""
    with naming(name):
        if is_tensor(array) and array.device.type in ("cpu", "cuda"):
            check_shareable(array)
        _check_device(array)
        return _export(array, written)
