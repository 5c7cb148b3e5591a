"""The prepared bytes compute the right product, by either path and in every layout."""

import ml_dtypes
import numpy as np
import pytest

import kvlane
from checkpoints import BF16, FP8, LAYER, make_config, make_weights, write_folder
from reference import (
    F32,
    arrays,
    contents,
    expected_shard,
    power_of_two,
    quantize,
    quantize_offline,
    real,
    spread,
    to_fp8,
)
from support import refused

FNUZ = ml_dtypes.float8_e4m3fnuz
QKV, DOWN = LAYER + "self_attn.qkv_proj", LAYER + "mlp.down_proj"
PATHS = {
    "w8a8": {},
    "weight_only": {"execution": "weight_only"},
    "marlin": {"layout": "marlin"},
    "fnuz": {"fp8_dtype": FNUZ},
}


def activations(columns, dtype=BF16):
    random = np.random.default_rng(columns)
    return (random.standard_normal((5, columns)) * [[0], [0.01], [0.3], [1], [20]]).astype(dtype)


def as_seen(x, module, input_scale=None):
    """In float64, after whatever rounding the module's activations get."""
    if module.activations == "wide":
        return x.astype(np.float64)
    x = x.astype(F32)
    if module.activations == "static":
        return to_fp8(x * (F32(1) / input_scale)).astype(np.float64) * input_scale
    if group := module.activation_group:
        amax = np.maximum.reduceat(np.abs(x), range(0, x.shape[1], group), 1)
        scale = np.maximum(amax, F32(1e-10)) / F32(448)
        scale = power_of_two(scale) if module.power_of_two_scales else scale
        scale = spread(scale, (1, group), x.shape)
        return to_fp8(x / scale).astype(np.float64) * scale
    amax = np.minimum(np.abs(x).max(1, keepdims=True), F32(module.activation_scale_ub or np.inf))
    scale = np.maximum(amax / F32(448), F32(1) / F32(448 * 512))
    return to_fp8(x / scale).astype(np.float64) * scale


def linear(shard, module, x, **options):
    return np.asarray(kvlane.fp8_linear(shard, module, x, **options))


def assert_product(found, x, weight, bias=0):
    bound = (np.abs(x) @ np.abs(weight).T + np.abs(bias)) * 2e-6
    assert found.shape == bound.shape
    assert (np.abs(found - (x @ weight.T + bias)) <= bound).all()


def with_scales_in(dtype, elements):
    rounded = elements.copy()
    rounded["scale"] = elements["scale"].astype(dtype)
    return rounded


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "dialect", ["fp8_tensor", "fp8_block", "fbgemm", "compressed_weight_only", "compressed_mx"]
)
def test_every_module_equals_float64(tmp_path, dialect, path):
    wide = make_config("llama", num_hidden_layers=1)
    config, stored, elements = quantize_offline(wide, make_weights(wide), dialect)
    write_folder(tmp_path, config, stored)
    for rank in range(2):
        shard = kvlane.load_shard(tmp_path, tp_rank=rank, tp_size=2, **PATHS[path])
        expected = expected_shard(config, elements, rank, 2)
        plain = arrays(kvlane.load_shard(tmp_path, tp_rank=rank, tp_size=2))
        for name, module in shard.modules.items():
            weight = expected[name + ".weight"]
            if path == "marlin" and module.block_rows:
                weight = with_scales_in(BF16, weight)
            summed = name.endswith(("o_proj", "down_proj")) and rank != 0
            bias = 0 if summed else real(expected.get(name + ".bias", np.zeros(1)))
            x = activations(module.columns)
            seen = as_seen(x, module, plain.get(name + ".input_scale"))
            assert_product(linear(shard, name, x), seen, real(weight), bias)
    kind = {"fp8_tensor": "static", "compressed_weight_only": "wide"}.get(dialect, "dynamic")
    assert shard.modules[QKV].activations == (kind if path in ("w8a8", "fnuz") else "wide")
    assert shard.modules[QKV].activation_scale_ub == (2 if dialect == "fbgemm" else None)
    group = {"fp8_block": 128, "compressed_mx": 32}.get(dialect, 0)
    assert shard.modules[QKV].activation_group == (group if path in ("w8a8", "fnuz") else 0)
    assert shard.modules[QKV].power_of_two_scales == (dialect == "compressed_mx")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize(
    ("rows", "columns", "packed"), [(128, 128, (8, 512)), (200, 136, (12, 1024))]
)
def test_marlin_equals_the_plain_layouts_product(
    tmp_path, rows, columns, packed, quantization, dtype
):
    config = make_config(
        "llama", num_hidden_layers=1, hidden_size=rows, intermediate_size=columns, torch_dtype=dtype
    )
    write_folder(tmp_path, config, make_weights(config, dtype=np.dtype(dtype)))
    plain = contents(kvlane.load_shard(tmp_path, quantization=quantization))
    marlin = kvlane.load_shard(tmp_path, quantization=quantization, layout="marlin")
    if quantization == "fp8_block" and columns == 136:
        packed = (16, 1024)
    tensors = marlin.tensors
    assert (tensors[DOWN + ".weight"].dtype, tensors[DOWN + ".weight"].shape) == ("int32", packed)
    assert tensors[DOWN + ".weight_scale"].dtype == dtype
    x = activations(columns, F32)
    weight = real(with_scales_in(dtype, plain[DOWN + ".weight"]))
    assert_product(linear(marlin, DOWN, x), x.astype(float), weight, real(plain[DOWN + ".bias"]))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize("axis", ["tp", "ep"])
