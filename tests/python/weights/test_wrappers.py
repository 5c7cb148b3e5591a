"""What transformers' own checkpoints don't show of wrappers and of the newer families' files."""

import numpy as np
import pytest
from stacks import stack_experts

import kvlane
from checkpoints import BF16, make_config, make_weights, write_folder
from reference import DIALECTS, arrays, assert_holds, expected_shard, quantize_offline
from support import command, refused

TOWER = {
    "model.visual.blocks.0.attn.qkv.weight": np.arange(600_000, dtype=np.float32).reshape(-1, 200),
    "model.visual.gain": np.array(2, BF16),
}


def wrap(config, kind="qwen3_vl"):
    text = {key: value for key, value in config.items() if key != "quantization_config"}
    section = config.get("quantization_config")
    return {"model_type": kind, "text_config": text, "quantization_config": section}


def prefixed(tensors):
    return {name.replace("model.", "model.language_model."): a for name, a in tensors.items()}


def test_any_wrapper_is_followed_to_its_text_model(tmp_path, capfd):
    config = make_config("qwen2")
    tensors = make_weights(config)
    files = {"language_model." + name: array for name, array in tensors.items()}
    write_folder(tmp_path, wrap(config, "llava"), files | {"mtp.fc.weight": np.ones(3, BF16)})
    assert_holds(kvlane.load_shard(tmp_path, tp_size=2), expected_shard(config, tensors, 0, 2))
    assert 'prediction layer after num_hidden_layers: "mtp.fc.weight"' in capfd.readouterr().err
    assert kvlane.inspect_model(tmp_path).model_type == "llava"
    with refused("unsupported", 'model_type "mistral3" around "gpt2" is not supported'):
        kvlane.inspect_model(
            write_folder(tmp_path, wrap(config | {"model_type": "gpt2"}, "mistral3"))
        )


def test_a_tower_stays_wide_and_whole_or_is_skipped_with_a_warning(tmp_path, capfd):
    config = make_config(num_hidden_layers=1)
    write_folder(tmp_path / "all", wrap(config), prefixed(make_weights(config)) | TOWER)
    tensors = arrays(kvlane.load_shard(tmp_path / "all", tp_size=2, quantization="fp8"))
    assert all(tensors[name].tobytes() == array.tobytes() for name, array in TOWER.items())
    assert "model.visual" in kvlane.inspect_model(tmp_path / "all", quantization="fp8").unquantized

    text_only = kvlane.create_shard(write_folder(tmp_path / "bare", wrap(config)))
    with text_only.update("") as update:
        update.load(tmp_path / "all")
    assert 'without a tower: "model.visual.blocks' in capfd.readouterr().err
    with refused("mismatch", 'visual.blocks.0.attn.qkv.weight" is unknown'):
        kvlane.load_shard(write_folder(tmp_path / "plain", config, make_weights(config) | TOWER))


@pytest.mark.parametrize(
    "entry",
    ["model.language_model.layers.0.mlp", "language_model.model.layers.0.mlp*", "layers.0.mlp"],
)
def test_an_ignore_list_may_have_the_wrappers_prefix(tmp_path, entry):
    section = DIALECTS["fp8_block"].config | {"modules_to_not_convert": [entry]}
    write_folder(tmp_path, wrap(make_config(quantization_config=section)))
    assert "model.layers.{0}.mlp.down_proj" in kvlane.inspect_model(tmp_path).unquantized
    write_folder(tmp_path, wrap(make_config()))
    info = kvlane.inspect_model(tmp_path, quantization="fp8", ignore=[entry])
    assert "model.layers.{0}.mlp.down_proj" in info.unquantized


@pytest.mark.parametrize("width", [128, 256, 384])  # Gate and up, down, or neither is square.
@pytest.mark.parametrize("dialect", ["fp8_block", "compressed_channel"])
def test_qwens_own_stacks_and_their_scales_are_transposed(tmp_path, dialect, width):
    wide = make_config("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=width)
    config, stored, elements = quantize_offline(wide, make_weights(wide), dialect)
    stored = stack_experts(stored, transposed=True)
    write_folder(tmp_path, wrap(config, "qwen3_vl_moe"), prefixed(stored))
    shard = kvlane.load_shard(tmp_path, tp_rank=1, tp_size=2)
    assert_holds(shard, expected_shard(config, elements, 1, 2))


HYBRID = {
    "model_type": "qwen3_5_text",
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "num_hidden_layers": 8,
}


def test_only_layers_that_attend_have_kv(tmp_path):
    info = kvlane.inspect_model(write_folder(tmp_path, make_config(**HYBRID)))
    assert (info.fp8_kv_bytes_per_token, info.tp_sizes) == (2 * 2 * 2 * 64, [1, 2])
    scales = [name for name in kvlane.create_shard(tmp_path).tensors if name.endswith("k_scale")]
    assert scales == [f"model.layers.{layer}.self_attn.k_scale" for layer in (3, 7)]
    with refused("invalid_argument", "tp_size 4 doesn't divide the 2 recurrent heads"):
        kvlane.create_shard(tmp_path, tp_size=4)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"layer_types": ["conv"] * 8}, "unsupported", 'layer_types has "conv"'),
        ({"layer_types": ["full_attention"]}, "invalid_argument", "lists 1 layers of 8"),
        ({"layer_types": 3}, "invalid_argument", "layer_types must be a list"),
        ({"full_attention_interval": 0}, "invalid_argument", "full_attention_interval is 0"),
        ({"linear_num_key_heads": None}, "invalid_argument", "linear_num_key_heads is missing"),
        ({"linear_value_head_dim": 1 << 22}, "invalid_argument", "the length of a side"),
    ],
)
def test_a_wrong_key_is_named(tmp_path, changes, kind, words):
    with refused(kind, words):
        kvlane.inspect_model(write_folder(tmp_path, make_config(**HYBRID | changes)))


@pytest.mark.parametrize(
    "config",
    [
        make_config(**HYBRID),
        make_config(model_type="granite"),
        make_config(model_type="smollm3"),
        wrap(make_config("mistral"), "mistral3"),
    ],
    ids=lambda config: config["model_type"],
)
def test_the_reference_server_refuses_the_newer_families_by_name(tmp_path, config):
    output = command("serve", "--port=0", f"--model={write_folder(tmp_path, config)}", status=2)
    assert f'qwen2 and qwen3, not "{config["model_type"]}"' in output
