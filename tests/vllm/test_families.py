"""Today's kinds of cache, with vLLM's own specs. The engines check every value themselves."""

import re
from pathlib import Path

import pytest
import vllm
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager

import kvlane
from engine import hand_off, prompt_of, run
from families import (
    DEEPSEEK_V4,
    LONG,
    chunked,
    compressed,
    gated_delta_net,
    kda,
    mamba2,
    ring,
    window,
)
from kvlane.vllm._groups import KINDS, REFUSED
from layers import HEAD_SIZE, Latent, attention, latent


@pytest.mark.parametrize("stored", ["auto", "fp8_ds_mla"])
@pytest.mark.parametrize(("there", "here"), [(1, 2), (4, 1)])
def test_deepseek_v4(start, stored, there, here):
    prefill, decode = (
        start(DEEPSEEK_V4, tp=tp, kv_cache_dtype=stored, overlap=True, **LONG)
        for tp in (there, here)
    )
    # Around the ends of entries, of windows and of blocks.
    for tokens in (2, 5, 128, 129, 130, 257, 643):
        assert hand_off(prefill, decode, prompt_of(tokens, seed=tokens), f"r{tokens}") == 1
    assert hand_off(prefill, decode, prompt_of(900, seed=643), "longer") == 1


def test_a_ring_and_a_replayed_window_come_whole_after_a_prefix_hit(start):
    layers = [window(bounded_replay=True), compressed(2), ring] * 2
    prefill, decode = (start(layers, tp=tp, **LONG) for tp in (2, 1))
    assert hand_off(prefill, decode, prompt_of(600)) == 1
    first = decode.received()
    # Decode's hit ends within the window.
    assert hand_off(prefill, decode, prompt_of(550), "hit") == 1
    assert decode.received() - first < first / 1.5


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize(("there", "here"), [(1, 4), (4, 2), (2, 1)])
@pytest.mark.parametrize(
    "state", [gated_delta_net, kda, mamba2(1), mamba2(4)], ids=["qwen3.5", "kda", "one", "four"]
)
def test_a_recurrent_state_goes_between_any_tp_sizes(start, state, there, here, prefix_caching):
    layers, options = [state] * 3 + [attention(heads=2)], {"enable_prefix_caching": prefix_caching}
    model = {"num_key_value_heads": 2}
    prefill, decode = (start(layers, model, tp=tp, blocks=128, **options) for tp in (there, here))
    for tokens in (2, 17, 100):
        assert hand_off(prefill, decode, prompt_of(tokens, seed=tokens), f"r{tokens}") == 1


def test_a_convolutions_state_may_be_laid_out_either_way(start, monkeypatch):
    def lay_out(order):
        monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: order)

    layers = [gated_delta_net, attention()]
    lay_out("DS")
    prefill = start(layers, tp=2)
    params = prefill.prefill("request", prompt_of(40))
    lay_out("SD")
    decode = start(layers)
    decode.add("request", prompt_of(40), params)
    run(decode)
    assert decode.computed["request"] == 1


@pytest.mark.parametrize(("tokens", "in_chunk"), [(40, 39), (65, 0), (66, 1), (150, 21)])
def test_chunked_local_attention_sends_its_last_chunk(start, tokens, in_chunk):
    options = {"disable_hybrid_kv_cache_manager": False}
    prefill = start([attention(), chunked], max_num_batched_tokens=48, **options)
    decode = start([attention(), chunked], tp=2, block_size=32, **options)
    assert hand_off(prefill, decode, prompt_of(tokens)) == 1
    assert decode.received() == (tokens - 1 + in_chunk) * 2 * 4 * HEAD_SIZE * 2


def dealt(size, run=1, **options):
    return {"decode_context_parallel_size": size, "cp_kv_cache_interleave_size": run, **options}


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ({}, dealt(2, tp=4)),
        (dealt(4, 4, tp=8), {"tp": 2, "block_size": 48}),
        (dealt(2, 16, tp=4), dealt(4, 2, tp=8, block_size=32, kv_cache_dtype="fp8")),
        (dealt(2, 8, tp=4), dealt(2, 8, tp=8)),
    ],
)
def test_context_parallelism(start, there, here):
    model = {"num_key_value_heads": 2}
    layers = [attention(heads=2, scales=(1.0, 1.0))] * 2
    prefill, decode = start(layers, model, **there), start(layers, model, **here)
    for tokens in (2, 33, 150):
        assert hand_off(prefill, decode, prompt_of(tokens, seed=tokens), f"r{tokens}") == 1
    assert hand_off(prefill, decode, prompt_of(190, seed=150), "longer") == 1


def test_context_parallelism_deals_a_latent_and_splits_a_state(start):
    layers, model = [latent(), kda], {"num_key_value_heads": 1}
    options = {"enable_prefix_caching": False}
    prefill = start(layers, model, **dealt(2, tp=2), **options)
    decode = start(layers, model, **dealt(2, 4, tp=4), **options)
    assert hand_off(prefill, decode, prompt_of(100)) == 1


def test_a_drafters_cache_has_its_own_number_of_heads(start, model_folder):
    def draft(config, name):
        layer = attention(heads=1)(config, name)
        layer.is_draft_layer = True
        return layer

    small = str(model_folder(num_key_value_heads=1, num_hidden_layers=1))
    drafter = {"method": "eagle", "model": small, "num_speculative_tokens": 2}
    prefill, decode = (
        start([attention(), attention(), draft], tp=tp, speculative_config=dict(drafter))
        for tp in (4, 2)
    )
    for tokens in (17, 100):
        assert hand_off(prefill, decode, prompt_of(tokens, seed=tokens), f"r{tokens}") == 1


def test_a_group_that_is_refused_says_why(start):
    class Cross(Latent):
        def get_kv_cache_config(self, config):
            return CrossAttentionManager.layer_config(super().get_kv_cache_config(config).spec)

    with pytest.raises(kvlane.Error, match="has a CrossAttentionManager: it holds an encoder's"):
        start([Cross], enable_prefix_caching=False)


def classes_from(*roots):
    """By their source, since most models can't be imported without a GPU."""
    bases = {}
    for path in Path(vllm.__file__).parent.rglob("*.py"):
        for name, listed in re.findall(r"^ *class (\w+)\(([^)]*)\)", path.read_text(), re.M):
            bases.setdefault(name, set()).update(re.findall(r"[\w.]+", listed))
    found = set(roots)
    while more := {name for name, own in bases.items() if own & found} - found:
        found |= more
    return found - set(roots)


# Each was read. It says how a page is laid out, which the connector reads or copies whole.
PAGE_SPECS = """
    AttentionSpec ComponentSpec ConvComponentSpec MultiComponentSpec NVFP4AttentionSpec
    SdsaCoreSpec SdsaIndexerSpec SelfAddressedMLASpec
"""


def test_every_manager_and_spec_is_supported_or_refused_for_a_reason():
    names = classes_from("SingleTypeKVCacheManager", "KVCacheSpec")
    assert {"CircularBufferManager", "MambaSpec", "HiSparseHotManager"} <= names
    public = {name for name in names if not name.startswith("_")}
    assert public - KINDS.keys() - REFUSED.keys() - set(PAGE_SPECS.split()) == set()
