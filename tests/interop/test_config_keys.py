"""Every key that the installed transformers reads from a config has a class here, and a test.

A release with a new key fails `test_every_key_has_a_class`, until kvlane follows or refuses it.
"""

import dataclasses
import inspect
import json
import re
import sys

import pytest
import torch
import transformers
from transformers import cache_utils, masking_utils, modeling_rope_utils, modeling_utils

import kvlane
from checkpoints import make_config, make_weights, write_folder
from reference import assert_holds, expected_shard
from serving import prompt_of
from support import command, refused
from test_decoder import LLAMA3, TRAINED, expected_scores, make_model, scores_of

SERVED = ["llama", "mistral", "qwen2", "qwen3"]
FAMILIES = [
    *SERVED,
    *("phi3", "mixtral", "qwen2_moe", "qwen3_moe", "minimax_m2"),
    *("deepseek_v3", "deepseek_v32", "glm_moe_dsa"),
]


def words(text):
    return set(text.split())


# They decide which tensors there are. Each has a usual value, None for absent, and another.
SIZES = {
    "num_hidden_layers": (4, 5),
    "hidden_size": (128, 256),
    "vocab_size": (64, 128),
    "intermediate_size": (24, 40),
    "num_attention_heads": (32, 64),
    "num_key_value_heads": (2, 1),
    "head_dim": (6, 10),
    "tie_word_embeddings": (False, True),
    "attention_bias": (False, True),
    "mlp_bias": (False, True),
    "qkv_bias": (True, False),
    "num_experts": (None, 6),
    "num_local_experts": (None, 10),
    "n_routed_experts": (8, 16),
    "n_shared_experts": (2, 3),
    "moe_intermediate_size": (12, 20),
    "shared_expert_intermediate_size": (28, 36),
    "decoder_sparse_step": (2, 3),
    "mlp_only_layers": ([1], [3]),
    "first_k_dense_replace": (1, 2),
    "mlp_layer_types": (None, ["sparse", "dense", "dense", "sparse"]),
    "q_lora_rank": (14, 18),
    "kv_lora_rank": (22, 26),
    "qk_nope_head_dim": (4, 8),
    "qk_rope_head_dim": (2, 6),
    "v_head_dim": (10, 12),
    "index_n_heads": (3, 5),
    "index_head_dim": (16, 32),
    "indexer_types": (None, ["full", "shared", "shared", "full"]),
    "index_topk_pattern": (None, "FSSS"),
    "index_topk_freq": (2, 4),
    "index_skip_topk_offset": (1, 3),
}
# Followed in a load, and tested with the files that they are about.
LOADING = words("""model_type dtype torch_dtype quantization_config transformers_weights
    num_mtp_layers num_nextn_predict_layers""")
ARITHMETIC = words("""hidden_act rms_norm_eps max_position_embeddings sliding_window layer_types
    use_sliding_window max_window_layers rope_parameters rope_scaling rope_theta eos_token_id
    partial_rotary_factor original_max_position_embeddings""")
# The server refuses all families that have these, and they change no tensor.
UNSERVED = words("""num_experts_per_tok norm_topk_prob n_group topk_group routed_scaling_factor
    rope_interleave index_topk""")
REFUSED = {
    "per_layer_config": {"1": {"intermediate_size": 8}},
    "configuration_files": ["config.4.0.0.json"],
    "is_causal": False,
    "is_encoder_decoder": True,
    "attention_chunk_size": 8,
    "num_kv_shared_layers": 1,
}
# For training, other tasks, or the choice among kernels of equal results.
INERT = words("""architectures transformers_version name_or_path initializer_range use_cache
    init_std initializer_factor attention_dropout resid_pdrop embd_pdrop pretraining_tp
    bos_token_id pad_token_id sep_token_id chunk_size_feed_forward return_dict
    gradient_checkpointing output_hidden_states output_attentions output_router_logits
    router_aux_loss_coef router_jitter_noise id2label label2id num_labels problem_type
    attn_implementation experts_implementation fusion_config number_of_conv_states
    allow_is_causal_skip""")
# Computed by the config's class, whatever the file says.
DERIVED = words("qk_head_dim")


def keys_in(*sources):
    """Those that the code takes from a config, or from the keywords that make one."""
    read = r"""\bconfig\.([a-z]\w*)\b(?![(`])|attr\((?:self\.)?config, "([a-z]\w*)"|"""
    given = r"""(?:kwargs\.(?:get|pop)\(|config_dict\[)"([a-z]\w*)\""""
    text = re.sub(r'(?s)""".*?"""|#[^\n]*', "", "".join(map(inspect.getsource, sources)))
    return {"".join(groups) for groups in re.findall(read + given, text)}


