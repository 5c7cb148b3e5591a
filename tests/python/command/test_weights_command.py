import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import pytest

import kvlane
from checkpoints import make_config, make_weights, write_folder
from reference import arrays, quantize_offline, snapshot
from support import command


@pytest.fixture
def folder(tmp_path):
    config = make_config("qwen3_moe")
    return write_folder(tmp_path / "model", config, make_weights(config))


@pytest.mark.parametrize("dialect", ["fp8_tensor", "fp8_block", "fbgemm", "compressed_channel"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_inspect_needs_only_the_config_to_foretell_the_shard(tmp_path, family, dialect):
    wide = make_config(family)
    config, stored, _ = quantize_offline(wide, make_weights(wide), dialect)
    write_folder(tmp_path, config)
    report = json.loads(command("weights", "inspect", tmp_path, "--tp", "4", "--json"))
    assert report == dataclasses.asdict(kvlane.inspect_model(tmp_path, tp_size=4)) | {"tp_size": 4}
    shard = kvlane.load_shard(write_folder(tmp_path, config, stored), tp_size=4)
    assert report["weight_bytes"] == sum(array.nbytes for array in arrays(shard).values())
    assert report["tp_sizes"] == [1, 2, 4, 8]
    elements = 2 * (2 * 32 if family == "llama" else 96 + 16)
    assert (report["kv_bytes_per_token"], report["fp8_kv_bytes_per_token"]) == (
        2 * elements,
        elements,
    )


def test_inspect_prints_a_table(folder):
    table = command("weights", "inspect", folder, "--quantization=fp8_block", "--layout=marlin")
    for words in (
        "qwen3_moe, 2 layers",
        "per block of 128x128",
        "layers.*.mlp.gate\n",
        "1, 2, 4\n",
    ):
        assert words in table


def test_shard_shows_progress_and_writes_what_the_library_loads(tmp_path, folder):
    out = tmp_path / "rank.safetensors"
    flags = ["--tp=2", "--rank=1", "--ep=2", "--ep-rank=1", "--quantization=fp8", "--layout=marlin"]
    output = command(
        "weights", "shard", "--ignore", "o_proj", folder, *flags, "--out", out, quiet=False
    )
    assert (output.count("loading "), "100%" in output, f"wrote {out}" in output) == (
        10,
        True,
        True,
    )
    options = {"quantization": "fp8", "layout": "marlin", "ignore": ["o_proj"]}
    loaded = kvlane.load_shard(folder, tp_rank=1, tp_size=2, ep_rank=1, ep_size=2, **options)
    same = snapshot(kvlane.load_shard(out)) == snapshot(loaded)
    assert same
    assert command("weights", "shard", folder, "--out", out, "--quiet") == ""
    assert np.asarray(kvlane.load_shard(out).tensors["lm_head.weight"]).shape == (128, 256)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--tp=2"], 2, "--rank"),
        (["--ep=2"], 2, "--ep-rank"),
        (["--tp=3", "--rank=0"], 2, "doesn't divide"),
        (["--quantization=awq"], 2, "fp8_block"),
        (["--fp8-dtype=int4"], 2, "int4"),
    ],
)
def test_mistakes_write_nothing(tmp_path, folder, flags, status, words):
    assert words in command(
        "weights", "shard", folder, "--out", tmp_path / "out", *flags, status=status
    )
    assert list(tmp_path.iterdir()) == [folder]


def test_a_place_that_cannot_be_written_is_named_before_the_load(tmp_path, folder):
    output = command("weights", "shard", folder, "--out", tmp_path / "absent/out", status=1)
    assert ("can't write" in output, "loading" in output) == (True, False)


