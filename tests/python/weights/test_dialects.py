"""Quantized checkpoints, all synthetic."""

import json

import ml_dtypes
import numpy as np
import pytest
from stacks import stack_experts

import kvlane
from checkpoints import (
    BF16,
    FP8,
    LAYER,
    fuse_on_disk,
    make_config,
    make_weights,
    shuffled,
    take_apart,
    write_folder,
)
from reference import (
    DIALECTS,
    DYNAMIC,
    STATIC,
    arrays,
    assert_holds,
    compressed_tensors,
    contents,
    expected_shard,
    fp8_group,
    quantize,
    quantize_offline,
    quantize_online,
    real,
)
from support import refused

ATTENTION = LAYER + "self_attn."
DOWN = LAYER + "mlp.down_proj."


def small(dialect, family="qwen3", ignore=(), **changes):
    config = make_config(family, **{"num_hidden_layers": 1, **changes})
    return quantize_offline(config, make_weights(config), dialect, ignore)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_element_keeps_its_code_and_its_scale(tmp_path, dialect, family):
    config, stored, elements = small(dialect, family, num_hidden_layers=2)
    write_folder(tmp_path, config, shuffled(stored), files=3)
    for ranks in [(0, 1, 0, 1), (1, 2, 0, 1), (2, 4, 0, 1), (1, 2, 1, 2)][
        : 3 + (family != "llama")
    ]:
        options = dict(zip(["tp_rank", "tp_size", "ep_rank", "ep_size"], ranks, strict=True))
        assert_holds(
            kvlane.load_shard(tmp_path, **options), expected_shard(config, elements, *ranks)
        )


def test_head_size_192_at_tp_8_keeps_each_elements_scale(tmp_path):
    config, stored, elements = small("fp8_block", head_dim=192, num_key_value_heads=8)
    write_folder(tmp_path, config, stored)
    for rank in range(8):
        shard = kvlane.load_shard(tmp_path, tp_rank=rank, tp_size=8)
        assert_holds(shard, expected_shard(config, elements, rank, 8))
    module = shard.modules[ATTENTION + "o_proj"]
    assert (module.block_rows, module.block_columns) == (128, 64)


@pytest.mark.parametrize("dialect", ["fp8_tensor", "compressed_tensor", "fp8_block", "fbgemm"])
def test_parts_fused_on_disk_keep_their_bytes(tmp_path, dialect):
    wide = make_config("phi3", num_hidden_layers=1)
    config, stored, elements = quantize_offline(wide, fuse_on_disk(make_weights(wide)), dialect)
    write_folder(tmp_path, config, stored)
    elements = take_apart(config, elements)
    for rank, size in [(0, 1), (0, 2), (1, 2), (3, 4)]:
        shard = kvlane.load_shard(tmp_path, tp_rank=rank, tp_size=size)
        assert_holds(shard, expected_shard(config, elements, rank, size))
        if dialect.endswith("tensor"):
            assert shard.tensors[ATTENTION + "qkv_proj.weight_scale"].shape == (1,)


def test_stacked_experts_bring_stacked_scales(tmp_path):
    config, stored, elements = small("fp8_block", "qwen3_moe")
    write_folder(tmp_path, config, stack_experts(stored))
    assert_holds(
        kvlane.load_shard(tmp_path, tp_rank=1, tp_size=2), expected_shard(config, elements, 1, 2)
    )
    shard = kvlane.load_shard(tmp_path, ep_rank=1, ep_size=2)
    assert_holds(shard, expected_shard(config, elements, ep_rank=1, ep_size=2))


def test_modelopt_may_be_announced_only_in_its_own_file(tmp_path):
    config, stored, elements = small("modelopt_tensor", ignore=["o_proj"])
    del config["quantization_config"]
    write_folder(tmp_path, config, stored)
    side = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["*o_proj*"]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side))
    shard = kvlane.load_shard(tmp_path)
    assert_holds(shard, expected_shard(config, elements))
    assert shard.modules[LAYER + "mlp.down_proj"].activations == "static"
    assert "model.layers.*.self_attn.o_proj" in kvlane.inspect_model(tmp_path).unquantized


