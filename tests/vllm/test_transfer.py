"""The back end `kvlane` on one rank of vLLM's own models, against that rank's cold start.

The models are loaded and never run, so no kernels are needed.
"""

import contextlib
import types
from unittest import mock

import pytest
import torch
import transformers
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer.base import ParamMeta, Replicate, Shard
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as sparse,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a8_fp8 as dense,
)
from vllm.model_executor.model_loader import get_model

import kvlane
from engine import make_config
from kvlane._reading import Box, WeightReader
from kvlane.vllm._trainer import list_held
from page import WEIGHTS_FLAG
from small_models import ALL_MODELS, make_model
from support import refused
from unrun import NOT_BUILT, UNSPLIT, save, without_kernels
from whole import write_seeded

FAMILIES = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 256, "num_experts_per_tok": 2},
}
SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 256, "head_dim": 128}


@pytest.fixture(autouse=True)
def on_this_cpu(monkeypatch):
    """Without kernels for them, FP8 blocks and experts keep the checkpoint's layout."""

    def choose(**options):
        by_block = options["activation_quant_key"].scale.group_shape.is_per_group()
        return mock.MagicMock() if by_block else real(**options)

    real = dense.init_fp8_linear_kernel
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run())
    for method in (sparse.CompressedTensorsW8A8Fp8MoEMethod, UnquantizedFusedMoEMethod):
        monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)
    # It would move a matrix out of the model, where no test could see it.
    monkeypatch.setattr(UnquantizedLinearMethod, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(
        "vllm._custom_ops.scaled_fp8_quant",
        lambda values, scale: ((values / scale).to(torch.float8_e4m3fn), scale),
    )
    with without_kernels(), mock.patch.object(dense, "init_fp8_linear_kernel", choose):
        yield


@pytest.fixture
def load(monkeypatch):
    """Loads the last tensor-parallel rank, by default of two. Returns its transfer engine."""

    def load(folder, **options):
        flags = {"weight_transfer_config": WEIGHTS_FLAG, "dtype": "bfloat16", "tp": 2} | options
        config = make_config(folder, **flags)
        for name in ("_TP", "_EP", "_PP", "_DP", "_PCP", "_DCP", "_WORLD"):
            size = flags["tp"] if name in ("_TP", "_EP") else 1
            group = types.SimpleNamespace(world_size=size, rank_in_group=size - 1, rank=size - 1)
            vars(group).update(is_first_rank=True, is_last_rank=True, cpu_group=None)
            group.device_group = mock.Mock(
                **{"size.return_value": size, "rank.return_value": size - 1}
            )
            monkeypatch.setattr(parallel_state, name, group)
        ending.enter_context(set_current_vllm_config(config))
        model = get_model(vllm_config=config)
        engine = WeightTransferEngineFactory.create_engine(
            config.weight_transfer_config, config, torch.device("cpu"), model
        )
        ending.callback(engine.shutdown)
        return engine

    with contextlib.ExitStack() as ending:
        yield load


def write_step(folder, family, seed, scheme):
    """The trainer's tensors, and the checkpoint of that step."""
    wide = write_seeded(folder / f"wide-{seed}", family, seed, **SIZES | FAMILIES[family])
    tensors = transformers.AutoModelForCausalLM.from_pretrained(wide).state_dict()
    if scheme:
        kvlane.quantize_model(wide, folder / f"fp8-{seed}", quantization=scheme)
    return tensors, folder / f"fp8-{seed}" if scheme else wide


def update(agent, engine, tensors, **options):
    """Returns the bytes that the rank has pulled."""
    offer = agent.offer_weights("step-1", tensors, **options)
    try:
        with mock.patch("kvlane.vllm._transfer.logger") as log:
            engine.update_weights({"version": "step-1", "tickets": [offer.ticket]})
    finally:
        offer.cancel()
    return log.info.call_args.args[2]


def contents(engine):
    tensors = engine.model.state_dict().items()
    return {
        name: each.flatten().contiguous().view(torch.uint8).numpy().tobytes()
        for name, each in tensors
    }


def assert_same(got, right):
    assert [name for name in got | right if got.get(name) != right.get(name)] == []


def test_a_rank_that_holds_the_previous_version_takes_the_changes(
    agent, load, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    before, folder = write_step(tmp_path, "qwen2", 0, "fp8_block")
    now = {name: tensor.clone() for name, tensor in before.items()}
    now["model.layers.1.mlp.down_proj.weight"][:, -3] /= 2
    engine, other = load(folder), load(folder)
    whole = update(agent, other, now)
    update(agent, engine, before)
    assert contents(engine) != contents(other)
    # The unquantized weights are float32 in the checkpoint, and so aren't written in place.
    codes = sum(each.numel() for each in engine.model.parameters() if each.element_size() == 1)
    assert whole - update(agent, engine, now, previous=("step-1", before)) > 0.9 * codes > 0
    assert_same(contents(engine), contents(other))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize("scheme", [None, "fp8_tensor", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rank_equals_its_cold_start(agent, load, tmp_path, monkeypatch, family, scheme, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    (_, old), (tensors, new) = (write_step(tmp_path, family, seed, scheme) for seed in (0, 1))
    engine, right = load(old), contents(load(new))
    assert contents(engine) != right
    pulled = update(agent, engine, tensors)
    assert_same(contents(engine), right)
    whole = sum(file.stat().st_size for file in new.glob("*.safetensors"))
    assert (pulled < 0.6 * whole) == (mode == "direct")


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "auto") for name in ALL_MODELS if name not in NOT_BUILT]
    + [("minimax_m2", "layerwise")],
)
def test_every_family_equals_its_cold_start(agent, load, tmp_path, monkeypatch, name, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    model = make_model(name)
    for step in ("old", "new"):
        for tensor in model.parameters():
            tensor.detach().normal_(std=0.05)
        save(model, name, tmp_path / f"wide-{step}")
        kvlane.quantize_model(
            tmp_path / f"wide-{step}", tmp_path / step, quantization="fp8_channel"
        )
    monkeypatch.setattr(MLAAttention, "process_weights_after_loading", mock.Mock())  # A kernel.
    options = {"language_model_only": True, "max_model_len": 128, "block_size": None}
    options["tp"] = 1 if name in UNSPLIT else 2
    engine, right = (load(tmp_path / step, **options) for step in ("old", "new"))
    assert contents(engine) != contents(right)
    update(agent, engine, model.state_dict())
    assert_same(contents(engine), contents(right))


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_an_update_mends_one_that_failed_midway(agent, load, tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    for limit in ("BATCH_BYTES", "_BATCH_TENSORS"):  # So that the failure splits a fused module.
        monkeypatch.setattr(f"kvlane.vllm._reload.{limit}", 1)
    steps = [write_step(tmp_path, "qwen3_moe", seed, "fp8_channel") for seed in range(3)]
    engine, broken = load(steps[0][1]), steps[1][0]
    before = contents(engine)
    with refused("mismatch", "lm_head"):
        update(agent, engine, {name: x for name, x in broken.items() if name != "lm_head.weight"})
    assert (contents(engine) == before, engine.is_half_written) == (True, False)

    broken["model.layers.1.self_attn.v_proj.weight"].fill_(torch.nan)
    with pytest.raises(kvlane.Error, match="v_proj"):
        update(agent, engine, broken)
    assert engine.is_half_written
    update(agent, engine, steps[2][0])
    assert_same(contents(engine), contents(load(steps[2][1])))
    assert not engine.is_half_written


def test_a_wider_model_gets_the_checkpoints_rounding(agent, load, tmp_path):
    for seed in (0, 1):
        tensors, wide = write_step(tmp_path, "qwen3_moe", seed, None)
        model = transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=torch.bfloat16)
        model.save_pretrained(tmp_path / str(seed))
    engine, right = (load(tmp_path / str(seed), dtype="float32") for seed in (0, 1))
    update(agent, engine, tensors)
    assert_same(contents(engine), contents(right))


def test_its_agent_has_the_connectors_options_and_a_port_of_its_own(load, tmp_path):
    _, folder = write_step(tmp_path, "qwen3_moe", 0, None)
    extra = {"listen": "127.0.0.2:5600", "staging_bytes": 16 << 20, "weights_version": "step-0"}
    with mock.patch("kvlane.vllm._transfer.Agent") as made:
        load(folder, extra=extra, additional_config={"kvlane": {"lanes": 1}})
    options = {"listen": "127.0.0.2:0", "staging_bytes": 16 << 20, "lanes": 1}
    made.assert_called_once_with(None, device=torch.device("cpu"), **options)
    with refused("invalid_argument", "additional_config has 'lane'"):
        load(folder, additional_config={"kvlane": {"lane": 1}})


def test_a_sources_pieces_are_offered_where_they_lie(agent):
    """Four ranks in a mesh of 2x2 cut both axes unevenly, and cut one of them twice."""
    whole = torch.arange(35.0).view(5, 7)
    for placements in [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Shard(0))]:
        mesh = {"owners": (3, 2, 1, 0), "mesh_shape": (2, 2), "placements": placements}
        offers = []
        for index, rank in enumerate(mesh["owners"]):
            piece = whole
            for placement, at in zip(placements, divmod(index, 2), strict=True):
                piece = piece.chunk(2, placement.dim)[at] if placement != Replicate() else piece
            source = mock.Mock(metadata=[ParamMeta("w", whole.dtype, whole.shape, **mesh)])
            source.iter_local.return_value = [("w", piece)]
            offers.append(agent.offer_weights("v", list_held(source, rank)))
        with WeightReader(agent, "v", [offer.ticket for offer in offers]) as reader:
            reader.read([Box("w", (0, 0), got := torch.zeros(5, 7))])
        assert torch.equal(got, whole)
        for offer in offers:
            offer.cancel()
