"""Each tensor that is given is used, refused by name or warned of by name, on every way in."""

import json
import os

import numpy as np
import pytest

import kvlane
from checkpoints import BF16, LAYER, make_config, make_weights, write_folder, write_safetensors
from reference import (
    DYNAMIC,
    STATIC,
    arrays,
    compressed_tensors,
    fp8_group,
    quantize,
    quantize_offline,
    snapshot,
)
from support import refused

ATTENTION, DOWN, NORM = LAYER + "self_attn.", LAYER + "mlp.down_proj.", "model.norm.weight"
CONFIG = make_config(num_hidden_layers=1)
TENSORS = make_weights(CONFIG)
ONE = np.float32([1])


@pytest.fixture(params=["load", "update", "push"])
def take(request, tmp_path):
    """Makes a shard of some tensors, by one of the ways in."""

    def make(config, tensors, **options):
        if request.param == "load":
            return kvlane.load_shard(write_folder(tmp_path, config, tensors), **options)
        shard = kvlane.create_shard(write_folder(tmp_path / "config", config), **options)
        with shard.update("") as update:
            if request.param == "update":
                update.load(write_folder(tmp_path, config, tensors))
            else:
                for name, tensor in tensors.items():
                    update.push(name, tensor)
        return shard

    return make


@pytest.mark.parametrize(
    "name",
    [
        ATTENTION + "rotary_emb.inv_freq",
        DOWN + "input_quantizer._amax",
        DOWN + "input_scale_ub",
        DOWN + "input_scale",
        ATTENTION + "prob_output_scale",
        "lm_head.input_scale",
        "model.layers.1.enorm.weight",
    ],
)
def test_what_is_skipped_is_named(take, capfd, name):
    config = make_config("deepseek_v3", num_hidden_layers=1)
    plain = snapshot(take(config, make_weights(config)))
    assert capfd.readouterr().err == ""
    assert snapshot(take(config, make_weights(config) | {name: ONE})) == plain
    [line] = capfd.readouterr().err.splitlines()
    assert ("skipped" in line, f'"{name}"' in line) == (True, True)


def test_many_skipped_tensors_make_one_line(take, capfd):
    take(CONFIG, TENSORS | {f"{DOWN}{i}._amax": ONE for i in range(100)})
    [line] = capfd.readouterr().err.splitlines()
    assert line.endswith("and 84 more")


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, BF16, "float8_e4m3fn"])
def test_a_zero_point_must_be_zero(take, dtype):
    points = np.zeros((256, 1), dtype)
    take(CONFIG, TENSORS | {DOWN + "weight_zero_point": points})
    points[-1] = 2
    with refused("unsupported", 'weight_zero_point" is not 0'):
        take(CONFIG, TENSORS | {DOWN + "weight_zero_point": points})


def test_a_zero_point_is_read_in_any_dtype_of_the_format(tmp_path):
    write_folder(tmp_path, CONFIG, TENSORS | {DOWN + "input_zero_point": np.int64([0, 1 << 40])})
    with refused("unsupported", "is not 0"):
        kvlane.load_shard(tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: "module." + name,
        lambda name: "_orig_mod.module." + name,
        lambda name: "base_model.model." + name,
        lambda name: name.replace("layers.0.", "layers.0._checkpoint_wrapped_module._orig_mod."),
        lambda name: "_fsdp_wrapped_module." + name.replace(".0.", ".0._fsdp_wrapped_module."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_the_names_of_a_wrapped_model_are_taken(take, wrap):
    tensors = TENSORS | {ATTENTION + "k_scale": 2 * ONE}
    wrapped = {wrap(name): tensor for name, tensor in tensors.items()}
    assert snapshot(take(CONFIG, wrapped)) == snapshot(take(CONFIG, tensors))
    with refused("mismatch", "is repeated"):
        take(CONFIG, wrapped | {DOWN + "weight": TENSORS[DOWN + "weight"]})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("actor.policy." + NORM, 'strip "actor.policy."'),
        (f"base_model.model.{DOWN}lora_A.default.weight", "merge_and_unload()"),
        (f"base_model.model.{DOWN}base_layer.weight", 'strip ".base_layer"'),
        ("lm_head.bias", '"lm_head.bias" is unknown'),
    ],
)
def test_an_unknown_name_gets_its_way_out(take, name, words):
    with refused("mismatch", words):
        take(CONFIG, TENSORS | {name: ONE})


