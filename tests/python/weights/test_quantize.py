"""quantize_model writes what a load would compute, as a whole checkpoint or not at all."""

import json
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from stacks import stack_experts

import kvlane
from checkpoints import (
    FP8,
    LAYER,
    decode_file,
    fuse_on_disk,
    make_config,
    make_weights,
    read_folder,
    shuffled,
    write_folder,
)
from reference import quantize, quantize_offline, snapshot
from support import command, refused

QUANTIZATIONS = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"]
DOWN = LAYER + "mlp.down_proj.weight"


def assert_loads_as_online(wide, out, sizes=(1, 2), **options):
    for size in sizes:
        ranks = {"tp_rank": size - 1, "tp_size": size}
        ours, online = kvlane.load_shard(out, **ranks), kvlane.load_shard(wide, **ranks, **options)
        found, expected = snapshot(ours), snapshot(online)
        assert found.keys() == expected.keys()
        assert [name for name in found if found[name] != expected[name]] == []
        assert ours.modules == online.modules


def section_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.fixture
def wide(tmp_path):
    config = make_config("qwen3", num_hidden_layers=1)
    return write_folder(tmp_path / "wide", config, make_weights(config), files=2)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "mixtral", "deepseek_v32"])
def test_every_rank_loads_the_bytes_of_online_quantization(tmp_path, family, quantization):
    config = make_config(family)
    tensors = make_weights(config)
    tensors = shuffled(fuse_on_disk(tensors) if family == "phi3" else tensors)
    wide, out = write_folder(tmp_path / "wide", config, tensors, files=3), tmp_path / "out"
    options = {"quantization": quantization, "ignore": ["layers.1.self_attn.o_proj"]}
    kvlane.quantize_model(wide, out, threads=3, **options)
    assert_loads_as_online(wide, out, (1, 4), **options)

    written = read_folder(out)
    scales = {name + "_scale" for name, array in written.items() if array.dtype == FP8}
    assert written.keys() == tensors.keys() | scales
    assert {written[name].dtype.name for name in scales} == {
        "uint8" if quantization == "mxfp8" else "float32"
    }
    for name, array in tensors.items():
        assert written[name].shape == array.shape
        assert name + "_scale" in scales or written[name].tobytes() == array.tobytes()
    # The config alone tells which modules are FP8.
    bare = write_folder(tmp_path / "bare", json.loads((out / "config.json").read_text()))
    assert kvlane.create_shard(bare).modules == kvlane.load_shard(out).modules


@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
def test_a_matrix_of_many_bands_equals_numpy(tmp_path, granularity):
    config = make_config(num_hidden_layers=1, hidden_size=600, intermediate_size=1100)
    tensors = make_weights(config, dtype=np.float16)
    wide = write_folder(tmp_path / "wide", config, tensors)
    kvlane.quantize_model(wide, tmp_path / "out", quantization=f"fp8_{granularity}")
    written, expected = read_folder(tmp_path / "out"), quantize(tensors[DOWN], granularity)
    assert (written[DOWN].view(np.uint8) == expected.codes.view(np.uint8)).all()
    shape = (1,) if granularity == "tensor" else expected.grid.shape
    assert written[DOWN + "_scale"].tolist() == expected.grid.reshape(shape).tolist()


def test_stacked_experts_become_one_matrix_each_unless_they_are_ignored(tmp_path, capfd):
    config = make_config("qwen3_moe", mlp_only_layers=[], moe_intermediate_size=192)
    tensors = stack_experts(make_weights(config))
    wide, out = write_folder(tmp_path / "wide", config, tensors), tmp_path / "out"
    options = {"quantization": "fp8_block", "ignore": ["layers.1.mlp"]}
    kvlane.quantize_model(wide, out, **options)
    assert_loads_as_online(wide, out, **options)
    [warning] = (line for line in capfd.readouterr().err.splitlines() if "each expert" in line)
    assert ("layers.0.mlp.experts.down_proj" in warning, "layers.1" in warning) == (True, False)
    written = read_folder(out)
    assert written[LAYER + "mlp.experts.3.up_proj.weight_scale"].shape == (2, 2)
    assert written["model.layers.1.mlp.experts.down_proj"].shape == (4, 256, 192)
    assert r"re:.*layers\.1\.mlp\.experts\.\d+\.up_proj$" in section_of(out)["ignore"]


