"""The real model as `weights quantize` writes it, and how others' output of it is judged."""

import statistics
from pydoc_data.topics import topics

import transformers

import kvlane
from servers import Server

TEXT = "/v1/completions"
QUANTIZATIONS = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"]


def prose(model, tokens=128):
    """The ids of a text that comes with Python."""
    text = " ".join(topics["objects"].split())
    return transformers.AutoTokenizer.from_pretrained(model).encode(text)[:tokens]


def quantize(model, out, quantization):
    # Its q and k end within a block, which vLLM and SGLang refuse.
    ignore = ["self_attn"] if quantization == "fp8_block" else None
    kvlane.quantize_model(model, out, quantization=quantization, ignore=ignore)
    return out


def prompt_scores(server, prompt):
    """The log-probabilities of all its tokens but the first."""
    body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 1}
    return server.ask(TEXT, body)["choices"][0]["logprobs"]["token_logprobs"][1 : len(prompt)]


def distance_from_kvlane(folder, prompt, scores):
    """The mean difference from the log-probabilities of `kvlane serve`, with wide activations."""
    with Server(model=folder, execution="weight_only", kv_cache_dtype="float32") as server:
        ours = prompt_scores(server, prompt)
    return statistics.fmean(abs(a - b) for a, b in zip(ours, scores, strict=True))
