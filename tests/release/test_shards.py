"""Shard files that a release writes, opened by today's code."""

import numpy as np
import pytest

from checkpoints import LAYER, make_config, make_weights, write_folder
from reference import quantize_offline

RANKS = {"tp_rank": 1, "tp_size": 2}
SCHEMES = [
    *((None, online) for online in ("fp8_tensor", "fp8_channel", "fp8_block")),
    *(
        (dialect, None)
        for dialect in (
            "fp8_tensor",
            "fp8_block",
            "fp8_block_64x32",
            "compressed_channel",
            "compressed_weight_only",
            "fbgemm",
            "modelopt_tensor",
        )
    ),
]


@pytest.fixture
def reopen(make, release, today, tmp_path):
    def check(family, dialect, **options):
        """It must open whole, and then take an update as the release's shard does."""
        config = make_config(family)
        for seed in range(2):
            tensors = make_weights(config, seed)
            if "kv_lora_rank" not in config:
                tensors[LAYER + "self_attn.k_scale"] = np.float32([1, 2 + seed])
            stored = (
                quantize_offline(config, tensors, dialect)[:2] if dialect else (config, tensors)
            )
            write_folder(tmp_path / str(seed), *stored)
        written = make(release, "Weights", tmp_path / "0", version="é 0", **RANKS, **options)
        written.save(tmp_path / "shard.safetensors")
        opened = make(today, "Weights", tmp_path / "shard.safetensors")
        assert differences(written, opened) == []
        for shard in (written, opened):
            shard.update("1", tmp_path / "1")
        assert differences(written, opened) == []

    return check


def differences(written, opened):
    there, here = written.contents(), opened.contents()
    return [key for key, value in there.items() if key not in here or here[key] != value]


@pytest.mark.parametrize("layout", ["plain", "marlin"])
@pytest.mark.parametrize(("dialect", "quantization"), SCHEMES)
def test_each_scheme_in_each_layout(reopen, dialect, quantization, layout):
    reopen("qwen2_moe", dialect, quantization=quantization, layout=layout)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", {"quantization": None}),
        ("llama", {"fp8_dtype": "float8_e4m3fnuz"}),
        ("mistral", {"execution": "weight_only"}),
        ("qwen2", {"ignore": ["o_proj"]}),
        ("qwen3", {"compute_capability": 80}),
        ("mixtral", {"ep_rank": 2, "ep_size": 3}),
        *((family, {}) for family in ("qwen3_moe", "deepseek_v3", "deepseek_v32", "minimax_m2")),
    ],
)
def test_other_families_and_options(reopen, family, options):
    reopen(family, None, **{"quantization": "fp8"} | options)
