"""Whole servers, and how their output is compared with one server's."""

import pytest
import torch
import transformers

import vllm_servers
from page import FLAG
from vllm_servers import TEXT

PAD = "Here are some facts about geography, for a quiz that is held each year in spring. " * 4
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
LFM2 = {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128}
# With the CPU's custom kernels, one server's LFM2 depends on where a prompt's chunks end.
SEEDED = ("--skip-tokenizer-init", "--compilation-config", '{"custom_ops": ["none"]}')


def vllm(model, *arguments, env=None, **transfer):
    flag = FLAG | {"kv_load_failure_policy": "fail"} | transfer
    # In float32 no greedy choice hangs on how tokens were batched.
    flags = "--dtype=float32", "--max-model-len=512"
    return vllm_servers.vllm(model, flag, *flags, *arguments, env=env)


def write_seeded(folder, family, seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SMALL | config)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def completion(tokens, **options):
    """Of those token ids, or of so many random ones."""
    prompt = torch.randint(3, 512, [tokens]).tolist() if isinstance(tokens, int) else tokens
    body = {"model": "smol", "prompt": prompt, "temperature": 0, "max_tokens": 6, "logprobs": 0}
    return body | {"ignore_eos": True, "return_tokens_as_token_ids": True} | options


def alone(server, body):
    return server.ask(TEXT, body | {"cache_salt": f"alone {torch.rand(())}"})


def assert_same(got, right, tolerance=1e-3):
    got, right = (each["choices"][0]["logprobs"] for each in (got, right))
    assert got["tokens"] == right["tokens"]
    assert got["token_logprobs"] == pytest.approx(right["token_logprobs"], abs=tolerance)
