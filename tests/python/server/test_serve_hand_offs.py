"""Prefill and decode servers together, with this file as their router."""

import contextlib
import itertools
import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from checkpoints import LAYER, make_config, make_weights, write_folder
from programs import eventually, halt
from seeded_model import write_model
from serving import ENDLESS, GREEDY, TEXT, answer, await_idle, await_log, prompt_of, rejected

PULLED = ("kvlane_server_prompt_tokens_total", "pulled")
COMPUTED = ("kvlane_server_prompt_tokens_total", "computed")
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


@pytest.mark.parametrize(
    ("options", "on_decode"),
    [
        ({}, {}),
        (FP8, {"block_size": 24, "shared_memory": "false", "threads": 1}),
        ({"quantization": "fp8_block", "tp": 3, "kv_cache_dtype": "fp8_e5m2"}, {"block_size": 1}),
        ({"quantization": "fp8_tensor", "kv_cache_dtype": "float16"}, {"block_size": 64}),
        ({"kv_cache_dtype": "float32", "tp": 6}, {}),
    ],
)
def test_disaggregated_output_equals_one_servers_to_the_last_bit(serve, options, on_decode):
    prefill, both = serve(role="prefill", **options), serve(role="both", **options)
    decode = serve(role="decode", **options, **on_decode)
    lengths = [1, 2, 16, 17, 257, 600]
    for length in lengths:
        body = {"prompt": prompt_of(length), "temperature": 0.8, "seed": length}
        assert answer(decode, prefill.prefill(TEXT, body)) == answer(both, body)
    assert decode.metric(*COMPUTED) == len(lengths)
    assert decode.metric(*PULLED) == sum(lengths) - len(lengths)
    assert decode.metric("kvlane_bytes_total") == prefill.metric("kvlane_bytes_total") > 0
    await_idle(prefill, decode)


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "tolerance"),
    [
        ({}, {"tp": 3, "block_size": 64}, 0.02),
        ({"tp": 3, "kv_cache_dtype": "float32"}, {"kv_cache_dtype": "float32"}, 1e-4),
        ({}, {"tp": 3, "kv_cache_dtype": "fp8"}, 0.4),
        ({"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8_e4m3fnuz"}, 0.4),
    ],
)
def test_caches_of_other_shapes_and_types_feed_each_other(serve, on_prefill, on_decode, tolerance):
    prefill, decode = serve(**on_prefill), serve(on_hand_off_failure="fail", **on_decode)
    for length in (5, 70):
        body = {"prompt": prompt_of(length), "max_tokens": 1, "logprobs": 20}
        [ours], [theirs] = (
            reply["choices"][0]["logprobs"]["top_logprobs"]
            for reply in (decode.ask(TEXT, prefill.prefill(TEXT, body)), prefill.ask(TEXT, body))
        )
        likeliest = sorted(theirs, key=theirs.get)[-3:]
        assert [ours[t] for t in likeliest] == pytest.approx(
            [theirs[t] for t in likeliest], abs=tolerance
        )


def test_a_checkpoints_kv_scales_are_used_and_travel(serve, tmp_path):
    # These keys and values are far too small for FP8 without their scales.
    config = make_config("llama", num_hidden_layers=1, attention_bias=False)
    weights = make_weights(config, dtype=np.float32)
    for small, large in ("kq", "vo"):
        weights[f"{LAYER}self_attn.{small}_proj.weight"] /= 2**10
        weights[f"{LAYER}self_attn.{large}_proj.weight"] *= 2**16
    scales = {f"{LAYER}self_attn.{kind}_scale": np.float32([2**-18, 2**-17]) for kind in "kv"}
    scaled = write_folder(tmp_path / "scaled", config, weights | scales)
    plain = write_folder(tmp_path / "plain", config, weights)

    body = {"prompt": prompt_of(50), "max_tokens": 1}
    exact = serve(model=plain, kv_cache_dtype="float32")
    narrow = serve(model=scaled, kv_cache_dtype="fp8", tp=2)
    token, [score] = answer(exact, body)
    close = (token, [pytest.approx(score, abs=0.01)])
    assert answer(narrow, body) == close
    assert answer(narrow, exact.prefill(TEXT, body)) == close
    assert answer(exact, narrow.prefill(TEXT, body)) == close
    assert answer(serve(model=plain, kv_cache_dtype="fp8"), body) != close


def test_each_choice_of_a_request_is_handed_off(serve):
    prefill, decode = serve(role="prefill"), serve(role="decode", on_hand_off_failure="fail")
    body = {**GREEDY, "prompt": ["abc", "d", "efghi"], "n": 2, "temperature": 1, "seed": 3}
    assert (
        decode.ask(TEXT, prefill.prefill(TEXT, body))["choices"]
        == decode.ask(TEXT, body)["choices"]
    )
    assert decode.metric(*PULLED) == 12
    with rejected(400, "role is decode"):
        decode.prefill(TEXT, body)
    with rejected(400, "role is prefill"):
        prefill.ask(TEXT, {**body, "kv_transfer_params": {"do_remote_prefill": True}})
    await_idle(prefill, decode)


