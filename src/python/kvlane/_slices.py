"""What a trainer's rank offers: arrays, each with its place in a whole tensor."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeAlias

from . import _core
from ._arguments import to_indices, to_text
from ._errors import Error, invalid, naming
from ._loan import Loan
from ._torch import is_tensor

Lent: TypeAlias = list[tuple[str, _core.Array, list[int], list[int]]]


@dataclass(frozen=True, eq=False)
class Slice:
    """What one rank holds of a tensor: `array` lies at `offset` in a whole of `shape`."""

    array: object
    shape: Iterable[SupportsIndex]
    offset: Iterable[SupportsIndex]


def _slice_of_dtensor(tensor: Any) -> Slice:
    if any(placement.is_partial() for placement in tensor.placements):
        raise invalid("the DTensor is a partial sum; redistribute it first")
    # This is how PyTorch's own checkpoints place a rank's part.
    chunks = tensor.__create_chunk_list__()
    local = tensor.detach().to_local()
    if tensor.device_mesh.get_coordinate() is None:
        return Slice(local.new_empty((0,) * tensor.ndim), tensor.shape, (0,) * tensor.ndim)
    if len(chunks) != 1 or _is_scattered(tensor):
        raise Error("unsupported", f"under {tensor.placements}, a rank's part isn't one box")
    return Slice(local, tensor.shape, chunks[0].offsets)


def _is_scattered(tensor: Any) -> bool:
    """FSDP2 over TP strides its shards by just as much as TP then splits them."""
    placements, sizes = tensor.placements, tensor.device_mesh.shape
    for index, placement in enumerate(placements):
        factor = getattr(placement, "split_factor", 1)
        later = zip(placements[index + 1 :], sizes[index + 1 :], strict=True)
        if factor != 1 and factor != math.prod(
            size for other, size in later if getattr(other, "dim", None) == placement.dim
        ):
            return True
    return False


def lend_previous(previous: object, loan: Loan) -> tuple[str, Lent] | None:
    if previous is None:
        return None
    if not isinstance(previous, tuple) or len(previous) != 2:
        raise invalid("previous must be a pair: the earlier version, and its tensors")
    with naming("previous"):
        return to_text("the version", previous[0]), lend_slices(previous[1], loan)[0]


def lend_slices(tensors: Mapping[str, object], loan: Loan) -> tuple[Lent, str]:
    """The arguments of an offer, and the GPU that any of them is on, or else "cpu"."""
    if not isinstance(tensors, Mapping):
        raise invalid(
            f"tensors must be a dict by name or a kvlane.Shard, not {type(tensors).__name__}"
        )
    lent: Lent = []
    device = "cpu"
    for name, value in tensors.items():
        label = repr(to_text("a tensor's name", name))
        shape: list[int] = []
        offset: list[int] = []
        with naming(label):
            is_dtensor = is_tensor(value) and hasattr(value, "placements")
            part = _slice_of_dtensor(value) if is_dtensor else value
            if isinstance(part, Slice):
                shape, offset = to_indices("shape", part.shape), to_indices("offset", part.offset)
        array = loan.share(label, part.array if isinstance(part, Slice) else part)
        device = device if array.device() == "cpu" else array.device()
        lent.append((name, array, shape, offset))
    return lent, device