def own_keys(family):
    config = transformers.CONFIG_MAPPING[family]
    modeling = sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config].__module__]
    fields = {field.name for field in dataclasses.fields(config)}
    return fields | {*config.attribute_map} | keys_in(config, modeling)


def test_every_key_has_a_class():
    base = transformers.PreTrainedConfig
    shared = keys_in(base.__post_init__, base.get_config_dict, masking_utils, modeling_rope_utils)
    shared |= keys_in(cache_utils.get_layer_types_and_kwargs)
    loading = inspect.getsource(modeling_utils.PreTrainedModel.from_pretrained)
    shared |= set(re.findall(r'attr\(config, "([a-z]\w*)"', loading))
    known = {*SIZES, *LOADING, *ARITHMETIC, *REFUSED, *INERT, *DERIVED}
    assert shared >= {"is_causal", "transformers_weights", "rope_scaling", "configuration_files"}
    assert shared - known == set()
    for family in [*FAMILIES, "ministral"]:  # As which it reads a mistral with layer_types.
        unserved = UNSERVED if family not in [*SERVED, "ministral"] else set()
        assert (family, own_keys(family) - known - unserved) == (family, set())


def test_every_key_of_rope_and_of_fp8_has_a_class():
    source = inspect.getsource(modeling_rope_utils)
    read = set(re.findall(r'rope_parameters(?:_dict)?(?:\[|\.get\()"(\w+)"', source))
    followed = words("""rope_type type rope_theta factor attention_factor beta_fast beta_slow mscale
        mscale_all_dim truncate low_freq_factor high_freq_factor
        original_max_position_embeddings""")
    assert read - followed == words("partial_rotary_factor short_factor long_factor")
    assert {*modeling_rope_utils.ROPE_INIT_FUNCTIONS} == words(
        "linear dynamic yarn llama3 longrope proportional"
    )
    classes = transformers.FineGrainedFP8Config, transformers.FbgemmFp8Config
    assert {key for each in classes for key in inspect.signature(each).parameters} == words(
        """activation_scheme weight_block_size dequantize modules_to_not_convert modules_to_convert
        scale_fmt activation_scale_ub kwargs"""
    )


def test_every_generation_setting_is_followed_or_warned_of(serve, tmp_path, capfd):
    # They choose how an answer is computed or returned, or tune a setting that is warned of.
    inert = re.compile(
        "_.*|.*(cache|assistant|compile|speculat|lookup|output_|return_dict).*|transformers_version|"
        "(bos|pad|decoder_start)_token_id|early_stopping|(length|diversity)_penalty|low_memory|"
        "renormalize_logits|remove_invalid_values|max_matching_ngram_size|target_lookbehind|"
        "prefill_chunk_size|continuous_batching_config|use_mtp"
    )
    keys = {key for key in transformers.GenerationConfig().to_dict() if not inert.fullmatch(key)}
    make_model(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text(json.dumps(dict.fromkeys(keys, 7)))
    serve(tmp_path)
    [warned] = re.findall("sets (.*), which the server", capfd.readouterr().err)
    assert keys - set(warned.split(", ")) == {"eos_token_id"}


def count_elements(folder):
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        tensors = transformers.AutoModelForCausalLM.from_config(config).state_dict(keep_vars=True)
    return sum(tensor.numel() for tensor in set(tensors.values())) + 3 * config.num_hidden_layers


@pytest.mark.parametrize("family", FAMILIES)
def test_each_size_is_followed_when_it_is_changed_or_left_out(tmp_path, family):
    keys = sorted(own_keys(family) & SIZES.keys())
    usual = {"model_type": family, "dtype": "float32", "pad_token_id": 0}
    usual |= {key: SIZES[key][0] for key in keys if SIZES[key][0] is not None}
    if family in ("mixtral", "minimax_m2"):
        usual["num_local_experts"] = 8
    for key in keys:
        without = {name: value for name, value in usual.items() if name != key}
        for config in (without | {key: SIZES[key][1]}, without):
            write_folder(tmp_path, config)
            try:
                found = kvlane.inspect_model(tmp_path).weight_bytes // 4
            except kvlane.Error as error:
                found = str(error)
            if key in config or f"{key} is missing" not in str(found):
                assert (key, config.get(key), found) == (
                    key,
                    config.get(key),
                    count_elements(tmp_path),
                )


@pytest.mark.parametrize("kv_heads", [8, 16])
def test_the_files_choose_between_transformers_default_and_a_head_each(tmp_path, kv_heads):
    config = make_config("mistral", num_attention_heads=16, num_key_value_heads=kv_heads)
    tensors = make_weights(config)
    write_folder(tmp_path, {k: v for k, v in config.items() if k != "num_key_value_heads"}, tensors)
    kvlane.load_shard(tmp_path, tp_size=2).save(tmp_path / "shard")
    assert_holds(kvlane.load_shard(tmp_path / "shard"), expected_shard(config, tensors, 0, 2))


ABSENT = object()
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "factor": 4, **TRAINED}
OUTER = {"original_max_position_embeddings": 32}
UNSTATED = "dtype rms_norm_eps hidden_act rope_parameters max_position_embeddings sliding_window"
WIDE = {"num_attention_heads": 24, "num_key_value_heads": 8}


