"""Each newer family, as transformers saves it, against slices of transformers' live model."""

import re
from collections import defaultdict

import numpy as np
import pytest
import torch
import transformers

import kvlane
from checkpoints import read_folder
from kvlane._engine.checkpoint import Checkpoint
from kvlane._engine.incoming import Incoming
from kvlane._reading import WeightReader
from reference import arrays, contents, real, snapshot
from small_models import MODELS, make_model
from torch_checkpoints import to_numpy
from trainers import at_random, filled_from, offer, pull_into

TOWER = re.compile(r"(model\.)?(vis|embed_vision|multi_modal|patch_merge|vit_)")
WHOLE = re.compile(r"compressor|(o_proj|down_proj|out_proj)\.bias")
BY_COLUMNS = re.compile(r"(o_proj|o_b_proj|down_proj|out_proj|output_linear)(\.weight)?$")
BY_ROWS = re.compile(
    r"\.(q_proj|q_b_proj|kv_b_proj|g_proj|o_a_proj|gate_proj|up_proj|in_proj_\w+|A_log|dt_bias|D"
    r"|sinks|per_layer_model_projection|embed_tokens\w*|embeddings)\b|(mixer|mamba)\.norm|lm_head"
)
# The members of a fused tensor, in their order.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj", "indexer.q_proj", "indexer.k_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
    "fused_wqa_wkv": ["wq_a", "wkv"],
    "fused_wkv_wgate": ["wkv", "wgate"],
}
# transformers reads the experts of these only stacked, and so only unquantized.
WIDE_EXPERTS = {"gemma4", "granitemoe", "granitemoehybrid", "qwen3_vl_moe", "step3p7"}
# From transformers' names to vLLM's.
RENAMES = {
    "granitemoe": {
        "block_sparse_moe.experts": "mlp.experts",
        ".router.": ".gate.",
    },
    "nemotron_h": {"embeddings": "embed_tokens", "experts.up_proj$": "experts.gate_up_proj"},
    "mimo_v2_flash": {"sinks": "attention_sink_bias"},
    "minimax_m3_vl": {
        r"mlp\.(gate\.|shared)": r"block_sparse_moe.\1",
        "gate.e_score": "e_score",
        "indexer.(._norm)": r"index_\1",
    },
    "step3p7": {
        "mlp.shared_experts": "share_expert",
        r"mlp\.(gate\.|experts)": r"moe.\1",
        "gate.e_score_correction_bias": "router_bias",
    },
    "deepseek_v4": {
        "self_attn": "attn",
        "mlp": "ffn",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        r"(attn|ffn)_hc\.": r"hc_\1_",
        "hc_head.hc": "hc_head",
        "sinks": "attn_sink",
        "q_a_norm": "q_norm",
        r"\.(q_a|q_b|kv|o_a|o_b)_proj": r".w\1",
        "position_bias": "ape",
        r"compressor.indexer.(scorer\.|(?=wq_b))": "indexer.",
        "compressor.indexer": "indexer.compressor",
        "compressor.gate_proj": "compressor.wgate",
        "compressor.kv_norm": "compressor.norm",
    },
}


