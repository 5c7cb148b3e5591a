"""Routers that post both legs at once, and conversations whose turns go back to prefill."""

import time

import pytest
from vllm.v1.core.sched.interface import PauseState

from engine import prompt_of, reason, run
from families import DEEPSEEK_V4, LONG, gated_delta_net
from layers import attention

PROMPT = prompt_of(190)
TOKEN_BYTES = 1024
PUSH = {"transfer_mode": "push"}
TURNS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 8}
HYBRID = [attention(), attention(per_layer_sliding_window=32), gated_delta_net]


def learn(prefill):
    """What vllm-router remembers of a prefill's first answer."""
    answer = prefill.prefill("first", prompt_of(9, seed=9))
    assert answer["transfer_mode"] == "push"
    prefill.withdraw_offers()
    kept = ("remote_engine_id", "remote_host", "remote_port", "tp_size")
    return {"do_remote_prefill": True} | {name: answer[name] for name in kept}


def post(prefill, decode, identity, prompt, name="abc", turn=None, **options):
    """vLLM wraps the router's id, and ends it at random. Returns decode's name for it."""
    decode.add(f"cmpl-{name}-0-dddddddd", prompt, identity | {"remote_request_id": name}, **options)
    prefill.add(f"cmpl-{name}-0-aaaaaaaa", prompt, {**(turn or {}), "do_remote_decode": True}, 1)
    return f"cmpl-{name}-0-dddddddd"


@pytest.mark.parametrize("overlap", [False, True])
def test_each_chunk_arrives_while_the_next_is_computed(start, logged, overlap):
    prefill = start(tp=2, extra=PUSH, max_num_batched_tokens=48, overlap=overlap)
    decode = start(overlap=overlap)
    name = post(prefill, decode, learn(prefill), PROMPT)
    decode.step()
    [table] = decode.scheduler.kv_cache_manager.get_block_ids(name)
    view = decode.ranks[0].views["model.layers.1.attn"]
    for chunks in (1, 2, 3):
        prefill.step()
        run(decode, until=lambda: view[table[3 * chunks - 1]].isfinite().all())  # noqa: B023
        assert view[table[3 * chunks]].isnan().all()
    run(prefill, decode)
    assert (decode.computed[name], decode.received()) == (1, 189 * TOKEN_BYTES)
    for side in ("aaaaaaaa': the offer", "dddddddd': the pull"):
        assert logged(f"Hand-off 'cmpl-abc-0', request 'cmpl-abc-0-{side} took")


@pytest.mark.parametrize(("layers", "options"), [(HYBRID, {}), (DEEPSEEK_V4, LONG)])
def test_windows_and_states_follow_a_stream(start, layers, options):
    small = {"max_num_batched_tokens": 96, "blocks": 512, "max_model_len": 1024}
    prefill = start(layers, tp=2, extra=PUSH, overlap=True, **options | small)
    decode, identity = start(layers, **small | options), learn(prefill)
    names = [post(prefill, decode, identity, prompt_of(n, seed=n), f"r{n}") for n in (2, 97, 700)]
    run(prefill, decode)
    assert [decode.computed[name] for name in names] == [1] * 3


def test_a_transfer_id_and_an_address_are_enough_on_loopback(start):
    prefill, decode = start(max_num_batched_tokens=48), start(tp=2)
    port = int(prefill.ranks[0].connector._worker._agent.address.rpartition(":")[2])
    leg = {"transfer_id": "t", "remote_host": "127.0.0.1", "remote_port": float(port), "tp_size": 1}
    for index, prompt in enumerate([PROMPT, PROMPT[::-1]]):
        decode.add(f"cmpl-there-{index}", prompt, leg | {"do_remote_prefill": True})
        prefill.add(f"cmpl-here-{index}", prompt, {"do_remote_decode": True, "transfer_id": "t"})
    run(prefill, decode)
    assert list(decode.computed.values()) == [1, 1]


