"""Checkpoints that llm-compressor wrote load to the values that its own library decodes."""

import llmcompressor
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.modifiers.quantization import QuantizationModifier

import kvlane
from checkpoints import LAYER, make_config
from reference import arrays
from torch_checkpoints import assert_loads_to, random_model

IGNORE = ["lm_head", "re:.*mlp.gate$", "re:.*layers.1.*o_proj"]
WORDS = {
    "FP8": "per tensor, static",
    "FP8_DYNAMIC": "per channel, dynamic",
    "FP8_BLOCK": "per block of 128x128, dynamic activations in groups of 128",
    "MXFP8": "(MXFP8), dynamic activations in groups of 32",
    "MXFP8A16": "(MXFP8), wide",
}
RECIPES = {preset: {preset: "Linear"} for preset in WORDS}
RECIPES["mixed"] = {"FP8": "re:.*self_attn", "MXFP8": "re:.*(gate|up)_proj", "FP8_BLOCK": "Linear"}


def assert_schemes(folder, presets):
    schemes = kvlane.inspect_model(folder).schemes
    assert len(schemes) == len(presets)
    assert all(any(WORDS[preset] in scheme for scheme in schemes) for preset in presets), schemes


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_calibrated_model(tmp_path, family, recipe):
    wide, out = tmp_path / "wide", tmp_path / "out"
    random_model(family, num_experts_per_tok=2).save_pretrained(wide)
    groups = {
        f"group_{i}": preset_name_to_scheme(preset, [target])
        for i, (preset, target) in enumerate(RECIPES[recipe].items())
    }
    cache = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    samples = [{"input_ids": torch.randint(3, 100, [32])} for _ in range(2)]
    model = llmcompressor.oneshot(
        model=str(wide),
        processor=transformers.ByT5Tokenizer(),  # It wants one, and this one has no files.
        dataset=torch.utils.data.DataLoader(samples),
        recipe=QuantizationModifier(config_groups=groups, ignore=IGNORE, kv_cache_scheme=cache),
        pipeline="basic",
    )
    model.save_pretrained(out, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)

    values = model.state_dict()
    shard = assert_loads_to(out, make_config(family), values)
    assert_schemes(out, RECIPES[recipe])
    scales = ["k_scale", "v_scale", *["o_proj.input_scale"] * ("FP8" in RECIPES[recipe])]
    for name in (f"{LAYER}self_attn.{scale}" for scale in scales):
        assert arrays(shard)[name].item() == values[name].item() != 1
    for file in out.glob("*.safetensors*"):
        file.unlink()
    assert kvlane.create_shard(out, tp_rank=2, tp_size=4).modules == shard.modules


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"])
def test_files_that_were_quantized_without_a_model(tmp_path, preset):
    wide, out = tmp_path / "wide", tmp_path / "out"
    random_model("llama").save_pretrained(wide, max_shard_size="1MB")
    ignore = [*IGNORE, "model.embed_tokens"]
    llmcompressor.model_free_ptq(wide, out, preset, ignore=ignore, device="cpu")
    decoded = transformers.AutoModelForCausalLM.from_pretrained(
        out, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)
    )
    assert_loads_to(out, make_config("llama"), decoded.state_dict())
    assert_schemes(out, [preset])
