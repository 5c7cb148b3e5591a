"""Hand-offs between caches as vLLM lays them out. The engines check every value themselves."""

import pytest
import torch

from engine import hand_off, prompt_of, run
from layers import HEAD_SIZE, Mamba, attention, indexer, latent, set_scales

LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
TOKEN_VALUES = 2 * 2 * 4 * HEAD_SIZE  # Of two dense layers.


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_feeds_another(start, layout):
    prefill, decode = start(layout=layout), start(layout=LAYOUTS[LAYOUTS.index(layout) - 1])
    assert hand_off(prefill, decode, prompt_of(50)) == 1
    assert decode.received() == 49 * TOKEN_VALUES * 2


@pytest.mark.parametrize(("there", "here"), [(1, 4), (4, 2), (8, 1), (2, 8)])
def test_tp_block_size_and_dtype_differ(start, there, here):
    prefill = start(tp=there)
    fp8 = [attention(scales=(0.5, 0.25)), attention(scales=([1, 2, 0.5, 0.25], [2, 2, 4, 0.5]))]
    decode = start(fp8, tp=here, block_size=48, kv_cache_dtype="fp8")
    assert hand_off(prefill, decode, prompt_of(101)) == 1
    assert decode.received() == 100 * TOKEN_VALUES * max(1, here // 4)


def test_the_scales_follow_an_update(start):
    prefill = start([attention(scales=(0.5, 2.0))] * 2, kv_cache_dtype="fp8")
    decode = start([attention(scales=(4.0, 0.25))] * 2, kv_cache_dtype="fp8_e5m2")
    assert hand_off(prefill, decode, prompt_of(40)) == 1
    set_scales(prefill.ranks[0].layers["model.layers.1.attn"], 0.125, 0.5)
    set_scales(decode.ranks[0].layers["model.layers.0.attn"], 2.0, 8.0)
    assert hand_off(prefill, decode, prompt_of(40, seed=1), "after") == 1


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
def test_kernel_blocks_are_smaller_than_the_schedulers(start, layout):
    prefill = start(block_size=64, kernel_block_size=16, layout=layout)
    decode = start(block_size=96, kernel_block_size=32, layout=layout)
    assert hand_off(prefill, decode, prompt_of(150)) == 1


def test_v_is_narrower_than_k_and_a_layer_shares_anothers_cache(start):
    sharing = attention(head_size_v=16, kv_sharing_target_layer_name="model.layers.0.attn")
    layers = [attention(head_size_v=16), sharing]
    decode = start(layers, tp=2)
    assert hand_off(start(layers), decode, prompt_of(33)) == 1
    assert decode.received() == 32 * 4 * (HEAD_SIZE + 16) * 2


@pytest.mark.parametrize(("stored", "token_bytes"), [("auto", 1152), ("fp8", 576)])
def test_mla_is_sent_once_to_each_rank(start, stored, token_bytes):
    decode = start([latent(stored)] * 2, tp=2, block_size=32)
    assert hand_off(start([latent()] * 2, tp=4), decode, prompt_of(41)) == 1
    assert decode.received() == 2 * 40 * 2 * token_bytes


def test_sparse_mla_with_its_indexer_goes_from_four_ranks_to_one(start):
    layers = [indexer, latent("fp8_ds_mla")] * 2
    prefill, decode = (start(layers, tp=tp, block_size=64) for tp in (4, 1))
    assert hand_off(prefill, decode, prompt_of(100)) == 1
    assert decode.received() == 2 * (99 * 656 + 128 * 132)


@pytest.mark.parametrize(("there", "here"), [(1, 2), (8, 1)])
def test_opaque_pages_are_resharded_by_head(start, there, here):
    layers = [attention("CPU_ATTN")] * 2
    prefill, decode = (start(layers, tp=tp, layout="LBHNC") for tp in (there, here))
    assert hand_off(prefill, decode, prompt_of(40)) == 1


CPU_FP8 = {"layout": "LBHNC", "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("there", "here", "words"),
    [
        ({}, {"block_size": 32}, "block size is 16 there and 32 here"),
        ({}, {"layers": [attention()]}, "the number of planes|packing"),
        (CPU_FP8, {**CPU_FP8, "layers": [attention("CPU_ATTN", scales=(1.0, 0.5))]}, "scale"),
        ({}, {"model": {"vocab_size": 129}}, "vocabulary=128.* there and .*vocabulary=129"),
        ({}, {"model": {"rope_theta": 5e5}}, "rope_theta=10000. there"),
        ({"extra": {"model": "a"}}, {"extra": {"model": "b"}}, "model is .a. there and .b. here"),
        ({"extra": {"weights_version": "step-1"}}, {}, "weights version is .step-1"),
        ({"layers": [Mamba], "tp": 2}, {"layers": [Mamba]}, r"packing is .MAMBA2 bfloat16\[3, 8\]"),
    ],
)
def test_a_mismatch_fails_the_request_by_name(start, logged, there, here, words):
    opaque = {"layers": [attention("CPU_ATTN")], "layout": "LBHNC"}
    prefill, decode = start(**opaque | there), start(**opaque | here)
    assert hand_off(prefill, decode, prompt_of(40)) is None
    assert decode.outcomes("pull") == {"mismatch": 1}
    assert logged(words)


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_hybrid_of_full_sliding_and_recurrent_layers(start, prefix_caching, overlap):
    layers = [attention(), attention(per_layer_sliding_window=32), Mamba] * 2
    options = {"enable_prefix_caching": prefix_caching, "overlap": overlap, "tp": 2, "blocks": 128}
    prefill, decode = start(layers, max_num_batched_tokens=48, **options), start(layers, **options)
    # Around the ends of blocks and of the window.
    for tokens in (2, 16, 17, 32, 33, 47, 48, 49, 130):
        assert hand_off(prefill, decode, prompt_of(tokens, seed=tokens), f"r{tokens}") == 1
    assert hand_off(prefill, decode, prompt_of(150, seed=130), "longer") == 1


def test_only_a_window_is_sent(start):
    layers = [attention(per_layer_sliding_window=24)] * 2
    decode = start(layers, block_size=32, tp=2)
    assert hand_off(start(layers), decode, prompt_of(200)) == 1
    assert decode.received() == 23 * TOKEN_VALUES * 2


def test_attention_hits_the_prefix_cache_where_the_state_does_not(start):
    prefill, decode = (start([attention(), attention(), Mamba, Mamba]) for _ in range(2))
    assert hand_off(prefill, decode, prompt_of(70)) == 1
    first = decode.received()
    assert hand_off(prefill, decode, prompt_of(70), "again") == 1
    assert decode.received() - first == first - 64 * TOKEN_VALUES * 2


def test_no_stale_state_is_left_in_a_pulled_block(start):
    prefill, decode = (start([attention(), Mamba]) for _ in range(2))
    decode.add("request", prompt_of(20), prefill.prefill("request", prompt_of(20)))
    run(decode, until=lambda: decode.outcomes("pull"))
    blocks = decode.scheduler.kv_cache_manager.get_block_ids("request")
    groups = decode.ranks[0].plan.kv_cache_groups
    [table] = (t for t, g in zip(blocks, groups, strict=True) if "0" in g.layer_names[0])
    assert torch.isfinite(decode.ranks[0].views["model.layers.0.attn"][table]).all()


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_state_is_found_among_a_drafters_scratch_blocks(start, prefix_caching):
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    options = {"speculative_config": drafter, "enable_prefix_caching": prefix_caching}
    prefill, decode = (start([attention(), Mamba], **options) for _ in range(2))
    assert decode.ranks[0].needs["model.layers.1.attn"].manager_config.params.num_speculative_blocks
    for tokens in (17, 40):
        assert hand_off(prefill, decode, prompt_of(tokens, seed=tokens), f"r{tokens}") == 1