@pytest.mark.parametrize(
    ("introduced", "peers", "outcome"),
    [(True, [], "ok"), (False, [], "denied"), (False, ["127.0.0.0/24"], "ok")],
)
def test_with_a_secret_decode_dials_only_whom_it_trusts(
    start, tmp_path, introduced, peers, outcome
):
    (tmp_path / "secret").write_text("0123456789abcdef" * 2)
    secret = {"secret_file": str(tmp_path / "secret")}
    decode = start(extra=secret | {"peers": peers})
    prefill = start(extra=secret | PUSH | {"lease_seconds": 30 if outcome == "ok" else 1})
    identity = learn(prefill) | ({} if introduced else {"remote_engine_id": "some engine"})
    post(prefill, decode, identity, PROMPT)
    run(prefill, decode)
    assert decode.outcomes("pull") == {outcome: 1}


def test_further_samples_of_a_stream_use_the_prefix_cache(start):
    prefill, decode = start(extra=PUSH), start()
    leg = learn(prefill) | {"remote_request_id": "abc"}
    for sample in range(3):
        decode.add(f"{sample}_chatcmpl-abc-dddddddd", PROMPT, leg)
        prefill.add(f"{sample}_chatcmpl-abc-aaaaaaaa", PROMPT, {"do_remote_decode": True})
    run(prefill, decode)
    assert list(decode.computed.values()) == [1, 14, 14]


@pytest.mark.parametrize("steps", range(4))
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_of_either_leg_frees_both_sides(start, side, steps):
    prefill = start(extra=PUSH, max_num_batched_tokens=48, overlap=True)
    decode, identity = start(transfer={"kv_load_failure_policy": "recompute"}), learn(prefill)
    post(prefill, decode, identity, PROMPT[::-1], "warm")
    run(prefill, decode)
    name = post(prefill, decode, identity, PROMPT)
    for _ in range(5):
        decode.step()
        time.sleep(0.05)
    for _ in range(steps):
        prefill.step()
    if side == "prefill":
        prefill.abort("cmpl-abc-0-aaaaaaaa")
    else:
        decode.abort(name)
    run(prefill, decode)
    assert decode.computed[name] == (190 if side == "prefill" else 0)
    assert "expired" not in prefill.outcomes("offer")


def test_a_preempted_streams_blocks_are_not_read_once_they_are_reused(start):
    prefill = start(extra=PUSH, overlap=True, transfer={"kv_role": "kv_producer"})
    leg, decode = learn(prefill) | {"remote_request_id": "abc"}, start()
    prefill.add("abc", PROMPT, {"do_remote_decode": True})
    prefill.step()
    assert prefill.scheduler.reset_prefix_cache(reset_running_requests=True)
    agent, [rank] = prefill.ranks[0].connector._worker._agent, prefill.ranks
    forward, running = rank.forward, []
    rank.forward = lambda *work: (running.append(agent.stats().requests), forward(*work))
    run(prefill, until=lambda: "abc" in prefill.answers)
    decode.add("abc", PROMPT, leg)
    run(prefill, decode)
    assert (running, decode.computed["abc"]) == ([0], 1)


def test_a_routers_id_may_come_again(start):
    prefill, decode = start(extra=PUSH), start()
    identity = learn(prefill)
    for prompt in (PROMPT, PROMPT[::-1]):
        post(prefill, decode, identity, prompt)
        run(prefill, decode)
    assert decode.outcomes("pull") == {"ok": 2}


def test_a_prefill_that_never_gets_its_leg_costs_a_timeout(start):
    prefill, decode = start(extra=PUSH), start(extra={"push_timeout_seconds": 0.3})
    decode.add("abc", PROMPT, learn(prefill) | {"remote_request_id": "abc"})
    run(decode)
    assert decode.outcomes("pull") == {"timed_out": 1}


def first_turn(prefill, decode, prompt, name="one"):
    """Returns the conversation with its answer, and decode's parameters."""
    decode.add(name, prompt, prefill.prefill(name, prompt), max_tokens=20)
    run(prefill, decode, until=lambda: name in decode.answers)
    run(prefill)
    assert prefill.scheduler.reset_prefix_cache()  # As if the next turn came to another prefill.
    return [*prompt, *[7] * 20], decode.answers[name].kv_transfer_params


def second_turn(prefill, decode, prompt, turn):
    """Returns how many tokens prefill has computed."""
    prefill.add("two", prompt, turn, 1)
    run(prefill, decode, until=lambda: "two" in prefill.answers)
    decode.add("two", prompt, prefill.answers["two"].kv_transfer_params)
    run(prefill, decode, until=lambda: "two" in decode.answers)
    assert (reason(decode, "two"), decode.computed["two"]) == ("length", 1)
    return prefill.computed["two"]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("layers", "cut"), [(None, 0), (HYBRID, 1)])
