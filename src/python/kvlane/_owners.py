"""The objects that own an array's memory, and can take it away while the array lives.

Each has probes, whose answers change if it has done so. While it is pinned, it can't.
"""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary, ref

from . import _core
from ._torch import is_tensor

Probe: TypeAlias = Callable[[], object]


class Owner:
    def __init__(self, *probes: Probe) -> None:
        self.probes = probes

    def pin(self) -> None:
        """Each call is followed by one of `unpin`."""

    def unpin(self) -> None:
        pass


def _mapped(address: int, size: int) -> Probe:
    """For memory that is only borrowed, from someone whom we can't ask."""
    return partial(_core.is_readable, address, size)


class _Buffer(Owner):
    """Such as a NumPy array, a bytearray or an mmap. `hold` makes it refuse to resize or close."""

    def __init__(self, owner: Any, hold: Callable[[Any], object], *probes: Probe) -> None:
        super().__init__(partial(_core.memory_of, owner), *probes)
        self._hold = partial(hold, owner)
        self._holds: list[object] = []

    def pin(self) -> None:
        self._holds.append(None)
        with contextlib.suppress(ValueError):  # It is closed, which a probe will say.
            self._holds[-1] = self._hold()

    def unpin(self) -> None:
        self._holds.pop()


class _HostStorage(Owner):
    """A reference to a PyTorch storage doesn't keep its memory. So while it is pinned, a twin at
    the same address owns the memory, and the storage only borrows it and can't be resized."""

    # Two twins of one storage could hand the memory back in the wrong order.
    _all: ClassVar["WeakValueDictionary[tuple[int, int, int], _HostStorage]"] = (
        WeakValueDictionary()
    )
    _swapped: ClassVar[set["_HostStorage"]] = set()  # Their twins must not be freed.

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self._memory = address, size = storage.data_ptr(), storage.nbytes()
        super().__init__(
            storage.nbytes, *(() if storage.resizable() else (_mapped(address, size),))
        )
        # A storage in shared memory must go on looking shared, or sending it would copy it.
        self._twin = None
        if hasattr(storage, "_swap_data_ptr_") and not storage.is_shared():
            borrow = sys.modules["torch"]._C._construct_storage_from_data_pointer
            self._twin = borrow(address, storage.device, size)
        self._pins = 0

    @classmethod
    def of(cls, storage: Any) -> "_HostStorage":
        key = (storage._cdata, storage.data_ptr(), storage.nbytes())
        return cls._all.get(key) or cls._all.setdefault(key, cls(storage))

    def _in_place(self) -> bool:
        return (self._storage.data_ptr(), self._storage.nbytes()) == self._memory

    def pin(self) -> None:
        self._pins += 1
        if self._twin is not None and self not in self._swapped and self._in_place():
            self._swapped.add(self)
            self._storage._swap_data_ptr_(self._twin)

    def unpin(self) -> None:
        self._pins -= 1
        if self._pins != 0 or self not in self._swapped:
            return
        if self._in_place():
            self._storage._swap_data_ptr_(self._twin)
        else:
            self._twin = None
        self._swapped.remove(self)


def _follow_views(array: Any) -> Any:
    """What the array is a view of in the end, as far as Python can see."""
    while not is_tensor(array):
        # Not only NumPy's arrays have a base: so has what its stride_tricks puts between two.
        base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        if base is None or base is array:
            break
        array = base
    return array


def find_owners(given: object, shared: _core.Array) -> dict[object, Callable[[], Owner]]:
    """A maker of each, by a key that is equal for the arrays that have an owner in common."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    array = _follow_views(given)
    if is_tensor(array):
        # set_() and an assignment to .data move a tensor, and leave its storage and views behind.
        # A resize_() may keep the address, and still put each element elsewhere.
        tensors = [array] if array._base is None else [array, array._base]
        found: dict[object, Callable[[], Owner]] = {
            id(tensor): partial(Owner, tensor.data_ptr, tensor.numel) for tensor in tensors
        }
        storage = array.untyped_storage()
        # On a GPU, PyTorch's allocator must go on seeing who owns the memory.
        on_gpu = partial(Owner, storage.nbytes)
        found[storage._cdata] = on_gpu if array.is_cuda else partial(_HostStorage.of, storage)
        return found
    if shared.device() != "cpu":
        return {}
    if isinstance(array, ndarray) and array.flags.owndata:
        return {id(array): partial(_Buffer, array, ref)}
    if (memory := _core.memory_of(array)) is not None and not isinstance(array, ndarray):
        return {id(array): partial(_Buffer, array, memoryview, _mapped(*memory))}
    return {shared.memory(): partial(Owner, _mapped(*shared.memory()))}


def is_stale(given: object, shared: _core.Array) -> bool:
    """Whether the tensor behind the array has left the shared memory, before it had any probes."""
    array = _follow_views(given)
    if not is_tensor(array):
        return False
    (address, size), storage = shared.memory(), array.untyped_storage()
    return size != 0 and not 0 <= address - storage.data_ptr() <= storage.nbytes() - size
