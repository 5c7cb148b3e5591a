"""Marked values between caches that differ."""

from unittest import mock

import pytest
import torch

import marks
import pools
from programs import eventually
from ranks import begin, hand_off, legs, settle

FP8 = {"dtype": torch.float8_e4m3fn, "scale": 0.25}
FAMILIES = [pools.mha, pools.mla, pools.swa, pools.gdn, pools.mamba2, pools.kda]
PAIRS = {
    "alike": ({}, {}),
    "pages of 1 to 16": ({"page": 1}, {"page": 16}),
    "pages of 64 to 1": ({"page": 64}, {"page": 1}),
    "TP 1 to 4": ({}, {"tp": 4}),
    "TP 4 to 2": ({"tp": 4}, {"tp": 2}),
    "two stages to one": ({"pp": 2, "tp": 2}, {}),
    "two stages to two": ({"pp": 2}, {"pp": 2, "tp": 2}),
    "one stage to two": ({}, {"pp": 2}),
}


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_chunked_prompt_arrives(start, family, pair):
    prefill = start("prefill", family, **PAIRS[pair][0])
    decode = start("decode", family, **PAIRS[pair][1])
    sending, receiving = legs(prefill, decode, 301)
    hand_off(sending, receiving, 100, 200, 290)
    marks.check(receiving)
    first, *others = (token - sending.request.first_token for token in receiving.first_tokens())
    assert first == 0  # The row of prefill's first rank.
    assert set(others) <= set(range(prefill.tp))
    assert prefill.pinned_blocks() == decode.pinned_blocks() == 0


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tokens", [1, 16, 17])
def test_a_short_prompt_arrives(start, family, tokens):
    sending, receiving = legs(start("prefill", family), start("decode", family, page=4), tokens)
    hand_off(sending, receiving)
    marks.check(receiving)


@pytest.mark.parametrize("family", [pools.mha, pools.swa, pools.gdn])
@pytest.mark.parametrize(
    ("there", "here"),
    [({}, FP8), (FP8, {}), (FP8, FP8 | {"scale": 0.5}), ({"scale": 0.5}, {"dtype": torch.float16})],
)
def test_dtypes_and_scales_are_converted(start, family, there, here):
    prefill, decode = start("prefill", family, **there), start("decode", family, tp=2, **here)
    sending, receiving = legs(prefill, decode, 70)
    hand_off(sending, receiving, 32)
    marks.check(receiving)


def test_a_latent_is_converted_unless_it_has_a_scale(start):
    prefill = start("prefill", pools.mla)
    sending, receiving = legs(prefill, start("decode", pools.mla, dtype=FP8["dtype"]), 70)
    hand_off(sending, receiving)
    marks.check(receiving)
    _, receiving = legs(prefill, start("decode", pools.mla, **FP8), 70)
    receiving.allocate()
    settle(receiving)
    assert "scaled latent" in receiving.failure()


def test_the_metadata_crosses_once(start):
    sending, receiving = legs(start("prefill", pools.mla, pp=2), start("decode", pools.mla), 10)
    [rank] = receiving.ranks
    with mock.patch.object(rank.manager._stats, "received") as received:
        hand_off(sending, receiving)
    metadata = sum(rank.metadata.get_buf_infos()[2])
    assert received.call_args.args[1] == 10 * pools.LAYERS * 80 * 2 + metadata


@pytest.mark.parametrize("family", [pools.mha, pools.swa, pools.gdn])
def test_a_chunk_arrives_before_the_next_is_computed(start, family):
    sending, receiving = legs(start("prefill", family), start("decode", family), 300)
    begin(sending, receiving)
    sending.send(128)
    eventually(lambda: marks.arrived_tokens(receiving) == 128)


@pytest.mark.parametrize("family", [pools.mha, pools.mla, pools.gdn])
@pytest.mark.parametrize("prefix", [32, 96])
def test_decodes_cached_prefix_is_left_alone(start, family, prefix):
    prefill, decode = start("prefill", family, page=64), start("decode", family)
    sending, receiving = legs(prefill, decode, 96)
    hand_off(sending, receiving, prefix=prefix)
    marks.check(receiving, prefix)
    assert receiving.first_tokens() == [sending.request.first_token]


@pytest.mark.parametrize("family", [pools.mha, pools.mla])
def test_a_draft_has_its_cache_handed_off(start, family):
    prefill = start("prefill", family, draft=family, pp=2, page=1)
    decode = start("decode", family, draft=family, tp=2, **(FP8 if family is pools.mha else {}))
    sending, receiving = legs(prefill, decode, 70)
    prefill.ranks()[0].metadata.output_hidden_states.fill_(7)
    hand_off(sending, receiving, 32)
    marks.check(receiving)
    assert all(rank.metadata.output_hidden_states.sum() == 7 * 256 for rank in receiving.ranks)


def test_a_draft_on_decode_alone_needs_its_option(start):
    prefill = start("prefill", pools.mha)
    _, receiving = legs(prefill, start("decode", pools.mha, draft=pools.mha), 20)
    receiving.allocate()
    settle(receiving)
    assert "the number of layers" in receiving.failure()

    decode = start("decode", pools.mha, draft=pools.mha, options={"drafts": False})
    sending, receiving = legs(prefill, decode, 20)
    hand_off(sending, receiving)
    marks.check(receiving, has_drafts=False)


def test_a_model_with_more_caches_than_layers_loses_none_as_a_drafts(start):
    sizes = {"json_model_override_args": '{"num_hidden_layers": 2, "num_attention_layers": 4}'}
    options = {"options": {"drafts": False}, **sizes}
    prefill, decode = (start(mode, pools.mha, **options) for mode in ("prefill", "decode"))
    sending, receiving = legs(prefill, decode, 20)
    hand_off(sending, receiving)
    marks.check(receiving)


@pytest.mark.parametrize(("there", "here"), [(0, 1), (1, 0)])
def test_each_rank_of_data_parallel_attention_has_its_own_requests(start, there, here):
    prefill, decode = start("prefill", pools.mha, dp=2, tp=2), start("decode", pools.mha, dp=2)
    sending, receiving = legs(prefill, decode, 70, from_dp_rank=there, dp_rank=here)
    hand_off(sending, receiving)
    marks.check(receiving)
