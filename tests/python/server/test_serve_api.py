"""OpenAI's routes, on the seeded model, whose token ids are bytes."""

import collections
import json
import math
import shutil
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import Server
from serving import CHAT, GREEDY, TEXT, answer, prompt_of, rejected


@pytest.fixture(scope="module")
def server(seeded):
    with Server(model=seeded, served_model_name="tiny", cache_tokens=2048) as started:
        yield started


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def test_a_completion_has_openais_shape(server):
    reply = server.ask(TEXT, {"model": "tiny", "prompt": "héllo", **GREEDY}, {"X-Request-Id": "r1"})
    [choice] = reply["choices"]
    assert (reply["id"], reply["object"], reply["model"]) == ("cmpl-r1", "text_completion", "tiny")
    assert choice["prompt_token_ids"] == list("héllo".encode())
    assert (choice["text"], choice["finish_reason"]) == (text_of(choice["token_ids"]), "length")
    usage = [reply["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion", "total")]
    assert usage == [6, 12, 18]
    assert [model["id"] for model in server.ask("/v1/models")["data"]] == ["tiny"]
    assert server.ask("/health?probe=1")["status"] == "ok"


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_has_the_same_text_in_whole_characters(server, seed):
    body = {**GREEDY, "prompt": "x", "temperature": 3, "seed": seed, "max_tokens": 400}
    *chunks, last = server.stream(TEXT, {**body, "stream_options": {"include_usage": True}})
    choices = [chunk["choices"][0] for chunk in chunks]
    tokens = [token for choice in choices for token in choice["token_ids"]]
    assert "".join(choice["text"] for choice in choices) == text_of(tokens)
    assert server.ask(TEXT, body)["choices"][0]["text"] == text_of(tokens)
    assert [choice["finish_reason"] for choice in choices] == [None] * 400 + ["length"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 400)


def test_a_stop_string_ends_the_text_and_no_part_of_it_is_sent(server):
    body = {**GREEDY, "prompt": "x", "temperature": 1, "seed": 5, "max_tokens": 100}
    text = server.ask(TEXT, body)["choices"][0]["text"]
    body["stop"] = [text[:2] + "never", text[30:33]]
    [choice] = server.ask(TEXT, body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text[: text.index(text[30:33])], "stop")
    assert len(choice["token_ids"]) < 60
    assert "".join(c["choices"][0]["text"] for c in server.stream(TEXT, body)) == choice["text"]
    unfinished = server.ask(TEXT, {**body, "stop": text[-2:] + "never"})["choices"][0]
    assert (unfinished["text"], unfinished["finish_reason"]) == (text, "length")
    held, free = (
        server.ask(TEXT, {**body, "stop": stop, "logprobs": 0})["choices"][0]["logprobs"]
        for stop in (text[:20] + "never", None)
    )
    assert held["text_offset"] == free["text_offset"]


def test_what_clients_send_for_nothing_counts_as_nothing(server):
    def chat(content):
        messages = [{"role": "assistant", "content": content}, {"role": "user", "content": "x"}]
        return server.ask(CHAT, {**GREEDY, "messages": messages})["prompt_token_ids"]

    assert chat(None) == chat("")
    assert server.ask(TEXT, {"prompt": "x", "logprobs": False})["choices"][0]["logprobs"] is None


def test_end_tokens_stop_it_unless_it_is_too_early_or_they_are_ignored(server):
    body = {"prompt": "x", "temperature": 100, "seed": 1, "max_tokens": 1500}
    [choice] = server.ask(TEXT, {**body, "return_token_ids": True})["choices"]
    assert (choice["finish_reason"], choice["token_ids"][-1] in (256, 258)) == ("stop", True)
    for option in ({"ignore_eos": True}, {"min_tokens": 5000}):
        assert server.ask(TEXT, body | option)["usage"]["completion_tokens"] == 1500
    tokens, _ = answer(server, {"prompt": "x"})
    assert answer(server, {"prompt": "x", "stop_token_ids": tokens[:1]})[0] == tokens[:1]