def test_the_files_decide_what_is_fp8(tmp_path, capfd):
    config, stored, elements = small("fp8_block", "qwen3_moe", ["o_proj"], num_hidden_layers=2)
    head = quantize(stored["lm_head.weight"], "block")
    stored |= {"lm_head.weight": head.codes, "lm_head.weight_scale_inv": head.grid}
    elements["lm_head.weight"] = head.elements()
    # It forgets o_proj and the router, and names experts that are FP8.
    listing = config["quantization_config"] | {"modules_to_not_convert": ["experts"]}
    write_folder(tmp_path, config | {"quantization_config": listing}, stored)
    shard = kvlane.load_shard(tmp_path, tp_size=2)
    assert_holds(shard, expected_shard(config, elements, 0, 2))
    assert shard.tensors[LAYER + "mlp.gate.weight"].dtype == "bfloat16"
    assert capfd.readouterr().err.count("is on the ignore list") == 1


def test_fbgemm_without_attention_and_the_outer_layers(tmp_path):
    left_out = ["self_attn", "layers.0.", "layers.3."]
    config, stored, elements = small("fbgemm", "mistral", left_out, num_hidden_layers=4)
    names = [n.removesuffix(".weight") for n in stored if any(word in n for word in left_out)]
    config["quantization_config"] = config["quantization_config"] | {
        "modules_to_not_convert": names
    }
    write_folder(tmp_path, config, stored)
    shard = kvlane.load_shard(tmp_path)
    assert_holds(shard, expected_shard(config, elements))
    assert kvlane.create_shard(tmp_path).modules == shard.modules
    assert "model.layers.{0,3}.mlp.down_proj" in kvlane.inspect_model(tmp_path).unquantized


def test_groups_give_their_targets_their_own_schemes(tmp_path):
    config, stored, elements = small("compressed_channel", ignore=["self_attn"])
    wide = {name: array for name, array in stored.items() if "self_attn" in name}
    _, attention, attention_elements = quantize_offline(config, wide, "compressed_tensor")
    config["quantization_config"] = compressed_tensors(
        fp8_group("channel", DYNAMIC), fp8_group("tensor", STATIC, ["re:.*[qkvo]_proj$"])
    )
    shard = kvlane.load_shard(write_folder(tmp_path, config, stored | attention))
    assert_holds(shard, expected_shard(config, elements | attention_elements))
    kinds = [shard.modules[LAYER + m].activations for m in ("self_attn.qkv_proj", "mlp.down_proj")]
    assert kinds == ["static", "dynamic"]


def test_input_scales_are_the_largest_of_their_parts(tmp_path):
    config, stored, _ = small("fp8_tensor", "qwen3_moe")
    tensors = arrays(
        kvlane.load_shard(write_folder(tmp_path, config, stored), ep_rank=1, ep_size=2)
    )

    def largest(prefix, parts):
        return max(stored[f"{prefix}{part}_proj.input_scale"] for part in parts)

    assert tensors[ATTENTION + "qkv_proj.input_scale"].tolist() == [largest(ATTENTION, "qkv")]
    experts = [largest(f"{LAYER}mlp.experts.{e}.", ["gate", "up"]) for e in (2, 3)]
    assert tensors[LAYER + "mlp.experts.w13_input_scale"].tolist() == experts


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu])
def test_an_e8m0_byte_is_a_power_of_two(tmp_path, dtype):
    config, stored, _ = small("fp8_block")
    stored[DOWN + "weight_scale_inv"] = np.full((2, 3), 120, np.uint8).view(dtype)
    shard = kvlane.load_shard(write_folder(tmp_path, config, stored))
    assert (arrays(shard)[DOWN + "weight_scale"] == 2**-7).all()
    stored[DOWN + "weight_scale_inv"].view(np.uint8)[1, 1] = 255
    with refused("corrupt", 'weight_scale_inv" holds nan'):
        kvlane.load_shard(write_folder(tmp_path, config, stored))


