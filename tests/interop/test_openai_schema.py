"""Requests and replies against OpenAI's schema, as the openai package's generated types have it."""

import itertools
import json
import typing
import urllib.error

import openai
import pydantic
import pytest
from openai.types import Completion, ErrorObject, Model, completion_create_params
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionAssistantMessageParam,
    ChatCompletionChunk,
    ChatCompletionStreamOptionsParam,
)
from openai.types.chat import completion_create_params as chat_create_params

from programs import halt
from seeded_model import write_model
from servers import Server
from serving import CHAT, ENDLESS, TEXT
from support import PATIENCE, ROOT

MESSAGES = [{"role": "user", "content": "Hi"}]
PLAIN = {
    TEXT: {"model": "tiny", "prompt": "Hi", "seed": 1, "max_tokens": 6},
    CHAT: {"model": "tiny", "messages": MESSAGES, "seed": 1, "max_tokens": 6},
}
SCHEMAS = {
    TEXT: completion_create_params.CompletionCreateParamsStreaming,
    CHAT: chat_create_params.CompletionCreateParamsStreaming,
}

# Each of these values changes the answer.
FOLLOWED = {
    "echo": True,
    "logprobs": {TEXT: 1, CHAT: True},
    "max_completion_tokens": 2,
    "max_tokens": 2,
    "messages": [{"role": "user", "content": "Hello"}],
    "n": 2,
    "prompt": "Hello",
    "seed": 2,
    "stop": [chr(code) for code in range(32, 95)] + ["\ufffd"],
    "temperature": 0,
    "top_p": 0.01,
}
TESTED_ON_THEIR_OWN = {"model", "stream", "stream_options", "top_logprobs"}
# docs/serving.md says why these can't change an answer.
IGNORED = {
    "metadata": {"a": "b"},
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "Hello"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "u",
    "service_tier": "flex",
    "store": True,
    "user": "u",
}
FUNCTION = {"name": "f"}
# The values that are refused, and those that ask for nothing.
REFUSED = {
    "audio": ([{"format": "wav", "voice": "alloy"}], []),
    "best_of": ([2], [1]),
    "frequency_penalty": ([0.5], [0, 0.0]),
    "function_call": ([FUNCTION], ["none", "auto"]),
    "functions": ([[FUNCTION]], [[]]),
    "logit_bias": ([{"1": 100}], [{}]),
    "modalities": ([["audio"], ["text", "audio"]], [["text"]]),
    "moderation": ([{"model": "m"}], []),
    "presence_penalty": ([-1], [0]),
    "reasoning_effort": (["low", "high"], ["none"]),
    "response_format": ([{"type": "json_object"}], [{"type": "text"}]),
    "suffix": (["end"], [""]),
    "tool_choice": (["required", {"type": "function", "function": FUNCTION}], ["none", "auto"]),
    "tools": ([[{"type": "function", "function": FUNCTION}]], [[]]),
    "verbosity": (["low", "high"], ["medium"]),
    "web_search_options": ([{}, {"search_context_size": "low"}], []),
}


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("seeded"))


@pytest.fixture(scope="module")
def server(seeded):
    with Server(model=seeded, served_model_name="tiny") as started:
        yield started


def extras_in(value):
    if isinstance(value, pydantic.BaseModel):
        return set(value.model_extra).union(*(extras_in(each) for _, each in value))
    return set().union(*map(extras_in, value)) if isinstance(value, list) else set()


def validate(model, reply, extras=()):
    parsed = model.model_validate_json(json.dumps(reply), strict=True)
    assert extras_in(parsed) <= {"weights_version", *extras}
    return parsed


def validate_completion(reply, extras=()):
    """The schema lacks two nulls that OpenAI sends too: see the comments."""
    reply = json.loads(json.dumps(reply))
    for choice in reply["choices"]:
        choice["finish_reason"] = choice["finish_reason"] or "length"  # In mid stream.
        scores = choice["logprobs"]
        if scores and scores["token_logprobs"][:1] == [None]:  # An echoed prompt's first token.
            del scores["token_logprobs"][0], scores["top_logprobs"][0]
    return validate(Completion, reply, extras)


def error_of(server, path, body, status=400, headers=None):
    with pytest.raises(urllib.error.HTTPError) as caught:
        server.ask(path, body, headers)
    [(key, error)] = json.load(caught.value).items()
    assert (caught.value.code, key) == (status, "error"), error
    assert set(error) == {"message", "type", "param", "code"}
    return validate(ErrorObject, error)