def test_the_folder_has_an_index_the_config_and_the_small_files(tmp_path):
    config = make_config("deepseek_v3", limits=[0.0, math.inf], note="1e+308")
    del config["torch_dtype"]
    extra = {"model.layers.2.eh_proj.weight": np.full((4, 8), np.inf, np.float32)}
    extra["model.layers.2.steps"] = np.arange(3)
    wide = write_folder(tmp_path / "wide", config, make_weights(config) | extra, files=2)
    kept = ["tokenizer.json", "modeling.py", "additional_chat_templates/tools.jinja"]
    for name in [*kept, ".gitattributes", "pytorch_model.bin", "original/params.json"]:
        (wide / name).parent.mkdir(exist_ok=True)
        (wide / name).write_text(name)
    (wide / "empty.txt").touch()
    (wide / "vocab.json").symlink_to(wide / "tokenizer.json")  # As in the hub's cache.
    out = tmp_path / "new" / "out"
    kvlane.quantize_model(wide, out, quantization="fp8")

    weights = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    others = ["config.json", "model.safetensors.index.json", "empty.txt", "vocab.json"]
    files = [path for path in out.rglob("*") if path.is_file() and not path.is_symlink()]
    assert {str(path.relative_to(out)) for path in files} == {*weights, *kept, *others}
    assert [(out / name).read_text() for name in kept] == kept
    index = json.loads((out / "model.safetensors.index.json").read_text())
    held = {name: file for file in weights for name in decode_file(out / file)[0] if name[0] != "_"}
    written = read_folder(out)
    assert index == {
        "weight_map": held,
        "metadata": {"total_size": sum(array.nbytes for array in written.values())},
    }
    assert all(np.array_equal(written[name], array) for name, array in extra.items())
    described = json.loads((out / "config.json").read_text())
    section = described.pop("quantization_config")
    assert described == config | {"dtype": "bfloat16"}
    assert section["ignore"] == ["lm_head", "model.layers.1.mlp.gate", "model.layers.2.eh_proj"]
    assert kvlane.inspect_model(out).schemes == ["FP8 weights per channel, dynamic activations"]


