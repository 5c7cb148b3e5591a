"""Updates of the weights, and pauses. Decode's engine would notice KV of other weights."""

import time
from unittest import mock

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore

from engine import hand_off, prompt_of, run
from page import FLAG, MULTI


@pytest.fixture(
    params=[{}, {"transfer": MULTI, "extra": {"connectors": [FLAG]}}], ids=["", "multi"]
)
def pair(request, start):
    prefill, decode = start(tp=2, **request.param), start(**request.param)
    seeds = iter(range(90))

    def agree():
        seed = next(seeds)
        return hand_off(prefill, decode, prompt_of(40, seed), f"r{seed}") == 1

    return prefill, decode, agree


def test_kv_crosses_only_between_equal_updates(pair):
    prefill, decode, agree = pair
    assert agree()
    prefill.update(1, parts=3)
    assert not agree()
    decode.update(1)
    assert agree()
    decode.update(2, "step-2")
    assert not agree()
    prefill.update(9)
    prefill.update(2, "step-2")
    assert agree()
    prefill.update(3, "step-2")
    assert not agree()


@pytest.mark.parametrize("method", ["reload_weights", "update_weights_from_ipc", "update_weights"])
def test_an_update_in_one_call_counts(pair, method):
    prefill, decode, agree = pair
    prefill.core.collective_rpc(method, kwargs={"update_info": 1})
    prefill.core.collective_rpc("compute_weight_checksums")
    assert not agree()
    decode.core.collective_rpc(method, kwargs={"update_info": 1})
    assert agree()


def test_unfinished_updates_are_never_equal(pair):
    *engines, agree = pair
    for weights, engine in enumerate(engines):
        engine.core.collective_rpc("start_weight_update")
        engine.core.collective_rpc("update_weights", kwargs={"update_info": weights})
    assert not agree()


def test_an_update_that_vllm_refuses_to_begin_or_end_changes_nothing(pair):
    prefill, _, agree = pair
    prefill.core.model_executor.collective_rpc = mock.Mock(side_effect=RuntimeError)
    for method in ("start_weight_update", "finish_weight_update"):
        with pytest.raises(RuntimeError):
            prefill.core.collective_rpc(method)
    assert agree()


def test_no_prefix_from_before_an_update_is_used(start):
    prefill, decode = start(), start()
    assert hand_off(prefill, decode, prompt_of(70), "old") == 1
    prefill.prefill("pinned", prompt_of(70))
    for engine in (prefill, decode):
        engine.update(1)
    decode.add("new", prompt_of(70), prefill.prefill("new", prompt_of(70)))
    run(prefill, decode, until=lambda: "new" in decode.answers)
    assert (prefill.computed["new"], decode.computed["new"]) == (70, 1)


def test_a_new_server_joins_under_the_updates_name(start):
    prefill, decode = start(extra={"weights_version": "step-5"}), start()
    decode.update(0, "step-5")
    assert hand_off(prefill, decode, prompt_of(40)) == 1


def test_a_prompt_that_spans_an_update_is_not_offered(start, logged):
    prefill = start(max_num_batched_tokens=32)
    prefill.add("request", prompt_of(70), {"do_remote_decode": True})
    prefill.step()
    prefill.update(0)
    run(prefill)
    assert prefill.answers["request"].kv_transfer_params is None
    assert logged("the weights changed midway")


def test_an_adapter_that_is_loaded_again_is_another(start):
    prefill, decode, adapter = start(), start(), LoRARequest("french", 1, "/unused")
    # At first, as from two API servers and from one.
    for seed, engines in enumerate([(prefill, prefill, decode), (prefill,), (decode,)]):
        for engine in engines:
            engine.core.add_lora(LoRARequest("french", 1, "/unused", load_inplace=seed > 0))
        name, prompt = f"r{seed}", prompt_of(40, seed)
        params = prefill.prefill(name, prompt, lora_request=adapter)
        decode.add(name, prompt, params, lora_request=adapter)
        run(prefill, decode)
    assert [kind for what, kind, _ in decode.seen("ended") if what == "pull"] == [
        *("ok", "mismatch", "ok")
    ]


def test_a_vllm_that_hides_its_updates_is_named(start, monkeypatch, logged):
    monkeypatch.delattr(EngineCore, "collective_rpc")
    start()
    assert not logged("can't learn of an update")
    start(weight_transfer_config={"backend": "nccl"})
    assert logged("can't learn of an update")


@pytest.mark.parametrize("state", [PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])
def test_prefills_pause_ends_though_a_paused_decode_holds_its_offer(start, state):
    prefill = start(tp=2, extra={"lease_seconds": 1})
    decode = start(transfer={"kv_load_failure_policy": "recompute"})
    decode.scheduler.set_pause_state(state)
    decode.add("request", prompt_of(40), prefill.prefill("request", prompt_of(40)))
    later = time.monotonic() + 2
    run(prefill, decode, until=lambda: time.monotonic() > later)
    assert not prefill.is_idle()
    prefill.scheduler.set_pause_state(state)
    run(prefill, decode, until=prefill.is_idle)
    decode.scheduler.set_pause_state(PauseState.UNPAUSED)
    run(decode)
    assert (prefill.outcomes("offer"), decode.computed["request"]) == ({"cancelled": 2}, 40)
