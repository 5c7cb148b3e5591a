"""A request's life on both schedulers. `run` returns only once every block is free again."""

import time

import pytest
from vllm.distributed.kv_transfer.kv_connector.utils import get_transferred_mrope_position_delta
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

import kvlane
from engine import hand_off, prompt_of, reason, run
from layers import Mamba, attention, set_scales
from page import FLAG, MULTI

PROMPT = prompt_of(70)
TOKEN_BYTES = 1024
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_block_ids": None}


@pytest.fixture(params=[False, True], ids=["in_turn", "overlapped"])
def pair(request, start):
    def make(there=None, **here):
        options = {"tp": 2, "overlap": request.param}
        return start(**options | (there or {})), start(**options | here)

    return make


def test_many_requests_in_chunks_through_small_pools(pair):
    prefill, decode = pair({"blocks": 24, "max_num_batched_tokens": 64}, blocks=24)
    prompts = {f"r{i}": prompt_of(20 + 7 * i, seed=i) for i in range(24)}
    for name, prompt in prompts.items():
        prefill.add(name, prompt, REMOTE_DECODE, max_tokens=1)

    def route():
        for name in prefill.answers.keys() & prompts.keys():
            decode.add(name, prompts.pop(name), prefill.answers[name].kv_transfer_params, 1)
        return not prompts

    run(prefill, decode, until=route)
    run(prefill, decode)
    assert list(decode.computed.values()) == [1] * 24
    assert prefill.outcomes("offer")["ok"] == decode.outcomes("pull")["ok"] == 2 * 24


def test_only_what_the_prefix_cache_lacks_is_pulled(pair):
    prefill, decode = pair()
    assert hand_off(prefill, decode, PROMPT) == 1
    assert hand_off(prefill, decode, PROMPT[:50] + prompt_of(30, seed=1), "branch") == 1
    assert decode.received() == (69 + 79 - 48) * TOKEN_BYTES
    assert prefill.computed["branch"] == 80 - 48


def test_a_full_prefix_hit_releases_the_offer(pair):
    prefill, decode = pair()
    assert hand_off(prefill, decode, PROMPT) == hand_off(prefill, decode, PROMPT[:65], "hit") == 1
    assert decode.received() == 69 * TOKEN_BYTES
    assert prefill.outcomes("offer") == {"ok": 4}


@pytest.mark.parametrize(
    ("prefix_caching", "samples", "pulled", "computed"),
    [(True, 4, 69 + 3 * 5, [1] * 4), (False, 4, 4 * 69, [1] * 4), (True, 1, 69, [1, 6, 6, 6])],
)
def test_four_samples_of_a_prompt(pair, prefix_caching, samples, pulled, computed):
    prefill, decode = pair(enable_prefix_caching=prefix_caching)
    names = [f"{i}_request" for i in range(4)]
    # They may finish in any order and in different steps, and the last one's answer is sent.
    for name in names[samples - 1 :: -1]:
        params = prefill.prefill(name if samples > 1 else "request", PROMPT)
    for name in names:
        decode.add(name, PROMPT, params)
    run(prefill, decode)
    assert [decode.computed[name] for name in names] == computed
    assert decode.received() == pulled * TOKEN_BYTES
    assert prefill.outcomes("offer") == {"ok": 2 * samples}


def test_samples_beyond_the_limit_use_the_prefix_cache(start):
    prefill, decode = start(), start()
    names = [f"{i}_request" for i in range(40)]
    params = [prefill.prefill(name, PROMPT) for name in names][-1]
    for name in names:
        decode.add(name, PROMPT, params)
    run(prefill, decode)
    assert [decode.computed[name] for name in names] == [1] * 32 + [6] * 8


def test_a_list_of_prompts_shares_the_first_ones_parameters(pair):
    prefill, decode = pair()
    params = prefill.prefill("first", PROMPT)
    for name, prompt in (("other", [*PROMPT[:-1], 3]), ("first", PROMPT), ("equal", PROMPT)):
        decode.add(name, prompt, params, cache_salt=name)
    run(prefill, decode)
    assert decode.computed == {"other": 70, "first": 1, "equal": 70}
    assert decode.seen("declined") == ["other_prompt", "no_tickets"]


def test_another_adapters_kv_is_not_taken(start):
    prefill, decode = start(extra={"lease_seconds": 0.2}), start()
    params = prefill.prefill("request", PROMPT, lora_request=LoRARequest("french", 1, "/unused"))
    decode.add("request", PROMPT, params)
    run(prefill, decode)
    assert (decode.computed["request"], decode.seen("declined")) == (70, ["other_prompt"])


