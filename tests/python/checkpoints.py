"""Synthetic checkpoints: small models of every family, wide or in any FP8 dialect."""

import json
import re
import struct

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FILE_DTYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
}
LAYER = "model.layers.0."

COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "torch_dtype": "bfloat16",
}
MLA = {
    "q_lora_rank": 160,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "num_key_value_heads": 8,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "moe_intermediate_size": 128,
    "first_k_dense_replace": 1,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 48},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 256,
        "decoder_sparse_step": 2,
    },
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 384, "mlp_only_layers": [1]},
    "deepseek_v3": MLA,
    "kimi_k2": {**MLA, "q_lora_rank": None, "n_shared_experts": 1},
    "deepseek_v32": {**MLA, "index_n_heads": 2, "index_head_dim": 32},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 32},
}


def make_config(family="qwen3", **changes):
    return {"model_type": family, **COMMON, **FAMILIES[family], **changes}


def head_size(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def latent_attention(c):
    hidden, heads, rank = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    queries = heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"])
    shapes = {
        "kv_a_proj_with_mqa.weight": (rank + c["qk_rope_head_dim"], hidden),
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": (heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), rank),
        "o_proj.weight": (hidden, heads * c["v_head_dim"]),
    }
    if not (q_rank := c["q_lora_rank"]):
        return shapes | {"q_proj.weight": (queries, hidden)}
    if size := c.get("index_head_dim"):
        shapes["indexer.wq_b.weight"] = (c["index_n_heads"] * size, q_rank)
        shapes["indexer.wk.weight"] = (size, hidden)
        shapes["indexer.k_norm.weight"] = shapes["indexer.k_norm.bias"] = (size,)
        shapes["indexer.weights_proj.weight"] = (c["index_n_heads"], hidden)
    return shapes | {
        "q_a_proj.weight": (q_rank, hidden),
        "q_a_layernorm.weight": (q_rank,),
        "q_b_proj.weight": (queries, q_rank),
    }


def grouped_attention(c):
    family, hidden, size = c["model_type"], c["hidden_size"], head_size(c)
    q, kv = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    shapes = {"o_proj.weight": (hidden, q)}
    for name, rows in (("q", q), ("k", kv), ("v", kv)):
        shapes[f"{name}_proj.weight"] = (rows, hidden)
        if family.startswith("qwen2") or c.get("attention_bias"):
            shapes[f"{name}_proj.bias"] = (rows,)
        if name != "v" and family.startswith(("qwen3", "minimax")):
            shapes[f"{name}_norm.weight"] = (rows if family == "minimax_m2" else size,)
    return shapes | ({"o_proj.bias": (hidden,)} if c.get("attention_bias") else {})


def mlp(c, prefix, width, names=("gate_proj", "up_proj", "down_proj")):
    hidden = c["hidden_size"]
    sides = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True))
    shapes = {f"{prefix}{name}.weight": shape for name, shape in sides.items()}
    if c.get("mlp_bias"):
        shapes |= {f"{prefix}{name}.bias": shape[:1] for name, shape in sides.items()}
    return shapes


def feed_forward(c, layer):
    hidden = c["hidden_size"]
    if experts := c.get("num_local_experts"):
        shapes = {"block_sparse_moe.gate.weight": (experts, hidden)}
        if c["model_type"] == "minimax_m2":
            shapes["block_sparse_moe.e_score_correction_bias"] = (experts,)
        for e in range(experts):
            prefix = f"block_sparse_moe.experts.{e}."
            shapes |= mlp(c, prefix, c["intermediate_size"], ("w1", "w3", "w2"))
        return shapes
    experts = c.get("num_experts") or c.get("n_routed_experts")
    dense = [*range(c.get("first_k_dense_replace", 0)), *c.get("mlp_only_layers", [])]
    if not experts or layer in dense or (layer + 1) % c.get("decoder_sparse_step", 1):
        return mlp(c, "mlp.", c["intermediate_size"])
    shapes = {"mlp.gate.weight": (experts, hidden)}
    for e in range(experts):
        shapes |= mlp(c, f"mlp.experts.{e}.", c["moe_intermediate_size"])
    if width := c.get("shared_expert_intermediate_size"):
        shapes |= mlp(c, "mlp.shared_expert.", width)
        shapes["mlp.shared_expert_gate.weight"] = (1, hidden)
    if shared := c.get("n_shared_experts"):
        shapes |= mlp(c, "mlp.shared_experts.", shared * c["moe_intermediate_size"])
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    return shapes


