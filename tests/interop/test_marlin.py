"""The Marlin layout against the Python reference in vLLM's wheel, on synthetic checkpoints."""

import ast
import functools
import math
import os
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import kvlane
from checkpoints import LAYER, make_config, make_weights, write_folder
from reference import contents

UTILS = "vllm/model_executor/layers/quantization/utils/"
FUNCTIONS = {
    "marlin_utils.py": [
        "get_scale_perms",
        "marlin_permute_scales",
        "marlin_permute_bias",
        "marlin_padded_nk",
        "marlin_moe_padded_intermediate",
    ],
    "marlin_utils_test.py": ["get_weight_perm", "marlin_permute_weights", "marlin_weights"],
    "marlin_utils_fp8.py": ["fp8_fused_exponent_bias_into_scales"],
}


@functools.cache
def vllm():
    """Only those functions: importing their files would need all of vLLM."""
    wheels = sorted(Path(os.environ.get("KVLANE_TEST_WHEELS", "")).glob("vllm-*.whl"))
    if not wheels:
        pytest.skip("KVLANE_TEST_WHEELS names no folder with vLLM's wheel")
    names = {
        "torch": torch,
        "np": np,
        "math": math,
        "GPTQ_MARLIN_TILE": 16,
        "get_pack_factor": lambda bits: 32 // bits,
        "round_up": lambda value, multiple: value + -value % multiple,
        "logger": types.SimpleNamespace(warning_once=lambda _: None),
    }
    with zipfile.ZipFile(wheels[-1]) as wheel:
        for file, functions in FUNCTIONS.items():
            tree = ast.parse(wheel.read(UTILS + file))
            tree.body = [node for node in tree.body if getattr(node, "name", "") in functions]
            exec(compile(tree, file, "exec"), names)
    return types.SimpleNamespace(**names)


def pad(matrix, rows, columns):
    return np.pad(matrix, [(0, rows - len(matrix)), (0, columns - matrix.shape[1])])


def assert_prepared(weight, scale, elements, sides, group, dtype):
    n, k = sides
    codes = torch.from_numpy(pad(elements["code"], n, k).T.astype(np.int32))
    assert torch.equal(weight, vllm().marlin_weights(codes, k, n, 8, vllm().get_weight_perm(8)))
    step = k if group == -1 else group
    scales = torch.from_numpy(pad(elements["scale"][:, ::step], n, k // step).T).to(dtype)
    permuted = vllm().marlin_permute_scales(scales, k, n, group)
    assert torch.equal(scale, vllm().fp8_fused_exponent_bias_into_scales(permuted))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize(
    ("hidden", "width", "tp_size"), [(128, 128, 1), (200, 136, 1), (256, 192, 2)]
)
def test_weights_scales_and_biases_equal_vllms(
    tmp_path, hidden, width, tp_size, quantization, dtype
):
    config = make_config(
        "llama", hidden_size=hidden, intermediate_size=width, head_dim=32, torch_dtype=dtype
    )
    write_folder(tmp_path, config, make_weights(config, dtype=np.dtype(dtype)))
    options = {"tp_rank": tp_size - 1, "tp_size": tp_size, "quantization": quantization}
    plain = kvlane.load_shard(tmp_path, **options)
    marlin = kvlane.load_shard(tmp_path, compute_capability=(8, 0), **options)
    tensors = {name: torch.from_dlpack(tensor) for name, tensor in marlin.tensors.items()}
    quantized = {name: module for name, module in plain.modules.items() if module.block_rows}
    assert len(quantized) == 8
    for name, module in quantized.items():
        group = module.block_columns if quantization == "fp8_block" else -1
        sides = vllm().marlin_padded_nk(module.rows, module.columns, group)
        weight, scale = tensors[name + ".weight"], tensors[name + ".weight_scale"]
        assert_prepared(
            weight, scale, contents(plain)[name + ".weight"], sides, group, getattr(torch, dtype)
        )
        bias = torch.from_dlpack(plain.tensors[name + ".bias"])
        padded = torch.nn.functional.pad(bias, (0, sides[0] - module.rows))
        assert torch.equal(tensors[name + ".bias"], vllm().marlin_permute_bias(padded))


@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_block"])
@pytest.mark.parametrize("tp_size", [1, 2])
def test_experts_equal_vllms(tmp_path, tp_size, quantization):
    config = make_config("qwen3_moe", moe_intermediate_size=192)
    write_folder(tmp_path, config, make_weights(config))
    plain = kvlane.load_shard(tmp_path, tp_size=tp_size, quantization=quantization)
    marlin = kvlane.load_shard(
        tmp_path, tp_size=tp_size, quantization=quantization, layout="marlin"
    )
    w13, w2 = (LAYER + "mlp.experts." + name for name in ("w13", "w2"))
    groups = {
        m: plain.modules[m].block_columns if "block" in quantization else -1 for m in (w13, w2)
    }
    width = vllm().marlin_moe_padded_intermediate(192 // tp_size, groups[w2])
    for name, sides in ((w13, (2 * width, 256)), (w2, (256, width))):
        weights, scales = (
            torch.from_dlpack(marlin.tensors[name + s]) for s in ("_weight", "_weight_scale")
        )
        for weight, scale, elements in zip(
            weights, scales, contents(plain)[name + "_weight"], strict=True
        ):
            halves = np.split(elements, 2)
            rows = np.vstack([pad(h, width, 256) for h in halves]) if name == w13 else elements
            assert_prepared(weight, scale, rows, sides, groups[name], torch.bfloat16)