def outcome(server, path, **fields):
    reply = server.ask(path, PLAIN[path] | fields)
    return reply["choices"], reply["usage"]


def fields_of(schema):
    return sorted(typing.get_type_hints(schema))


@pytest.mark.parametrize(
    ("path", "field"), [(path, field) for path in SCHEMAS for field in fields_of(SCHEMAS[path])]
)
def test_every_field_is_followed_ignored_for_a_reason_or_refused(server, path, field):
    plain = outcome(server, path)
    if field in REFUSED:
        refused, harmless = REFUSED[field]
        for value in refused:
            error = error_of(server, path, PLAIN[path] | {field: value})
            assert (error.param, error.code) == (field, "unsupported")
        for value in (None, *harmless):
            assert outcome(server, path, **{field: value}) == plain
    elif field in IGNORED:
        assert outcome(server, path, **{field: IGNORED[field]}) == plain
    else:
        assert field in {*FOLLOWED, *TESTED_ON_THEIR_OWN}, "decide what the server does with it"
        assert error_of(server, path, PLAIN[path] | {field: -0.5}).param == field
        if field in FOLLOWED:
            value = FOLLOWED[field][path] if field == "logprobs" else FOLLOWED[field]
            assert outcome(server, path, **{field: value}) != plain


def test_the_manual_names_every_field():
    manual = (ROOT / "docs/serving.md").read_text()
    fields = [*fields_of(ChatCompletionStreamOptionsParam)]
    fields += [field for schema in SCHEMAS.values() for field in fields_of(schema)]
    assert [field for field in fields if f"{field}`" not in manual] == []


def test_every_field_of_a_message_is_accounted_for(server):
    call = {"name": "f", "arguments": "{}"}
    refused = {
        "audio": {"id": "a"},
        "function_call": call,
        "refusal": "No.",
        "tool_calls": [{"id": "c", "type": "function", "function": call}],
    }
    fields = {"role", "content", "name", *refused}
    assert set(fields_of(ChatCompletionAssistantMessageParam)) == fields

    def chat(**fields):
        return {"messages": [{"role": "assistant", "content": "Hi", **fields}, *MESSAGES]}

    plain = outcome(server, CHAT, **chat())
    assert outcome(server, CHAT, **chat(name="n", **dict.fromkeys(refused))) == plain
    wrong = [{key: value} for key, value in refused.items()]
    wrong += [{"role": role} for role in ("tool", "function")]
    wrong += [{"content": [{"type": t}]} for t in ("image_url", "input_audio", "file", "refusal")]
    for fields in wrong:
        assert error_of(server, CHAT, PLAIN[CHAT] | chat(**fields)).param == "messages"