def test_an_expert_layer_sums_over_two_ranks(tmp_path, axis, quantization, path):
    config = make_config(
        "qwen3_moe", num_hidden_layers=1, hidden_size=160, head_dim=32, moe_intermediate_size=192
    )
    write_folder(tmp_path, config, make_weights(config))
    whole = contents(kvlane.load_shard(tmp_path, quantization=quantization))
    w13, w2 = (LAYER + "mlp.experts." + name for name in ("w13", "w2"))
    scale_dtype = BF16 if path == "marlin" else F32
    first, second = (real(with_scales_in(scale_dtype, whole[m + "_weight"])) for m in (w13, w2))
    x, routing = activations(160)[1:4], [0.1, 0.2, 0.3, 0.4]

    def gated(both):
        gate, up = np.split(both, 2, axis=1)
        return gate / (1 + np.exp(-gate)) * up

    exact = sum(routing[e] * gated(x.astype(float) @ first[e].T) @ second[e].T for e in range(4))
    total = 0
    for rank in range(2):
        ranks = {f"{axis}_rank": rank, f"{axis}_size": 2}
        shard = kvlane.load_shard(tmp_path, quantization=quantization, **ranks, **PATHS[path])
        module = shard.modules[w2]
        for e in range(module.first_expert, module.first_expert + module.experts):
            inner = gated(linear(shard, w13, x, expert=e))
            output = linear(shard, w2, inner, expert=e)
            own = np.split(second[e], 2, axis=1)[rank] if axis == "tp" else second[e]
            assert_product(output, as_seen(inner, module), own)
            total += routing[e] * output
    error = np.linalg.norm(total - exact, axis=1) / np.linalg.norm(exact, axis=1)
    # Quantized activations keep three bits of mantissa, twice over.
    assert error.max() < (1e-5 if module.activations == "wide" else 0.08)


def test_fnuz_halves_values_and_doubles_every_scale(tmp_path):
    wide = make_config(num_hidden_layers=1)
    config, stored, _ = quantize_offline(wide, make_weights(wide), "fp8_tensor")
    stored[DOWN + ".weight"][0, :2] = np.array([-0.0, 448], FP8)
    stored[LAYER + "self_attn.k_scale"] = np.array(0.02, F32)
    write_folder(tmp_path, config, stored)
    usual, shard = arrays(kvlane.load_shard(tmp_path)), kvlane.load_shard(tmp_path, fp8_dtype=FNUZ)
    for _ in range(2):
        for name, array in arrays(shard).items():
            factor = 2 if name.endswith("_scale") else 0.5 if array.dtype == FNUZ else 1
            assert (real(array) == real(usual[name]) * factor).all(), name
        assert arrays(shard)[DOWN + ".weight"][0, :2].tobytes() == b"\x00\x7e"
        with shard.update("again") as update:
            update.load(tmp_path)


