import gc
import weakref

import numpy as np
import pytest

import kvlane
from checkpoints import BF16, FP8, LAYER, make_config, make_weights, shuffled, write_folder
from reference import arrays, contents, quantize_offline, snapshot, soiled
from support import refused
from trainers import LAYOUTS

ATTENTION = LAYER + "self_attn."
Q, K, V, OUT = (f"{ATTENTION}{x}_proj.weight" for x in "qkvo")
NORM = "model.norm.weight"
CONFIG = make_config("qwen2_moe", hidden_size=136, head_dim=32, moe_intermediate_size=192)


def addresses(shard):
    return {name: tensor.data_ptr() for name, tensor in shard.tensors.items()}


def checkpoint(seed, dialect=None):
    config, tensors = CONFIG, make_weights(CONFIG, seed)
    if dialect:
        config, tensors, _ = quantize_offline(config, tensors, dialect)
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.k_scale"] = np.float32([0.02 + seed])
        tensors[f"model.layers.{layer}.self_attn.v_scale"] = np.float32([0.05 + seed])
    return config, tensors


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "a", *checkpoint(0))


@pytest.fixture
def shard(folder):
    return kvlane.load_shard(folder, tp_size=2, quantization="fp8_tensor", version="a")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dialect", "quantization"),
    [
        (None, "fp8_tensor"),
        (None, "fp8_channel"),
        (None, "fp8_block"),
        ("fp8_tensor", None),
        ("fp8_block", None),
        ("compressed_channel", None),
    ],
)
def test_a_to_b_to_a_equals_fresh_loads_at_the_same_addresses(
    tmp_path, dialect, quantization, layout
):
    config, tensors = checkpoint(0, dialect)
    a = write_folder(tmp_path / "a", config, tensors)
    b = write_folder(tmp_path / "b", *checkpoint(1, dialect), files=2)
    options = {"tp_rank": 1, "tp_size": 2, "quantization": quantization, **LAYOUTS[layout]}
    fresh_a, fresh_b = (snapshot(kvlane.load_shard(f, **options)) for f in (a, b))
    assert [n for n in fresh_a if fresh_a[n] == fresh_b[n]] in ([], ["marlin_workspace"])

    shard = kvlane.load_shard(a, allocate=soiled, **options)
    before = addresses(shard)
    assert (shard.version, snapshot(shard) == fresh_a) == ("", True)
    with shard.update("step-120") as update:
        update.load(b)
    assert (shard.version, snapshot(shard) == fresh_b) == ("step-120", True)
    with shard.update("step-121") as update:
        for name, tensor in shuffled(tensors).items():
            update.push(name, tensor)
    assert (shard.version, snapshot(shard) == fresh_a) == ("step-121", True)
    assert addresses(shard) == before


@pytest.mark.parametrize(
    ("dialect", "online"), [("fp8_block", "fp8_block"), ("fbgemm", "fp8_channel")]
)
def test_wide_and_fp8_weights_update_each_others_shards(tmp_path, dialect, online):
    wide = write_folder(tmp_path / "wide", *checkpoint(0))
    fp8 = write_folder(tmp_path / "fp8", *checkpoint(1, dialect))
    shards = [
        kvlane.load_shard(wide, tp_size=2, quantization=online),
        kvlane.load_shard(fp8, tp_size=2),
    ]
    before = [snapshot(shard) for shard in shards]
    for shard, other in zip(shards, (fp8, wide), strict=True):
        with shard.update("other") as update:
            update.load(other)
    assert [snapshot(shard) == old for shard, old in zip(shards, before[::-1], strict=True)] == [
        True
    ] * 2


def test_a_partial_update_changes_only_what_it_names(tmp_path):
    shard = kvlane.load_shard(write_folder(tmp_path / "a", *checkpoint(0, "fp8_tensor")))
    before = snapshot(shard)
    new = make_weights(CONFIG, 1, np.float32)
    expert = "model.layers.1.mlp.experts.2.down_proj.weight"
    write_folder(tmp_path / "b", {}, {K: new[K], expert: new[expert]})
    (tmp_path / "b/config.json").unlink()
    with shard.update("b") as update:
        update.load(tmp_path / "b")
        update.push(NORM, np.repeat(new[NORM], 2)[::2])
    after = snapshot(shard)
    w2, qkv = "model.layers.1.mlp.experts.w2_weight", ATTENTION + "qkv_proj.weight"
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {NORM, w2, w2 + "_scale", qkv, qkv + "_scale"}
    assert after[NORM][2] == new[NORM].astype(BF16).tobytes()
    old = np.frombuffer(before[w2][2], np.uint8).reshape(4, -1)
    assert (arrays(shard)[w2].view(np.uint8).reshape(4, -1) != old).any(1).tolist() == [0, 0, 1, 0]