def test_ue8m0_rounds_new_scales_up_to_powers_of_two(tmp_path):
    config, stored, _ = small("fp8_block")
    config["quantization_config"] = config["quantization_config"] | {"scale_fmt": "ue8m0"}
    shard = kvlane.load_shard(write_folder(tmp_path, config, stored))
    weight = make_weights(config, seed=1)[DOWN + "weight"]
    with shard.update("") as update:
        update.push(DOWN + "weight", weight)
    scales = 2 ** np.ceil(np.log2(quantize(weight, "block").grid))
    assert (arrays(shard)[DOWN + "weight_scale"] == scales).all()
    assert np.allclose(real(contents(shard)[DOWN + "weight"]), real(weight), 1 / 16, 1e-5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, [1, 1, 1]),
        ({"kv_scale": 0.02}, [0.02, 0.02, 0.02]),
        ({"k_scale": 0.02}, [0.02, 0.02, 0.02]),
        ({"k_scale": 0.02, "v_scale": 0.05, "q_scale": 0.5}, [0.5, 0.02, 0.05]),
        ({"q_proj.output_scale": 0.5, "kv_scale": 0.02, "k_scale": 0.02}, [0.5, 0.02, 0.02]),
        *(
            ({spelling.format("v"): 0.05, spelling.format("k"): 0.02}, [0.02, 0.02, 0.05])
            for spelling in [
                "{0}_scale",
                "{0}_proj.{0}_scale",
                "{0}_proj.output_scale",
                "qkv_proj.{0}_scale",
                "attn.{0}_scale",
            ]
        ),
    ],
)
def test_every_spelling_of_the_kv_scales(tmp_path, given, expected):
    config, stored, _ = small("modelopt_tensor")
    stored |= {ATTENTION + name: np.array(value, np.float32) for name, value in given.items()}
    tensors = arrays(kvlane.load_shard(write_folder(tmp_path, config, stored), tp_size=2))
    assert [tensors[f"{ATTENTION}{x}_scale"].item() for x in "qkv"] == np.float32(expected).tolist()


@pytest.mark.parametrize(
    ("rank", "size", "q", "k"),
    [(0, 1, [2] * 4 + [3] * 4, [2, 3]), (1, 2, [3] * 4, [3]), (1, 4, [2, 2], [2])],
)
def test_kv_scales_per_head_follow_their_heads(tmp_path, rank, size, q, k):
    config, stored, _ = small("compressed_channel")
    stored[ATTENTION + "k_scale"] = np.array([2, 3], BF16).reshape(2, 1, 1)
    stored[ATTENTION + "v_scale"] = np.array([4, 6], BF16).reshape(2, 1, 1)
    tensors = arrays(
        kvlane.load_shard(write_folder(tmp_path, config, stored), tp_rank=rank, tp_size=size)
    )
    assert [tensors[f"{ATTENTION}{x}_scale"].tolist() for x in "qkv"] == [q, k, [2 * x for x in k]]


def test_quantization_leaves_an_fp8_checkpoint_as_it_is(tmp_path):
    config, stored, elements = small("fp8_block", ignore=["o_proj"])
    write_folder(tmp_path, config, stored)
    for quantization in ("fp8", "fp8_block"):
        assert_holds(
            kvlane.load_shard(tmp_path, quantization=quantization), expected_shard(config, elements)
        )
    with refused("unsupported", "nothing is rounded twice"):
        kvlane.load_shard(tmp_path, quantization="fp8_channel")


