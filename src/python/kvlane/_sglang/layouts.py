"""FP8 matrices that SGLang rearranges after a load, and can't load again by itself.

With a scale for each row or tensor, it replaces a matrix's parameters with transposed ones that
have no loader. It does so again at the end of an update, which would transpose them back.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase

from .._errors import Error

_MATRICES = ("weight", "w13_weight", "w2_weight")


def _quantized(model: Any) -> Iterator[tuple[str, Any, torch.Tensor]]:
    for name, module in model.named_modules():
        for own, matrix in module.named_parameters(recurse=False):
            if own in _MATRICES and (matrix.itemsize == 1 or not matrix.is_floating_point()):
                yield name, module, matrix


def _is_transposed(module: Any, matrix: torch.Tensor) -> bool:
    return (
        isinstance(module, LinearBase)
        and not hasattr(matrix, "weight_loader")
        and matrix.dtype == torch.float8_e4m3fn
        and matrix.t().is_contiguous()
    )


def _transposed(model: Any) -> list[Any]:
    return [module for _, module, matrix in _quantized(model) if _is_transposed(module, matrix)]


def check_loadable(model: Any, has_fp8_checkpoint: bool) -> None:
    for name, module, matrix in _quantized(model):
        if matrix.is_floating_point() and not has_fp8_checkpoint:
            raise Error(
                "unsupported",
                f"SGLang has quantized {name} itself, so an update would have to bring it "
                "unquantized; serve a checkpoint from `kvlane weights quantize`",
            )
        if not hasattr(matrix, "weight_loader") and not _is_transposed(module, matrix):
            raise Error(
                "unsupported",
                f"SGLang has repacked {name} for a kernel such as Marlin, and can't load it again",
            )


def _recreate(module: Any) -> None:
    """The parameters are as they were before the first load, and the matrix stays in its memory."""
    matrix = module.weight.data
    with matrix.device:
        module.quant_method.create_weights(
            module,
            input_size_per_partition=matrix.shape[0],
            output_partition_sizes=module.logical_widths,
            input_size=module.input_size,
            output_size=module.output_size,
            params_dtype=module.params_dtype,
            weight_loader=getattr(module, "weight_loader_v2", module.weight_loader),
        )
    module.weight.data = matrix.t()


class Reloading(contextlib.AbstractContextManager["Reloading"]):
    """From `begin` to `finish`, the loaders work. No address moves, for CUDA graphs."""

    def __init__(self, models: list[Any]) -> None:
        modules = [module for model in models for module in _transposed(model)]
        self._kept = {module: dict(module.named_parameters(recurse=False)) for module in modules}

    def begin(self) -> None:
        for module in self._kept:
            _recreate(module)

    def finish(self) -> None:
        for module, kept in self._kept.items():
            module.quant_method.process_weights_after_loading(module)
            for name, old in kept.items():
                if (new := getattr(module, name)).data_ptr() != old.data_ptr():
                    old.data.copy_(new)

    def __exit__(self, *_: object) -> None:
        for module, kept in self._kept.items():
            for name, old in kept.items():
                setattr(module, name, old)


@contextlib.contextmanager
def spared(model: Any) -> Iterator[None]:
    """Meanwhile SGLang doesn't see the matrices that are transposed already."""
    methods = {module: module.quant_method for module in _transposed(model)}
    try:
        for module in methods:
            module.quant_method = None
        yield
    finally:
        for module, method in methods.items():
            module.quant_method = method
