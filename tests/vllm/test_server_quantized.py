"""A vLLM server on the CPU serves what `weights quantize` makes of the real model."""

import hashlib
import os
from pathlib import Path

import pytest
import torch

import kvlane
from programs import eventually
from quantized_model import distance_from_kvlane, prompt_scores, prose, quantize
from vllm_servers import vllm

# Their rounding moves a log-probability by 0.1, and differently in any two programs.
FP8_ACTIVATIONS = 0.15


def digests_of(shard):
    digests = {}
    for name, tensor in shard.tensors.items():
        tensor = torch.from_dlpack(tensor)
        if tensor.dtype == torch.float8_e4m3fn:
            tensor = tensor.t()  # As vLLM keeps it for its kernels.
        digests[name] = hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest()
    return digests


def serve(folder, *flags):
    """In the mode that has /weight_checker."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    env = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": path}
    return vllm(folder, {}, "--max-model-len=512", *flags, env=env)


def test_vllm_as_it_is_holds_the_bytes_of_our_shards(real_model, tmp_path):
    size = 3
    folder = quantize(real_model, tmp_path, "fp8_channel")
    prompt = prose(folder)
    with serve(folder, f"--tensor-parallel-size={size}") as server:
        eventually(server.is_up)
        theirs = server.ask("/weight_checker", {"action": "checksum"})["checksums"]
        scores = prompt_scores(server, prompt)
    ours = {}
    for rank in range(size):
        shard = kvlane.load_shard(
            real_model, quantization="fp8_channel", tp_rank=rank, tp_size=size
        )
        for name, digest in digests_of(shard).items():
            if not name.endswith((".q_scale", ".k_scale", ".v_scale")):
                ours[f"dp0:pp0:pcp0:tp{rank}:{name}"] = digest
    assert theirs == ours
    assert distance_from_kvlane(folder, prompt, scores) < FP8_ACTIVATIONS


@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_block", "mxfp8"])
def test_the_other_schemes_with_plain_kernels(real_model, tmp_path, quantization):
    folder = quantize(real_model, tmp_path, quantization)
    prompt = prose(folder)
    with serve(folder, "--dtype=float32", "--worker-extension-cls=plain_fp8.Extension") as server:
        eventually(server.is_up)
        scores = prompt_scores(server, prompt)
    limit = FP8_ACTIVATIONS if quantization == "fp8_tensor" else 1e-4
    assert distance_from_kvlane(folder, prompt, scores) < limit