def tensor_shapes(c):
    """With q, k, v, gate and up apart, also for Phi-3."""
    hidden = (c["hidden_size"],)
    shapes = {"model.embed_tokens.weight": (c["vocab_size"], *hidden), "model.norm.weight": hidden}
    if not c.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (c["vocab_size"], *hidden)
    attention = latent_attention(c) if "kv_lora_rank" in c else grouped_attention(c)
    for layer in range(c["num_hidden_layers"]):
        own = {f"self_attn.{name}": shape for name, shape in attention.items()}
        own |= {"input_layernorm.weight": hidden, "post_attention_layernorm.weight": hidden}
        own |= feed_forward(c, layer)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def make_weights(config, seed=0, dtype=BF16):
    """Rows and columns differ in size, so that no scale can stand in for its neighbour."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        values = random.standard_normal(shape, np.float32) * random.uniform(0.01, 0.1, shape[-1])
        if len(shape) == 2:
            values *= random.uniform(0.3, 3, (shape[0], 1))
        tensors[name] = values.astype(np.float32 if "e_score" in name else dtype)
    return tensors


def is_linear(name):
    return bool(re.search(r"(?<!weights)(_proj|_mqa|\.w[123k]|\.wq_b)\.weight$", name))


FUSIONS = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


def take_apart(config, fused):
    tensors, shapes = dict(fused), tensor_shapes(config)
    for whole, parts in FUSIONS.items():
        for name in [name for name in fused if f".{whole}_proj." in name]:
            names = [name.replace(whole, part) for part in parts]
            ends = np.cumsum([shapes[part][0] for part in names[:-1]])
            tensors |= zip(names, np.split(tensors.pop(name), ends), strict=True)
    return tensors


def fuse_on_disk(tensors):
    """As Phi-3 has them."""
    fused = dict(tensors)
    for whole, parts in FUSIONS.items():
        first = f".{parts[0]}_proj."
        for name in [name for name in tensors if first in name]:
            pieces = [fused.pop(name.replace(first, f".{part}_proj.")) for part in parts]
            fused[name.replace(first, f".{whole}_proj.")] = np.concatenate(pieces)
    return fused


def encode_file(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def decode_file(path):
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    return json.loads(data[8:end]), data[end:]


def read_folder(folder):
    dtypes, tensors = {word: name for name, word in FILE_DTYPES.items()}, {}
    for header, data in map(decode_file, folder.glob("*.safetensors")):
        for name in header.keys() - {"__metadata__"}:
            entry = header[name]
            array = np.frombuffer(data[slice(*entry["data_offsets"])], dtypes[entry["dtype"]])
            tensors[name] = array.reshape(entry["shape"])
    return tensors


def write_safetensors(path, tensors):
    """Without padding, so that most tensors are unaligned."""
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in tensors.items():
        entry = {"dtype": FILE_DTYPES[array.dtype.name], "shape": array.shape}
        header[name] = entry | {"data_offsets": [offset, offset + array.nbytes]}
        offset += array.nbytes
    path.write_bytes(encode_file(header, b"".join(a.tobytes() for a in tensors.values())))


def write_folder(folder, config, tensors=None, files=1):
    """Several files get an index, and take turns with the tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if tensors and files == 1:
        write_safetensors(folder / "model.safetensors", tensors)
    elif tensors:
        places = {name: f"part-{i % files}.safetensors" for i, name in enumerate(tensors)}
        for file in set(places.values()):
            write_safetensors(
                folder / file, {n: a for n, a in tensors.items() if places[n] == file}
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def shuffled(tensors, seed=0):
    names = np.random.default_rng(seed).permutation(list(tensors))
    return {str(name): tensors[name] for name in names}