def test_kv_scales_stay_unless_the_update_has_them(tmp_path, shard):
    def kv_scales():
        return [round(arrays(shard)[f"{ATTENTION}{x}_scale"].item(), 4) for x in "qkv"]

    with shard.update("b") as update:
        update.load(write_folder(tmp_path / "b", CONFIG, make_weights(CONFIG, 1)))
    assert kv_scales() == [0.02, 0.02, 0.05]
    with shard.update("c") as update:
        update.push(ATTENTION + "k_scale", np.float32([3]))
    assert kv_scales() == [3, 3, 0.05]
    with shard.update("d") as update:
        update.load(write_folder(tmp_path / "d", CONFIG, {ATTENTION + "k_scale": np.float32([4])}))
    assert kv_scales() == [4, 4, 4]


def test_a_single_scale_fits_any_shard_but_no_other_grid_does(folder):
    shard = kvlane.load_shard(folder, quantization="fp8_block")
    codes = np.ones((136, 256), FP8)
    with shard.update("b") as update:
        update.push(OUT, codes)
        with refused("mismatch", "with a scale per block needs [2, 2]"):
            update.push(OUT + "_scale", np.ones((136, 1), np.float32))
        update.push(OUT + "_scale", np.array(3, np.float32))
    assert (contents(shard)[OUT]["scale"] == 3).all()


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({NORM: np.ones(7, BF16)}, "mismatch", "has shape [7], but config.json makes it [136]"),
        ({NORM: np.ones(136, np.int32)}, "unsupported", "is int32"),
        ({"lm_head.weight": np.ones((100, 136), FP8)}, "mismatch", "keeps it unquantized"),
        ({"model.layers.2.mlp.gate.weight": np.ones(7, BF16)}, "mismatch", "is unknown"),
        ({"model.layers.1.mlp.experts.4.up_proj.weight": np.ones(7, BF16)}, "mismatch", "unknown"),
        ({K: None}, "mismatch", "one scale covers both"),
        ({OUT: np.ones((136, 256), FP8)}, "mismatch", 'weight_scale" (or _inv) is missing'),
        ({OUT + "_scale": np.float32([1])}, "mismatch", "has a scale, but is not FP8"),
        ({V: np.ones((64, 136), FP8)}, "mismatch", "both must be FP8, or neither"),
    ],
)
def test_a_folder_is_checked_before_the_first_write(tmp_path, shard, changes, kind, words):
    before = snapshot(shard)
    tensors = checkpoint(1)[1] | changes
    write_folder(tmp_path / "b", CONFIG, {n: a for n, a in tensors.items() if a is not None})
    with refused(kind, words), shard.update("b") as update:
        update.load(tmp_path / "b")
    assert (shard.usable, shard.version, snapshot(shard) == before) == (True, "a", True)


def test_parts_with_scales_of_their_own_are_never_rounded_into_one(tmp_path, shard):
    write_folder(tmp_path / "b", *checkpoint(1, "fp8_tensor"))
    with refused("mismatch", "nothing is rounded twice"), shard.update("b") as update:
        update.load(tmp_path / "b")
    assert shard.usable


def test_a_part_that_comes_twice_names_the_missing_one(shard):
    new = make_weights(CONFIG, 1)
    with shard.update("b") as update:
        update.push(Q, new[Q])
        update.push(K, new[K])
        with refused("mismatch", f'"{K}" is repeated, while "{V}" is missing'):
            update.push(K, new[K])
        update.push(V, new[V])
    assert shard.version == "b"


def not_finite(update, new):
    new[OUT][-1, 0] = np.inf
    update.push(OUT, new[OUT])


def too_large(update, new):
    update.push("lm_head.weight", np.full((100, 136), 3.4e38, np.float32))


def half_given(update, new):
    update.push(Q, new[Q])


def interrupted(update, new):
    raise KeyboardInterrupt


