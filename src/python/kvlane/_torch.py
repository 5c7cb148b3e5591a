"""Whether a PyTorch tensor has the memory that it claims. PyTorch itself doesn't look."""

import sys
from typing import Any

from . import _core
from ._errors import invalid, naming


def is_tensor(value: object) -> bool:
    # Whoever has a tensor has imported PyTorch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _has_own_storage(tensor: Any) -> bool:
    try:
        storage = tensor.untyped_storage()
        tensor.stride()
        return storage.device == tensor.device and (storage.data_ptr() != 0 or not storage.nbytes())
    except (RuntimeError, ValueError):
        return False


def _check_size(tensor: Any) -> None:
    held = tensor.untyped_storage().nbytes()
    if tensor.is_contiguous():
        steps = tensor.numel() - 1
    else:
        steps = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + steps + 1) * tensor.element_size()
    if tensor.numel() != 0 and needed > held:
        raise invalid(
            f"the tensor needs {needed} bytes of its storage, which has been resized to"
            f" {held}, as FSDP does to a parameter that it has resharded"
        )


def check_shareable(tensor: Any) -> None:
    if _has_own_storage(tensor):
        return _check_size(tensor)
    what = f"can't share the memory of this {type(tensor).__name__}"
    if hasattr(tensor, "full_tensor"):
        raise invalid(f"{what}; pass its full_tensor(), or for this rank's part its to_local()")
    raise invalid(f"{what}, which has no dense storage of its own; pass a plain, dense tensor")


def check_readable(name: str, value: Any) -> None:
    """Before any argument is turned into numbers or text, which reads an array's elements."""
    memory = None
    if not is_tensor(value):
        memory = None if getattr(value, "base", None) is None else _core.memory_of(value)
    elif _has_own_storage(value):
        with naming(name):
            _check_size(value)
        memory = (
            (value.data_ptr(), value.element_size()) if value.is_cpu and value.numel() else None
        )
    elif hasattr(value, "__tensor_flatten__"):
        for inner in value.__tensor_flatten__()[0]:
            check_readable(name, getattr(value, inner))
    if memory is not None and not _core.is_readable(*memory):
        raise invalid(f"{name}: the array's memory has been freed, or its mapping closed")