def held(model, name, tensor, rank, size):
    """A rank's slice. A part that has fewer heads or groups than ranks is repeated."""
    owner = model.get_submodule(re.sub(r"(\.\w+\.(weight|bias)|\.\w+)$", "", name))
    if ".experts." in name and model.config.model_type == "llama4":
        tensor = tensor.transpose(1, 2)
    axis = 1 if ".experts." in name else 0
    if WHOLE.search(name) or name.endswith("indexer.k_proj.weight"):
        return tensor
    if BY_COLUMNS.search(name):
        return tensor.chunk(size, -1)[rank]
    if re.search(r"\.([kv]_proj|indexer.q_proj)\.", name):
        heads = len(owner.k_proj.weight) // owner.head_dim if "indexer" not in name else 2
        parts = [(len(tensor), heads)]
    elif re.search("gate_up_proj|input_linear", name):
        parts = [(tensor.shape[axis] // 2, size)] * 2
    elif re.search(r"linear_attn.(conv1d|in_proj_qkv\.)", name):
        parts = [(owner.key_dim, size)] * 2 + [(owner.value_dim, size)]
    elif re.search(r"\.(conv1d|in_proj)\.", name):
        x = (owner.intermediate_size, size)
        group = (owner.n_groups * owner.ssm_state_size, owner.n_groups)
        parts = [x, group, group] if "conv1d" in name else [x, x, group, group, (8, size)]
    else:
        return tensor.chunk(size, axis)[rank] if BY_ROWS.search(name) else tensor
    pieces = zip(tensor.split([rows for rows, _ in parts], axis), parts, strict=True)
    return torch.cat(
        [p.chunk(min(n, size), axis)[rank * min(n, size) // size] for p, (_, n) in pieces], axis
    )


def expected_of(model, rank, size):
    kind = model.config.model_type.removesuffix("hybrid")
    live = {}
    for name, tensor in model.state_dict().items():
        tied = name.endswith("lm_head.weight") and getattr(model.config, "tie_word_embeddings", 0)
        if not TOWER.match(name) and not tied:
            piece = held(model, name, tensor, rank, size)
            name = name.replace("language_model.", "")
            for theirs, ours in RENAMES.get(kind, {}).items():
                name = re.sub(theirs, ours, name)
            name = re.sub(r"\.experts.gate_up_proj$", ".experts.w13_weight", name)
            live[re.sub(r"\.experts.down_proj$", ".experts.w2_weight", name)] = piece
    for name in [name for name in live if "attn.k_proj" in name]:  # Gemma 4's K is its V too.
        live.setdefault(name.replace("k_proj", "v_proj"), live[name])
    expected = defaultdict(list)
    for fused, members in FUSED.items():
        first, second = (f".{member}." for member in members[:2])
        for name in [n for n in live if first in n and n.replace(first, second) in live]:
            if "indexer" in name and fused == "qkv_proj":
                continue
            names = [name.replace(first, f".{member}.") for member in members]
            expected[name.replace(first, f".{fused}.")] = [live.pop(n) for n in names if n in live]
    live |= {name: torch.cat(pieces) for name, pieces in expected.items()}
    return {name: tensor.double().numpy() for name, tensor in live.items()}


def values_of(shard):
    found = contents(shard) | {n: a for n, a in arrays(shard).items() if a.ndim == 1}
    scales = re.compile(r"\.[qkv]_scale$|weight_scale$")
    return {n: real(a) for n, a in found.items() if not TOWER.match(n) and not scales.search(n)}


def assert_near(shard, expected, tolerance=0):
    found = values_of(shard)
    assert {n: a.shape for n, a in found.items()} == {n: a.shape for n, a in expected.items()}
    near = {n: np.allclose(a, expected[n], tolerance, tolerance / 1000) for n, a in found.items()}
    assert [name for name in near if not near[name]] == []


def tower_in(folder):
    return {name: array for name, array in read_folder(folder).items() if TOWER.match(name)}


def trainers_tensors(model, folder):
    """A trainer has the text model's tensors under other names, and its experts stacked."""
    live = {n: t for n, t in model.state_dict().items() if not TOWER.match(n)}
    text = {n: to_numpy(t if t.is_floating_point() else t.int()) for n, t in live.items()}
    return text | tower_in(folder)


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    """The model, and a folder that has it under its original names."""
    model, folder = make_model(request.param), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return model, folder


def test_each_rank_holds_its_slices_of_the_live_model(saved, tmp_path):
    model, folder = saved
    for rank, size in [(0, 1), (1, 2), (2, 4)]:
        expected = expected_of(model, rank, size)
        ranks = {"tp_rank": rank, "tp_size": size}
        shard = kvlane.load_shard(folder, **ranks)
        assert_near(shard, expected)
    tower = {name: array.tobytes() for name, array in tower_in(folder).items()}
    assert {n: a.tobytes() for n, a in arrays(shard).items() if TOWER.match(n)} == tower
    assert bool(tower) == hasattr(model.config, "vision_config")

    created = kvlane.create_shard(folder, **ranks)
    with created.update("") as update:
        for name, array in trainers_tensors(model, folder).items():
            update.push(name, array)
    created.save(tmp_path / "shard")
    assert_near(kvlane.load_shard(tmp_path / "shard"), expected)


@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_block"])
def test_it_is_quantized_alike_online_and_into_a_checkpoint(saved, tmp_path, quantization):
    model, folder = saved
    online = kvlane.load_shard(folder, tp_rank=1, tp_size=2, quantization=quantization)
    assert_near(online, expected_of(model, 1, 2), 1 / 15)
    assert not any(a.itemsize == 1 for n, a in arrays(online).items() if TOWER.match(n))
    kvlane.quantize_model(folder, tmp_path, quantization=quantization)
    written = kvlane.load_shard(tmp_path, tp_rank=1, tp_size=2)
    found, expected = snapshot(written), snapshot(online)
    assert [name for name in found | expected if found.get(name) != expected.get(name)] == []
    for file in tmp_path.glob("*.safetensors*"):
        file.unlink()
    assert kvlane.create_shard(tmp_path, tp_rank=1, tp_size=2).modules == written.modules


def test_a_trainers_slices_fill_a_server_which_fills_another(saved, agent):
    model, folder = saved
    offers = offer(agent, at_random(trainers_tensors(model, folder)))
    for size in (2, 1):
        shards = []
        for rank in range(size):
            options = {"tp_rank": rank, "tp_size": size, "quantization": "fp8_block"}
            shards.append(kvlane.create_shard(folder, **options))
            pull_into(shards[-1], agent, offers)
            found, expected = snapshot(shards[-1]), snapshot(filled_from(folder, **options))
            assert [name for name in expected if found[name] != expected[name]] == []
        offers = offer(agent, shards)


def test_transformers_loads_the_quantized_checkpoint(saved, tmp_path):
    model, folder = saved
    ignore = ["experts"] if model.config.model_type in WIDE_EXPERTS else None
    kvlane.quantize_model(folder, tmp_path, quantization="fp8_channel", ignore=ignore)
    decoding = transformers.CompressedTensorsConfig(dequantize=True)
    found = type(model).from_pretrained(tmp_path, quantization_config=decoding).state_dict()
    for name, tensor in model.state_dict().items():
        if name not in found:  # Llama 4's stacks become a module for each expert.
            experts, stack = name.rsplit(".", 1)
            parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
            matrices = [found[f"{experts}.{e}.{part}.weight"] for e in range(4) for part in parts]
            found[name] = torch.cat(matrices).unflatten(0, (4, -1)).transpose(1, 2)
        assert torch.allclose(found[name].float(), tensor.float(), 1 / 14, 1e-4), name


def test_an_engine_gets_the_quantized_checkpoint_from_the_live_model(saved, tmp_path):
    model, folder = saved
    kvlane.quantize_model(folder, tmp_path, quantization="fp8_tensor")
    live = {n: a for n, a in model.state_dict().items() if a.is_floating_point()}
    if model.config.model_type in ("minimax_m3_vl", "step3p7"):  # transformers renames the tower.
        live = {n: a for n, a in live.items() if not TOWER.match(n) and "projector" not in n}
        live |= tower_in(folder)
    with kvlane.Agent(None) as agent:
        offer = agent.offer_weights("step-1", live)
        with WeightReader(agent, "step-1", offer.ticket) as reader:
            found = dict(Incoming(Checkpoint(tmp_path), reader, np.empty).whole_tensors())
    expected = read_folder(tmp_path)
    assert found.keys() == expected.keys()
    assert [name for name in found if found[name].tobytes() != expected[name].tobytes()] == []
