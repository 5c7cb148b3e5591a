"""Whole servers on the small real model, behind SGLang's router, against one server's answers."""

import contextlib
import itertools
import json
import random
import shutil
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from programs import eventually
from sglang_servers import Sglang, generate, router

EXACT = "--dtype=float32"  # So that no batch or chunk changes the likeliest token.
PREFILL = EXACT, "--page-size=1", "--chunked-prefill-size=64"
DECODE = EXACT, "--page-size=16", "--disaggregation-decode-enable-radix-cache"
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
_seeds = itertools.count()


def new_prompt(tokens):
    """It shares no prefix with another, and can be continued only from all of its KV."""
    words = random.Random(next(_seeds)).sample(range(1000, 20000), tokens // 2 + 3)
    return (words * 2)[:tokens]


@pytest.fixture(scope="module")
def alone(real_model):
    with Sglang(real_model, "null", EXACT) as server:

        @cache
        def answer(prompt, tokens):
            eventually(server.is_up)
            return generate(server, list(prompt), tokens, return_logprob=True)

        yield lambda prompt, tokens=6: answer(tuple(prompt), tokens)


@contextlib.contextmanager
def start(model, prefill_flags, decode_flags):
    with contextlib.ExitStack() as stack:
        prefill = stack.enter_context(Sglang(model, "prefill", *prefill_flags))
        decode = stack.enter_context(Sglang(model, "decode", *decode_flags))
        flags = "--disable-retries", "--disable-circuit-breaker", "--disable-health-check"
        front = stack.enter_context(router(prefill, decode, *flags))
        yield SimpleNamespace(prefill=prefill, decode=decode, router=front, stack=stack)


def received(fleet):
    return fleet.decode.metric("sglang:kvlane_received_bytes_total")


def is_idle(server):
    """SGLang flushes only when no request holds a page, and stops itself if one has leaked."""
    with contextlib.suppress(urllib.error.HTTPError), server.open("/flush_cache", {}):
        return server.metric("sglang:kvlane_pinned_requests") == 0
    return False


def assert_same(fleet, alone, prompt, tokens=6):
    found, expected = (
        generate(fleet.router, prompt, tokens, return_logprob=True),
        alone(prompt, tokens),
    )
    assert found["output_ids"] == expected["output_ids"]
    found, expected = (
        [value for value, *_ in each["meta_info"]["output_token_logprobs"]]
        for each in (found, expected)
    )
    assert found == pytest.approx(expected, abs=2e-3)


def failure_of(fleet, prompt):
    with pytest.raises(urllib.error.HTTPError) as raised:
        generate(fleet.router, prompt, 2)
    return raised.value.read().decode()


class TestFromPagesOf1ToPagesOf16:
    @pytest.fixture(scope="class")
    def fleet(self, real_model, alone):
        with start(real_model, PREFILL, DECODE) as fleet:
            yield fleet

    @pytest.fixture(autouse=True)
    def nothing_stays_pinned(self, fleet):
        yield
        eventually(lambda: is_idle(fleet.prefill) and is_idle(fleet.decode))

    @pytest.mark.parametrize("tokens", [1, 16, 203])
    def test_the_answer_is_one_servers_and_the_kv_has_crossed(self, fleet, alone, tokens):
        before, timed = received(fleet), fleet.prefill.metric("sglang:kv_transfer_latency_ms_count")
        assert_same(fleet, alone, new_prompt(tokens))
        assert (received(fleet) - before) // TOKEN_BYTES == tokens
        assert fleet.prefill.metric("sglang:kv_transfer_latency_ms_count") == timed + 1

    def test_decodes_prefix_is_not_sent_again(self, fleet, alone):
        prompt = new_prompt(90)
        assert_same(fleet, alone, prompt)
        for again, sent in ((prompt[:64] + new_prompt(20), 20), (prompt[:64], 1)):
            before = received(fleet)
            assert_same(fleet, alone, again)
            assert (received(fleet) - before) // TOKEN_BYTES == sent

    def test_a_streamed_chat(self, fleet):
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": "default", "messages": messages, "temperature": 0, "max_tokens": 12}
        chunks = fleet.router.stream("/v1/chat/completions", body)
        assert "Paris" in "".join(
            each["choices"][0]["delta"].get("content") or "" for each in chunks
        )

    def test_32_requests_at_once_with_aborts_on_either_side(self, fleet, alone):
        prompts = [new_prompt(10 + 3 * i) for i in range(32)]
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": fleet.prefill.bootstrap_port}

        def ask(i):
            if i % 4:
                return generate(fleet.router, prompts[i], 6)["output_ids"]
            fields = address | {"bootstrap_room": 1000 + i, "rid": f"doomed {i}."}
            legs = [threads.submit(generate, each, prompts[i], 200, **fields) for each in servers]
            time.sleep(i / 8)
            first = i // 4 % 2
            for side in (first, 1 - first):  # As a router does, once one leg has ended.
                while not wait([legs[side]], 0.2).done:
                    servers[side].open("/abort_request", {"rid": fields["rid"]}).close()
            return legs[1].exception() or legs[1].result()["meta_info"]["finish_reason"]["type"]

        servers = fleet.prefill, fleet.decode
        with ThreadPoolExecutor(64) as threads:
            answers = list(threads.map(ask, range(32)))
        for i, answer in enumerate(answers):
            if i % 4:
                assert answer == alone(prompts[i])["output_ids"]
            else:
                assert answer == "abort" or isinstance(answer, urllib.error.HTTPError)

    def test_a_retracted_request_is_computed_again_by_prefill(self, fleet, alone):
        prompt, pulls = new_prompt(40), fleet.decode.ended("pull", "ok")
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(generate, fleet.router, prompt, 60)
            eventually(lambda: fleet.decode.ended("pull", "ok") > pulls)
            fleet.decode.ask("/pause_generation", {"mode": "retract"})
            fleet.decode.ask("/continue_generation", {})
        assert answer.result()["output_ids"] == alone(prompt, 60)["output_ids"]
        assert fleet.decode.ended("pull", "ok") == pulls + 2

    def test_kv_of_other_weights_is_refused_until_both_have_them(self, fleet, alone, real_model):
        update = "/update_weights_from_disk", {"model_path": str(real_model)}
        assert fleet.prefill.ask(*update)["success"]
        assert "default + update 1" in failure_of(fleet, new_prompt(20))
        eventually(lambda: is_idle(fleet.decode))
        assert fleet.decode.ask(*update)["success"]
        assert_same(fleet, alone, new_prompt(20))
        for server in (fleet.prefill, fleet.decode):
            server.ask("/update_weight_version", {"new_version": "v2"})
        assert_same(fleet, alone, new_prompt(20))

    def test_prefill_is_killed_and_restarted(self, fleet, alone, real_model):
        old, prompts = fleet.prefill, [new_prompt(150) for _ in range(6)]
        pulls, version = fleet.decode.ended("pull", "ok"), old.ask("/model_info")["weight_version"]
        with ThreadPoolExecutor(6) as threads:
            asked = [threads.submit(generate, fleet.router, each, 6) for each in prompts]
            eventually(lambda: fleet.decode.ended("pull", "ok") > pulls)
            old.signal(signal.SIGKILL)
        assert any(each.exception() for each in asked)
        for prompt, each in zip(prompts, asked, strict=True):
            assert each.exception() or each.result()["output_ids"] == alone(prompt)["output_ids"]
        ports = {"port": old.port, "bootstrap_port": old.bootstrap_port}
        new = Sglang(real_model, "prefill", *PREFILL, f"--weight-version={version}", **ports)
        fleet.prefill = fleet.stack.enter_context(new)
        eventually(new.is_up)
        assert_same(fleet, alone, prompts[-1])


@pytest.fixture(scope="module")
def untied_model(real_model, tmp_path_factory):
    """The same numbers. SGLang's Llama can't share its embedding between pipeline stages."""
    folder = shutil.copytree(real_model, tmp_path_factory.mktemp("untied"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(real_model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("there", "here"),
    [("--tp-size=3", "--pp-size=2"), ("--pp-size=2", "--tp-size=3")],
)
def test_other_tp_sizes_and_stages(untied_model, alone, there, here):
    with start(untied_model, [*PREFILL, there], [EXACT, "--page-size=16", here]) as fleet:
        for tokens in (7, 150):
            assert_same(fleet, alone, new_prompt(tokens))
        assert received(fleet) // TOKEN_BYTES == 157


def test_data_parallel_ranks_and_an_fp8_decode(real_model):
    fp8 = "--kv-cache-dtype=fp8_e4m3"
    with start(real_model, [*PREFILL, "--dp-size=2"], [EXACT, fp8]) as fleet:
        tokens = 0
        for city in ("Lisbon", "Oslo", "Nairobi", "Quito"):  # FP8 can't change so sure an answer.
            prompt = f"My friend Alice lives in {city}. " * 8 + "My friend Alice"
            found = generate(fleet.router, prompt, 6)
            assert found["text"].startswith(f" lives in {city}")
            tokens += found["meta_info"]["prompt_tokens"]
        assert received(fleet) // (TOKEN_BYTES // 4) == tokens
