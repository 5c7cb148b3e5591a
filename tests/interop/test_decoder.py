"""The server's arithmetic against transformers, in float32."""

import json
import math
import statistics

import pytest
import torch
import transformers
from compressed_tensors.quantization import disable_quantization

import kvlane
from quantized_model import QUANTIZATIONS, distance_from_kvlane, prose, quantize
from serving import GREEDY, TEXT, prompt_of

SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 192,
    "intermediate_size": 384,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "vocab_size": 333,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
TRAINED = {"original_max_position_embeddings": 128}
SLIDING = {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}
MODELS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}, {}),
    ("llama", {"tie_word_embeddings": True}, {"rope_type": "llama3", **LLAMA3, **TRAINED}),
    ("llama", {}, {"rope_type": "linear", "factor": 4}),
    ("llama", {"num_key_value_heads": 1}, {"rope_type": "dynamic", "factor": 2}),
    ("mistral", {"sliding_window": 50, "head_dim": 40}, {"rope_theta": 1e6}),
    ("mistral", {"sliding_window": None}, {}),
    ("qwen2", SLIDING, {}),
    ("qwen2", {}, {"rope_type": "yarn", "factor": 4, "beta_fast": 16, **TRAINED}),
    ("qwen3", {"head_dim": 48}, {"rope_type": "yarn", "factor": 4, "truncate": False, **TRAINED}),
    ("qwen3", {"head_dim": 16, "attention_bias": True, **SLIDING}, {}),
]


def make_model(folder, family, options=(), rope=()):
    rope = {"rope_type": "default", "rope_theta": 5e4, **dict(rope)}
    config = transformers.AutoConfig.for_model(
        family, **SHAPE | dict(options), rope_parameters=rope
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms start as ones, and biases as zeros.
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def scores_of(server, prompt):
    """A prompt's and an answer's tokens, and the log-probabilities of all but the first."""
    body = {**GREEDY, "prompt": prompt, "echo": True, "logprobs": 0, "temperature": 1, "seed": 0}
    [choice] = server.ask(TEXT, body)["choices"]
    return prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]


@torch.no_grad()
def expected_scores(model, tokens):
    ids = torch.tensor([tokens])
    return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


@pytest.mark.parametrize(("family", "options", "rope"), MODELS)
def test_log_probabilities_agree(serve, tmp_path, family, options, rope):
    model = make_model(tmp_path, family, options, rope)
    for tp in (1, 3):
        tokens, scores = scores_of(serve(tmp_path, kv_cache_dtype="float32", tp=tp), prompt_of(330))
        assert scores == pytest.approx(expected_scores(model, tokens), abs=1e-3)
        # The second time, the config is as earlier versions of transformers wrote it.
        config = json.loads((tmp_path / "config.json").read_text())
        scaling = config.pop("rope_parameters", {})
        config.pop("layer_types", None)
        older = {"rope_theta": scaling.pop("rope_theta", None), "rope_scaling": scaling}
        (tmp_path / "config.json").write_text(json.dumps(config | older))


@pytest.mark.parametrize("quantization", ["fp8_tensor", "fp8_channel", "fp8_block"])
def test_both_paths_compute_with_the_shards_fp8_weights(serve, tmp_path, quantization):
    model = make_model(tmp_path, "qwen2")
    shard = kvlane.load_shard(tmp_path, quantization=quantization, execution="weight_only")
    for i, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        for name, parts in {
            "self_attn.qkv_proj": [attention.q_proj, attention.k_proj, attention.v_proj],
            "self_attn.o_proj": [attention.o_proj],
            "mlp.gate_up_proj": [mlp.gate_proj, mlp.up_proj],
            "mlp.down_proj": [mlp.down_proj],
        }.items():
            module = f"model.layers.{i}.{name}"
            info = shard.modules[module]
            weight, scale = (
                torch.from_dlpack(shard.tensors[f"{module}.weight{s}"]) for s in ("", "_scale")
            )
            rows, columns = torch.arange(info.rows)[:, None], torch.arange(info.columns)
            grid = scale.reshape(len(scale), -1)
            real = weight.float() * grid[rows // info.block_rows, columns // info.block_columns]
            for part, values in zip(
                parts, real.split([p.out_features for p in parts]), strict=True
            ):
                part.weight.data = values
    options = {"quantization": quantization, "kv_cache_dtype": "float32"}
    tokens, scores = scores_of(
        serve(tmp_path, execution="weight_only", tp=3, **options), prompt_of(40)
    )
    assert scores == pytest.approx(expected_scores(model, tokens), abs=1e-3)

    def round_to_fp8(_, inputs):
        scale = inputs[0].abs().amax(-1, keepdim=True) / 448
        return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale

    tokens, scores = scores_of(serve(tmp_path, execution="w8a8", **options), prompt_of(3))
    unrounded = expected_scores(model, tokens)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(round_to_fp8)
    # One value that rounds the other way changes all that follows it, so only the first are exact.
    assert scores[:4] == pytest.approx(expected_scores(model, tokens)[:4], abs=5e-3)
    assert scores[:4] != pytest.approx(unrounded[:4], abs=5e-3)


def test_the_real_model_agrees_and_keeps_its_perplexity_in_fp8(serve, real_model):
    prompt = prose(real_model, 600)
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    tokens, scores = scores_of(serve(real_model, kv_cache_dtype="float32"), prompt)
    assert scores == pytest.approx(expected_scores(model, tokens), abs=0.01)

    _, narrow = scores_of(serve(real_model, quantization="fp8", execution="weight_only"), prompt)
    assert math.exp(statistics.fmean(scores[:599]) - statistics.fmean(narrow[:599])) < 1.03


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_transformers_agrees_on_the_quantized_real_model(real_model, tmp_path, quantization):
    folder, prompt = quantize(real_model, tmp_path, quantization), prose(real_model, 32)
    decoding = transformers.CompressedTensorsConfig(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=decoding
    )
    model.float().apply(disable_quantization)  # Of the activations.
    assert distance_from_kvlane(folder, prompt, expected_scores(model, prompt)) < 1e-4
