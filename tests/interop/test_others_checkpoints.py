"""Checkpoints that transformers and compressed-tensors wrote, and shard files that others read."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors
import torch
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams

import kvlane
from checkpoints import FAMILIES, LAYER, make_config, make_weights, take_apart, write_folder
from paged_model import first_available_model
from reference import arrays, assert_holds, expected_shard, quantize_online
from torch_checkpoints import assert_loads_to, random_model, read_files, to_numpy


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", [*sorted(FAMILIES.keys() - {"kimi_k2"}), "glm_moe_dsa"])
def test_what_transformers_saves_loads(tmp_path, family, original_names):
    like = "deepseek_v32" if family == "glm_moe_dsa" else family
    model = random_model(like, model_type=family)
    model.save_pretrained(
        tmp_path / "tried", max_shard_size="1MB", save_original_format=original_names
    )
    model.save_pretrained(tmp_path / "usual")
    config = make_config(like)
    tensors = read_files(tmp_path / "usual")
    if family == "phi3":
        tensors = take_apart(config, tensors)
    shard = kvlane.load_shard(tmp_path / "tried", tp_rank=1, tp_size=2, quantization="fp8_block")
    assert_holds(shard, expected_shard(config, quantize_online(config, tensors, "block"), 1, 2))


def calibrate(module, generator):
    """The library's own scales, from minima and maxima as its observers would give them."""
    scheme, weight = module.quantization_scheme, module.weight.float()
    rows, columns = scheme.weights.block_structure or (1, weight.shape[1])
    amax = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    if scheme.weights.strategy == "tensor":
        amax = amax.max().reshape(1)
    module.weight_scale.data.copy_(calculate_qparams(-amax, amax, scheme.weights)[0])
    if hasattr(module, "input_scale"):
        module.input_scale.data.uniform_(0.01, 0.1, generator=generator)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_tensors_dequantize_to_that_librarys_values(tmp_path, preset):
    model = random_model("llama")
    cache = quantization.QuantizationArgs(type="float", num_bits=8, strategy="tensor")
    recipe = quantization.QuantizationConfig(
        config_groups={"group_0": quantization.preset_name_to_scheme(preset, ["Linear"])},
        ignore=["lm_head", "re:.*layers.1.*o_proj"],
        kv_cache_scheme=cache,
    )
    quantization.apply_quantization_config(model, recipe)
    generator = torch.Generator().manual_seed(0)
    linears = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in linears.values():
        calibrate(module, generator)
    for layer in model.model.layers:
        layer.self_attn.k_scale.data.fill_(0.25)
        layer.self_attn.v_scale.data.fill_(0.5)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    stored = read_files(tmp_path)
    compressor.decompress_model(model)

    assert len(linears) == 13
    shard = assert_loads_to(tmp_path, make_config("llama"), model.state_dict())
    tensors = arrays(shard)
    assert tensors[LAYER + "self_attn.qkv_proj.weight"].dtype.name == "float8_e4m3fn"
    assert [tensors[f"{LAYER}self_attn.{x}_scale"].item() for x in "kv"] == [0.25, 0.5]
    if preset == "FP8":
        name = LAYER + "mlp.down_proj.input_scale"
        assert tensors[name] == stored[name].astype(np.float32)
    assert kvlane.create_shard(tmp_path, tp_rank=2, tp_size=4).modules == shard.modules


@pytest.mark.parametrize(
    "options", [{}, {"layout": "marlin"}, {"fp8_dtype": torch.float8_e4m3fnuz}]
)
def test_safetensors_opens_shard_files(tmp_path, options):
    config = make_config("qwen2_moe")
    write_folder(tmp_path, config, make_weights(config))
    shard = kvlane.load_shard(tmp_path, tp_rank=1, tp_size=2, quantization="fp8_block", **options)
    shard.save(tmp_path / "shard")
    with safetensors.safe_open(tmp_path / "shard", "pt") as file:
        assert (file.metadata()["tp_rank"], set(file.keys())) == ("1", set(shard.tensors))
        for name, tensor in shard.tensors.items():
            ours, theirs = torch.from_dlpack(tensor), file.get_tensor(name)
            assert (ours.dtype, ours.shape, ours.data_ptr()) == (
                theirs.dtype,
                theirs.shape,
                tensor.data_ptr(),
            )
            assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def test_a_trainer_pushes_its_parameters_into_its_own_tensors(tmp_path):
    model = random_model("qwen3_moe").float()
    model.save_pretrained(tmp_path)
    owned = {}

    def allocate(name, dtype, shape):
        return owned.setdefault(name, torch.empty(shape, dtype=getattr(torch, dtype)))

    shard = kvlane.create_shard(tmp_path, tp_size=2, quantization="fp8", allocate=allocate)
    with shard.update("step-1") as update:
        for name, parameter in model.named_parameters():
            update.push(name, parameter)
    for name, array in arrays(kvlane.load_shard(tmp_path, tp_size=2, quantization="fp8")).items():
        same = to_numpy(owned[name]).tobytes() == array.tobytes()
        assert same, name


def test_a_published_model_loads_from_the_hub_cache():
    name = first_available_model()
    if name.endswith("gpt2"):
        pytest.skip("only GPT-2 could be downloaded, and it is of no family that kvlane loads")
    folder = Path(huggingface_hub.try_to_load_from_cache(name, "config.json")).parent
    config = json.loads((folder / "config.json").read_text())
    size = config["num_key_value_heads"]
    shard = kvlane.load_shard(folder, tp_rank=size - 1, tp_size=size, quantization="fp8_block")
    weights = quantize_online(config, read_files(folder), "block")
    assert_holds(shard, expected_shard(config, weights, size - 1, size))
