import importlib
from collections.abc import Iterable
from typing import Any, SupportsIndex

from . import _core
from ._arguments import to_dtype, to_indices, to_text
from ._errors import Error, invalid
from ._loan import Loan
from ._streams import to_after, to_device


class Tensor:
    """A view of kvlane's memory, which it keeps alive.

    `torch.from_dlpack(tensor)` and `numpy.asarray(tensor)` share that memory. NumPy needs the
    ml_dtypes package for bfloat16 and FP8, and gets a copy of a tensor on a GPU.
    """

    def __init__(self, tensor: _core.Tensor, loan: Loan | None = None) -> None:
        self._tensor = tensor
        self._loan = loan or Loan()  # Of a shard that lives in the caller's arrays.

    @property
    def dtype(self) -> str:
        return self._tensor.dtype()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape())

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._tensor.device()

    def _on_host(self) -> _core.Tensor:
        self._loan.check()
        return self._tensor.to_host(to_after(None, self.device))

    def data_ptr(self) -> int:
        self._loan.check()
        return self._tensor.address()

    def tolist(self) -> Any:
        """For float32, int32 and uint8, such as the KV scales that a `Cache` takes."""
        if self.dtype not in ("float32", "int32", "uint8"):
            raise Error("unsupported", f"tolist can't read {self.dtype}; use numpy.asarray")
        return memoryview(self._on_host().export(False)).tolist()

    def __dlpack__(self, **options: Any) -> object:
        options.pop("stream", None)  # No call of kvlane's leaves work on it behind.
        self._loan.check()
        return self._tensor.export(False).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0) if self.device == "cpu" else (2, int(self.device.removeprefix("cuda:")))

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        if copy is False and self.device != "cpu":
            raise invalid(f"NumPy can't share memory on {self.device}")
        numpy = importlib.import_module("numpy")
        home = numpy if hasattr(numpy, self.dtype) else importlib.import_module("ml_dtypes")
        array = numpy.asarray(memoryview(self._on_host().export(True))).view(
            getattr(home, self.dtype)
        )
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __repr__(self) -> str:
        return f"<kvlane.Tensor {self.dtype} {list(self.shape)}>"


def allocate(shape: Iterable[SupportsIndex], dtype: object, device: object = "cpu") -> Tensor:
    """A zeroed array that peers on this host can map.

    If all of prefill's planes are views of such arrays, a hand-off to a cache on the same kind of
    device is a single copy. `dtype` is a name such as "bfloat16", or NumPy's or PyTorch's type.
    `device` is "cpu" or a GPU, as PyTorch names it.
    """
    place = to_text("device", to_device(device))
    return Tensor(_core.allocate(to_indices("shape", shape), to_dtype("dtype", dtype), place))
