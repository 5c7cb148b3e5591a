"""Families, parallelism and online quantization, on synthetic checkpoints."""

import numpy as np
import pytest
from stacks import stack_experts

import kvlane
from checkpoints import (
    BF16,
    FAMILIES,
    LAYER,
    fuse_on_disk,
    make_config,
    make_weights,
    shuffled,
    write_folder,
)
from reference import (
    arrays,
    assert_holds,
    contents,
    expected_shard,
    place,
    quantize_online,
    real,
    snapshot,
)
from support import refused

GRANULARITIES = ["tensor", "channel", "block"]


def check_every_rank(folder, config, tensors, granularity, sizes=(1, 2, 4)):
    weights = quantize_online(config, tensors, granularity) if granularity else tensors
    for size in sizes:
        for rank in range(size):
            quantization = granularity and f"fp8_{granularity}"
            shard = kvlane.load_shard(folder, tp_rank=rank, tp_size=size, quantization=quantization)
            assert_holds(shard, expected_shard(config, weights, rank, size))


@pytest.mark.parametrize("granularity", [None, *GRANULARITIES])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_rank_holds_its_slice_of_the_same_numbers(tmp_path, family, granularity):
    config = make_config(family)
    tensors = make_weights(config)
    on_disk = fuse_on_disk(tensors) if family == "phi3" else tensors
    write_folder(tmp_path, config, shuffled(on_disk), files=3)
    check_every_rank(tmp_path, config, tensors, granularity, sizes=(1, 4))


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"intermediate_size": 384}, [2]),
        ({"head_dim": 192, "num_key_value_heads": 8}, [8]),
        ({"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 136}, [3, 6]),
        ({"hidden_size": 1500, "intermediate_size": 1400}, [1, 2]),  # Many bands.
    ],
)
def test_a_split_that_cuts_a_block_keeps_each_elements_scale(tmp_path, changes, sizes, granularity):
    config = make_config(num_hidden_layers=1, **changes)
    tensors = make_weights(config)
    check_every_rank(write_folder(tmp_path, config, tensors), config, tensors, granularity, sizes)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_an_outlier_in_one_ranks_slice_reaches_every_ranks_scale(tmp_path, granularity):
    config = make_config(num_hidden_layers=1)
    tensors = make_weights(config)
    tensors[LAYER + "mlp.down_proj.weight"][5, 200] = 900
    tensors[LAYER + "mlp.up_proj.weight"][200, 5] = -900
    write_folder(tmp_path, config, tensors)

    def reassemble(size):
        options = {"tp_size": size, "quantization": f"fp8_{granularity}"}
        shards = [contents(kvlane.load_shard(tmp_path, tp_rank=r, **options)) for r in range(size)]
        down = np.hstack([shard[LAYER + "mlp.down_proj.weight"] for shard in shards])
        halves = [np.split(shard[LAYER + "mlp.gate_up_proj.weight"], 2) for shard in shards]
        return down.tobytes(), np.hstack(halves).tobytes()

    assert len({reassemble(1), reassemble(2), reassemble(4)}) == 1


@pytest.mark.parametrize(
    ("quantization", "qkv", "down", "w13"),
    [
        ("fp8_tensor", (1,), (1,), (4, 1)),
        ("fp8", (192, 1), (256, 1), (4, 384, 1)),
        ("fp8_block", (6, 2), (2, 3), (4, 6, 2)),
    ],
)
def test_scales_have_the_documented_shapes(tmp_path, quantization, qkv, down, w13):
    config = make_config("qwen3_moe")
    write_folder(tmp_path, config, make_weights(config))
    tensors = kvlane.load_shard(tmp_path, tp_size=2, quantization=quantization).tensors
    assert tensors[LAYER + "self_attn.qkv_proj.weight_scale"].shape == qkv
    assert tensors["model.layers.1.mlp.down_proj.weight_scale"].shape == down
    assert tensors[LAYER + "mlp.experts.w13_weight_scale"].shape == w13
    assert [np.asarray(tensors[f"{LAYER}self_attn.{x}_scale"]).tolist() for x in "qkv"] == [[1]] * 3


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_each_module_finishes_once_after_its_last_part(tmp_path, size, granularity):
    config = make_config("qwen2_moe")
    tensors = shuffled(make_weights(config), seed=size)
    options = {"tp_rank": size - 1, "tp_size": size, "quantization": f"fp8_{granularity}"}
    shard = kvlane.create_shard(write_folder(tmp_path, config), **options)
    finished = []
    with shard.update("first", progress=lambda *event: finished.append((*event, name))) as update:
        for name, tensor in tensors.items():
            passing = tensor.copy()
            update.push(name, passing)
            passing[...] = np.nan

    def module_of(name):
        target = place(name, config)[0]
        return next(
            (m for m in shard.modules if target in (f"{m}.weight", f"{m}.bias", f"{m}_weight")),
            target,
        )

    last = {module_of(name): name for name in tensors}
    assert sorted((module, name) for module, _, _, name in finished) == sorted(last.items())
    assert [event[1:3] for event in finished] == [(i + 1, len(last)) for i in range(len(last))]
    weights = quantize_online(config, tensors, granularity)
    assert_holds(shard, expected_shard(config, weights, size - 1, size))


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_biases_are_exact_wherever_they_come(tmp_path, granularity):
    config = make_config("qwen2", num_hidden_layers=1)
    tensors = make_weights(config)
    write_folder(tmp_path, config)
    weights = [f"{LAYER}self_attn.{x}_proj.weight" for x in "qkv"]
    biases = [name.replace("weight", "bias") for name in weights]
    expected = expected_shard(config, quantize_online(config, tensors, granularity), 1, 2)
    for at in range(4):
        order = dict.fromkeys([*weights[:at], *biases, *tensors])
        shard = kvlane.create_shard(
            tmp_path, tp_rank=1, tp_size=2, quantization=f"fp8_{granularity}"
        )
        with shard.update("") as update:
            for name in order:
                update.push(name, tensors[name])
        assert_holds(shard, expected)