@pytest.mark.parametrize(
    ("quantization", "granularity"), [("fp8", "block"), ("fp8_channel", "channel")]
)
def test_wide_files_under_an_fp8_config_are_quantized_as_asked(tmp_path, quantization, granularity):
    config = small("fp8_block")[0]
    wide = make_weights(config)
    shard = kvlane.load_shard(write_folder(tmp_path, config, wide), quantization=quantization)
    assert_holds(shard, expected_shard(config, quantize_online(config, wide, granularity)))


def test_without_a_dialect_the_files_alone_decide(tmp_path):
    config, stored, elements = small("fp8_tensor")
    shard = kvlane.load_shard(
        write_folder(tmp_path, config | {"quantization_config": None}, stored)
    )
    assert_holds(shard, expected_shard(config, elements))
    assert arrays(shard)[DOWN + "input_scale"] == stored[DOWN + "input_scale"]


NAN_CODES = np.full((256, 384), 0xFF, np.uint8).view(FP8)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({DOWN + "weight_scale": None}, "mismatch", 'down_proj.weight_scale" (or _inv) is missing'),
        ({DOWN + "weight": None}, "mismatch", 'down_proj.weight" is missing'),
        ({DOWN + "weight": np.ones((256, 384), BF16)}, "mismatch", "has no FP8 weight"),
        ({DOWN + "input_scale": None}, "mismatch", 'down_proj.input_scale" is missing'),
        ({DOWN + "weight_scale_inv": np.float32([1])}, "mismatch", "is repeated"),
        ({DOWN + "weight_scale": np.ones((7, 5), np.float32)}, "mismatch", "has shape [7, 5]"),
        ({DOWN + "weight_scale": np.float32([np.inf])}, "corrupt", "not finite"),
        ({DOWN + "weight_scale": np.float32([-1])}, "corrupt", "holds -1"),
        ({DOWN + "weight_scale": np.int64([1])}, "unsupported", "is I64"),
        ({DOWN + "input_scale": np.float32([0])}, "corrupt", "must be positive"),
        ({DOWN + "input_scale": np.float32([1, 1])}, "mismatch", "must be one value"),
        ({DOWN + "weight": NAN_CODES}, "corrupt", "not finite"),
        ({DOWN + "weight": NAN_CODES.view(ml_dtypes.float8_e5m2)}, "unsupported", "is float8_e5m2"),
        (
            {ATTENTION + "k_proj.weight": np.ones((128, 256), BF16)},
            "unsupported",
            "must all be FP8, or none",
        ),
        ({ATTENTION + "k_scale": np.float32([1, 2, 3])}, "mismatch", "each of 2 heads"),
        (
            {ATTENTION + "k_scale": np.float32([1]), ATTENTION + "kv_scale": np.float32([2])},
            "mismatch",
            "is repeated",
        ),
    ],
)
def test_weights_and_scales_must_pair_up(tmp_path, changes, kind, words):
    config, stored, _ = small("fp8_tensor")
    write_folder(tmp_path, config, {n: a for n, a in (stored | changes).items() if a is not None})
    for expected in (words, str(tmp_path)):
        with refused(kind, expected):
            kvlane.load_shard(tmp_path)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, 'quant_method "gptq"'),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt "e5m2"'),
        ({"quant_algo": "NVFP4"}, 'quant_algo "NVFP4"'),
        (compressed_tensors(fp8_group("channel", None, type="int")), "int8"),
        (compressed_tensors(fp8_group("group", None, group_size=32)), 'strategy "group"'),
        (compressed_tensors(fp8_group("tensor", None, symmetric=False)), "symmetric false"),
        (compressed_tensors(fp8_group("tensor", {"type": "int"})), "input_activations: int8"),
        (compressed_tensors(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (compressed_tensors(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed_tensors(kv_cache_scheme={"type": "float", "num_bits": 4}), "float4"),
    ],
)
def test_other_schemes_are_refused_by_name(tmp_path, section, words):
    write_folder(tmp_path, make_config(quantization_config=section))
    for expected in (words, "config.json"):
        with refused("unsupported", expected):
            kvlane.load_shard(tmp_path)
