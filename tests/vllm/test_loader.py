"""vLLM's loader takes what `weights quantize` writes, and a rank then holds what our shard holds.

The models and the loader are vLLM's. No kernel is chosen, and no weight is repacked for one.
"""

import re
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader

import kvlane
from quantized_model import QUANTIZATIONS
from small_models import ALL_MODELS, LATENT, make_model
from unrun import NOT_BUILT, UNSPLIT, save, without_kernels

KV_SCALE = re.compile(r"\.[qkv]_(scale|zero_point)$")
TOWER = re.compile(r"vis(ual|ion)|multi_modal|patch_merge")


@pytest.fixture(scope="module")
def load_last_rank(tmp_path_factory):
    """Only this process is in the group, which merely claims that size."""
    store = f"file://{tmp_path_factory.mktemp('group')}/store"

    def load(folder, size):
        options = {"skip_tokenizer_init": True, "language_model_only": True, "max_model_len": 128}
        arguments = EngineArgs(
            str(folder), enforce_eager=True, tensor_parallel_size=size, **options
        )
        config = arguments.create_engine_config()
        with set_current_vllm_config(config), without_kernels():
            parallel_state.init_distributed_environment(1, 0, store, 0, "gloo")
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(1, 1, backend="gloo")
            group = parallel_state.get_tp_group()
            with mock.patch.multiple(group, world_size=size, rank_in_group=size - 1):
                return get_model_loader(config.load_config).load_model(config, config.model_config)

    with (
        mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"),
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda run: run()),
        mock.patch("torch.accelerator.empty_cache"),
    ):
        yield load
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def by_values(tensors, family, quantization):
    """Names differ, but every tensor has its own random values."""
    found = {}
    for name, tensor in tensors:
        if KV_SCALE.search(name) or TOWER.search(name):
            continue
        if name.endswith("A_log") and name.split(".")[-2] in ("mamba", "mixer"):
            tensor = -tensor.float().exp()
        if tensor.dtype == torch.uint8:
            tensor = tensor.view(torch.float8_e8m0fnu)
        values = (tensor if name.endswith("scale") else tensor.bfloat16()).detach().float()
        if name.endswith("scale") and quantization == "fp8_tensor":
            values = values.flatten().unique_consecutive()  # vLLM has one for each member.
        if family == "llama4" and "qkv_proj" in name:
            values = values.sort(0).values  # vLLM reorders a head's rows for its RoPE.
        parts = values.split(LATENT["q_lora_rank"]) if "fused_qkv_a_proj" in name else [values]
        found |= {part.numpy().tobytes(): name for part in parts}
    return found


@pytest.mark.parametrize(
    ("name", "quantization"),
    [(name, "fp8_channel") for name in ALL_MODELS]
    + [("qwen3_moe:blocks", each) for each in QUANTIZATIONS if each != "fp8_channel"],
)
def test_a_rank_holds_our_shard(tmp_path, load_last_rank, name, quantization):
    if name in NOT_BUILT:
        pytest.skip(NOT_BUILT[name])
    wide, out, size = tmp_path / "wide", tmp_path / "out", 1 if name in UNSPLIT else 2
    save(make_model(name), name, wide)
    kvlane.quantize_model(wide, out, quantization=quantization)

    shard = kvlane.load_shard(wide, quantization=quantization, tp_rank=size - 1, tp_size=size)
    tensors = ((key, torch.from_dlpack(tensor)) for key, tensor in shard.tensors.items())
    ours = by_values(tensors, name, quantization)
    model = load_last_rank(out, size)
    theirs = by_values(model.named_parameters(), name, quantization)
    assert [key for values, key in theirs.items() if values not in ours] == []
    theirs |= by_values(model.state_dict().items(), name, quantization)  # With its buffers.
    assert [key for values, key in ours.items() if values not in theirs] == []
