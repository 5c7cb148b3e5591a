"""Small models of the newer families, which transformers builds and saves."""

import torch
import transformers

TEXT = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ROUTED = {"moe_intermediate_size": 192, "num_experts_per_tok": 2}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
QWEN_EXPERTS = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 64}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
LATENT = GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = WINDOWED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
MAMBA = GROUPED | {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M*E-",
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 4,
    "moe_shared_expert_intermediate_size": 64,
}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 64, "depth": 1, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 128, "patch_size": 2, "deepstack_visual_indexes": []}
QWEN_TOWER |= {"num_position_embeddings": 16}

# A name, whose part before any colon is the model type; the text model's keys; the tower's keys.
MODELS = {
    "ministral": ({}, None),
    "ministral3": ({}, None),
    "mistral3": ({"model_type": "ministral3"}, TOWER | {"head_dim": 16}),
    "smollm3": ({}, None),
    "granite": ({"attention_bias": True, "mlp_bias": True}, None),
    "granitemoe": ({"num_local_experts": 4}, None),
    "granitemoehybrid": (
        {"num_local_experts": 4, "shared_intermediate_size": 64, "mamba_n_heads": 8}
        | {"mamba_d_state": 16, "layer_types": ["mamba", "attention"]},
        None,
    ),
    "olmo": ({}, None),
    "olmo2": ({}, None),
    "olmo3": ({}, None),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 2}, None),
    "glm": ({}, None),
    "glm4": ({}, None),
    "glm4_moe": (GROUPED | {"attention_bias": True, "use_qk_norm": True}, None),
    "glm4_moe_lite": (LATENT, None),
    "deepseek_v2": (LATENT, None),
    "gemma3_text": ({}, None),
    "gemma3": ({}, TOWER),
    "gemma4": (
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192},
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "gemma4_text": (
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 64},
        None,
    ),
    "llama4": (
        {"num_local_experts": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": 384},
        TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "qwen3_vl": ({}, QWEN_TOWER),
    "qwen3_vl_moe": (ROUTED | {"num_experts": 4, "mlp_only_layers": [0]}, QWEN_TOWER),
    "qwen3_vl_moe:square": ({"num_experts": 4, "moe_intermediate_size": 64}, QWEN_TOWER),
    "qwen3_next": (DELTA | QWEN_EXPERTS, None),
    "qwen3_5": (DELTA, QWEN_TOWER),
    "qwen3_5_text": (DELTA, None),
    "qwen3_5_moe": (DELTA | QWEN_EXPERTS, QWEN_TOWER),
    "nemotron_h": (MAMBA, None),
    "nemotron_h:latent": (MAMBA | {"moe_latent_size": 64, "n_groups": 1}, None),
    "mimo_v2_flash": (
        GROUPED
        | {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 96}
        | {"v_head_dim": 64},
        None,
    ),
    "minimax_m3_vl": (
        {"num_local_experts": 4, "dense_intermediate_size": 384, "shared_intermediate_size": 64}
        | {"mlp_layer_types": ["dense", "sparse"], "index_n_heads": 2, "index_head_dim": 32}
        | {"layer_types": ["full_attention", "minimax_m3_sparse"], "rotary_dim": 16},
        TOWER,
    ),
    "step3p7": (
        GROUPED
        | WINDOWED
        | {"mlp_layer_types": ["dense", "sparse"], "share_expert_dim": 64}
        | {"num_sliding_attention_heads": 8, "sliding_window": 16},
        TOWER,
    ),
    "deepseek_v4": (
        GROUPED
        | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1}
        | {"num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 96}
        | {"o_groups": 4, "o_lora_rank": 32, "index_n_heads": 2, "index_head_dim": 32},
        None,
    ),
}
# With the families whose shards tests/python checks on synthetic checkpoints.
ALL_MODELS = MODELS | {
    "llama": ({}, None),
    "qwen2": ({}, None),
    "qwen3": ({}, None),
    "phi3": ({}, None),
    "mixtral": ({"num_local_experts": 4}, None),
    "minimax_m2": ({"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16}, None),
    "qwen2_moe": (QWEN_EXPERTS, None),
    "qwen3_moe": (ROUTED | {"num_experts": 4}, None),
    "qwen3_moe:blocks": (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        | {"hidden_size": 256, "head_dim": 128, "mlp_only_layers": [0]},
        None,
    ),
    "deepseek_v3": (LATENT, None),
}


def make_config(name):
    text, tower = ALL_MODELS[name]
    kind = name.partition(":")[0]
    keys = (
        TEXT | text if tower is None else {"text_config": TEXT | text, "vision_config": {**tower}}
    )
    return transformers.AutoConfig.for_model(kind, **keys)


def builder_of(name):
    wrapped = ALL_MODELS[name][1] is not None
    return (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )


def make_model(name):
    torch.manual_seed(0)
    model = builder_of(name).from_config(make_config(name), dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.05)
        else:
            tensor.random_(4)
    return model
