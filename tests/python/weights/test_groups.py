"""MXFP8, activation scales for groups, and configs that mix schemes."""

import numpy as np
import pytest

import kvlane
from checkpoints import BF16, LAYER, make_config, make_weights, write_folder
from reference import (
    DIALECTS,
    DYNAMIC,
    MX,
    arrays,
    assert_holds,
    compressed_tensors,
    expected_shard,
    fp8_group,
    quantize_offline,
    quantize_online,
    snapshot,
)
from support import refused

DOWN = LAYER + "mlp.down_proj"


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (1, 2), (3, 4)])
def test_online_mxfp8_has_the_same_values_wherever_a_split_cuts_a_group(tmp_path, rank, size):
    config = make_config("qwen3_moe", intermediate_size=200, moe_intermediate_size=96)
    tensors = make_weights(config)
    down = tensors[LAYER + "self_attn.o_proj.weight"]
    down[0], down[1], down[2], down[3] = 0, 448, 450, 1e-37
    write_folder(tmp_path, config, tensors)
    shard = kvlane.load_shard(tmp_path, tp_rank=rank, tp_size=size, quantization="mxfp8")
    expected = expected_shard(config, quantize_online(config, tensors, "group"), rank, size)
    assert_holds(shard, expected)
    scales = arrays(shard)[LAYER + "self_attn.o_proj.weight_scale"]
    assert scales[:4, 0].tolist() == [2.0**-127, 1, 2, 2.0**-127]

    shard.save(tmp_path / "shard")
    again = kvlane.load_shard(tmp_path / "shard", quantization="mxfp8")
    with again.update("") as update:
        update.load(tmp_path)
    assert again.modules == shard.modules
    assert_holds(again, expected)


def blocks_with(inputs):
    return compressed_tensors(fp8_group("block", inputs, block_structure=[128, 128]))


@pytest.mark.parametrize(
    ("section", "quantization", "group"),
    [
        (blocks_with({"strategy": "group", "group_size": 128, "dynamic": True}), "fp8", 128),
        (blocks_with({"strategy": "group", "group_size": 64, "dynamic": True}), "fp8", 64),
        (blocks_with(DYNAMIC), "fp8", 0),
        (DIALECTS["fp8_block"].config, "fp8", 128),
        (None, "fp8_block", 0),
        (None, "mxfp8", 32),
        (None, "fp8_channel", 0),
    ],
)
def test_small_activations_survive_beside_large_ones_in_groups(
    tmp_path, section, quantization, group
):
    config = make_config(num_hidden_layers=1, intermediate_size=256, quantization_config=section)
    tensors = make_weights(config)
    tensors[DOWN + ".weight"] = np.eye(256, dtype=BF16)
    write_folder(tmp_path, config, tensors)
    kvlane.load_shard(tmp_path, quantization=quantization).save(tmp_path / "shard")
    shard = kvlane.load_shard(tmp_path / "shard")
    x = np.repeat(np.float32([[1000, 0.001], [np.nan, 1]]), 128, axis=1)
    y = np.asarray(kvlane.fp8_linear(shard, DOWN, x))
    assert shard.modules[DOWN].activation_group == group
    assert y[0] == pytest.approx(np.repeat([1000, 0.001 if group else 0], 128), rel=1 / 16)
    assert np.isnan(y[1]).all()


PARTS = {
    "self_attn": "compressed_mx",
    "experts": "fp8_tensor",
    "mlp.down_proj": "compressed_channel",
}
STATIC_GROUP = fp8_group("tensor", {"strategy": "tensor", "dynamic": False}, ["re:.*experts"])
MIXED = {
    "compressed-tensors": compressed_tensors(
        fp8_group("channel", DYNAMIC),
        fp8_group("group", {"strategy": "group", "dynamic": True, **MX}, ["re:.*self_attn"], **MX)
        | {"format": "mxfp8-quantized"},
        STATIC_GROUP,
        fp8_group("tensor", None, ["re:.*mlp.(gate|up)_proj"], num_bits=16),
        format="mixed-precision",
    ),
    "modelopt": {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            f"model.layers.{layer}.self_attn.{part}_proj": {"quant_algo": "MXFP8"}
            for layer in range(2)
            for part in "qkvo"
        }
        | {"model.layers.0.mlp.experts": {"quant_algo": "FP8"}}
        | {"model.layers.1.mlp.down_proj": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}},
    },
}


@pytest.mark.parametrize("dialect", MIXED)
def test_each_part_of_a_mixed_config_has_its_own_scheme(tmp_path, dialect):
    config = make_config("qwen3_moe", quantization_config=MIXED[dialect])
    wide = make_weights(config)
    stored, elements = dict(wide), dict(wide)
    for word, kind in PARTS.items():
        _, codes, values = quantize_offline(config, {n: wide[n] for n in wide if word in n}, kind)
        stored, elements = stored | codes, elements | values
    shard = kvlane.load_shard(write_folder(tmp_path / "fp8", config, stored), tp_rank=1, tp_size=2)
    assert_holds(shard, expected_shard(config, elements, 1, 2))
    bare = write_folder(tmp_path / "bare", config)
    assert kvlane.create_shard(bare, tp_rank=1, tp_size=2).modules == shard.modules
    assert kvlane.inspect_model(bare).schemes == [
        "FP8 weights per group of 1x32 with power-of-two scales (MXFP8), dynamic activations in "
        "groups of 32",
        "FP8 weights per tensor, static activations",
        "FP8 weights per channel, dynamic activations",
    ]
    # The same config tells the quantizer what to make of wide weights.
    kvlane.quantize_model(write_folder(bare, config, wide), tmp_path / "out", quantization="fp8")
    online = kvlane.load_shard(bare, quantization="fp8")
    same = snapshot(kvlane.load_shard(tmp_path / "out")) == snapshot(online)
    assert same


@pytest.mark.parametrize(
    ("section", "words"),
    [
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.b": {"quant_algo": "NVFP4"}}},
            'a.b: quant_algo "NVFP4"',
        ),
        (compressed_tensors(STATIC_GROUP, fp8_group("group", None, num_bits=4, **MX)), "float4"),
        (compressed_tensors(STATIC_GROUP | {"format": "mxfp4-pack-quantized"}), "mxfp4"),
        (compressed_tensors(fp8_group("group", None, **MX | {"group_size": 16})), "32 columns"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_a_part_that_is_not_fp8_is_refused_by_name(tmp_path, section, words):
    with refused("unsupported", words):
        kvlane.inspect_model(write_folder(tmp_path, make_config(quantization_config=section)))
