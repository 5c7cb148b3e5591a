"""An update's tensors for a model's own loader, of which only the slices that it uses are read.

SGLang doesn't say which slices a rank needs. But its loaders cut views out of each tensor, and then
copy those. So a loader gets tensors without values, and a view is read when it is first used.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy
import torch
from torch.utils._pytree import tree_map_only

from .._engine.checkpoint import E8M0
from .._engine.incoming import Incoming
from .._errors import Error
from .._fleet.server import report

Box: TypeAlias = tuple[slice, ...]
Fill: TypeAlias = Callable[[Box], None]

_E8M0_ONE = 127


def _all_of(whole: torch.Tensor) -> Box:
    return tuple(slice(0, size) for size in whole.shape)


def _box_around(view: torch.Tensor, whole: torch.Tensor) -> Box:
    """All of `whole`, unless each of the view's axes runs along one of its axes."""
    if view.itemsize != whole.itemsize:
        return _all_of(whole)
    box, offset = [], view.storage_offset()
    axes = [(size, step) for size, step in zip(view.shape, view.stride(), strict=True) if size > 1]
    for size, stride in zip(whole.shape, whole.stride(), strict=True):
        first, offset = divmod(offset, stride)
        along = [(count, step) for count, step in axes if step >= stride]
        axes = [each for each in axes if each not in along]
        last = first + sum((count - 1) * (step // stride) for count, step in along)
        if last >= size or any(step % stride for _, step in along):
            return _all_of(whole)
        box.append(slice(first, last + 1))
    return tuple(box)


class Unread(torch.Tensor):
    """A view of `whole`. `fill(box)` is called before any value in that box is used."""

    _view: torch.Tensor
    _whole: torch.Tensor
    _fill: Fill

    def __new__(cls, view: torch.Tensor, whole: torch.Tensor, fill: Fill) -> "Unread":
        made: Unread = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        made._view, made._whole, made._fill = view, whole, fill
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, call: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        # Such as `reshape`, which makes a view or a copy.
        if (result := call.decompose(*arguments, **named)) is not NotImplemented:
            return result
        first = arguments[0] if arguments else None
        if call.is_view and isinstance(first, Unread):
            views = call(first._view, *arguments[1:], **named)
            return tree_map_only(torch.Tensor, lambda x: cls(x, first._whole, first._fill), views)
        # A later read must not undo what a loader writes to the tensor.
        for spec, given in zip(call._schema.arguments, arguments, strict=False):
            if isinstance(given, Unread) and spec.is_write:
                given._fill(_all_of(given._whole))
        arguments, named = tree_map_only(Unread, Unread._read, (arguments, named))
        return call(*arguments, **named)

    def _read(self) -> torch.Tensor:
        if self._view.numel():
            self._fill(_box_around(self._view, self._whole))
        return self._view


class _Weight:
    """One of the checkpoint's tensors, and its scales. Memory is taken only where it is read."""

    def __init__(self, incoming: Incoming, name: str, lock: threading.RLock) -> None:
        self._incoming, self._name, self._lock = incoming, name, lock
        dtype, shape = incoming.forms[name]
        self._values = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        self._filled: list[Box] = []
        self._scale_name = incoming.scale_of(name)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        if self._scale_name is not None:
            dtype, shape = self._incoming.forms[self._scale_name]
            # A read gives a scale of 1 to the cells that it doesn't touch.
            self._one, plain = (_E8M0_ONE, torch.uint8) if dtype in E8M0 else (1, torch.float32)
            self._scales = torch.full(shape, self._one, dtype=plain, device="cpu")
        yield self._name, Unread(self._values, self._values, self._fill)
        if self._scale_name is not None:
            scales = self._scales.view(getattr(torch, dtype))
            yield self._scale_name, Unread(scales, scales, self._fill_scales)

    def _fill(self, box: Box) -> None:
        def holds(outer: Box) -> bool:
            pairs = zip(outer, box, strict=True)
            return all(a.start <= b.start and b.stop <= a.stop for a, b in pairs)

        with self._lock:
            if any(map(holds, self._filled)):
                return
            region = tuple(each.start for each in box), self._values[box]
            try:
                read = self._incoming.read({self._name: [region]})
            except Error as error:
                raise RuntimeError(report(error)) from error  # SGLang passes on only its text.
            for scales in read.values():
                known, found = self._scales.numpy(), scales.view(self._scales.dtype).numpy()
                numpy.copyto(known, found, where=known == self._one)
            self._filled.append(box)

    def _fill_scales(self, box: Box) -> None:
        """They have come with the weight's slices, unless a loader takes the scales first."""
        with self._lock:
            if (self._scales[box] == self._one).any():
                self._fill(_all_of(self._values))


class Tensors:
    """Pairs of a name and a tensor, as often as there are models to load them."""

    def __init__(self, incoming: Incoming) -> None:
        self._incoming = incoming
        self._lock = threading.RLock()  # Some loaders have threads.

    def __len__(self) -> int:
        return len(self._incoming.forms)

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        weights = set(self._incoming.weights)
        for name in self._incoming.forms:
            if name in weights:
                yield from _Weight(self._incoming, name, self._lock).tensors()
            else:
                yield from self._incoming.whole_tensors([name])