@pytest.mark.parametrize("mishap", [not_finite, too_large, half_given, interrupted])
def test_a_failed_update_leaves_the_shard_unusable_until_one_completes(
    tmp_path, folder, shard, mishap
):
    before, new = snapshot(shard), make_weights(CONFIG, 1)

    def attempt():
        with shard.update("b") as update:
            update.push(NORM, new[NORM])
            mishap(update, new)

    with pytest.raises(KeyboardInterrupt if mishap is interrupted else kvlane.Error):
        attempt()
    assert (shard.usable, shard.version) == (False, "a")
    for use in (
        lambda: shard.tensors,
        lambda: shard.save(tmp_path / "shard"),
        lambda: kvlane.fp8_linear(shard, "lm_head", np.ones((1, 136), BF16)),
    ):
        with refused("corrupt", "an update failed midway"):
            use()
    with refused("mismatch", "must be written again"), shard.update("nothing"):
        pass
    with shard.update("c") as update:
        update.load(folder)
    assert (shard.usable, shard.version, snapshot(shard) == before) == (True, "c", True)


def test_a_swallowed_failure_cannot_be_committed(shard):
    update = shard.update("b")
    with refused("corrupt", "not finite (nan)"):
        update.push(NORM, np.full(136, np.nan, BF16))
    with refused("invalid_argument", 'version "b" has ended'):
        update.commit()
    assert not shard.usable


def test_updates_come_one_at_a_time_and_a_dropped_one_is_aborted(shard):
    update = shard.update("b")
    assert not shard.usable
    with refused("invalid_argument", "another update"):
        shard.update("c")
    del update
    assert (shard.usable, shard.version) == (True, "a")
    shard.update("c").push(NORM, np.ones(136, BF16))
    assert not shard.usable


def test_what_progress_raises_stops_the_load(folder, shard):
    def stop(module, done, total):
        raise InterruptedError(module)

    with pytest.raises(InterruptedError, match="embed_tokens"):
        kvlane.load_shard(folder, progress=stop)
    update = shard.update("b", progress=lambda *_: update.commit())
    with refused("invalid_argument", "from its own progress function"):
        update.load(folder)
    with refused("corrupt", "failed midway"):
        arrays(shard)
    with refused("cancelled"), shard.update("c", progress=lambda *_: update.abort()) as update:
        update.load(folder)
    with shard.update("d") as update:
        update.load(folder)
    assert (shard.usable, shard.version) == (True, "d")


def test_a_created_shard_is_unusable_until_it_has_everything(folder):
    shard = kvlane.create_shard(folder, quantization="fp8")
    tensors = make_weights(CONFIG)
    del tensors[ATTENTION + "v_proj.bias"]
    update = shard.update("a")
    for name, tensor in tensors.items():
        update.push(name, tensor)
    with refused("mismatch", 'v_proj.bias" is missing'):
        update.commit()
    with refused("invalid_argument", "until an update has filled it"):
        shard.save(folder / "shard")


def test_the_callers_arrays_are_the_storage_and_live_as_long(folder):
    given = weakref.WeakValueDictionary()

    def allocate(name, dtype, shape):
        given[name] = array = np.zeros(shape, np.uint8 if "float8" in dtype else dtype)
        return array

    shard = kvlane.load_shard(folder, quantization="fp8", allocate=allocate)
    assert addresses(shard) == {name: array.ctypes.data for name, array in given.items()}
    update = shard.update("b")
    del shard
    update.push(NORM, np.ones(136, BF16))
    assert (given[NORM] == 1).all()
    del update
    gc.collect()
    assert not given


POOL = np.zeros(1 << 20, np.uint8)


def carve(offset):
    return lambda _, dtype, shape: np.ndarray(shape, dtype, POOL, offset)


@pytest.mark.parametrize(
    ("allocate", "words"),
    [
        (lambda _, dtype, shape: np.zeros(shape, np.float16), "float16 [128, 136], not bfloat16"),
        (lambda _, dtype, shape: np.zeros(shape[::-1], dtype), "not bfloat16 [128, 136]"),
        (lambda _, dtype, shape: np.zeros(shape, dtype, order="F"), "not dense"),
        (lambda _, dtype, shape: np.broadcast_to(np.zeros(shape, dtype), shape), "read-only"),
        (lambda *_: None, "NoneType"),
        (carve(0), "overlaps"),
        (carve(1), "not aligned"),
    ],
)
def test_unfit_memory_is_refused(folder, allocate, words):
    with refused("invalid_argument", words):
        kvlane.load_shard(folder, allocate=allocate)
    assert not POOL.any()
