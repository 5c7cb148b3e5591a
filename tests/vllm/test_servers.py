"""The real model on vLLM servers on the CPU, behind vllm-router."""

import contextlib
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from programs import eventually
from vllm_servers import CHAT, TEXT, fleet
from whole import PAD, vllm

QUESTIONS = [f"{land}! {PAD}What is its capital?" for land in ("France", "Japan", "Italy", "Egypt")]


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
