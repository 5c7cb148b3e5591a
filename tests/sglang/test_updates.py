"""Whole servers take a trainer's weights, and are compared with their own cold start."""

import contextlib
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import kvlane
from programs import eventually
from sglang_servers import ADMIN, Sglang, generate, router
from steps import DOWN, PLAIN_FP8, offer_halves, write_steps

PROMPT = list(range(3, 40))


@pytest.fixture(scope="module")
def trainer():
    with kvlane.Agent(None) as agent:
        yield agent


def start(model, *flags):
    flags = "--skip-tokenizer-init", "--disable-radix-cache", *flags
    return Sglang(model, "null", *flags, **PLAIN_FP8)


def post(server, version, tickets, **payload):
    body = {"handler": "kvlane", "weight_version": version}
    return server.ask("/plugin_weight_update", body | {"payload": {"tickets": tickets, **payload}})


def update(server, trainer, version, tensors):
    return post(server, version, offer_halves(trainer, version, tensors, readers=1))


def sent(trainer):
    lines = trainer.metrics().splitlines()
    return sum(float(x.split()[-1]) for x in lines if x.startswith("kvlane_bytes_total"))


def digests(server):
    found = server.ask("/weights_checker", {"action": "raw_checksum"})
    ranks = enumerate(rank["checksums"] for rank in found["ranks"])
    return {(rank, *each) for rank, checksums in ranks for each in checksums.items()}


def answer(server, tokens=6):
    found = generate(server, PROMPT, tokens, return_logprob=True)["meta_info"]
    return found["weight_version"], found["output_token_logprobs"]


@contextlib.contextmanager
def rejected(status, words):
    with pytest.raises(urllib.error.HTTPError) as caught:
        yield
    text = caught.value.read().decode()
    assert (caught.value.code, words in text) == (status, True), text


@pytest.mark.parametrize(
    ("family", "quantization", "tp"),
    [
        ("qwen3", "fp8_channel", 2),
        ("qwen3", "fp8_block", 2),
        ("qwen3", "fp8_tensor", 1),
        ("qwen3_moe", None, 2),
    ],
)
def test_an_update_equals_a_cold_start_and_each_rank_reads_its_slices(
    tmp_path, trainer, family, quantization, tp
):
    folder, own, other = write_steps(tmp_path, family, quantization)
    with start(folder, f"--tp-size={tp}") as server:
        eventually(server.is_up)
        cold, (_, tokens) = digests(server), answer(server)
        update(server, trainer, "1", other)
        assert not digests(server) & cold
        assert answer(server)[1] != tokens
        before = sent(trainer)
        update(server, trainer, "2", own)
        stored = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        assert sent(trainer) - before == pytest.approx(stored, rel=0.03)
        assert (digests(server), answer(server)) == (cold, ("2", tokens))


class TestOneServer:
    @pytest.fixture(scope="class")
    def served(self, tmp_path_factory):
        folder, own, other = write_steps(tmp_path_factory.mktemp("steps"), "qwen3", "fp8_channel")
        with start(folder, "--tp-size=2") as server:
            eventually(server.is_up)
            yield SimpleNamespace(server=server, own=own, other=other, cold=answer(server)[1])

    @pytest.fixture(autouse=True)
    def has_other_weights(self, served, trainer):
        update(served.server, trainer, "1", served.other)

    def test_a_refused_update_changes_nothing(self, served, trainer):
        server, weights, before = served.server, served.own, answer(served.server)
        tickets = offer_halves(trainer, "2", weights)
        for version, given, payload, words in [
            (None, tickets, {}, "weight_version"),
            ("3", tickets, {}, "version"),
            ("2", tickets[:1], {}, "[kvlane mismatch]"),
            ("2", "text", {}, "ticket"),
            ("2", tickets, {"ranks": 1}, "it takes tickets and timeout_seconds"),
            ("2", tickets, {"timeout_seconds": -1}, "timeout_seconds"),
        ]:
            with rejected(400, words):
                post(server, version, given, **payload)
        without = {name: tensor for name, tensor in weights.items() if name != DOWN}
        for wrong in (without, weights | {DOWN: weights[DOWN].t().contiguous()}):
            with rejected(400, "down_proj"):
                update(server, trainer, "2", wrong)
        assert answer(server) == before

    def test_one_that_fails_midway_on_one_rank_stops_all_until_the_next(self, served, trainer):
        server, broken = served.server, served.own["lm_head.weight"].clone()
        broken[-1, -1] = torch.inf
        with rejected(400, "lm_head"):
            update(server, trainer, "2", served.own | {"lm_head.weight": broken})
        with rejected(503, "failed midway"):
            answer(server)
        update(server, trainer, "3", served.own)
        assert answer(server) == ("3", served.cold)

    def test_a_running_request_finishes_on_the_old_weights(self, served, trainer):
        server, body = served.server, {"input_ids": PROMPT, "sampling_params": {"temperature": 0}}
        body["sampling_params"] |= {"max_new_tokens": 80, "ignore_eos": True}
        expected, stream = server.ask("/generate", body), server.stream("/generate", body)
        next(stream)
        with ThreadPoolExecutor(1) as thread:
            updated = thread.submit(update, server, trainer, "2", served.own)
            *_, last = stream
        assert last["output_ids"] == expected["output_ids"]
        assert (last["meta_info"]["weight_version"], updated.result()["success"]) == ("1", True)
        assert answer(server) == ("2", served.cold)

    def test_it_works_in_a_callers_own_session(self, served, trainer):
        server = served.server
        server.ask("/pause_generation", {})
        server.ask("/begin_weight_update", {})
        update(server, trainer, "2", served.own)
        server.ask("/end_weight_update", {})
        server.ask("/continue_generation", {})
        assert answer(server) == ("2", served.cold)


def test_pipeline_stages_are_refused(tmp_path, trainer):
    folder, _, weights = write_steps(tmp_path, "qwen3", None)
    with start(folder, "--pp-size=2") as server:
        eventually(server.is_up)
        old = answer(server)
        with rejected(400, "--pp-size"):
            update(server, trainer, "1", weights)
        assert answer(server) == old


def test_one_call_updates_a_fleet_while_requests_go_on(real_model, trainer):
    old = load_file(real_model / "model.safetensors")
    new = {name: -x if ".15.self_attn.v_proj" in name else x for name, x in old.items()}
    flags, found = ("--dtype=float32", "--weight-version=0"), {"0": set(), "1": set()}

    def ask():
        reply = generate(front, "The capital of France is", 4, return_logprob=True)["meta_info"]
        scores = tuple(round(score, 3) for score, *_ in reply["output_token_logprobs"])
        found[reply["weight_version"]].add(scores)

    def ask_until(call):
        while not call.done():
            ask()

    with (
        Sglang(real_model, "prefill", *flags) as prefill,
        Sglang(real_model, "decode", *flags) as decode,
        router(prefill, decode) as front,
        ThreadPoolExecutor(3) as threads,
    ):
        ask()
        urls = {"prefill": [prefill.url], "decode": [decode.url]}
        call = threads.submit(kvlane.update_servers, trainer, "1", new, headers=ADMIN, **urls)
        list(threads.map(ask_until, [call] * 2))
        assert call.result() == {prefill.url: None, decode.url: None}
        ask()
        assert len(found["0"]) == len(found["1"]) == 1
        assert found["0"] != found["1"]

        update(prefill, trainer, "1", new)  # As when a call is repeated for another server's sake.
        ask()
        update(prefill, trainer, "2", old)
        with rejected(500, "weights"):
            ask()