@pytest.mark.parametrize(
    ("dialect", "options", "layout", "inputs"),
    [
        ("fp8_block", {"compute_capability": 75}, "marlin", "wide"),
        ("fp8_block", {"compute_capability": (8, 7)}, "marlin", "wide"),
        ("fp8_block", {"compute_capability": 89}, "plain", "dynamic"),
        ("fp8_block", {"compute_capability": 100, "execution": "weight_only"}, "marlin", "wide"),
        ("fp8_block", {"compute_capability": 80, "layout": "plain"}, "plain", "wide"),
        ("compressed_weight_only", {"compute_capability": 90}, "marlin", "wide"),
        (
            "compressed_weight_only",
            {"compute_capability": 90, "execution": "w8a8"},
            "plain",
            "dynamic",
        ),
        (None, {"compute_capability": 70}, "plain", "wide"),
    ],
)
def test_the_path_follows_the_gpu_unless_it_is_forced(tmp_path, dialect, options, layout, inputs):
    config = quantize_offline(make_config(), {}, dialect)[0] if dialect else make_config()
    shard = kvlane.create_shard(write_folder(tmp_path, config), **options)
    assert (shard.layout, shard.modules[QKV].activations) == (layout, inputs)
    assert ("marlin_workspace" in shard.tensors) == (layout == "marlin")


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"compute_capability": 70}, "unsupported", "75 or more, not 70"),
        ({"compute_capability": 86, "execution": "w8a8"}, "unsupported", "89 or more"),
        ({"compute_capability": 8.6}, "invalid_argument", "as 86 or (8, 6)"),
        ({"compute_capability": 8}, "invalid_argument", "as 86 for 8.6"),
        ({"layout": "marlin", "execution": "w8a8"}, "invalid_argument", "weight-only"),
        ({"layout": "marlin", "fp8_dtype": FNUZ}, "invalid_argument", "not float8_e4m3fnuz"),
        ({"layout": "marlin", "quantization": None}, "invalid_argument", "set quantization"),
        ({"layout": "marlin", "tp_size": 8}, "unsupported", "groups of 32, 64 or 128"),
    ],
)
def test_a_path_that_cannot_run_is_refused(tmp_path, options, kind, words):
    with refused(kind, words):
        kvlane.create_shard(
            write_folder(tmp_path, make_config()), **{"quantization": "fp8_block", **options}
        )


def test_a_scale_that_marlin_would_overflow_is_refused(tmp_path):
    config = make_config(num_hidden_layers=1)
    tensors = make_weights(config)
    tensors[DOWN + ".weight"][0, 0] = 448 * 256
    assert quantize(tensors[DOWN + ".weight"], "tensor").grid == 256
    write_folder(tmp_path, config, tensors)
    for quantization in ("fp8_tensor", "fp8_channel"):
        with refused("unsupported", "has the scale 256"):
            kvlane.load_shard(tmp_path, quantization=quantization, layout="marlin")


def test_linear_takes_any_strides_and_names_wrong_arguments(tmp_path):
    config = make_config("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True)
    tensors = make_weights(config)
    shard = kvlane.load_shard(
        write_folder(tmp_path, config, tensors), quantization="fp8", ep_size=2
    )
    x = np.asfortranarray(activations(256))[::-1]
    assert_product(
        linear(shard, "lm_head", x)[:, :100], real(x), real(tensors["model.embed_tokens.weight"])
    )
    assert linear(shard, QKV, x[:0]).shape == (0, 384)
    experts = LAYER + "mlp.experts.w13"
    for module, given, options, words in [
        ("q_proj", x, {}, 'no module "q_proj"'),
        (QKV, x[:, 1:], {}, "[tokens, 256]"),
        (QKV, x[0], {}, "[tokens, 256]"),
        (QKV, x.astype(FP8), {}, "x is float8_e4m3fn"),
        (QKV, x, {"expert": 0}, "has no experts"),
        (experts, x, {}, "needs an expert's number"),
        (experts, x, {"expert": 2}, "an expert of this rank"),
    ]:
        with refused("invalid_argument", words):
            kvlane.fp8_linear(shard, module, given, **options)
