"""Checkpoints that ModelOpt wrote load to the values that ModelOpt decodes."""

import json

import modelopt.torch.quantization as mtq
import pytest
import safetensors.torch
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor

import kvlane
from checkpoints import LAYER, make_config
from reference import arrays
from torch_checkpoints import assert_loads_to, random_model

PRESETS = {
    "FP8": mtq.FP8_DEFAULT_CFG,
    "FP8_PER_CHANNEL_PER_TOKEN": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "FP8_PB_WO": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "MXFP8": mtq.MXFP8_DEFAULT_CFG,
}
RECIPES = {algorithm: {algorithm: ""} for algorithm in PRESETS}
RECIPES["MIXED_PRECISION"] = {"FP8": "*self_attn", "MXFP8": "*0.mlp", "FP8_PB_WO": "*1.mlp"}


def write(model, recipe, folder):
    """`recipe` has a pattern of modules for each algorithm."""
    rules = [{"quantizer_name": "*", "enable": False}]
    for algorithm, modules in recipe.items():
        for rule in PRESETS[algorithm]["quant_cfg"]:
            if "cfg" in rule:
                rules.append(rule | {"quantizer_name": modules + rule["quantizer_name"]})
    rules += mtq.FP8_KV_CFG["quant_cfg"]
    for wide in ("*lm_head*", "*embed_tokens*", "*mlp.gate.*", "*layers.1.*o_proj*"):
        rules.append({"quantizer_name": wide, "enable": False})
    model.config.architectures = [type(model).__name__]
    tokens = torch.randint(3, 100, [2, 32])
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)


def decode(codes, scale):
    if scale is None:
        return codes
    kind = MXFP8QTensor if scale.dtype == torch.uint8 else FP8QTensor
    blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
    scale = scale.reshape(len(scale), -1) if scale.ndim else scale
    stored = kind(codes.shape, torch.float32, codes)
    return stored.dequantize(scale=scale, block_sizes=blocks).bfloat16()


@pytest.mark.parametrize("algorithm", RECIPES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_exported_model(tmp_path, family, algorithm):
    model = random_model(family, num_experts_per_tok=2)
    down = "model.layers.1.mlp.down_proj.weight"
    before = model.get_parameter(down).detach().clone()
    write(model, RECIPES[algorithm], tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["quant_algo"] == algorithm
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    values = {name: decode(codes, stored.get(name + "_scale")) for name, codes in stored.items()}
    torch.testing.assert_close(values[down], before, rtol=1 / 14, atol=1e-4)

    shard = assert_loads_to(tmp_path, make_config(family), values)
    assert len(kvlane.inspect_model(tmp_path).schemes) == len(RECIPES[algorithm])
    scales = {"k_scale": "k_proj.k_scale", "v_scale": "v_proj.v_scale"}
    if "FP8" in RECIPES[algorithm]:
        scales["o_proj.input_scale"] = "o_proj.input_scale"
    for ours, theirs in scales.items():
        found = arrays(shard)[f"{LAYER}self_attn.{ours}"]
        assert found.item() == stored[f"{LAYER}self_attn.{theirs}"].item()

    # Either file alone says which modules are FP8, and how.
    (tmp_path / "model.safetensors").unlink()
    assert kvlane.create_shard(tmp_path, tp_rank=2, tp_size=4).modules == shard.modules
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert kvlane.create_shard(tmp_path, tp_rank=2, tp_size=4).modules == shard.modules