def image(identifier):
    return [MultiModalFeatureSpec(None, "image", identifier, PlaceholderRange(offset=4, length=8))]


@pytest.mark.parametrize(
    ("media", "computed", "pulls"),
    [("cat", 1, {"ok": 1}), ("dog", 70, {}), (None, 0, {"mismatch": 1})],
)
def test_media_are_part_of_the_prompt(start, media, computed, pulls):
    prefill, decode = start(media=True), start(media=True)
    params = prefill.prefill("request", PROMPT, mm_features=image("cat"))
    decode.add("request", PROMPT, params, mm_features=media and image(media))
    run(decode)
    prefill.withdraw_offers()
    assert (decode.computed["request"], decode.outcomes("pull")) == (computed, pulls)


RECOMPUTE = {"kv_load_failure_policy": "recompute"}


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({"transfer": RECOMPUTE}, {}),
        ({"transfer": RECOMPUTE | MULTI, "extra": {"connectors": [FLAG]}}, {}),
        ({}, {"prompt_logprobs": 1}),
    ],
)
def test_a_prompt_that_has_lost_its_media_is_never_computed(pair, logged, options, sampling):
    prefill, decode = pair({"media": True}, **options)
    params = prefill.prefill("request", PROMPT, mm_features=image("cat"))
    decode.add("request", PROMPT, params, sampling=sampling)
    run(prefill, decode)
    assert (reason(decode, "request"), decode.computed["request"]) == ("error", 0)
    assert prefill.outcomes("offer") == {"ok": 2}
    assert logged("prefill was given this prompt's media, and decode was not")


def test_prefills_mrope_delta_shifts_no_other_prompt(pair):
    prefill, decode = pair({"media": True}, media=True)
    for rank in prefill.ranks:
        rank.runner.record_mrope_position_delta("request", -6)
    params = prefill.prefill("request", PROMPT, mm_features=image("cat"))
    assert params["mrope_position_delta"] == -6
    other = decode.add("other", PROMPT[::-1], params)
    decode.add("request", PROMPT, params, mm_features=image("cat"))
    run(prefill, decode)
    assert decode.computed == {"other": 70, "request": 1}
    assert get_transferred_mrope_position_delta(decode.config, other.sampling_params) is None


def test_a_nixl_prefills_prompt_is_computed(start):
    decode = start()
    theirs = {"remote_block_ids": [[1, 2]], "remote_host": "127.0.0.1", "remote_port": 5600}
    decode.add("request", PROMPT, {"do_remote_prefill": True, **theirs})
    run(decode)
    assert (decode.computed["request"], decode.seen("declined")) == (70, ["no_tickets"])


def test_tickets_under_another_prompts_stamp_are_refused(start):
    prefill, decode = start(), start()
    other = prefill.prefill("other", prompt_of(70, seed=1))
    params = prefill.prefill("request", PROMPT) | {"kvlane_tickets": other["kvlane_tickets"]}
    decode.add("request", PROMPT, params)
    run(decode)
    prefill.withdraw_offers()
    assert (reason(decode, "request"), decode.outcomes("pull")) == ("error", {"mismatch": 1})


def test_bad_parameters_cost_only_their_request(start):
    prefill, decode = start(), start()
    good = prefill.prefill("good", PROMPT)
    unusable = [{"kvlane_tickets": each} for each in (None, "kv1", [], [[]], [[1]], [["x"]] * 99)]
    unusable += [{"kvlane_prompt": each} for each in (None, 69, "", "9" * 5000, "0:" + "a" * 32)]
    damaged = [{"kvlane_tickets": [[each]]} for each in ("", "kv1/", "\ud800", "x" * 9000)]
    for i, change in enumerate(unusable + damaged):
        decode.add(f"r{i}", PROMPT, good | change, cache_salt=str(i))
    decode.add("good", PROMPT, good)
    run(prefill, decode)
    reasons = [reason(decode, f"r{i}") for i in range(len(unusable + damaged))]
    assert reasons == ["length"] * len(unusable) + ["error"] * len(damaged)
    assert decode.computed["good"] == 1


def test_any_request_id_works(start):
    assert hand_off(start(), start(), PROMPT, '"é/\n%s' + "語" * 5000) == 1


