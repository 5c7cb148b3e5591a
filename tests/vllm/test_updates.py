"""Updates of the weights, and pauses. Decode's engine would notice KV of other weights."""

import time
from unittest import mock

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore

import kvlane
from engine import hand_off, prompt_of, run
from page import FLAG, MULTI, WEIGHTS_FLAG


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


class TestByKvlane:
    """The core's side of the back end `kvlane`. test_transfer.py has the workers'."""

    @pytest.fixture
    def pair(self, start):
        flags = {"weight_transfer_config": WEIGHTS_FLAG}
        return start(tp=2, **flags), start(**flags)

    def update(self, engine, weights, name, failure=None, is_half_written=False):
        def write(worker, rank):
            if error := worker.weight_transfer_engine.objection or failure:
                raise error
            rank.weights = weights

        def on_workers(function, args):
            workers = [mock.Mock() for _ in engine.ranks]
            for worker, rank in zip(workers, engine.ranks, strict=True):
                worker.weight_transfer_engine.is_half_written = is_half_written
                worker.update_weights = lambda _, worker=worker, rank=rank: write(worker, rank)
            return [function(worker, *args) for worker in workers]

        engine.core.model_executor = mock.Mock(collective_rpc=on_workers)
        engine.core.collective_rpc("start_weight_update")
        info = {"version": name, "tickets": []}
        engine.core.collective_rpc("update_weights", None, (), {"update_info": info})
        engine.core.collective_rpc("finish_weight_update")

    def test_the_trainers_name_alone_is_the_version(self, pair):
        prefill, decode = pair
        with pytest.raises(RuntimeError, match="nothing was written"):
            self.update(prefill, 1, "step-1", kvlane.Error("mismatch", "a gap"))
        assert hand_off(prefill, decode, prompt_of(40), "refused") == 1
        for _ in range(2):
            self.update(prefill, 1, "step-1")
        assert hand_off(prefill, decode, prompt_of(40, 1), "between") is None
        self.update(decode, 1, "step-1")
        assert hand_off(prefill, decode, prompt_of(40), "after") == 1
        assert (prefill.computed["after"], decode.core.get_weight_version()) == (40, "step-1")

    @pytest.mark.parametrize("state", [PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])
    def test_an_answer_spans_an_update_only_if_the_pause_keeps_it(self, pair, state):
        engine = pair[1]
        begun = engine.add("begun", prompt_of(40), max_tokens=50)
        run(engine, until=lambda: begun.num_output_tokens)
        with pytest.raises(RuntimeError, match="pause first"):
            self.update(engine, 1, "step-1")
        engine.scheduler.reset_prefix_cache(reset_running_requests=True)  # It preempts.
        engine.scheduler.set_pause_state(state)
        queued = engine.add("queued", prompt_of(40, 1))
        self.update(engine, 1, "step-1")
        assert (begun.is_finished(), queued.is_finished()) == (state.name == "PAUSED_NEW", False)

    def test_a_server_without_the_flag_is_left_as_it_was(self, start):
        prefill, decode = start(), start()
        with pytest.raises(RuntimeError, match="start it with --weight-transfer-config"):
            prefill.core.collective_rpc("update_weights", args=({"version": "", "tickets": []},))
        assert hand_off(prefill, decode, prompt_of(40)) == 1

    def test_a_half_written_decode_releases_its_requests(self, pair):
        prefill, decode = pair
        decode.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        queued = decode.add("queued", prompt_of(40), prefill.prefill("queued", prompt_of(40)))
        with pytest.raises(RuntimeError, match=r"\[kvlane peer_lost\] .* failed midway"):
            self.update(decode, 1, "step-1", kvlane.Error("peer_lost", "gone"), True)
        assert queued.is_finished()
        run(prefill, decode)
        assert prefill.outcomes("offer") == {"ok": 2}
