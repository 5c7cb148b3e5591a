"""SGLang's server, with plain PyTorch in place of the FP8 matrix products that need a GPU.

Reading the config, choosing a scheme and loading the weights stay SGLang's. Its subprocesses import
this module too.
"""

import runpy

import torch
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes

_captured = {}  # As a CUDA graph does, a product keeps to the memory that it first saw.


def apply_fp8(scheme, layer, x, bias=None):
    scale, codes = _captured.setdefault(layer, (layer.weight_scale.data, layer.weight.data))
    weight = codes.float()
    if scheme.weight_block_size:
        rows, columns = scheme.weight_block_size
        scale = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        scale = scale[: weight.shape[0], : weight.shape[1]]
    else:
        weight = weight.t()  # SGLang has transposed it for its kernels.
    return torch.nn.functional.linear(x, (weight * scale).to(x.dtype), bias)


def apply_mxfp8(_, layer, x, bias=None):
    decode = schemes.compressed_tensors_w8a8_mxfp8.dequant_mxfp8_weight
    weight = decode(layer.weight, layer.weight_scale, x.dtype)
    return torch.nn.functional.linear(x, weight, bias)


compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
schemes.CompressedTensorsW8A8Fp8.apply_weights = apply_fp8
schemes.CompressedTensorsW8A8MXFp8.apply_weights = apply_mxfp8

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
