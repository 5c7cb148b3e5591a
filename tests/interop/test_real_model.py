"""One process computes a prompt's KV, and another generates from it without seeing the prompt."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import transformers

import kvlane
from paged_model import PagedModel, first_available_model, load

PROMPT = (
    "The lighthouse keeper had three boats, named Petrel, Marigold and Old Thunder. Petrel was "
    "red, Marigold was green, and Old Thunder was black with a white stripe. Every morning he took "
    "the green one out to the reef, and every evening he wrote down what he had seen. One day a "
    "visitor asked him about his boats, and he said: the"
)
NEW_TOKENS = 8
PREFILL_BLOCKS = [19, 3, 27, 8, 30, 11, 0, 22]
DECODE_BLOCKS = [5, 31, 14, 2, 25, 9, 17, 6]

offers = []  # In the prefill process.


def prefill(name, dtype, tokens):
    model = PagedModel(name, dtype, PREFILL_BLOCKS)
    model.step(tokens)
    offers.append(
        kvlane.Agent(model.cache(), lease_seconds=600).offer("story", PREFILL_BLOCKS, len(tokens))
    )
    return offers[-1].ticket, model.stored()


def wait_for_offer():
    offers.pop().wait(60)


def decode(name, dtype, ticket, length, last_token, shared_memory):
    # Over TCP it also has another layout than prefill.
    model = PagedModel(name, dtype, DECODE_BLOCKS, head_major=not shared_memory)
    with kvlane.Agent(model.cache(), shared_memory=shared_memory) as agent:
        pull = agent.pull([ticket], DECODE_BLOCKS, length)
        pull.wait()
    model.length = length
    return pull.transport, model.stored(), model.generate(last_token, NEW_TOKENS)


def in_one_process(name, dtype, prompt):
    model = PagedModel(name, dtype, range(8))
    model.step(prompt[:-1])
    return model.stored(), model.generate(prompt[-1], NEW_TOKENS)


@pytest.fixture(scope="module")
def name():
    return first_available_model()


@pytest.fixture(scope="module")
def prompt(name):
    return transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids


@pytest.fixture(scope="module")
def processes():
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as first, ProcessPoolExecutor(1, spawn) as second:
        for process in (first, second):
            process.submit(first_available_model)  # Both load it while this process computes.
        yield first, second


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_decode_generates_what_one_process_would(name, prompt, processes, dtype, capsys):
    stored, tokens = in_one_process(name, dtype, prompt)
    prefill_process, decode_process = processes
    for shared_memory, expected_transport in [(True, "ucx shared memory"), (False, "ucx tcp/lo")]:
        ticket, sent = prefill_process.submit(prefill, name, dtype, prompt[:-1]).result()
        transport, received, generated = decode_process.submit(
            decode, name, dtype, ticket, len(prompt) - 1, prompt[-1], shared_memory
        ).result()
        prefill_process.submit(wait_for_offer).result()
        assert transport == expected_transport
        assert sent == received == stored
        assert generated == tokens
    with capsys.disabled():
        text = transformers.AutoTokenizer.from_pretrained(name).decode(tokens)
        print(f"\n{name}, {dtype}, {len(prompt) - 1} tokens, {len(stored)} bytes: {text!r}")


def test_the_paged_model_is_the_real_one_and_depends_on_its_cache(name, prompt):
    _, tokens = in_one_process(name, torch.float32, prompt)
    model = load(name)
    model.set_attn_implementation("sdpa")
    with torch.inference_mode():
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=NEW_TOKENS).logits
    assert logits[0].argmax(-1).tolist() == tokens

    nothing_pulled = PagedModel(name, torch.float32, DECODE_BLOCKS)
    nothing_pulled.length = len(prompt) - 1
    assert nothing_pulled.generate(prompt[-1], NEW_TOKENS) != tokens
