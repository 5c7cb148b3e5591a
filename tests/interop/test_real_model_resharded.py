"""The real model's KV, from BF16 blocks of 16 on one rank to FP8 blocks of 64 on several."""

import contextlib

import pytest
import torch
import transformers

import kvlane
from paged_model import PagedModel, first_available_model
from test_real_model import NEW_TOKENS, PREFILL_BLOCKS, PROMPT

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize("shared_memory", [True, False])
def test_decode_generates_from_a_resharded_converted_stream(shared_memory, capsys):
    name = first_available_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT).input_ids
    length = len(prompt) - 1
    prefill = PagedModel(name, torch.bfloat16, PREFILL_BLOCKS)
    decode = PagedModel(name, FP8, [5, 2], head_major=True, block_size=64)
    size = 3 if decode.heads % 3 == 0 else 2  # SmolLM2 has 3 KV heads.

    with contextlib.ExitStack() as stack:
        caches = [prefill.cache(), *(decode.cache(rank, size) for rank in range(size))]
        sender, *ranks = (
            stack.enter_context(kvlane.Agent(c, shared_memory=shared_memory, lease_seconds=600))
            for c in caches
        )
        offer = sender.offer("story", PREFILL_BLOCKS, length, token_ids=prompt, ready=False)
        pulls = [
            rank.pull(offer.ticket, [5, 2], length, token_ids=prompt, timeout_seconds=600)
            for rank in ranks
        ]
        prefill.written = lambda layer: offer.mark_ready(layer=layer)
        prefill.step(prompt[:-1])
        for handle in (*pulls, offer):
            handle.wait(60)
    decode.length = length

    # The same conversion by PyTorch, into a cache that was never handed anywhere.
    local = PagedModel(name, FP8, range(8))
    local.length = length
    blocks, offsets = prefill.slots(0, length)
    wide = prefill.bytes[:, :, blocks, offsets].contiguous().view(torch.bfloat16).float()
    narrow = (wide / torch.tensor(local.scales).view(1, 2, 1, 1, 1)).clamp(-448, 448).to(FP8)
    blocks, offsets = local.slots(0, length)
    local.bytes[:, :, blocks, offsets] = narrow.view(torch.uint8)

    assert decode.stored() == local.stored()
    assert sum(pull.bytes for pull in pulls) == len(prefill.stored()) // 2
    generated = decode.generate(prompt[-1], NEW_TOKENS)
    assert generated == local.generate(prompt[-1], NEW_TOKENS)
    with capsys.disabled():
        print(f"\n{name}, BF16 at TP 1 to FP8 at TP {size}: {tokenizer.decode(generated)!r}")