def test_the_next_turns_prefill_pulls_what_decode_has(start, layers, cut, overlap):
    prefill, decode = (
        start(layers, tp=tp, extra=TURNS, overlap=overlap, transfer={"kv_role": role}, blocks=128)
        for tp, role in ((2, "kv_producer"), (1, "kv_consumer"))
    )
    history, turn = first_turn(prefill, decode, prompt_of(70))
    assert second_turn(prefill, decode, history + prompt_of(30), turn) == 31 - cut
    assert decode.outcomes("offer") == {"ok": 1}


def test_a_turn_comes_in_while_its_prompt_streams_out(start):
    prefill = start(tp=2, extra=TURNS | PUSH, max_num_batched_tokens=48)
    decode, identity = start(extra=TURNS), learn(prefill)
    history, turn = first_turn(prefill, decode, prompt_of(70))
    name = post(prefill, decode, identity, history + prompt_of(100), turn=turn)
    run(prefill, decode, until=lambda: name in decode.answers)
    assert (prefill.computed["cmpl-abc-0-aaaaaaaa"], decode.computed[name]) == (101, 1)


@pytest.mark.parametrize(
    ("layers", "kept", "pulled"), [(None, 87, 85), (None, 70, 70), (None, 3, 0), (HYBRID, 87, 0)]
)
def test_only_what_a_rewritten_history_shares_is_pulled(start, layers, kept, pulled):
    prefill, decode = (start(layers, extra=TURNS, blocks=148) for _ in range(2))
    history, turn = first_turn(prefill, decode, prompt_of(70))
    computed = second_turn(prefill, decode, history[:kept] + [3] * (120 - kept), turn)
    assert computed == 120 - pulled - (layers is not None)
    run(decode, until=lambda: decode.outcomes("offer"))
    assert decode.outcomes("offer") == {"ok": 1}


@pytest.mark.parametrize("fault", ["withdrawn", "dead", "updated", "forged"])
def test_a_turn_that_cannot_be_had_fails_no_request(start, fault):
    prefill, decode, other = (start(extra=TURNS) for _ in range(3))
    history, turn = first_turn(prefill, other, prompt_of(70))
    if fault == "withdrawn":
        other.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        run(other)
    elif fault == "dead":
        other.close()
    elif fault == "updated":
        for engine in (prefill, decode):
            engine.update(5)
    else:
        history, claim = first_turn(prefill, other, prompt_of(70, seed=1), "forged")
        turn["kvlane_turn"] = claim["kvlane_turn"]
    other.step()
    assert second_turn(prefill, decode, history + prompt_of(30), turn) == 120
    assert prefill.outcomes("pull").total() == 1


def test_kept_turns_give_way_to_requests_that_need_their_blocks(start):
    prefill, decode = start(), start(extra=TURNS, blocks=16)
    for name in "ab":
        first_turn(prefill, decode, prompt_of(70, seed=ord(name)), name)
    waits = decode.add("waits", prompt_of(100, seed=2), max_tokens=100)
    run(decode)
    assert (reason(decode, "waits"), waits.num_preemptions) == ("length", 0)
    assert decode.outcomes("offer") == {"cancelled": 2}


def test_a_kept_turn_gives_way_to_a_request_that_has_pulled_and_needs_one_more_block(start):
    prefill, decode = start(), start(extra=TURNS, blocks=14)
    first_turn(prefill, decode, prompt_of(70), "a")
    pool = decode.scheduler.kv_cache_manager.block_pool
    params = prefill.prefill("b", prompt_of(65, seed=2))
    decode.add("b", prompt_of(65, seed=2), params)
    decode.step()
    pool.get_new_blocks(pool.get_num_free_blocks())  # As a running request would.
    run(prefill, decode, until=lambda: "b" in decode.answers)
    assert (reason(decode, "b"), decode.outcomes("offer")) == ("length", {"cancelled": 1})


def test_a_turn_is_kept_only_for_its_time(start):
    prefill, decode = start(), start(extra=TURNS | {"decoder_kv_blocks_ttl": 0.2})
    first_turn(prefill, decode, prompt_of(70))
    run(decode)
    assert decode.outcomes("offer") == {"expired": 1}