@pytest.mark.parametrize(
    ("family", "options", "changes"),
    [
        ("mistral", {}, {"sliding_window": 8, "layer_types": MIXED}),
        ("mistral", {}, {"sliding_window": 8, "layer_types": ["full_attention"] * 3}),
        ("mistral", {}, {"sliding_window": 8, "use_sliding_window": False}),
        ("mistral", WIDE, dict.fromkeys(["num_key_value_heads", *UNSTATED.split()], ABSENT)),
        ("qwen3", {}, {"use_sliding_window": True, "sliding_window": 8, "layer_types": MIXED}),
        ("qwen3", {}, dict.fromkeys(["head_dim", *UNSTATED.split()], ABSENT)),
        ("qwen2", {}, {"sliding_window": 8, "max_window_layers": 0, "layer_types": ABSENT}),
        ("qwen2", {}, {"rope_parameters": YARN, **OUTER}),
        ("qwen2", {}, {"rope_scaling": YARN | {"truncate": None, "beta_fast": 0}}),
        ("qwen2", {}, {"rope_parameters": YARN | {"mscale": 2, "mscale_all_dim": 0.5}}),
        ("llama", {}, {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_slow": 2}}),
        ("llama", {}, {"rope_parameters": {"type": "llama3", **LLAMA3, **TRAINED}, **OUTER}),
        ("llama", {}, {"rope_theta": 100, "hidden_act": "swish", "pretraining_tp": 2}),
        ("llama", {}, {"sliding_window": 8, "pad_token_id": 1, "attention_dropout": 0.5}),
        ("llama", {}, {"tie_word_embeddings": True}),
    ],
)
def test_an_edited_config_computes_as_in_transformers(serve, tmp_path, family, options, changes):
    make_model(tmp_path, family, options)
    config = json.loads((tmp_path / "config.json").read_text()) | changes
    write_folder(tmp_path, {key: value for key, value in config.items() if value is not ABSENT})
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokens, scores = scores_of(serve(tmp_path), prompt_of(60))
    assert scores == pytest.approx(expected_scores(model, tokens), abs=1e-3)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *REFUSED.items(),
        ("hidden_act", "gelu"),
        ("partial_rotary_factor", 0.5),
        ("layer_types", ["full_attention", "chunked_attention"]),
        ("layer_types", ["full_attention"]),
        ("rope_scaling", "yarn"),
        ("rope_parameters", {"full_attention": {"rope_theta": 100}}),
        ("rope_parameters", {"rope_type": "longrope"}),
        ("rope_parameters", {"rope_type": "proportional"}),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, key, value):
    write_folder(tmp_path, make_config("mistral", **{key: value}))
    assert key in command("serve", "--port=0", f"--model={tmp_path}", status=2)
    if key in ("per_layer_config", "configuration_files"):
        with refused("unsupported", key):
            kvlane.create_shard(tmp_path)


def test_transformers_own_fp8_keys_are_followed_or_refused(tmp_path):
    def inspect_with(**keys):
        section = transformers.FineGrainedFP8Config(**keys).to_dict()
        return kvlane.inspect_model(
            write_folder(tmp_path, make_config(quantization_config=section))
        )

    assert inspect_with().schemes == [
        "FP8 weights per block of 128x128, dynamic activations in groups of 128"
    ]
    assert inspect_with(dequantize=True).schemes[0].endswith("wide activations")
    with refused("unsupported", "modules_to_convert"):
        inspect_with(modules_to_convert=["embed_tokens"])
