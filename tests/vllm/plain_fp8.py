"""Gives vLLM's workers kernels for the schemes that it can't compute on most CPUs.

MXFP8 gets vLLM's own emulation, and blocks get plain PyTorch. Neither quantizes the activations.
"""

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum


class PlainBlocks(linear.Fp8BlockScaledMMLinearKernel):
    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        rows, columns = self.weight_group_shape
        scale = Bs.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return A.float() @ (B.float() * scale[: B.shape[0], : B.shape[1]]).t()


def quantize_by_tensor(values, scale):
    """vLLM quantizes a fused module's members again under their largest scale, as it loads."""
    return (values.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


_custom_ops.scaled_fp8_quant = quantize_by_tensor
linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [PlainBlocks]
linear.register_linear_kernel(linear.EmulationMxfp8LinearKernel, PlatformEnum.CPU, "mxfp8")


class Extension:
    """A worker imports this module when --worker-extension-cls names the class."""