@pytest.mark.parametrize(("tp_size", "ep_size"), [(1, 2), (2, 2), (1, 3), (4, 5)])
def test_experts_stay_whole_under_expert_parallelism(tmp_path, tp_size, ep_size):
    config = make_config("deepseek_v3", n_routed_experts=5)
    tensors = make_weights(config)
    write_folder(tmp_path, config, tensors)
    weights = quantize_online(config, tensors, "tensor")
    counts = []
    for rank in range(ep_size):
        ranks = {"tp_rank": rank % tp_size, "tp_size": tp_size, "ep_rank": rank, "ep_size": ep_size}
        shard = kvlane.load_shard(tmp_path, quantization="fp8_tensor", **ranks)
        assert_holds(shard, expected_shard(config, weights, **ranks))
        module = shard.modules["model.layers.1.mlp.experts.w2"]
        assert module.first_expert == sum(counts)
        counts.append(module.experts)
    assert counts == {2: [3, 2], 3: [2, 2, 1], 5: [1] * 5}[ep_size]


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_experts_stacked_in_one_tensor_are_never_read_transposed(tmp_path, granularity):
    # Twice the width is the hidden size, so the shape can't tell.
    config = make_config("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=128)
    tensors = make_weights(config)
    stacked = stack_experts(fuse_on_disk(tensors))
    check_every_rank(write_folder(tmp_path, config, stacked), config, tensors, granularity)


def test_the_prediction_layer_and_rotary_caches_are_skipped(tmp_path):
    config = make_config("deepseek_v3", num_nextn_predict_layers=1)
    tensors = make_weights(config)
    extra = {
        "model.layers.2.eh_proj.weight": np.zeros((4, 4), BF16),
        "model.layers.2.mlp.experts.3.up_proj.weight": np.zeros((4, 4), BF16),
        LAYER + "self_attn.rotary_emb.inv_freq": np.zeros(4, np.int64),
    }
    write_folder(tmp_path, config, tensors | extra)
    assert_holds(kvlane.load_shard(tmp_path), expected_shard(config, tensors))
    write_folder(tmp_path, config | {"num_nextn_predict_layers": 0})
    with refused("mismatch", '"model.layers.2.eh_proj.weight" is unknown'):
        kvlane.load_shard(tmp_path)


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_zeros_stay_zeros_under_finite_scales(tmp_path, granularity):
    config = make_config(num_hidden_layers=1)
    tensors = make_weights(config)
    tensors[LAYER + "self_attn.o_proj.weight"][:] = 0
    tensors[LAYER + "mlp.down_proj.weight"][7] = 0
    tensors[LAYER + "mlp.down_proj.weight"][128:, :128] = 0
    write_folder(tmp_path, config, tensors)
    found = contents(kvlane.load_shard(tmp_path, quantization=f"fp8_{granularity}"))
    for name in (LAYER + "self_attn.o_proj.weight", LAYER + "mlp.down_proj.weight"):
        assert (real(found[name])[tensors[name] == 0] == 0).all()
        assert np.isfinite(1 / found[name]["scale"]).all()
        assert np.isfinite(found[name]["scale"]).all()


@pytest.mark.parametrize(("dtype", "threads"), [(np.float16, 1), (np.float32, 5)])
def test_other_wide_dtypes_and_thread_counts(tmp_path, dtype, threads):
    config = make_config("llama", num_hidden_layers=1, intermediate_size=2048)
    tensors = make_weights(config, dtype=dtype)
    write_folder(tmp_path, config, tensors)
    shard = kvlane.load_shard(tmp_path, quantization="fp8_block", threads=threads)
    assert_holds(shard, expected_shard(config, quantize_online(config, tensors, "block")))


@pytest.mark.parametrize(
    ("ignore", "wide"),
    [
        (["mlp.gate", "gate", "layers.1.mlp.down"], []),
        (["model.layers.1"], ["layers.1."]),
        (["*.self_attn"], ["self_attn"]),
        (["re:.*\\.[qkv]_proj$", "re:o_proj"], [".q_proj", ".k_proj", ".v_proj"]),
        (["gate_up_proj", "o_proj.weight"], ["gate_proj", "up_proj", "o_proj"]),
        (["mlp.experts"], ["experts"]),
        (["Linear"], [""]),
    ],
)
def test_ignore_lists_name_whole_components(tmp_path, ignore, wide):
    config = make_config("qwen3_moe", num_hidden_layers=11, hidden_size=32, moe_intermediate_size=8)
    tensors = make_weights(config)
    write_folder(tmp_path, config, tensors)
    shard = kvlane.load_shard(tmp_path, quantization="fp8", ignore=ignore)
    assert_holds(shard, expected_shard(config, quantize_online(config, tensors, "channel", wide)))


def test_an_ignore_entry_that_names_nothing_is_reported(tmp_path, capfd):
    write_folder(tmp_path, make_config())
    kvlane.create_shard(tmp_path, quantization="fp8", ignore=["o_proj", "dwon_proj"])
    warnings = capfd.readouterr().err.splitlines()
    assert ['"dwon_proj" names no module' in line for line in warnings] == [True]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"tp_size": 3}, "invalid_argument", "tp_size 3 doesn't divide the 8 attention heads"),
        ({"tp_size": 2, "tp_rank": 2}, "invalid_argument", "tp_rank"),
        ({"tp_size": 0}, "invalid_argument", "tp_size"),
        ({"tp_size": 2.0}, "invalid_argument", "tp_size must be an integer"),
        ({"ep_size": 5}, "invalid_argument", "ep_size"),
        ({"tp": 2}, "invalid_argument", "no option 'tp'"),
        ({"quantization": "int4"}, "unsupported", "fp8_tensor, fp8_channel, fp8_block, mxfp8"),
        ({"ignore": "lm_head"}, "invalid_argument", "ignore must be a list"),
        ({"ignore": ["re:("]}, "invalid_argument", "is no regular expression"),
        (
            {"quantization": "fp8", "ignore": ["k_proj"]},
            "invalid_argument",
            "k_proj but not model.layers.0.self_attn.q_proj",
        ),
        (
            {"quantization": "fp8", "ignore": ["experts.2"]},
            "invalid_argument",
            "name both or neither",
        ),
        ({"fp8_dtype": "float8_e5m2"}, "unsupported", "fp8_dtype"),
        ({"progress": 1}, "invalid_argument", "progress must be a function"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, kind, words):
    config = make_config("qwen3_moe", num_hidden_layers=1)
    write_folder(tmp_path, config, make_weights(config))
    with refused(kind, words):
        kvlane.load_shard(tmp_path, **options)


def test_views_outlive_their_shard_and_share_its_memory(tmp_path):
    config = make_config(num_hidden_layers=1)
    write_folder(tmp_path, config, make_weights(config))
    shard = kvlane.load_shard(tmp_path, quantization="fp8")
    before, views = snapshot(shard), arrays(shard)
    scale = shard.tensors[LAYER + "mlp.down_proj.weight_scale"]
    assert np.from_dlpack(scale).ctypes.data == np.asarray(scale).ctypes.data == scale.data_ptr()
    assert np.array(scale).ctypes.data != scale.data_ptr()
    del shard, scale
    assert all(view.tobytes() == before[name][2] for name, view in views.items())


def test_a_pattern_for_mixtrals_router_spares_its_experts(tmp_path):
    config = make_config("mixtral", num_hidden_layers=1)
    tensors = make_weights(config)
    shard = kvlane.load_shard(
        write_folder(tmp_path, config, tensors), quantization="fp8", ignore=["re:.*gate"]
    )
    assert_holds(shard, expected_shard(config, quantize_online(config, tensors, "channel")))