# Sizes in GB are the published parameter counts, less any prediction layer or tower.
PUBLISHED = {
    "MiniMaxAI--MiniMax-M2.5": ("fp8", 230, 62 * 2 * 8 * 128),
    "Qwen--Qwen3-235B-A22B-FP8": ("fp8", 235, 94 * 2 * 4 * 128),
    "Qwen--Qwen3-30B-A3B-FP8": ("fp8", 30.5, 48 * 2 * 4 * 128),
    "Qwen--Qwen3-32B-FP8": ("fp8", 32.8, 64 * 2 * 8 * 128),
    "Qwen--Qwen3-32B-FP8-Static-PerTensor": ("modelopt", 32.8, 64 * 2 * 8 * 128),
    "deepseek-ai--DeepSeek-V3": ("fp8", 671, 61 * 576),
    "deepseek-ai--DeepSeek-V3.2": ("fp8", 671, 61 * (576 + 128)),
    "moonshotai--Kimi-K2-Instruct": ("fp8", 1026, 61 * 576),
    "nvidia--Llama-3.1-70B-Instruct-FP8": ("modelopt", 70.6, 80 * 2 * 8 * 128),
    "zai-org--GLM-5-FP8": ("fp8", 744, 78 * (576 + 128)),
    "zai-org--GLM-5.2-FP8": ("fp8", 744, 78 * 576 + 21 * 128),
    "MiniMaxAI--MiniMax-M3": ("none", 2 * 426, 60 * 2 * 4 * 128 + 57 * 128),
    "Qwen--Qwen3-Next-80B-A3B": ("none", 2 * 80, 12 * 2 * 2 * 256),
    "Qwen--Qwen3-VL-8B-Instruct": ("none", 2 * 8.2, 36 * 2 * 8 * 128),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": ("none", 2 * 30.5, 48 * 2 * 4 * 128),
    "Qwen--Qwen3.5-27B": ("none", 2 * 27, 16 * 2 * 4 * 256),
    "Qwen--Qwen3.5-122B-A10B-FP8": ("fp8", 122, 12 * 2 * 2 * 256),
    "Qwen--Qwen3.5-397B-A17B": ("none", 2 * 397, 15 * 2 * 2 * 256),
    "XiaomiMiMo--MiMo-V2-Flash": ("fp8", 309, (9 * 4 + 39 * 8) * (192 + 128)),
    "google--gemma-4-26B-A4B": ("none", 2 * 25.2, 2 * (25 * 8 * 256 + 5 * 2 * 512)),
    "meta-llama--Llama-4-Scout-17B-16E-Instruct": ("none", 2 * 108, 48 * 2 * 8 * 128),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("none", 2 * 31.6, 6 * 2 * 2 * 128),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8": ("modelopt", 120, 8 * 2 * 2 * 128),
    "sgl-project--DeepSeek-V4-Flash-FP8": ("fp8", 284, 43 * 512 + 21 * 160 + 20 * 4),
    "stepfun-ai--Step-3.7-Flash-FP8": ("fp8", 196, 45 * 2 * 8 * 128),
    "deepseek-ai--DeepSeek-V4-Flash": '"fp4" is not supported',
    "moonshotai--Kimi-K2.5": "int4 is not supported",
    "nvidia--Qwen3-235B-A22B-NVFP4": '"NVFP4" is not supported',
}


@pytest.mark.parametrize(("model", "expected"), PUBLISHED.items())
def test_published_configs(model, expected):
    folder = Path(os.environ.get("KVLANE_TEST_CONFIGS", "")) / model
    if not folder.is_dir():
        pytest.skip("KVLANE_TEST_CONFIGS names no folder with this model's config")
    if isinstance(expected, str):
        assert expected in command("weights", "inspect", folder, status=2)
        return
    info = kvlane.inspect_model(folder)
    assert (info.dialect, info.fp8_kv_bytes_per_token) == expected[::2]
    assert expected[1] * 0.99 < info.weight_bytes / 1e9 < expected[1] + 4
    assert kvlane.inspect_model(folder, tp_size=8).weight_bytes < info.weight_bytes / 7
