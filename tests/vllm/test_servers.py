"""The real model on vLLM servers on the CPU, behind vllm-router."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from fixtures import free_port
from page import FLAG
from servers import PATIENCE_SECONDS, Server, die_with_parent

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PAD = "Here are some facts about geography, for a quiz that is held each year in spring. " * 4
QUESTIONS = [f"{land}! {PAD}What is its capital?" for land in ("France", "Japan", "Italy", "Egypt")]
ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class Program(Server):
    """A command that serves HTTP, with the processes that it starts."""

    def __init__(self, *command):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.process = subprocess.Popen(
            [*command, "--host=127.0.0.1", f"--port={port}"],
            env=os.environ | ENVIRONMENT,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )

    def is_up(self):
        assert self.process.poll() is None, "it has exited"
        with contextlib.suppress(OSError), self.open("/health"):
            return True
        return False

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def ended(self, kind, outcome):
        return self.metric(
            "vllm:kvlane_requests_total", f'kind="{kind}",model_name="smol",outcome="{outcome}"'
        )

    def prompt_tokens(self, source):
        return self.metric("vllm:prompt_tokens_by_source_total", f'source="{source}"')


def vllm(model, *arguments, **transfer):
    # In float32 no greedy choice hangs on how tokens were batched.
    flags = ["--dtype=float32", "--max-model-len=512", "--block-size=32"]
    flags += ["--kv-cache-memory-bytes=256M", "--served-model-name=smol"]
    if "--pipeline-parallel-size=2" in arguments:
        # On the CPU a later stage gets its buffers in a warm-up that only a compiled model has.
        flags += ["--compilation-config", json.dumps({"mode": 1, "backend": "eager"})]
    else:
        flags += ["--enforce-eager"]
    flags += ["--kv-transfer-config", json.dumps(FLAG | {"kv_load_failure_policy": "fail"} | transfer)]
    # The command `vllm serve` looks for a distribution of that name, which vllm-cpu isn't.
    module = "vllm.entrypoints.openai.api_server"
    return Program(sys.executable, "-m", module, "--model", model, *flags, *arguments)


@contextlib.contextmanager
def fleet(prefill, decode):
    with prefill, decode:
        eventually(lambda: prefill.is_up() and decode.is_up())
        flags = ["--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url]
        flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
        with Program("vllm-router", *flags, "--log-level=error") as router:
            eventually(router.is_up)
            yield router, prefill, decode


@pytest.fixture(scope="class")
def servers(real_model, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("mount") / "checkpoint"
    elsewhere.symlink_to(real_model)
    with fleet(vllm(real_model), vllm(elsewhere, kv_load_failure_policy="recompute")) as started:
        yield started


def chat(question, **options):
    messages = [{"role": "user", "content": question}]
    return {"model": "smol", "messages": messages, "temperature": 0, "max_tokens": 16, **options}


def answers(server, body, path=CHAT):
    return [c.get("text") or c["message"]["content"] for c in server.ask(path, body)["choices"]]


class TestOnePair:
    """In order: the last test kills prefill. Asked directly, prefill is one server on its own."""

    def test_the_output_is_one_servers(self, servers):
        router, prefill, decode = servers
        right = [answers(prefill, chat(question)) for question in QUESTIONS]
        assert "Paris" in right[0][0]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda q: answers(router, chat(q)), QUESTIONS)) == right

        eventually(lambda: decode.ended("pull", "ok") == prefill.ended("offer", "ok") == 4)
        assert decode.prompt_tokens("local_compute") == 4
        pulled = decode.prompt_tokens("external_kv_transfer")
        assert decode.metric("vllm:kvlane_received_bytes_total") >= pulled * 30 * 2 * 3 * 64 * 4 > 0

        chunks = list(router.stream(CHAT, chat(QUESTIONS[1])))
        assert ["".join(c["choices"][0]["delta"].get("content", "") for c in chunks)] == right[1]

    def test_samples_and_lists_of_prompts(self, servers):
        router, prefill, decode = servers
        before = decode.ended("pull", "ok")
        body = chat(f"Spain! {PAD}Name a city.", n=3, temperature=1, seed=5)
        assert answers(router, body) == answers(prefill, body)
        eventually(lambda: decode.ended("pull", "ok") == before + 3)
        eventually(lambda: prefill.metric("vllm:kvlane_pinned_requests") == 0)
        assert prefill.ended("offer", "expired") == 0

        body = {"model": "smol", "prompt": ["Once upon a", "Two and two"], "temperature": 0}
        second = prefill.prefill(TEXT, body)
        assert answers(decode, second, TEXT) == answers(prefill, body, TEXT)
        eventually(lambda: decode.metric("vllm:kvlane_declined_total", "other_prompt") == 1)

    def test_a_request_that_decode_refuses_is_released(self, servers):
        _, prefill, decode = servers
        before = prefill.ended("offer", "ok")
        with pytest.raises(urllib.error.HTTPError, match="400"):
            decode.ask(CHAT, prefill.prefill(CHAT, chat("Hello!")) | {"max_tokens": 9999})
        eventually(lambda: prefill.ended("offer", "ok") == before + 1)

    def test_a_prompt_without_its_media_is_not_recomputed(self, servers):
        _, prefill, decode = servers
        before = prefill.ended("offer", "ok")
        body = prefill.prefill(CHAT, chat("What is in this picture?"))
        body["kv_transfer_params"]["kvlane_prompt"] += "+media:" + "0" * 32  # The model takes none.
        with pytest.raises(urllib.error.HTTPError):
            decode.ask(CHAT, body)
        eventually(lambda: decode.ended("pull", "mismatch") == 1)
        eventually(lambda: prefill.ended("offer", "ok") == before + 1)

    def test_prefill_is_killed_midway(self, servers):
        router, prefill, decode = servers
        bodies = [chat(f"Question {i}. {PAD}Count to five.") for i in range(6)]
        right = [answers(prefill, body) for body in bodies]

        def through_router(body):
            with contextlib.suppress(urllib.error.HTTPError):  # It passes on a leg's failure.
                return answers(router, body)

        # Two pulls have begun, and the router's requests are at any stage.
        halfway = [prefill.prefill(CHAT, body) for body in bodies[:2]]
        with ThreadPoolExecutor(6) as pool:
            routed = [pool.submit(through_router, body) for body in bodies[2:]]
            offers = prefill.ended("offer", "ok")
            eventually(lambda: prefill.ended("offer", "ok") > offers)
            prefill.signal(signal.SIGSTOP)
            holds = decode.ended("hold", "ok")
            cut = [pool.submit(answers, decode, body) for body in halfway]
            eventually(lambda: decode.ended("hold", "ok") >= holds + 2)
            prefill.signal(signal.SIGKILL)
        assert [each.result() for each in cut] == right[:2]
        assert all(f.result() in (None, want) for f, want in zip(routed, right[2:], strict=True))
        assert decode.ended("pull", "peer_lost") >= 2
        eventually(lambda: decode.metric("vllm:kv_cache_usage_perc") == 0)
        assert answers(decode, bodies[5]) == right[5]


def test_from_two_pipeline_stages_to_three_tensor_parallel_ranks(real_model, tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdef" * 2)
    extra = {"secret_file": str(tmp_path / "secret"), "shared_memory": False}
    shapes = ("--pipeline-parallel-size=2", "--tensor-parallel-size=3")
    pair = (vllm(real_model, shape, kv_connector_extra_config=extra) for shape in shapes)
    with fleet(*pair) as (router, prefill, decode):
        for question in QUESTIONS[:2]:
            assert answers(router, chat(question)) == answers(prefill, chat(question))
        eventually(lambda: decode.ended("pull", "ok") == 2 * 3)
        assert decode.metric("vllm:kvlane_received_bytes_total", "tcp") > 0
        assert decode.prompt_tokens("local_compute") == 2


SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
HYBRIDS = {
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 32,
        "head_dim": 64,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128},
}


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_model_with_seeded_weights(family, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **HYBRIDS[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    lengths = (5, 33, 64, 65, 200)
    # With the CPU's custom kernels, one server's LFM2 depends on where a prompt's chunks end.
    flags = ("--skip-tokenizer-init", "--compilation-config", '{"custom_ops": ["none"]}')
    with vllm(tmp_path, *flags) as prefill, vllm(tmp_path, *flags) as decode:
        eventually(lambda: prefill.is_up() and decode.is_up())
        for tokens in lengths:
            body = {"model": "smol", "prompt": torch.randint(3, 512, [tokens]).tolist()}
            body |= {"temperature": 0, "max_tokens": 6, "logprobs": 0, "ignore_eos": True}
            body |= {"return_tokens_as_token_ids": True}
            [right] = prefill.ask(TEXT, body | {"cache_salt": "alone"})["choices"]
            [got] = decode.ask(TEXT, prefill.prefill(TEXT, body))["choices"]
            assert got["logprobs"]["tokens"] == right["logprobs"]["tokens"]
            chances = (each["logprobs"]["token_logprobs"] for each in (got, right))
            assert next(chances) == pytest.approx(next(chances), abs=1e-3)
        eventually(lambda: decode.ended("pull", "ok") == len(lengths))
        assert decode.prompt_tokens("local_compute") == len(lengths)