def test_the_choices_of_a_request_never_wait_for_their_own_offers(serve):
    prefill, decode = serve(role="prefill", cache_tokens=256, lease_seconds=3000), serve()
    body = {**GREEDY, "prompt": prompt_of(64), "n": 3}
    with rejected(400, "need 20 blocks at once, and the cache has 16"):
        prefill.prefill(TEXT, body | {"n": 5})
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: decode.ask(TEXT, prefill.prefill(TEXT, body)), range(6)))
    assert decode.metric(*PULLED) == 6 * 3 * 63
    await_idle(prefill, decode)


def test_offers_that_nobody_will_pull_end_at_once(serve):
    prefill, decode = serve(lease_seconds=3000, cache_tokens=62000), serve()
    with rejected(400, "top_p"):
        decode.ask(TEXT, prefill.prefill(TEXT, {"prompt": "abc", "n": 2}) | {"top_p": 2})
    await_idle(prefill)

    offering = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    stream = prefill.stream(TEXT, {"prompt": ["abc", "x" * 60000], **offering})
    next(stream)
    eventually(lambda: prefill.metric("kvlane_pinned_blocks") == 1)
    stream.close()
    await_idle(prefill)


@pytest.mark.parametrize("change", [{"rope_theta": 12345}, {"rms_norm_eps": 1e-3}])
def test_a_config_that_gives_other_kv_is_another_model(serve, tmp_path, change):
    config = write_model(tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    decode = serve(on_hand_off_failure="fail", update_root=tmp_path)
    with rejected(502, "RoPE"):
        answer(decode, serve(model=config.parent).prefill(TEXT, {"prompt": "abc"}))
    with rejected(400, "config.json describes"):
        decode.ask("/update_weights", {"folder": "other", "version": "1"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "another"}, '"another"'),
        ({"hidden_act": "gelu"}, '"gelu"'),
        ({"rope_scaling": {"rope_type": "longrope"}}, '"longrope"'),
    ],
)
def test_a_model_that_it_cannot_run_is_no_update(serve, tmp_path, change, words):
    config = write_model(tmp_path / "other", seed=1) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    server, body = serve(update_root=tmp_path), {"prompt": "abc"}
    right = answer(server, body)
    with rejected(400, words):
        server.ask("/update_weights", {"folder": "other", "version": "1"})
    assert answer(server, body) == right


@pytest.mark.parametrize("policy", ["recompute", "fail"])
def test_a_failed_hand_off_is_recomputed_or_fails_the_request(serve, tmp_path, capfd, policy):
    prefill, decode = serve(role="prefill"), serve(role="decode", tp=3, on_hand_off_failure=policy)
    body = {"prompt": prompt_of(40)}
    right = answer(decode, body | {"kv_transfer_params": None})
    used = prefill.prefill(TEXT, body)
    answer(decode, used)
    await_idle(prefill)
    dead = serve()
    cases = {
        "expired": used,
        "prompt differs": prefill.prefill(TEXT, {"prompt": prompt_of(40, seed=1)}) | body,
        "weights version": serve(model=write_model(tmp_path, seed=1)).prefill(TEXT, body),
        "peer_lost": dead.prefill(TEXT, body),
        "no kvlane_tickets": body | {"kv_transfer_params": {"do_remote_prefill": True}},
        "not a whole ticket": body
        | {"kv_transfer_params": {"do_remote_prefill": True, "kvlane_tickets": [[1]]}},
    }
    dead.process.kill()
    dead.process.wait()
    for words, request in cases.items():
        with rejected(502, words) if policy == "fail" else contextlib.nullcontext():
            assert answer(decode, request) == right
    logged = await_log(capfd, len(cases), lambda line: "] offer " not in line)
    assert len(logged) == len(cases), logged
    outcome = "failed" if policy == "fail" else "recomputed"
    assert decode.metric("kvlane_server_hand_offs_total", outcome) == len(cases)
    await_idle(prefill, decode)


