import json
import lzma
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import kvlane
from checkpoints import (
    LAYER,
    decode_file,
    encode_file,
    make_config,
    make_weights,
    tensor_shapes,
    write_folder,
)
from reference import quantize_offline, snapshot
from support import refused

CONFIG = make_config("qwen2_moe", hidden_size=136, head_dim=32)
RANKS = {"tp_rank": 1, "tp_size": 2}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", CONFIG, make_weights(CONFIG))


@pytest.fixture
def file(tmp_path, folder):
    shard = kvlane.load_shard(folder, quantization="fp8_block", version="é 1", **RANKS)
    shard.save(tmp_path / "shard.safetensors")
    return tmp_path / "shard.safetensors"


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        (None, {}),
        (None, {"quantization": "fp8_tensor", "ignore": ["o_proj"], "ep_rank": 2, "ep_size": 3}),
        ("fp8_tensor", {"fp8_dtype": "float8_e4m3fnuz"}),
        ("fp8_block", {"layout": "marlin"}),
        ("fp8_block_64x32", {"execution": "weight_only"}),
        ("fbgemm", {}),
    ],
)
def test_a_saved_shard_opens_whole_and_can_be_updated(tmp_path, dialect, options):
    for seed in range(2):
        tensors = make_weights(CONFIG, seed) | {
            LAYER + "self_attn.k_scale": np.float32([1, 2 + seed])
        }
        checkpoint = (
            quantize_offline(CONFIG, tensors, dialect)[:2] if dialect else (CONFIG, tensors)
        )
        write_folder(tmp_path / str(seed), *checkpoint)
    saved, later = (kvlane.load_shard(tmp_path / s, version=s, **RANKS, **options) for s in "01")
    saved.save(tmp_path / "shard")
    for given in ({}, RANKS | options):
        opened = kvlane.load_shard(tmp_path / "shard", **given)
        assert (opened.version, opened.layout, opened.modules) == ("0", saved.layout, saved.modules)
        same = snapshot(opened) == snapshot(saved)
        with opened.update("1") as update:
            update.load(tmp_path / "1")
        assert (same, snapshot(opened) == snapshot(later)) == (True, True)


@pytest.mark.parametrize("layout", ["plain", "marlin"])
def test_files_of_format_1_still_open(tmp_path, layout):
    """The files are never made again: they stand for what users have stored."""
    config = make_config(
        "qwen2_moe",
        hidden_size=32,
        intermediate_size=64,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        num_attention_heads=2,
        head_dim=32,
    )
    tensors = {
        name: ((np.arange(np.prod(shape)) % 11 - 5) * (1 + len(name)))
        .reshape(shape)
        .astype("bfloat16")
        for name, shape in tensor_shapes(config).items()
    }
    fresh = kvlane.load_shard(
        write_folder(tmp_path, config, tensors), quantization="fp8_block", layout=layout, **RANKS
    )
    packed = Path(__file__).parents[1] / f"stored/format-1-{layout}.safetensors.xz"
    (tmp_path / "shard").write_bytes(lzma.decompress(packed.read_bytes()))
    opened = kvlane.load_shard(tmp_path / "shard")
    assert (opened.modules, snapshot(opened) == snapshot(fresh)) == (fresh.modules, True)


def test_metadata_holds_the_version_ranks_block_sizes_and_layout(file):
    metadata = decode_file(file)[0]["__metadata__"]
    expected = {
        "kvlane_format_version": "1",
        "layout": "plain",
        "layout_revision": "1",
        "tp_rank": "1",
        "tp_size": "2",
        "ep_rank": "0",
        "ep_size": "1",
        "weights_version": "é 1",
    }
    assert expected.items() <= metadata.items()
    assert json.loads(metadata["block_sizes"])[LAYER + "mlp.down_proj"] == [128, 64]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tp_rank": 0}, "tp_rank 1, not 0"),
        ({"tp_size": 1}, "tp_size 2, not 1"),
        ({"quantization": "fp8_tensor"}, "a scale per block, not tensor"),
        ({"fp8_dtype": "float8_e4m3fnuz"}, "fp8_dtype float8_e4m3fn, not"),
    ],
)
def test_a_file_for_other_options_is_refused(file, options, words):
    with refused("mismatch", words):
        kvlane.load_shard(file, **options)


def test_a_file_in_another_layout_is_refused(tmp_path, folder):
    kvlane.load_shard(folder, quantization="fp8").save(tmp_path / "shard")
    for options in ({"layout": "marlin"}, {"compute_capability": 80}):
        with refused("mismatch", "layout plain, not marlin"):
            kvlane.load_shard(tmp_path / "shard", **options)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"kvlane_format_version": "2"}, "unsupported", "upgrade kvlane"),
        ({"layout_revision": "2"}, "unsupported", "layout_revision"),
        ({"tp_size": "4"}, "corrupt", "but its metadata makes it"),
        ({"tp_rank": "one"}, "invalid_argument", "tp_rank"),
        ({"schemes": "{}"}, "corrupt", "but its metadata makes it"),
        ({"config": "{"}, "corrupt", "config: it is not JSON"),
    ],
)
def test_wrong_metadata_is_named(file, changes, kind, words):
    header, data = decode_file(file)
    header["__metadata__"] |= changes
    file.write_bytes(encode_file(header, data))
    with refused(kind, words):
        kvlane.load_shard(file)


def test_a_value_that_is_not_finite_is_named(file):
    header, data = decode_file(file)
    at = header[LAYER + "self_attn.k_scale"]["data_offsets"][0]
    file.write_bytes(encode_file(header, data[:at] + np.float32("nan").tobytes() + data[at + 4 :]))
    with refused("corrupt", 'k_scale" holds a value that is not finite'):
        kvlane.load_shard(file)


def test_shard_files_and_checkpoints_are_not_confused(folder, file):
    shard = kvlane.load_shard(file)
    with refused("invalid_argument", "give its folder"):
        kvlane.load_shard(folder / "model.safetensors")
    indexed = write_folder(folder.parent / "indexed", CONFIG, make_weights(CONFIG), files=2)
    for taken in (*folder.iterdir(), *indexed.iterdir(), indexed / "model.safetensors"):
        with refused("invalid_argument", "a shard never replaces"):
            shard.save(taken)
    with refused("invalid_argument", "not a regular file"):
        shard.save(folder)
    with refused("invalid_argument", "is a shard file"), shard.update("") as update:
        update.load(file)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(folder, file):
    before, listing = file.read_bytes(), set(file.parent.iterdir())
    shard = kvlane.load_shard(folder)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with refused("io", "File too large"):
            shard.save(os.fsencode(file))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (file.read_bytes() == before, set(file.parent.iterdir())) == (True, listing)