@pytest.mark.parametrize(
    ("n", "logprobs", "usage"), list(itertools.product([1, 3], [None, 0, 2], [False, True]))
)
def test_chats_fit_the_schema_whole_and_streamed(server, n, logprobs, usage):
    body = PLAIN[CHAT] | {"n": n, "logprobs": logprobs is not None, "top_logprobs": logprobs}
    reply = server.ask(CHAT, body)
    whole = validate(ChatCompletion, reply)
    for choice in reply["choices"]:  # These may be null, but not absent.
        assert "refusal" in choice["message"]
        assert choice["logprobs"] is None if logprobs is None else "refusal" in choice["logprobs"]

    body["stream_options"] = {"include_usage": usage, "include_obfuscation": True}
    chunks = list(server.stream(CHAT, body))
    parsed = [validate(ChatCompletionChunk, chunk) for chunk in chunks]
    assert {"usage" in chunk for chunk in chunks} == {usage}
    assert [chunk.usage for chunk in parsed if chunk.usage] == [whole.usage] * usage
    firsts = [(c.index, c.delta.role, c.delta.content) for each in parsed[:n] for c in each.choices]
    assert firsts == [(index, "assistant", "") for index in range(n)]

    client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
    with client.chat.completions.stream(**body) as stream:
        gathered = stream.until_done().current_completion_snapshot
    for ours, theirs in zip(gathered.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason
        assert ours.to_dict()["logprobs"] == theirs.to_dict()["logprobs"]
        for entry in theirs.logprobs.content if theirs.logprobs else []:
            assert len(entry.top_logprobs) == logprobs


@pytest.mark.parametrize(
    ("n", "logprobs", "echo"), list(itertools.product([1, 3], [None, 0, 2], [False, True]))
)
def test_completions_fit_the_schema_whole_and_streamed(server, n, logprobs, echo):
    body = PLAIN[TEXT] | {"prompt": ["Hi", "é"], "n": n, "logprobs": logprobs, "echo": echo}
    reply = server.ask(TEXT, body)
    whole = validate_completion(reply) if echo else validate(Completion, reply)
    assert None not in [choice["finish_reason"] for choice in reply["choices"]]
    chunks = server.stream(TEXT, body | {"stream_options": {"include_usage": True}})
    *parts, last = map(validate_completion, chunks)
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [part.choices[0] for part in parts if part.choices[0].index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        if logprobs is not None:
            assert [t for part in own for t in part.logprobs.tokens] == choice.logprobs.tokens


def test_the_roles_come_in_order_when_a_later_choice_starts_first(serve, seeded):
    prefill, decode = serve(seeded), serve(seeded, peer_timeout_seconds=PATIENCE)
    body = prefill.prefill(CHAT, PLAIN[CHAT] | {"n": 2})
    body["kv_transfer_params"]["kvlane_tickets"][1] = []  # It is computed, while the first waits.
    halt(prefill.process)
    choices = [chunk["choices"][0] for chunk in itertools.islice(decode.stream(CHAT, body), 3)]
    starts = [(choice["index"], choice["delta"].get("role")) for choice in choices]
    assert starts == [(0, "assistant"), (1, "assistant"), (1, None)]


def test_extensions_only_add_fields(server):
    more = {"return_token_ids": True, "kv_transfer_params": {"do_remote_decode": True}}
    extras = {"token_ids", "prompt_token_ids", "kv_transfer_params"}
    validate(Completion, server.ask(TEXT, PLAIN[TEXT] | more), extras)
    validate(ChatCompletion, server.ask(CHAT, PLAIN[CHAT] | more), extras)
    for chunk in server.stream(CHAT, PLAIN[CHAT] | more):
        validate(ChatCompletionChunk, chunk, extras)
    models = server.ask("/v1/models")
    assert (set(models), models["object"]) == ({"object", "data"}, "list")
    assert [validate(Model, model, {"max_model_len"}).id for model in models["data"]] == ["tiny"]


@pytest.mark.parametrize(
    ("path", "fields", "status", "param"),
    [
        (CHAT, {"model": "other"}, 404, "model"),
        (CHAT, {"top_logprobs": 2}, 400, "top_logprobs"),
        (CHAT, {"echo": True}, 400, "echo"),
        (CHAT, {"stream_options": {"include_usage": "yes"}}, 400, "stream_options.include_usage"),
        (CHAT, {"max_tokens": 20000}, 400, "max_tokens"),
        (CHAT, {"max_completion_tokens": 20000}, 400, "max_completion_tokens"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 20000}]}, 400, "messages"),
        (TEXT, {"prompt": "x" * 20000}, 400, "prompt"),
        (TEXT, {"prompt": []}, 400, "prompt"),
    ],
)
def test_an_error_names_its_field(server, path, fields, status, param):
    assert error_of(server, path, PLAIN[path] | fields, status).param == param


def test_errors_of_no_field_fit_the_schema_also_in_a_stream(serve, seeded):
    options = {"cache_tokens": 60002, "max_queued": 0, "max_body_bytes": 999, "drain_seconds": 0.1}
    server = serve(seeded, on_hand_off_failure="fail", update_key="key", **options)
    handed = PLAIN[TEXT] | {"kv_transfer_params": {"do_remote_prefill": True}}
    for path, body, status in [
        (TEXT, b"{", 400),
        ("/update_weights", {}, 401),
        ("/v1/embeddings", {}, 404),
        (TEXT, None, 405),
        (TEXT, bytes(1000), 413),
        (TEXT, handed, 502),
    ]:
        assert error_of(server, path, body, status).param is None
    stream = server.stream(TEXT, ENDLESS)
    next(stream)
    assert error_of(server, TEXT, PLAIN[TEXT], 429).type == "rate_limit_error"
    server.process.terminate()
    assert validate(ErrorObject, list(stream)[-1]["error"]).code == "shutting_down"
