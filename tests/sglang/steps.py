"""Tiny seeded models, as a server's checkpoint and as a trainer's tensors."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvlane
from sglang_servers import ENVIRONMENT

DOWN = "model.layers.1.mlp.down_proj.weight"
# The options of a server that can run FP8 checkpoints.
PLAIN_FP8 = {
    "launcher": "plain_fp8",
    "env": {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{Path(__file__).parent}"},
}
_SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 512,
    "max_position_embeddings": 2048,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def _make_model(family, seed):
    config = AutoConfig.for_model(family, **_SIZES, **(_EXPERTS if "moe" in family else {}))
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        # Two seeds' matrices differ in their largest values too, and so in every scale.
        parameter.data.normal_(*((1, 0.1) if parameter.ndim == 1 else (0, 0.05 / (1 + seed))))
    return model


def write_steps(folder, family, quantization):
    """A checkpoint, the unquantized tensors that it was made from, and those of another step."""
    own, other = _make_model(family, 0), _make_model(family, 1)
    own.save_pretrained(served := folder / "wide")
    if quantization is not None:
        kvlane.quantize_model(served, served := folder / "fp8", quantization=quantization)
    return served, own.state_dict(), other.state_dict()


def offer_halves(agent, version, tensors, **options):
    """As two ranks do. Returns their tickets."""
    halves = [{}, {}]
    for name, whole in tensors.items():
        for rank, half in enumerate(whole.chunk(2)):
            corner = rank * (len(whole) - len(half)), *[0] * (whole.ndim - 1)
            halves[rank][name] = kvlane.Slice(half, whole.shape, corner)
    return [agent.offer_weights(version, own, **options).ticket for own in halves]