@pytest.mark.parametrize("layers", [[attention()], [attention(), Mamba]])
def test_what_cannot_be_handed_off_is_left_as_it_is(start, layers):
    prefill = start(layers)
    assert prefill.prefill("short", PROMPT[:1]) is None
    assert prefill.prefill("scored", PROMPT, sampling={"prompt_logprobs": 1}) is None
    prefill.add("plain", PROMPT[::-1])
    run(prefill)
    assert prefill.computed == {"short": 1, "scored": 70, "plain": 70}


def test_a_prompt_that_decode_must_score_releases_its_offer(start):
    prefill, decode = start(), start()
    params = prefill.prefill("request", PROMPT)
    decode.add("request", PROMPT, params, sampling={"prompt_logprobs": 1})
    run(prefill, decode)
    assert (decode.computed["request"], decode.seen("declined")) == (70, ["must_compute"])
    assert prefill.outcomes("offer") == {"ok": 1}


def test_prefill_generates_one_token_whatever_it_is_asked(pair):
    prefill, decode = pair()
    params = prefill.prefill("request", PROMPT, max_tokens=40, sampling={"min_tokens": 30})
    assert prefill.scheduler.requests["request"].num_output_tokens == 1
    decode.add("request", PROMPT, params)
    run(prefill, decode)
    assert decode.computed["request"] == 1


def test_roles_are_kept(start):
    producer, consumer = (start(transfer={"kv_role": f"kv_{r}"}) for r in ("producer", "consumer"))
    assert hand_off(producer, consumer, PROMPT) == 1
    assert consumer.prefill("backwards", PROMPT) is None
    assert hand_off(start(), producer, prompt_of(30, seed=1), "other") == 30


def test_a_queued_request_outlasts_the_lease(pair):
    prefill, decode = pair({"extra": {"lease_seconds": 1}})
    hog = decode.scheduler.kv_cache_manager.block_pool.get_new_blocks(63)
    decode.add("request", PROMPT, prefill.prefill("request", PROMPT))
    later = time.monotonic() + 5  # Five leases.
    run(prefill, decode, until=lambda: time.monotonic() > later)
    assert not decode.outcomes("pull")
    decode.scheduler.kv_cache_manager.block_pool.free_blocks(hog)
    run(prefill, decode)
    assert (decode.computed["request"], prefill.outcomes("offer")) == (1, {"ok": 2})


@pytest.mark.parametrize(("policy", "computed"), [("fail", 0), ("recompute", 70)])
@pytest.mark.parametrize("fault", ["expired", "peer_lost", "cancelled"])
@pytest.mark.parametrize("layers", [[attention()], [attention(), Mamba]], ids=["plain", "hybrid"])
def test_a_failed_pull_costs_only_its_request(start, layers, fault, policy, computed):
    broken = start(layers, tp=2, extra={"lease_seconds": 0.05 if fault == "expired" else 30})
    sound = start(layers, tp=2)
    decode = start(layers, tp=2, transfer={"kv_load_failure_policy": policy})
    params = broken.prefill("lost", PROMPT)
    if fault == "peer_lost":  # One rank's pull succeeds.
        broken.ranks[1].connector.shutdown()
    elif fault == "cancelled":
        broken.withdraw_offers()
    else:
        run(broken)
    decode.add("lost", PROMPT, params)
    decode.add("sound", PROMPT[::-1], sound.prefill("sound", PROMPT[::-1]))
    run(broken, sound, decode)
    assert decode.outcomes("pull").keys() == {"ok", fault}
    assert reason(decode, "lost") == {"fail": "error", "recompute": "length"}[policy]
    assert (decode.computed["lost"], decode.computed["sound"]) == (computed, 1)


def name_a_bad_block(rank):
    rank.connector._worker._pool.blocks = lambda tables: [[10**6] * 5]


def spoil_a_scale(rank):
    set_scales(rank.layers["model.layers.0.attn"], -1.0, 1.0)


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("spoil", [name_a_bad_block, spoil_a_scale])
def test_a_pull_that_raises_after_the_hold_releases_prefills_blocks(start, spoil, ranks):
    prefill = start(tp=2, extra={"lease_seconds": 3600})
    decode = start([attention(scales=(1.0, 1.0))] * 2, tp=2, kv_cache_dtype="fp8")
    for rank in ranks:
        spoil(decode.ranks[rank])
    assert hand_off(prefill, decode, PROMPT) is None
    assert decode.outcomes("pull")["invalid_argument"] == len(ranks)
    assert (prefill.outcomes("offer"), decode.outcomes("hold")) == ({"ok": 2}, {"ok": 1})