def test_a_queued_request_keeps_its_offer_and_a_refused_or_abandoned_one_releases_it(serve):
    prefill = serve(role="prefill", lease_seconds=2)
    decode = serve(role="decode", cache_tokens=60002, max_queued=1, on_hand_off_failure="fail")
    blocker = decode.stream(TEXT, ENDLESS)
    next(blocker)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(answer, decode, prefill.prefill(TEXT, {"prompt": "queued"}))
        eventually(lambda: decode.metric("vllm:num_requests_waiting") == 1)
        with rejected(429):
            answer(decode, prefill.prefill(TEXT, {"prompt": "refused"}))
        for lapsed in (1, 2):  # So the queued one has waited for two leases.
            prefill.prefill(TEXT, {"prompt": "abandoned"})
            eventually(lambda n=lapsed: prefill.metric("kvlane_expired_leases_total") == n)
        blocker.close()
        assert queued.result() == answer(decode, {"prompt": "queued"})
    await_idle(prefill, decode)
    assert prefill.metric("kvlane_expired_leases_total") == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_a_prefill_under_load_gives_no_wrong_answer_and_pins_nothing(serve, number):
    victim = serve(role="prefill", lease_seconds=2, **FP8)  # Decode waits that long for it.
    survivor = serve(role="prefill", **FP8)
    decode = serve(role="decode", cache_tokens=1024, peer_timeout_seconds=1, **FP8)
    bodies = [{"prompt": prompt_of(20 + 37 * i, i), "max_tokens": 4} for i in range(8)]
    right = [answer(survivor, body) for body in bodies]
    done, lost = itertools.count(), threading.Event()

    def route(seed):
        which = random.Random(seed).randrange(8)
        try:
            prefill = victim if seed % 2 and not lost.is_set() else survivor
            body = prefill.prefill(TEXT, bodies[which])
        except OSError:
            body = bodies[which]
        assert answer(decode, body) == right[which]
        if next(done) == 60:
            lost.set()
            stranded = victim.prefill(TEXT, bodies[0])
            halt(victim.process, number)
            assert answer(decode, stranded) == right[0]
            victim.process.kill()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(route, range(160)))
    assert decode.metric("kvlane_server_hand_offs_total", "recomputed") >= 1
    assert decode.metric("kvlane_server_hand_offs_total", "pulled") > 100
    await_idle(survivor, decode)


def test_an_update_equals_a_fresh_start_and_refuses_older_kv(serve, tmp_path):
    write_model(tmp_path / "step-1", seed=1)
    options = {"update_root": tmp_path, "on_hand_off_failure": "fail", "tp": 3, **FP8}
    prefill, decode, body = serve(**options), serve(**options), {"prompt": prompt_of(30)}
    old, stale = answer(decode, body | {"max_tokens": 1000}), prefill.prefill(TEXT, body)
    running = decode.stream(TEXT, GREEDY | body | {"max_tokens": 1000})
    first = next(running)
    for server in (decode, prefill):
        reply = server.ask("/update_weights", {"folder": "step-1", "version": "one"})
        assert reply == {"weights_version": "one"}
    assert [t for c in (first, *running) for t in c["choices"][0]["token_ids"]] == old[0]

    with rejected(502, "weights version"):
        answer(decode, stale)
    fresh = serve(model=tmp_path / "step-1", weights_version="one", **options)
    assert answer(decode, prefill.prefill(TEXT, body)) == answer(fresh, body)
    assert answer(decode, fresh.prefill(TEXT, body)) == answer(fresh, body)


def test_an_update_is_logged(serve, tmp_path, capfd):
    write_model(tmp_path / "step-1", seed=1)
    server, update = serve(update_root=tmp_path), {"folder": "step-1", "version": "one"}
    server.ask("/update_weights", update)
    with rejected(400, "already"):
        server.ask("/update_weights", update)
    done, refused = await_log(capfd, 2, lambda line: '"one"' in line)
    assert ("step-1" in done, " took " in done, "was refused" in refused) == (True, True, True)


def test_updates_are_confined_and_a_bad_one_changes_nothing_or_stops_all(serve, seeded, tmp_path):
    root, body = tmp_path / "root", {"prompt": "abc"}
    write_model(root / "good")
    write_model(tmp_path / "root-beside")
    (root / "link").symlink_to(tmp_path / "root-beside")
    name = "model.layers.1.mlp.down_proj.weight"
    write_folder(root / "shape", {}, {name: np.ones((2, 2), np.float32)})
    write_folder(root / "nan", {}, {name: np.full((96, 192), np.nan, np.float32)})
    with rejected(403, "--update-root"):
        serve().ask("/update_weights", {"folder": str(seeded), "version": "1"})

    server = serve(update_root=root, weights_version="0", quantization="fp8")
    right = answer(server, body)
    for folder, version, status, words in [
        *((out, "1", 403, "no folder") for out in ("../root-beside", "link", str(seeded), "none")),
        ("good", None, 400, "version is missing"),
        ("good", "", 400, "not be empty"),
        ("good", "0", 400, "already"),
        ("shape", "1", 400, "down_proj"),
    ]:
        with rejected(status, words):
            server.ask("/update_weights", {"folder": folder, "version": version})
    assert answer(server, body) == right

    with rejected(500, "down_proj"):
        server.ask("/update_weights", {"folder": "nan", "version": "1"})
    for path, request in [("/health", None), (TEXT, body)]:
        with rejected(503, "failed midway"):
            server.ask(path, request)
    server.ask("/update_weights", {"folder": str(root / "good"), "version": "2"})
    assert (answer(server, body), server.ask("/health")["weights_version"]) == (right, "2")