def test_sampling_follows_the_seed_temperature_and_cuts(server):
    def draw(**options):
        body = {**GREEDY, "prompt": [9], "max_tokens": 1, "n": 256, "temperature": 1, **options}
        return [choice["token_ids"][0] for choice in server.ask(TEXT, body)["choices"]]

    body = {**GREEDY, "prompt": [9], "logprobs": 20, "return_tokens_as_token_ids": True}
    top = server.ask(TEXT, body)["choices"][0]["logprobs"]["top_logprobs"][0]
    ranked = sorted(((math.exp(p), int(name[9:])) for name, p in top.items()), reverse=True)
    (first, best), (second, next_best) = ranked[:2]
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    assert draw() != draw()
    assert set(draw(temperature=0)) == set(draw(top_p=0)) == set(draw(top_k=1)) == {best}
    assert set(draw(seed=1, top_p=first + second / 2)) == {best, next_best}
    for temperature in (1, 0.25):
        draws = (draw(seed=seed, top_k=2, temperature=temperature) for seed in range(8))
        counts = collections.Counter(token for tokens in draws for token in tokens)
        expected = 1 / (1 + (second / first) ** (1 / temperature))
        assert counts[best] / 2048 == pytest.approx(expected, abs=0.04)


def test_an_echoed_prompt_has_the_scores_that_generating_it_had(server):
    prompt = prompt_of(300)
    tokens, scores = answer(server, {"prompt": prompt})
    body = {"prompt": prompt + tokens, "echo": True, "logprobs": 2, "max_tokens": 0}
    [choice] = server.ask(TEXT, body)["choices"]
    echoed = choice["logprobs"]
    assert choice["text"] == text_of(prompt + tokens)
    assert (echoed["token_logprobs"][0], echoed["top_logprobs"][0]) == (None, None)
    assert echoed["token_logprobs"][300:] == pytest.approx(scores, abs=0.03)
    assert echoed["text_offset"][:300] == list(range(300))


def test_chat_goes_through_the_template(server):
    parts = [{"type": "text", "text": "hi"}, {"type": "text", "text": "you"}]
    body = {**GREEDY, "messages": [{"role": "user", "content": parts}], "logprobs": True}
    reply = server.ask(CHAT, {**body, "top_logprobs": 3})
    [choice] = reply["choices"]
    prompt = [257, *b"user\nhi\nyou", 258, 10, 257, *b"assistant\n"]
    tokens, scores = answer(server, {"prompt": prompt})
    assert reply["prompt_token_ids"] == prompt
    assert choice["message"] == {"role": "assistant", "content": text_of(tokens), "refusal": None}
    content = choice["logprobs"]["content"]
    assert [(c["logprob"], len(c["top_logprobs"])) for c in content] == [(s, 3) for s in scores]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(CHAT, body)]
    assert [delta.get("role") for delta in deltas] == ["assistant"] + [None] * 13
    assert "".join(delta["content"] for delta in deltas) == text_of(tokens)


def test_a_long_run_of_combining_marks_is_normalized(serve, seeded, tmp_path):
    folder = shutil.copytree(seeded, tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "NFC"}}))
    server = serve(model=folder, cache_tokens=60000)
    text = "\u0301a" + "\u0301\u0316\u0300" * 50 + "\u1112\u1161\u11ab"
    [choice] = server.ask(TEXT, {**GREEDY, "prompt": text})["choices"]
    assert bytes(choice["prompt_token_ids"]).decode() == unicodedata.normalize("NFC", text)
    with rejected(400, "the prompt has 2400000"):  # Sorting these by swaps would take an hour.
        server.ask(TEXT, {"prompt": "\u0301\u0316" * 600000})