@pytest.mark.parametrize("options", [{}, {"fp8_dtype": "float8_e4m3fnuz"}])
def test_kv_scales_of_zero_are_one(take, capfd, options):
    zeros = {ATTENTION + "k_scale": 0 * ONE, ATTENTION + "v_scale": -ONE}
    assert snapshot(take(CONFIG, TENSORS | zeros, **options)) == snapshot(
        take(CONFIG, TENSORS, **options)
    )
    assert f'1.0: "{ATTENTION}k_scale", "{ATTENTION}v_scale"' in capfd.readouterr().err


def test_kv_scales_that_are_announced_and_absent_are_named(take, capfd):
    config = make_config(
        quantization_config={"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    )
    take(config, make_weights(config) | {ATTENTION + "k_scale": ONE})
    warnings = capfd.readouterr().err
    assert f'the k scale: "{ATTENTION}v_scale"\n' in warnings
    assert '1.0: "model.layers.1.self_attn.k_scale", "model.layers.1.self_attn.v' in warnings


def test_a_v_scale_that_a_k_scale_replaces_is_named(tmp_path, capfd):
    scales = {ATTENTION + "k_scale": ONE, ATTENTION + "v_scale": 2 * ONE}
    shard = kvlane.load_shard(write_folder(tmp_path, CONFIG, TENSORS | scales))
    with shard.update("") as update:
        update.load(write_folder(tmp_path, CONFIG, {ATTENTION + "k_scale": 3 * ONE}))
    assert f'has no other: "{ATTENTION}v_scale"' in capfd.readouterr().err


@pytest.mark.parametrize("scale", [None, 0 * ONE, -ONE, np.nan * ONE, np.float32([1, 2])])
@pytest.mark.parametrize("parts", [["gate", "up", "down"], ["up"]])
def test_an_input_scale_blocks_only_a_path_that_uses_it(take, tmp_path, capfd, scale, parts):
    wide = make_config("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=64)
    config, sound, _ = quantize_offline(wide, make_weights(wide), "fp8_tensor")
    names = [f"{LAYER}mlp.experts.3.{part}_proj.input_scale" for part in parts]
    faulty = {n: a for n, a in (sound | dict.fromkeys(names, scale)).items() if a is not None}
    x, module = np.ones((1, 256), np.float32), LAYER + "mlp.experts.w13"
    for options in ({"execution": "weight_only"}, {"compute_capability": 80}):
        shards = [take(config, tensors, **options) for tensors in (sound, faulty)]
        right, found = (np.asarray(kvlane.fp8_linear(s, module, x, expert=3)) for s in shards)
        assert (right == found).all()
        warnings = capfd.readouterr().err
        assert all(name in warnings for name in names)
    take(config, faulty, ep_rank=0, ep_size=2)
    with pytest.raises(kvlane.Error, match=r"experts\.3\.\w+\.input_scale"):
        take(config, faulty)


@pytest.mark.parametrize("absent", [DOWN, ATTENTION + "k_proj."])
def test_a_shard_file_without_an_input_scale_stays_weight_only(tmp_path, absent):
    config, stored, _ = quantize_offline(CONFIG, TENSORS, "fp8_tensor")
    del stored[absent + "input_scale"]
    shard = kvlane.load_shard(
        write_folder(tmp_path, config, stored),
        execution="weight_only",
        allocate=lambda _, dtype, shape: np.ones(shape, dtype),
    )
    shard.save(tmp_path / "shard")
    assert snapshot(kvlane.load_shard(tmp_path / "shard")) == snapshot(shard)
    with refused("mismatch", '_proj.input_scale" lacks a valid scale'):
        kvlane.load_shard(tmp_path / "shard", execution="w8a8")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("inputs", [DYNAMIC, STATIC])
def test_compressed_tensors_that_ignore_nothing_have_an_fp8_head(take, tmp_path, inputs, tied):
    config, stored, _ = quantize_offline(CONFIG, TENSORS, "compressed_channel")
    config["quantization_config"] = compressed_tensors(fp8_group("channel", inputs), ignore=[])
    config["tie_word_embeddings"] = tied
    stored["lm_head.weight"], stored["lm_head.weight_scale"], _ = quantize(
        stored["lm_head.weight"], "channel"
    )
    if inputs is STATIC:
        stored |= {n.replace("weight_", "input_"): ONE for n in stored if n.endswith("_scale")}
    loaded = kvlane.load_shard(write_folder(tmp_path / "own", config, stored))
    assert loaded.tensors["lm_head.weight"].dtype == "float8_e4m3fn"
    assert snapshot(take(config, stored)) == snapshot(loaded)


@pytest.mark.parametrize("dialect", ["fp8_block_unstated", "fp8_tensor", "compressed_tensor"])
def test_a_created_shard_takes_its_own_folder_whatever_the_config_omits(tmp_path, dialect):
    wide = make_config("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=128)
    config, stored, _ = quantize_offline(wide, make_weights(wide), dialect, ignore=["o_proj"])
    router = LAYER + "mlp.gate."
    stored[router + "weight"], stored[router + "weight_scale"], _ = quantize(
        stored[router + "weight"], "tensor"
    )
    stored |= {router + "input_scale": ONE, ATTENTION + "k_scale": np.float32([2, 3])}
    shard = kvlane.create_shard(write_folder(tmp_path, config, stored), tp_size=2)
    with shard.update("") as update:
        update.load(tmp_path)
    assert snapshot(shard) == snapshot(kvlane.load_shard(tmp_path, tp_size=2))
    for ignore, dtype in (("o_proj", "float8_e4m3fn"), ("mlp.gate", "bfloat16")):
        created = kvlane.create_shard(tmp_path, ignore=[ignore])
        assert created.tensors[router + "weight"].dtype == dtype
    os.truncate(tmp_path / "model.safetensors", 100)
    assert kvlane.create_shard(tmp_path).tensors[router + "weight"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("section", "top", "kind", "words"),
    [
        ({"weight_block_size": [128, 150]}, {}, "mismatch", "blocks of 128x150"),
        (
            {"weight_block_size": [128, 150]},
            {"model_type": None, "architectures": ["LlamaForCausalLM"]},
            "mismatch",
            "blocks of 128x150",
        ),
        ({"fmt": "e5m2"}, {}, "unsupported", 'fmt "e5m2"'),
        ({}, {"num_attention_heads": 4}, "mismatch", "num_attention_heads is 4 there and 8"),
    ],
)
def test_an_updates_config_may_not_give_its_tensors_another_meaning(
    tmp_path, section, top, kind, words
):
    config, stored, _ = quantize_offline(CONFIG, TENSORS, "fp8_block")
    shard = kvlane.load_shard(write_folder(tmp_path, config, stored))
    other = config | top | {"quantization_config": config["quantization_config"] | section}
    with refused(kind, words), shard.update("") as update:
        update.load(write_folder(tmp_path, other, stored))
    assert shard.usable


def test_a_view_of_the_shards_own_storage_is_read_before_it_is_written(tmp_path):
    config = make_config(num_hidden_layers=1, intermediate_size=2048)
    shard = kvlane.load_shard(write_folder(tmp_path, config, make_weights(config)))
    own = arrays(shard)[DOWN + "weight"]
    view = own.reshape(2048, 256).T
    expected = view.copy()
    with shard.update("") as update:
        update.push(DOWN + "weight", view)
    assert (own == expected).all()


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize(
    "other", ["adapter_model.safetensors", "adapter_model.bin", "extra.safetensors"]
)
def test_a_file_that_is_not_read_is_named(tmp_path, capfd, files, other):
    write_folder(tmp_path, CONFIG, TENSORS, files)
    write_safetensors(tmp_path / other, {NORM: -TENSORS[NORM]})
    with kvlane.load_shard(tmp_path).update("") as update:
        update.load(tmp_path)
    assert capfd.readouterr().err.count(f'{other}"') == 2


@pytest.mark.parametrize("name", ["sub/best.safetensors", "best.safetensors.index.json"])
def test_the_config_may_name_the_weights(tmp_path, name):
    write_folder(tmp_path, CONFIG | {"transformers_weights": name}, TENSORS)
    (tmp_path / "sub").mkdir()
    write_safetensors(tmp_path / "sub/best.safetensors", TENSORS | {NORM: -TENSORS[NORM]})
    index = {"weight_map": dict.fromkeys(TENSORS, "sub/best.safetensors")}
    (tmp_path / "best.safetensors.index.json").write_text(json.dumps(index))
    assert (arrays(kvlane.load_shard(tmp_path))[NORM] == -TENSORS[NORM]).all()
    write_folder(tmp_path, CONFIG | {"transformers_weights": "../" + name})
    with refused("invalid_argument", "transformers_weights: it names"):
        kvlane.load_shard(tmp_path)


def once(action):
    """A progress function."""
    return lambda module, done, total: done == 1 and action()


@pytest.mark.parametrize("backdated", [False, True])
@pytest.mark.parametrize("way", ["load", "update", "shard file"])
def test_a_file_that_is_rewritten_during_a_load_is_named(tmp_path, way, backdated):
    file = write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    shard = kvlane.load_shard(tmp_path)
    if way == "shard file":
        shard.save(file := tmp_path / "shard")

    def rewrite():
        before = file.stat()
        with file.open("r+b") as opened:
            opened.seek(-512, os.SEEK_END)
            opened.write(bytes(512))
        if backdated:
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    file.touch()
    with refused("corrupt", f"{file}: it was changed while being read"):
        if way == "update":
            shard.update("", progress=once(rewrite)).load(tmp_path)
        else:
            kvlane.load_shard(tmp_path if way == "load" else file, progress=once(rewrite))
    assert shard.usable == (way != "update")


@pytest.mark.parametrize(
    "harmless",
    [
        lambda file: file.with_name("new").replace(file),
        lambda file: file.rename(file.with_name("old")),
        lambda file: file.with_name("link").hardlink_to(file),
        lambda file: file.chmod(0o400),
    ],
)
def test_a_file_that_keeps_its_bytes_loads_whole(tmp_path, harmless):
    file = write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    expected = snapshot(kvlane.load_shard(tmp_path))
    write_safetensors(tmp_path / "new", make_weights(CONFIG, seed=1))
    assert snapshot(kvlane.load_shard(tmp_path, progress=once(lambda: harmless(file)))) == expected


def test_one_of_several_files_may_not_be_replaced_during_a_load(tmp_path):
    write_folder(tmp_path / "model", CONFIG, TENSORS, 2)
    write_folder(tmp_path / "next", CONFIG, make_weights(CONFIG, seed=1), 2)
    file = max((tmp_path / "next").glob("*.safetensors"))
    with refused("corrupt", f"{file.name}: it was replaced"):
        kvlane.load_shard(
            tmp_path / "model", progress=once(lambda: file.replace(tmp_path / "model" / file.name))
        )


def groups_of(*groups):
    made = (fp8_group("channel", inputs, [target]) for target, inputs in groups)
    return CONFIG | {"quantization_config": compressed_tensors(*made)}


def test_the_closest_target_gives_a_module_its_scheme(tmp_path):
    groups = ("Linear", STATIC), ("re:.*mlp", DYNAMIC), (DOWN.rstrip("."), None)
    modules = kvlane.create_shard(write_folder(tmp_path, groups_of(*groups))).modules
    names = ATTENTION + "qkv_proj", LAYER + "mlp.gate_up_proj", DOWN.rstrip(".")
    assert [modules[name].activations for name in names] == ["static", "dynamic", "wide"]
    write_folder(tmp_path, groups_of(("Linear", DYNAMIC), ("re:.*v_proj$", None)))
    with refused("unsupported", "v_proj different schemes"):
        kvlane.create_shard(tmp_path)


def test_dynamic_activations_of_another_strategy_are_named(tmp_path, capfd):
    write_folder(tmp_path, groups_of(("Linear", DYNAMIC | {"strategy": "tensor"})))
    kvlane.create_shard(tmp_path)
    assert "a dynamic scale per tensor" in capfd.readouterr().err
    write_folder(tmp_path, groups_of(("Linear", DYNAMIC | {"strategy": "attn_head"})))
    with refused("unsupported", 'strategy "attn_head"'):
        kvlane.create_shard(tmp_path)


@pytest.mark.parametrize(
    "entry", [".*down_proj", r"model\.layers\.\d+\.mlp\.down_proj", "model.layers.(0|1).mlp.down"]
)
def test_modules_to_not_convert_may_be_regular_expressions(tmp_path, entry):
    section = {"quant_method": "fp8", "modules_to_not_convert": [entry, "*.o_proj$"]}
    shard = kvlane.create_shard(write_folder(tmp_path, CONFIG | {"quantization_config": section}))
    wide = {name for name, module in shard.modules.items() if module.block_rows == 0}
    assert wide == {"model.embed_tokens", "lm_head", DOWN.rstrip(".")}