def test_fp8_takes_the_scheme_and_the_ignore_list_of_the_wide_checkpoints_config(tmp_path, wide):
    config = json.loads((wide / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [64, 32]}
    config["quantization_config"]["modules_to_not_convert"] = ["o_proj"]
    kvlane.quantize_model(write_folder(wide, config), tmp_path / "out", quantization="fp8")
    assert_loads_as_online(wide, tmp_path / "out", quantization="fp8")
    assert read_folder(tmp_path / "out")[DOWN + "_scale"].shape == (4, 12)


def test_blocks_that_engines_may_refuse_get_a_warning(tmp_path, capfd):
    config = make_config("llama", num_hidden_layers=1)
    wide = write_folder(tmp_path / "wide", config, make_weights(config))
    kvlane.quantize_model(wide, tmp_path / "out", quantization="fp8_block")
    assert "qkv_proj end within blocks of 128x128" in capfd.readouterr().err


def test_nothing_is_overwritten(tmp_path, wide):
    before = {path: path.read_bytes() for path in wide.iterdir()}
    (tmp_path / "link").symlink_to(wide)
    for out, words in [
        (wide, "it is the input"),
        (tmp_path / "link", "it is the input"),
        (wide / "absent" / "..", "give a new"),
        (wide / "config.json", "is not a folder"),
        (tmp_path, "give a new or empty folder"),
        ("", "is empty"),
    ]:
        with refused("invalid_argument", words):
            kvlane.quantize_model(wide, out, quantization="fp8")
    assert {path: path.read_bytes() for path in wide.iterdir()} == before
    (tmp_path / "empty").mkdir()
    for out in (tmp_path / "empty", wide / "fp8"):
        kvlane.quantize_model(wide, out, quantization="fp8")
        assert_loads_as_online(wide, out, quantization="fp8")


def test_of_two_writers_the_first_to_end_keeps_the_folder(tmp_path, wide):
    def overtake(_, done, __):
        if done == 1:
            kvlane.quantize_model(wide, tmp_path / "out", quantization="fp8_tensor")

    with refused("invalid_argument", "nothing is overwritten"):
        kvlane.quantize_model(wide, tmp_path / "out", quantization="fp8", progress=overtake)
    assert_loads_as_online(wide, tmp_path / "out", quantization="fp8_tensor")


@pytest.mark.parametrize(
    ("name", "value", "options", "kind", "words"),
    [
        (DOWN, np.nan, {}, "corrupt", "not finite"),
        (DOWN, np.inf, {"quantization": "fp8_tensor"}, "corrupt", "not finite"),
        ("model.norm.weight", np.inf, {}, "corrupt", "not finite"),
        (DOWN, None, {}, "mismatch", "is missing"),
        (DOWN, 0, {"ignore": ["k_proj"]}, "invalid_argument", "name both or neither"),
        (DOWN, 0, {"ignore": ["Linear"]}, "invalid_argument", "nothing would be quantized"),
        (DOWN, 0, {"quantization": "nvfp4"}, "unsupported", "nvfp4"),
        (DOWN, 0, {"quantization": None}, "invalid_argument", "quantization is missing"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, name, value, options, kind, words):
    config = make_config(num_hidden_layers=1)
    tensors = make_weights(config)
    if value is None:
        del tensors[name]
    else:
        tensors[name][-1] = value
    wide = write_folder(tmp_path / "wide", config, tensors)
    with refused(kind, words):
        kvlane.quantize_model(wide, tmp_path / "a" / "out", **{"quantization": "fp8"} | options)
    assert list(tmp_path.iterdir()) == [wide]


def test_an_fp8_checkpoint_is_refused(tmp_path):
    config = make_config(num_hidden_layers=1)
    write_folder(tmp_path, *quantize_offline(config, make_weights(config), "fp8_block")[:2])
    with refused("unsupported", "is FP8 already"):
        kvlane.quantize_model(tmp_path, tmp_path / "out", quantization="fp8_block")


def test_an_input_that_changes_or_an_exception_leaves_nothing(tmp_path, wide):
    def touch(*_):
        os.utime(wide / "part-0.safetensors", (1, 1))

    with refused("corrupt", "changed while being read"):
        kvlane.quantize_model(wide, tmp_path / "out", quantization="fp8", progress=touch)
    with pytest.raises(ZeroDivisionError):
        kvlane.quantize_model(wide, tmp_path / "out", quantization="fp8", progress=lambda *_: 1 / 0)
    assert list(tmp_path.iterdir()) == [wide]


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_killed_writer_or_a_full_disk_leaves_no_model(tmp_path, wide, fault):
    program = f"""
import os, resource, kvlane
if {fault == "full"}:
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
kvlane.quantize_model({str(wide)!r}, {str(tmp_path / "out")!r}, quantization="fp8",
                      progress=lambda _, done, total: done == total and os.kill(os.getpid(), 9))
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert run.returncode == (1 if fault == "full" else -signal.SIGKILL)
    assert fault == "kill" or b"can't write" in run.stderr
    assert [path for path in tmp_path.iterdir() if path.suffix != ".partial"] == [wide]


def test_the_command_shows_progress_and_writes_the_same(tmp_path, wide):
    out = tmp_path / "out"
    flags = ["--quantization=fp8_tensor", "--ignore", "o_proj", "--ignore=mlp", "--out", out]
    output = command("weights", "quantize", wide, *flags, quiet=False)
    assert ("quantizing 100% (14 of 14 tensors)" in output, f"wrote {out}" in output) == (
        True,
        True,
    )
    assert_loads_as_online(wide, out, quantization="fp8_tensor", ignore=["o_proj", "mlp"])
    assert "nothing is overwritten" in command("weights", "quantize", wide, *flags, status=2)
    assert command("weights", "quantize", wide, *flags[:-1], tmp_path / "b", "--quiet") == ""
    assert "--quantization" in command("weights", "quantize", wide, "--out", out, status=2)