def test_an_answer_does_not_depend_on_what_runs_beside_it(server):
    # Together they need three times the pool.
    prompts = [prompt_of(40 * i + 1, i) for i in range(18)]
    alone = [answer(server, {"prompt": prompt}) for prompt in prompts]
    with ThreadPoolExecutor(18) as pool:
        assert list(pool.map(lambda prompt: answer(server, {"prompt": prompt}), prompts)) == alone
    choices = server.ask(TEXT, {**GREEDY, "prompt": prompts})["choices"]
    assert [choice["token_ids"] for choice in choices] == [tokens for tokens, _ in alone]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (TEXT, b"{", 400, "not JSON"),
        (TEXT, b'{"prompt": "\xff"}', 400, "not JSON"),
        (TEXT, b"[" * 100000, 400, "nests more than 64"),
        (TEXT, {}, 400, "prompt must be"),
        (TEXT, {"prompt": ""}, 400, "no tokens"),
        (TEXT, {"prompt": [259]}, 400, "a token id is 259"),
        (TEXT, {"prompt": [1, "a"]}, 400, "must be an integer"),
        (TEXT, {"prompt": "x" * 2048}, 400, "maximum context length is 2048"),
        (TEXT, {"prompt": "x" * 1000000}, 400, "longer than the context"),
        (TEXT, {"prompt": "x", "max_tokens": -1}, 400, "max_tokens is -1"),
        (TEXT, {"prompt": "x", "temperature": "hot"}, 400, "temperature must be"),
        (TEXT, {"prompt": "x", "top_p": 2}, 400, "top_p must be"),
        (TEXT, {"prompt": "x", "logprobs": 21}, 400, "from 0 to 20"),
        (TEXT, {"prompt": "x", "stop": [1]}, 400, "stop must be"),
        (TEXT, {"prompt": "x", "n": 257}, 400, "from 1 to 256"),
        (TEXT, {"prompt": "x", "presence_penalty": 1}, 400, "presence_penalty is not supported"),
        (TEXT, {"prompt": "x", "guided_regex": "a"}, 400, "guided_regex is not supported"),
        (TEXT, {"prompt": "x", "prompt_logprobs": 0}, 400, "prompt_logprobs is not supported"),
        (TEXT, {"prompt": "x", "n": 256, "max_tokens": 2000, "logprobs": 5}, 400, "ask for fewer"),
        (TEXT, {"prompt": ["x" * 3000, 0.5]}, 400, "maximum context length"),
        (TEXT, {"prompt": "x", "model": "other"}, 404, '"other" does not exist'),
        (CHAT, {"messages": []}, 400, "messages must be"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, '"tool"'),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "image"),
        (TEXT, None, 405, "takes POST"),
        ("/v2", None, 404, "no route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_name(server, path, body, status, words):
    with rejected(status, words):
        server.ask(path, body)


@pytest.mark.parametrize(
    ("file", "change", "path", "words"),
    [
        ("tokenizer.json", {"model": {"type": "Unigram"}}, TEXT, '"Unigram"'),
        ("tokenizer.json", {"model": {"byte_fallback": True}}, TEXT, "byte_fallback"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, CHAT, '"Metaspace"'),
        ("tokenizer.json", None, TEXT, "no tokenizer.json"),
        ("tokenizer_config.json", {"chat_template": "[INST] {{ x }}"}, CHAT, "Mistral's"),
        ("tokenizer_config.json", {"chat_template": "<|im_start|>user<|im_sep|>"}, CHAT, "Phi-4"),
        ("tokenizer_config.json", {"chat_template": "<|im_start|>{% macro m() %}"}, CHAT, "macro"),
        ("tokenizer_config.json", None, CHAT, "no chat template"),
    ],
)
def test_another_tokenizer_or_template_is_named_and_ids_still_work(
    serve, seeded, server, tmp_path, file, change, path, words
):
    folder = shutil.copytree(seeded, tmp_path / "model")
    original = json.loads((folder / file).read_text())
    (folder / file).unlink()
    if change:
        (folder / file).write_text(json.dumps(original | change))
    limited = serve(model=folder)
    with rejected(400, words):
        limited.ask(path, {"prompt": "x", "messages": [{"role": "user", "content": "x"}]})
    assert answer(limited, {"prompt": [1, 2]}) == answer(server, {"prompt": [1, 2]})