@pytest.mark.parametrize("abort", [False, True])
def test_if_even_a_release_raises_the_lease_frees_prefills_blocks(start, monkeypatch, abort):
    def refuse(*arguments, **options):
        raise kvlane.Error("exhausted", "no room")

    prefill, decode = start(extra={"lease_seconds": 1}), start()
    monkeypatch.setattr(kvlane.Agent, "pull", refuse)
    decode.add("request", PROMPT, prefill.prefill("request", PROMPT))
    if abort:
        decode.abort("request")
    run(prefill, decode)
    assert prefill.outcomes("offer") == {"expired": 1}


@pytest.mark.parametrize("steps", range(5))
def test_an_abort_on_decode_at_any_step_frees_both_sides(pair, steps):
    prefill, decode = pair()
    decode.add("request", PROMPT, prefill.prefill("request", PROMPT), max_tokens=50)
    for _ in range(steps):
        decode.step()
    decode.abort("request")
    run(prefill, decode)
    assert prefill.outcomes("offer").total() == 2
    assert "expired" not in prefill.outcomes("offer")
    assert hand_off(prefill, decode, PROMPT, "next") == 1


def test_an_abort_ends_a_pull_that_would_wait(pair):
    prefill, decode = pair(extra={"timeout_seconds": 600})
    for rank in prefill.ranks:
        rank.connector.wait_for_save = lambda: None  # As if its GPU had stalled.
    request = decode.add("request", PROMPT, prefill.prefill("request", PROMPT))
    later = time.monotonic() + 0.2
    run(decode, until=lambda: time.monotonic() > later)
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    decode.abort("request")
    run(prefill, decode)
    assert decode.outcomes("pull") == {"cancelled": 2}


def test_a_request_that_the_api_server_refused_releases_all_samples(pair):
    prefill, decode = pair()
    params = [prefill.prefill(f"{i}_request", PROMPT) for i in range(3)][-1]
    decode.add("request", [0], params, abort_immediately=True)
    decode.abort("request")
    run(prefill, decode)
    assert prefill.outcomes("offer") == {"ok": 6}


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_an_abort_on_prefill_leaves_no_offer(start, steps):
    prefill = start(max_num_batched_tokens=48, overlap=True)
    prefill.add("request", PROMPT, REMOTE_DECODE)
    for _ in range(steps):
        prefill.step()
    prefill.abort("request")
    run(prefill)
    if steps == 2:  # The last chunk was in flight.
        prefill.add("next", PROMPT, max_tokens=130)
        run(prefill, until=lambda: prefill.outcomes("offer"))
    assert prefill.outcomes("offer") == ({"cancelled": 1} if steps == 2 else {})


def test_prefill_is_preempted_after_it_has_offered(start):
    prefill, decode = start(tp=2, overlap=True, transfer={"kv_role": "kv_producer"}), start()
    request = prefill.add("request", PROMPT, REMOTE_DECODE)
    prefill.step()
    assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    for rank in prefill.ranks:
        for view in rank.views.values():
            view.zero_()
    run(prefill, until=lambda: prefill.answers)
    decode.add("request", PROMPT, prefill.answers["request"].kv_transfer_params)
    run(prefill, decode)
    assert (request.num_preemptions, decode.computed["request"]) == (1, 1)
    assert prefill.outcomes("offer") == {"cancelled": 2, "ok": 2}


def test_a_request_that_decode_preempts_is_not_pulled_again(pair):
    prefill, decode = pair(blocks=14)
    prompts = {"first": PROMPT, "second": PROMPT[::-1]}
    requests = [decode.add(n, p, prefill.prefill(n, p), max_tokens=60) for n, p in prompts.items()]
    run(prefill, decode)
    assert sum(request.num_preemptions for request in requests) > 0
    assert [reason(decode, name) for name in prompts] == ["length"] * 2
    assert decode.outcomes("pull") == {"ok": 4}


def test_hand_offs_work_again_after_sleep(start):
    prefill, decode = start(), start()
    assert hand_off(prefill, decode, PROMPT) == 1
    for engine in (prefill, decode):
        connector = engine.ranks[0].connector
        for hook in [connector.unregister_kv_caches] * 2 + [connector.restore_kv_caches] * 2:
            hook()
    assert hand_off(prefill, decode, PROMPT[::-1], "awake") == 1
