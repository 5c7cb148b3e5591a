import importlib
from typing import Any

from . import _core


class Tensor:
    """A view of kvlane's memory, which it keeps alive.

    `torch.from_dlpack(tensor)` and `numpy.asarray(tensor)` share that memory. NumPy needs the
    ml_dtypes package for bfloat16 and FP8.
    """

    def __init__(self, tensor: _core.Tensor) -> None:
        self._tensor = tensor

    @property
    def dtype(self) -> str:
        return self._tensor.dtype()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape())

    def data_ptr(self) -> int:
        return self._tensor.address()

    def tolist(self) -> Any:
        """For float32 and int32, such as the KV scales that a `Cache` takes."""
        return memoryview(self._tensor.export(False)).tolist()

    def __dlpack__(self, **options: Any) -> object:
        return self._tensor.export(False).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        numpy = importlib.import_module("numpy")
        home = numpy if hasattr(numpy, self.dtype) else importlib.import_module("ml_dtypes")
        array = numpy.asarray(memoryview(self._tensor.export(True))).view(getattr(home, self.dtype))
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def __repr__(self) -> str:
        return f"<kvlane.Tensor {self.dtype} {list(self.shape)}>"
