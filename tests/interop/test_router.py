"""The real model behind vllm-router, unmodified, and through the openai client."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from fixtures import free_port
from programs import ADDRESS, Program, eventually
from servers import Server
from serving import CHAT, await_idle

FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8", "served_model_name": "smol", "threads": 1}
QUESTIONS = [f"What is the capital of {land}?" for land in ("France", "Japan", "Italy", "Egypt")]


def client_of(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0)


def chat(client, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model="smol", messages=messages, temperature=0, max_tokens=12, **options
    )


@pytest.fixture(scope="module")
def alone(real_model):
    with Server(model=real_model, role="both", **FP8) as server:
        yield client_of(server.url)


@pytest.fixture
def fleet(serve, real_model):
    prefills = [serve(real_model, role="prefill", **FP8) for _ in range(2)]
    decodes = [serve(real_model, role="decode", block_size=size, **FP8) for size in (16, 64)]
    command = [Path(sys.executable).with_name("vllm-router"), "--vllm-pd-disaggregation"]
    command += ["--policy", "round_robin", *ADDRESS, "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", str(free_port()), "--log-level", "error"]
    command += ["--prefill-policy", "round_robin", "--decode-policy", "round_robin"]
    for flag, servers in (("--prefill", prefills), ("--decode", decodes)):
        command += [word for server in servers for word in (flag, server.url)]
    with Program(*command) as router:
        eventually(router.is_up)
        yield client_of(router.url), prefills, decodes


def test_the_router_balances_two_prefills_and_two_decodes(fleet, alone):
    client, prefills, decodes = fleet
    right = [chat(alone, question).choices[0].message.content for question in QUESTIONS]
    assert "Paris" in right[0]
    assert [model.id for model in client.models.list()] == ["smol"]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda question: chat(client, question), QUESTIONS))
    assert [reply.choices[0].message.content for reply in replies] == right
    chunks = list(chat(client, QUESTIONS[1], stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == right[1]
    assert chunks[-1].usage.prompt_tokens == replies[1].usage.prompt_tokens

    options = {"model": "smol", "prompt": "Once upon a time", "seed": 3, "logprobs": 2, "stop": "."}
    [routed], [direct] = (each.completions.create(**options).choices for each in (client, alone))
    assert (routed.text, routed.logprobs.tokens) == (direct.text, direct.logprobs.tokens)
    # The router writes the numbers anew.
    assert routed.logprobs.token_logprobs == pytest.approx(
        direct.logprobs.token_logprobs, abs=1e-12
    )
    for prefill in prefills:
        assert prefill.metric("kvlane_bytes_total", "sent") > 0
    for decode in decodes:
        handed = decode.metric("kvlane_server_hand_offs_total", "pulled")
        assert decode.metric("kvlane_server_prompt_tokens_total", "computed") == handed > 0
    await_idle(*prefills, *decodes)


def test_a_prefill_is_killed_behind_the_router(fleet, alone):
    client, (victim, survivor), decodes = fleet
    right = {q: chat(alone, q).choices[0].message.content for q in QUESTIONS}

    def ask(question):
        # The router may pass on the failure of a leg that was cut.
        with contextlib.suppress(openai.InternalServerError):
            assert chat(client, question).choices[0].message.content == right[question]
            return 1
        return 0

    with ThreadPoolExecutor(4) as pool:
        answered = pool.map(ask, QUESTIONS * 3)
        eventually(lambda: victim.metric("kvlane_requests_total", "offer") > 0)
        victim.process.kill()
        assert sum(answered) >= 6
    await_idle(survivor, *decodes)


def test_the_clients_errors_have_their_classes(alone):
    with pytest.raises(openai.BadRequestError, match="top_p must be"):
        chat(alone, "Hi!", top_p=2)
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        alone.completions.create(model="other", prompt="Hi!")


def test_from_bf16_at_tp_1_to_fp8_at_tp_3(serve, real_model):
    prefill = serve(real_model, role="prefill")
    options = {"kv_cache_dtype": "fp8", "tp": 3, "block_size": 64, "on_hand_off_failure": "fail"}
    decode = serve(real_model, role="decode", **options)
    body = {
        "messages": [{"role": "user", "content": QUESTIONS[0]}],
        "temperature": 0,
        "max_tokens": 7,
    }
    reply = decode.ask(CHAT, prefill.prefill(CHAT, body))
    assert reply["choices"] == prefill.ask(CHAT, body)["choices"]
    assert (
        decode.metric("kvlane_bytes_total")
        == (reply["usage"]["prompt_tokens"] - 1) * 30 * 2 * 3 * 64
    )
