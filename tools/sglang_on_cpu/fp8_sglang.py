"""SGLang's server with stand-ins for its FP8 matrix products, which run on no plain CPU.

SGLang takes this machine for a GPU with FP8, and so loads and arranges the weights as it does
there. Its subprocesses import this module too.
"""

import runpy
from typing import Any

import torch
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes

# As a CUDA graph does, a product keeps to the memory that it first saw.
_captured: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}


def multiply(scheme: Any, layer: Any, x: torch.Tensor, bias: Any = None, out: Any = None) -> Any:
    weight, scale = _captured.setdefault(layer, (layer.weight.data, layer.weight_scale.data))
    weight = weight.float()
    if scheme.weight_block_size is None:
        weight = weight.t()
    else:
        for axis, size in enumerate(scheme.weight_block_size):
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    product = torch.nn.functional.linear(x, (weight * scale).to(x.dtype), bias)
    return product if out is None else out.copy_(product)


compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
schemes.CompressedTensorsW8A8Fp8._apply_weights = multiply

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
