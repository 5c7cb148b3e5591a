"""Weights that reach the server over the wire, from a trainer or from another server."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvlane
import trainers
from checkpoints import read_folder
from programs import eventually, halt
from seeded_model import write_model
from serving import CHAT, GREEDY, TEXT, answer, await_idle, prompt_of, rejected
from support import PATIENCE, command
from trainers import by_rows, tickets_of

KEY = {"Authorization": "Bearer trainer"}
BODY = {"prompt": prompt_of(30)}
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("trained"), seed=1)


@pytest.fixture(scope="module")
def weights(trained):
    return read_folder(trained)


@pytest.fixture
def offer(trainer):
    """From two ranks. Returns the body of an update."""
    return lambda version, tensors: {
        "version": version,
        "tickets": tickets_of(trainers.offer(trainer, by_rows(tensors), version)),
    }


@pytest.fixture
def serve(serve):
    def start(key="trainer", env=(), **options):
        return serve(env={"KVLANE_UPDATE_KEY": key, **dict(env)}, **options)

    return start


def update(server, body):
    return server.ask("/update_weights", body, KEY)


def version_of(server):
    return server.ask(TEXT, BODY | {"max_tokens": 1})["weights_version"]


@pytest.mark.parametrize(
    "options", [{}, {"tp": 3, "quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str
)
def test_an_update_from_tickets_equals_a_fresh_start(serve, trained, weights, offer, options):
    server = serve(weights_version="0", on_hand_off_failure="fail", **options)
    fresh, old = serve(model=trained, weights_version="1", **options), answer(server, BODY)
    assert version_of(server) == "0"
    assert update(server, offer("1", weights)) == {"weights_version": "1"}
    assert answer(server, fresh.prefill(TEXT, BODY)) == answer(fresh, BODY) != old
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}
    chunks = server.stream(CHAT, chat | {"stream_options": {"include_usage": True}})
    assert {chunk["weights_version"] for chunk in chunks} == {"1"}


def test_a_choice_that_waits_for_blocks_has_the_weights_of_its_request(serve, weights, offer):
    server = serve(weights_version="0", cache_tokens=1100)
    body, chunks = offer("1", weights), []
    stream = server.stream(TEXT, GREEDY | BODY | {"max_tokens": 1000, "n": 2})
    chunks.append(next(stream))
    with ThreadPoolExecutor(1) as thread:
        updated = thread.submit(update, server, body)
        chunks += stream
    tokens = [[], []]
    for chunk in chunks:
        [choice] = chunk["choices"]
        tokens[choice["index"]] += choice["token_ids"]
    assert tokens[0] == tokens[1]
    assert {chunk["weights_version"] for chunk in chunks} == {"0"}
    assert updated.result()["weights_version"] == version_of(server) == "1"


def test_a_refused_update_changes_nothing_and_a_failed_one_stops_all(serve, weights, offer):
    server = serve(weights_version="0", tp=3, quantization="fp8")
    old, good, other = answer(server, BODY), offer("1", weights), offer("2", weights)
    one_matrix = offer("1", {DOWN: weights[DOWN]})
    for body, status, words in [
        ({"version": "1"}, 400, "either a folder or tickets"),
        (good | {"folder": "."}, 400, "either a folder or tickets"),
        ({"version": "1", "folder": "."}, 403, "--update-root"),
        (good | {"tickets": []}, 400, "tickets is empty"),
        (good | {"tickets": [1]}, 400, "tickets"),
        (good | {"tickets": ["no ticket"]}, 400, "ticket"),
        (good | {"timeout_seconds": 0}, 400, "timeout_seconds"),
        (good | {"version": "0"}, 400, "already"),
        (good | {"version": "2"}, 400, '"1"'),
        (good | {"tickets": good["tickets"][:1]}, 400, "weight"),
        (good | {"tickets": [good["tickets"][0], other["tickets"][1]]}, 400, '"2"'),
        (offer("1", weights | {DOWN: weights[DOWN].T}), 400, "down_proj"),
        (one_matrix, 400, "weight"),
    ]:
        with rejected(status, words):
            update(server, body)
    assert (answer(server, BODY), version_of(server)) == (old, "0")
    update(server, one_matrix | {"partial": True})
    assert answer(server, BODY) != old

    with rejected(500, "down_proj"):
        update(server, offer("3", weights | {DOWN: np.full_like(weights[DOWN], np.nan)}))
    for path, body in [("/health", None), (TEXT, BODY), ("/offer_weights", {})]:
        with rejected(503, "failed midway"):
            server.ask(path, body, KEY)
    update(server, other)
    assert version_of(server) == "2"


def test_the_routes_are_guarded_and_a_ticket_is_trusted_as_for_kv(serve, weights, offer):
    body, closed = offer("1", weights), serve(key="")
    server = serve(api_key="client", env={"KVLANE_SECRET": "a secret of some length"})
    for path in ("/update_weights", "/offer_weights"):
        with rejected(403, "--update-key"):
            closed.ask(path, body)
        with rejected(401, "update key"):
            server.ask(path, body, {"Authorization": "Bearer client"})
    with rejected(400, "secret"):
        update(server, body)
    with rejected(400, "peers"):
        update(serve(peers="127.0.0.1:1"), body)


def test_it_stays_answerable_while_a_trainer_stalls(serve, remote, trained):
    server, trainer = serve(weights_version="0", tp=3), remote()
    read = f"__import__('checkpoints').read_folder(__import__('pathlib').Path('{trained}'))"

    def begin(version, **more):
        ticket = trainer(f"(offer := agent.offer_weights('{version}', {read})).ticket")
        halt(trainer.process)
        body = {"version": version, "tickets": [ticket], **more}
        return threads.submit(update, server, body)

    with ThreadPoolExecutor(2) as threads:
        with rejected(400, "timed_out"):
            begin("1", timeout_seconds=0.1).result()
        trainer.process.send_signal(signal.SIGCONT)
        updated = begin("1")
        eventually(lambda: server.metric("kvlane_running_requests") >= 3)
        asked = threads.submit(version_of, server)
        eventually(lambda: server.ask("/get_load") == {"load": 1})
        assert server.ask("/health")["weights_version"] == "0"
        trainer.process.send_signal(signal.SIGCONT)
        assert updated.result()["weights_version"] == asked.result() == "1"

        updated = begin("2")
        eventually(lambda: server.metric("kvlane_running_requests") >= 3)
        for number in (signal.SIGTERM, signal.SIGINT):
            server.process.send_signal(number)
        with rejected(503, "shutting down"):
            updated.result()
        trainer.process.kill()
        assert server.process.wait(PATIENCE) == 0


def test_a_server_without_weights_fills_itself_from_another(
    serve, seeded, tmp_path, weights, offer
):
    bare = shutil.copytree(
        seeded, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "on_hand_off_failure": "fail"}
    running, new = serve(**options), serve(model=bare, await_weights="true", tp=3, **options)
    for path, body in [("/health", None), (TEXT, BODY)]:
        with rejected(503, "no weights yet"):
            new.ask(path, body)
    offered = running.ask("/offer_weights", {}, KEY)
    with rejected(400, "offer"):
        update(running, offer("1", weights))
    assert update(new, offered)["weights_version"] == version_of(running)
    assert answer(new, BODY) == answer(serve(tp=3, **options), BODY)
    answer(new, running.prefill(TEXT, BODY))
    await_idle(running)
    update(running, offer("1", weights))


@pytest.mark.parametrize(
    ("flags", "words"),
    [([], "needs update_key"), (["--update-key=k", "--weights-version=1"], "leave it out")],
)
def test_awaiting_weights_needs_a_way_for_them(seeded, flags, words):
    given = ["--model", seeded, "--port=0", "--await-weights=true", *flags]
    assert words in command("serve", *given, status=2)


def test_one_call_updates_a_fleet_while_requests_go_on(serve, trained, weights, trainer):
    options = {"api_key": "client", "weights_version": "0", "quantization": "fp8"}
    prefill, decode = serve(role="prefill", **options), serve(role="decode", **options)
    current = serve(model=trained, quantization="fp8", weights_version="1")
    client, found = {"Authorization": "Bearer client"}, {"0": set(), "1": set()}

    def ask():
        reply = decode.ask(TEXT, prefill.prefill(TEXT, GREEDY | BODY, client), client)
        found[reply["weights_version"]].add(tuple(reply["choices"][0]["token_ids"]))

    ask()
    urls = {"prefill": [prefill.url], "decode": [decode.url, current.url]}
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(kvlane.update_servers, trainer, "1", weights, headers=KEY, **urls)
        while not call.done():
            ask()
    ask()
    outcomes = call.result()
    refusal = outcomes.pop(current.url)
    assert (refusal.kind, "already" in refusal.message) == ("invalid_argument", True)
    assert outcomes == {prefill.url: None, decode.url: None}
    assert len(found["0"]) == 1
    assert found["0"] != found["1"] == {tuple(answer(current, BODY)[0])}
