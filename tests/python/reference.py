"""Slow and obvious: what a shard must hold, worked out with NumPy.

A matrix is compared as `Element`s, each code with its own scale, which no grid or layout alters.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import ml_dtypes
import numpy as np

from checkpoints import BF16, FP8, head_size, is_linear

F32, E8M0 = np.float32, ml_dtypes.float8_e8m0fnu
FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj"}
FUSED |= {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}
RENAMED = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
ORDER = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]


class Quantized(NamedTuple):
    codes: np.ndarray
    grid: np.ndarray
    block: tuple[int, int]

    def elements(self):
        return to_elements(self.codes, spread(self.grid, self.block, self.codes.shape))


def to_elements(codes, scales):
    elements = np.empty(codes.shape, [("code", np.uint8), ("scale", F32)])
    elements["code"], elements["scale"] = codes.view(np.uint8), scales
    return elements


def real(elements, dtype=FP8):
    if elements.dtype.names is None:
        return elements.astype(np.float64)
    return elements["code"].copy().view(dtype).astype(np.float64) * elements["scale"]


def spread(grid, block, shape):
    rows, columns = np.arange(shape[-2]) // block[0], np.arange(shape[-1]) // block[1]
    return grid[..., rows, :][..., columns]


def to_fp8(values):
    return np.clip(values, -448, 448).astype(FP8)


def power_of_two(scales):
    """The least E8M0 value that is as large."""
    return np.exp2(np.ceil(np.log2(np.maximum(scales.astype(np.float64), 2.0**-127)))).astype(F32)


def quantize(weight, granularity, amax=None, block=(128, 128)):
    values = weight.astype(F32)
    blocks = {"tensor": values.shape, "channel": (1, values.shape[1]), "group": (1, 32)}
    block = blocks.get(granularity, block)
    grid = np.abs(values)
    for axis in (0, 1):
        grid = np.maximum.reduceat(grid, range(0, values.shape[axis], block[axis]), axis)
    if granularity == "channel":
        grid = np.maximum(grid / F32(448), F32(1) / F32(448 * 512))
        return Quantized(to_fp8(values / grid), grid, block)
    if granularity == "block":
        grid = np.maximum(grid, F32(1e-4)) / F32(448)
    elif granularity == "group":
        grid = power_of_two(grid / F32(448))
    else:
        grid = np.full((1, 1), F32(amax or grid.item() or 448) / F32(448))
    return Quantized(to_fp8(values * spread(F32(1) / grid, block, values.shape)), grid, block)


def place(name, config):
    """The shard's tensor that a checkpoint's goes into, its expert there, and its part."""
    match = re.fullmatch(r"(.*?)(?:\w+\.experts\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    if not match:
        return name, None, name
    prefix, expert, part, suffix = match.groups()
    part = RENAMED.get(part, part)
    if expert is not None:
        return (
            f"{prefix}mlp.experts.{'w2' if part == 'down_proj' else 'w13'}_weight",
            int(expert),
            part,
        )
    if part == "q_proj" and "kv_lora_rank" in config:
        return name, None, part
    return f"{prefix}{FUSED.get(part, part)}.{suffix}", None, part


def quantize_online(config, tensors, granularity, ignore=()):
    """One per-tensor scale covers all parts of a module."""
    chosen = [n for n in tensors if is_linear(n) and not any(word in n for word in ignore)]
    amax = defaultdict(float)
    for name in chosen:
        key = place(name, config)[:2]
        amax[key] = max(amax[key], np.abs(tensors[name].astype(F32)).max())
    return tensors | {
        n: quantize(tensors[n], granularity, amax[place(n, config)[:2]]).elements() for n in chosen
    }


def slice_part(config, part, array, rank, size):
    full_norms = config["model_type"] == "minimax_m2"
    if part in ("embed_tokens", "lm_head"):
        padding = np.zeros((-len(array) % np.lcm(64, size), array.shape[1]), array.dtype)
        return np.split(np.concatenate([array, padding]), size)[rank]
    if part in ("k_proj", "v_proj") or (full_norms and part == "k_norm"):
        pieces = min(size, len(array) // head_size(config))
        return np.split(array, pieces)[rank * pieces // size]
    if part in (*ORDER, "q_b_proj", "kv_b_proj") or (full_norms and part == "q_norm"):
        return np.split(array, size)[rank]
    if part in ("o_proj", "down_proj") and array.ndim == 2:
        return np.split(array, size, axis=1)[rank]
    return array


def expected_shard(config, tensors, tp_rank=0, tp_size=1, ep_rank=0, ep_size=1):
    pieces = defaultdict(lambda: defaultdict(dict))
    for name, array in tensors.items():
        target, expert, part = place(name, config)
        whole = expert is not None and ep_size > 1
        order = ORDER.index(part) if part in ORDER else 0
        sliced = array if whole else slice_part(config, part, array, tp_rank, tp_size)
        pieces[target][expert][order] = sliced
    shard = {}
    for target, experts in pieces.items():
        fused = {e: np.concatenate([p[i] for i in sorted(p)]) for e, p in experts.items()}
        held = np.array_split(range(len(fused)), ep_size)[ep_rank]
        shard[target] = fused[None] if None in fused else np.stack([fused[e] for e in held])
    return shard


def arrays(shard):
    return {name: np.asarray(tensor) for name, tensor in shard.tensors.items()}


def snapshot(shard):
    return {name: (a.dtype.name, a.shape, a.tobytes()) for name, a in arrays(shard).items()}


def soiled(name, dtype, shape):
    """For `allocate`."""
    array = np.empty(shape, dtype)
    array.view(np.uint8)[...] = 0xFF
    return array


def contents(shard):
    """Of a plain shard: weights and biases, without input and KV scales."""
    tensors = arrays(shard)
    found = {name: array for name, array in tensors.items() if not name.endswith("_scale")}
    for name, codes in found.items():
        if (grid := tensors.get(name + "_scale")) is not None:
            module = shard.modules[name[: -len(".weight")]]
            if grid.ndim < codes.ndim:
                grid = grid[..., None]
            block = (module.block_rows, module.block_columns)
            assert grid.dtype == F32
            assert grid.shape[-2:] == tuple(-(-np.array(codes.shape[-2:]) // block))
            found[name] = to_elements(codes, spread(grid, block, codes.shape))
    return found


def assert_holds(shard, expected):
    found = contents(shard)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (name, found[name].dtype, found[name].shape) == (name, array.dtype, array.shape)
        same = found[name].tobytes() == array.tobytes()
        assert same, name


def fp8_group(strategy, inputs, targets=("Linear",), **more):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    return {
        "targets": list(targets),
        "weights": fp8 | {"strategy": strategy, **more},
        "input_activations": inputs and fp8 | inputs,
    }


def compressed_tensors(*groups, **more):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        **more,
    }


class Dialect(NamedTuple):
    config: dict
    granularity: str
    shape: object = lambda grid: grid.shape
    suffix: str = "weight_scale"
    dtype: object = F32
    static: bool = False
    block: tuple[int, int] = (128, 128)


STATIC, DYNAMIC = {"strategy": "tensor", "dynamic": False}, {"strategy": "token", "dynamic": True}
MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
FP8_DYNAMIC = {"quant_method": "fp8", "activation_scheme": "dynamic"}
DIALECTS = {
    "fp8_tensor": Dialect(
        FP8_DYNAMIC | {"activation_scheme": "static"}, "tensor", lambda _: (), static=True
    ),
    "fp8_block": Dialect(
        FP8_DYNAMIC | {"weight_block_size": [128, 128]}, "block", suffix="weight_scale_inv"
    ),
    "fp8_block_unstated": Dialect(FP8_DYNAMIC, "block", suffix="weight_scale_inv", dtype=BF16),
    "fp8_block_64x32": Dialect(
        FP8_DYNAMIC | {"weight_block_size": [64, 32]}, "block", block=(64, 32)
    ),
    "compressed_tensor": Dialect(
        compressed_tensors(fp8_group("tensor", STATIC)),
        "tensor",
        lambda _: (1,),
        dtype=BF16,
        static=True,
    ),
    "compressed_channel": Dialect(
        compressed_tensors(fp8_group("channel", DYNAMIC)), "channel", dtype=BF16
    ),
    "compressed_weight_only": Dialect(
        compressed_tensors(fp8_group("channel", None), format="naive-quantized"), "channel"
    ),
    "compressed_block": Dialect(
        compressed_tensors(fp8_group("block", DYNAMIC, block_structure="128x128")), "block"
    ),
    "compressed_block_unstated": Dialect(
        compressed_tensors(fp8_group("block", DYNAMIC, block_structure=None)), "block"
    ),
    "compressed_mx": Dialect(
        compressed_tensors(
            fp8_group("group", {"strategy": "group", "dynamic": True, **MX}, **MX),
            format="mxfp8-quantized",
        ),
        "group",
        dtype=E8M0,
    ),
    "modelopt_mx": Dialect({"quant_algo": "MXFP8", "group_size": 32}, "group", dtype=E8M0),
    "mxfp8": Dialect(
        FP8_DYNAMIC | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "group",
        suffix="weight_scale_inv",
        dtype=E8M0,
    ),
    "fbgemm": Dialect({"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}, "channel"),
    "modelopt_tensor": Dialect({"quant_algo": "FP8"}, "tensor", lambda _: (), static=True),
    "modelopt_channel": Dialect(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        "channel",
        lambda grid: (-1,),
    ),
    "modelopt_block": Dialect(
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        "block",
        lambda grid: (len(grid), 1, -1, 1),
    ),
}


def quantize_offline(config, tensors, dialect, ignore=()):
    """Gives the config and tensors of a checkpoint, and its weights as elements."""
    dialect = DIALECTS[dialect]
    stored, elements = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if not is_linear(name) or any(word in name for word in ignore):
            continue
        codes, grid, block = quantize(weight, dialect.granularity, block=dialect.block)
        grid = grid.astype(dialect.dtype)
        module = name.removesuffix("weight")
        stored[name] = codes
        stored[module + dialect.suffix] = grid.reshape(dialect.shape(grid))
        if dialect.dtype == E8M0:
            stored[module + dialect.suffix] = grid.view(np.uint8)
        if dialect.static:
            stored[module + "input_scale"] = np.array(grid.item() * 8, dialect.dtype)
        elements[name] = Quantized(codes, grid.astype(F32), block).elements()
    return config | {"quantization_config": dialect.config}, stored, elements
