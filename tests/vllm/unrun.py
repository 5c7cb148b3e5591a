"""vLLM's own models, for tests that load them and never run them."""

import contextlib
import importlib
import json
from unittest import mock

import vllm

# Keys of the published configs, which vLLM needs and transformers doesn't write.
PUBLISHED = {
    "deepseek_v3": {"topk_method": "noaux_tc"},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1]}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 96}
    | {"swa_v_head_dim": 64, "sliding_window_size": 128, "layernorm_epsilon": 1e-5}
    | {"add_swa_attention_sink_bias": True, "topk_method": "noaux_tc"},
}
NOT_BUILT = {
    "deepseek_v4": "vLLM's model needs CUDA's events",
    "minimax_m3_vl": "vLLM's model imports a package for CUDA",
    "step3p7": "vLLM's model doesn't take the config that transformers writes",
}
if vllm.__version_tuple__[:2] < (0, 36):
    NOT_BUILT |= dict.fromkeys(
        ("nemotron_h", "nemotron_h:latent"), "this vLLM has experts without a gate only on GPUs"
    )
# vLLM has no class for these, and splits their gate_up_proj as if it were one matrix.
UNSPLIT = {"glm", "phi3"}


@contextlib.contextmanager
def without_kernels():
    package = "vllm.model_executor.layers.quantization.compressed_tensors"
    with contextlib.ExitStack() as stack:
        for kind in ("fp8", "mxfp8"):
            dense = f"{package}.schemes.compressed_tensors_w8a8_{kind}"
            experts = f"{package}.compressed_tensors_moe.compressed_tensors_moe_w8a8_{kind}"
            for module, name, result in [
                (dense, f"init_{kind}_linear_kernel", mock.MagicMock()),
                (experts, f"select_{kind}_moe_backend", (mock.MagicMock(), mock.MagicMock())),
            ]:
                module = importlib.import_module(module)
                stack.enter_context(mock.patch.object(module, name, return_value=result))
        yield


def save(model, name, folder):
    """One of `small_models`, as it would be published."""
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(PUBLISHED.get(name.partition(":")[0], {}))
    (folder / "config.json").write_text(json.dumps(config))
