"""Folders as people have them, whole or damaged."""

import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

import kvlane
from checkpoints import (
    BF16,
    LAYER,
    decode_file,
    encode_file,
    make_config,
    make_weights,
    shuffled,
    tensor_shapes,
    write_folder,
    write_safetensors,
)
from reference import assert_holds, expected_shard, quantize_offline
from support import refused

CONFIG = make_config(num_hidden_layers=1)
TENSORS = make_weights(CONFIG)
NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
INDEX = "model.safetensors.index.json"


def assert_loads(folder):
    assert_holds(kvlane.load_shard(folder), expected_shard(CONFIG, TENSORS))


def assert_refused(file, kind, words):
    for expected in (words, str(file)):
        with refused(kind, expected):
            kvlane.load_shard(file.parent)


def test_links_lead_out_of_the_folder_as_in_the_hub_cache(tmp_path):
    blobs = write_folder(tmp_path / "blobs", CONFIG, TENSORS, files=2)
    snapshot = tmp_path / "snapshots" / os.fsdecode(b"mod\xe8le 1")
    snapshot.mkdir(parents=True)
    for i, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(i)).name}")
    assert_loads(snapshot)
    (snapshot / "part-1.safetensors").resolve().unlink()
    with refused("io", "part-1.safetensors: it is a link to a file that doesn't exist"):
        kvlane.load_shard(snapshot)


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    write_folder(tmp_path, CONFIG, TENSORS, files=2)
    (tmp_path / "consolidated.safetensors").write_bytes(b"another tool's copy")
    assert_loads(tmp_path)
    (tmp_path / "consolidated.safetensors").rename(tmp_path / "._part-0.safetensors")
    (tmp_path / INDEX).unlink()
    kvlane.load_shard(tmp_path).save(tmp_path / "rank-0.safetensors")
    assert_loads(tmp_path)
    (tmp_path / INDEX).write_text('{"weight_map": {"stale": "gone.safetensors"}}')
    assert_loads(write_folder(tmp_path, CONFIG, TENSORS))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("256", "256.0").replace("\n}", ",\n}").encode(),
        lambda text: ("// mine\n" + text.replace("{", "{ /* , */", 1)).encode(),
    ],
)
def test_a_config_loads_however_it_was_saved(tmp_path, save):
    odd = {
        "limits": [float("inf"), -float("inf"), float("nan")],
        "note": 'Infinity, NaN, "//" and ,} in a string: é 🙂\\',
        "quantization_config": None,
        "tie_word_embeddings": None,
        "rope_scaling": {"unknown": [None]},
    }
    write_folder(tmp_path, CONFIG, TENSORS)
    (tmp_path / "config.json").write_bytes(
        save(json.dumps(CONFIG | odd, indent=1, ensure_ascii=False))
    )
    assert_loads(tmp_path)
    kvlane.load_shard(tmp_path).save(tmp_path / "shard")
    stored = json.loads(decode_file(tmp_path / "shard")[0]["__metadata__"]["config"])
    assert stored["note"] == odd["note"]


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("", "corrupt", "it is not JSON"),
        ('{\n"model_type": "llama"\n"a": 1}', "corrupt", "line 3"),
        ("[]", "corrupt", "not a JSON object"),
        ('{"a":' + "[" * 100000, "corrupt", "nests more than 64"),
        ("{}", "invalid_argument", "model_type is missing"),
        ({"model_type": "gpt\n2"}, "unsupported", '"gpt\\x0a2" is not supported; these are: llama'),
        ({"hidden_size": None}, "invalid_argument", "hidden_size is missing"),
        ({"hidden_size": "256"}, "invalid_argument", 'must be an integer, not "256"'),
        ({"hidden_size": float("inf")}, "invalid_argument", "hidden_size is Infinity"),
        ({"num_hidden_layers": 10**9}, "invalid_argument", "from 1 to 1024"),
        ({"num_key_value_heads": 3}, "invalid_argument", "no multiple of num_key_value_heads"),
        ({"quantization_config": "fp8"}, "invalid_argument", 'quantization_config is "fp8"'),
        ({"quantization_config": {"weight_block_size": [128]}}, "invalid_argument", "two sizes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_config_is_named(tmp_path, text, kind, words):
    file = tmp_path / "config.json"
    file.write_text(text if isinstance(text, str) else json.dumps(CONFIG | text))
    assert_refused(file, kind, words)


def with_entry(**changes):
    def damage(header, data):
        return encode_file(header | {NORM: header[NORM] | changes}, data)

    return damage


def with_repeated_key(header, data):
    return encode_file(header | {"x" * len(NORM): header[NORM]}, data).replace(
        b"x" * len(NORM), NORM.encode(), 1
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda header, data: b"", "truncated"),
        (lambda header, data: encode_file(header, data)[:100], "truncated"),
        (lambda header, data: encode_file(header, data[:-1]), "truncated"),
        (lambda header, data: encode_file(header, data + b"0"), "1 bytes that belong to no tensor"),
        (lambda *_: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "LFS pointer"),
        (lambda *_: struct.pack("<Q", 100_000_001), "the limit is 100000000"),
        (lambda *_: b"<!DOCTYPE html>", "is it a safetensors file?"),
        (lambda *_: struct.pack("<Q", 2) + b"{[", "its header: it is not JSON"),
        (with_entry(data_offsets=[2, 514]), "overlap"),
        (with_entry(data_offsets=[10**12, 10**12 + 512]), "out of range"),
        (with_entry(data_offsets=[512, 0]), "don't fit BF16"),
        (with_entry(data_offsets=[-512, 0]), "data_offsets is -512"),
        (with_entry(shape=[2**40, 2**40]), "don't fit BF16"),
        (with_entry(shape=None), "shape is missing"),
        (with_entry(dtype="F7"), 'dtype "F7" is unknown'),
        (with_repeated_key, f'"{NORM}" is repeated'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, words):
    file = write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    file.write_bytes(damage(*decode_file(file)))
    assert_refused(file, "corrupt", words)


@pytest.mark.parametrize(
    ("place", "kind", "words"),
    [
        ("part-7.safetensors", "io", '"part-7.safetensors", which is missing'),
        ("../outside.safetensors", "invalid_argument", "outside the folder"),
        ("{outside}", "invalid_argument", "outside the folder"),
        (None, "invalid_argument", "is null"),
    ],
)
def test_an_index_names_only_files_of_its_folder(tmp_path, place, kind, words):
    outside = tmp_path / "outside.safetensors"
    write_safetensors(outside, {NORM: TENSORS[NORM]})
    file = write_folder(tmp_path / "model", CONFIG, TENSORS, files=2) / INDEX
    index = json.loads(file.read_text())
    index["weight_map"][NORM] = place and place.format(outside=outside)
    file.write_text(json.dumps(index))
    assert_refused(file, kind, words)


def test_a_file_must_hold_what_the_index_says(tmp_path):
    file = write_folder(tmp_path, CONFIG, TENSORS, files=2) / "part-1.safetensors"
    write_safetensors(file, {})
    assert_refused(file, "corrupt", "is missing, though the index puts it there")


def test_a_part_in_two_files_names_the_part_that_is_in_none(tmp_path):
    q, v = (f"{LAYER}self_attn.{x}_proj.weight" for x in "qv")
    write_folder(tmp_path, CONFIG)
    write_safetensors(tmp_path / "a.safetensors", {q: TENSORS[q]})
    write_safetensors(
        tmp_path / "b.safetensors", {n: TENSORS[n] for n in sorted(TENSORS, reverse=True) if n != v}
    )
    assert_refused(
        tmp_path / "b.safetensors", "mismatch", f'"{q}" is repeated, while "{v}" is missing'
    )


def spoiled(name, value):
    tensor = TENSORS[name].copy()
    tensor.reshape(-1)[-1] = value
    return {name: tensor}


@pytest.mark.parametrize("quantization", [None, "fp8_tensor", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({LAYER + "mlp.up_proj.weight": None}, "mismatch", 'up_proj.weight" is missing'),
        ({LAYER + "mlp.up_proj.bias": TENSORS[NORM]}, "mismatch", 'up_proj.bias" is unknown'),
        ({EMBEDDING: TENSORS[EMBEDDING].T}, "mismatch", "[256, 100], but config.json makes it"),
        (
            spoiled(LAYER + "mlp.up_proj.weight", np.nan),
            "corrupt",
            'up_proj.weight" holds a value that is not finite',
        ),
        (spoiled(LAYER + "mlp.down_proj.weight", -np.inf), "corrupt", "not finite (inf)"),
        (spoiled(NORM, np.nan), "corrupt", "not finite (nan)"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, kind, words, quantization):
    write_folder(tmp_path, CONFIG, {n: a for n, a in (TENSORS | changes).items() if a is not None})
    for expected in (words, str(tmp_path)):
        with refused(kind, expected):
            kvlane.load_shard(tmp_path, quantization=quantization)


def test_what_is_no_checkpoint_is_named(tmp_path):
    with refused("invalid_argument", "it is not a folder"):
        kvlane.inspect_model(__file__)
    with refused("io", "Qwen/Qwen3-32B: no such folder"):
        kvlane.load_shard("Qwen/Qwen3-32B")
    assert_refused(tmp_path / "config.json", "io", "No such file")
    write_folder(tmp_path, CONFIG)
    (tmp_path / "pytorch_model.bin").touch()
    with refused("io", "no weights in safetensors"):
        kvlane.load_shard(tmp_path)
    os.mkfifo(tmp_path / "model.safetensors")
    assert_refused(tmp_path / "model.safetensors", "invalid_argument", "not a regular file")


def test_a_file_that_shrinks_during_the_load_is_an_error(tmp_path):
    file = write_folder(tmp_path, CONFIG, TENSORS) / "model.safetensors"
    with refused("corrupt", "truncated while being read"):
        kvlane.load_shard(tmp_path, progress=lambda *_: os.truncate(file, 1000))


MEASURE = """
import json, re, sys, kvlane
def counter(file, key):
    return int(re.search(key + r":\\s*(\\d+)", open("/proc/self/" + file).read())[1])
resident, read = counter("status", "VmRSS"), counter("io", "rchar")
kvlane.load_shard(sys.argv[1], **json.loads(sys.argv[2]))
print(1024 * (counter("status", "VmHWM") - resident), counter("io", "rchar") - read)
"""


def measure(folder, **options):
    """The memory that a load takes at its peak, and the bytes that it reads."""
    if not all(os.access(f"/proc/self/{file}", os.R_OK) for file in ("io", "status")):
        pytest.skip("this kernel doesn't count a process's reads")
    command = [sys.executable, "-c", MEASURE, folder, json.dumps(options)]
    return map(int, subprocess.check_output(command, timeout=120).split())


def test_interleaved_layers_need_no_more_memory_than_one(tmp_path):
    config = make_config(num_hidden_layers=32, hidden_size=1024, intermediate_size=2048)
    shapes = tensor_shapes(config)
    ones = {shape: np.ones(shape, BF16) for shape in shapes.values()}
    # Each module's first parts come before any module's last: 176 MiB of them.
    names = sorted(shapes, key=lambda name: "up_proj" in name or "v_proj" in name)
    write_folder(tmp_path, config)
    for i, some in enumerate(np.array_split(names, 4)):
        write_safetensors(tmp_path / f"{i}.safetensors", {str(n): ones[shapes[n]] for n in some})
    for quantization in ("fp8_tensor", "fp8_channel", "fp8_block"):
        peak, _ = measure(tmp_path, quantization=quantization)
        shard = kvlane.inspect_model(tmp_path, quantization=quantization).weight_bytes
        assert shard < peak < shard + (32 << 20)
    for file in tmp_path.iterdir():
        file.unlink()


def test_a_rank_reads_only_its_own_slices_of_a_quantized_checkpoint(tmp_path):
    wide = make_config(
        "qwen3_moe", hidden_size=512, moe_intermediate_size=512, num_key_value_heads=4
    )
    config, stored, _ = quantize_offline(wide, make_weights(wide), "fp8_block")
    write_folder(tmp_path, config, shuffled(stored), files=2)
    for options in ({"tp_size": 4}, {"tp_size": 4, "ep_size": 4}):
        _, read = measure(tmp_path, **options)
        assert read == pytest.approx(
            kvlane.inspect_model(tmp_path, **options).weight_bytes, rel=0.03
        )
