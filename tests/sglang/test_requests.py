"""A request's life between SGLang's queues: waiting, aborts, losses and new weights."""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.runtime_context import get_context

import marks
import pools
from programs import eventually
from ranks import DecodeLeg, PrefillLeg, Request, begin, hand_off, legs, settle

OK = SimpleNamespace(success=True)
FLUSHING = SimpleNamespace(flush_cache=True)


@pytest.fixture(params=[(1, 1), (2, 1), (1, 2)], ids=str)
def servers(request, start):
    there, here = request.param
    prefill, decode = start("prefill", pools.mla, tp=there), start("decode", pools.mla, tp=here)
    yield prefill, decode
    eventually(lambda: prefill.pinned_blocks() == decode.pinned_blocks() == 0)


def stays(leg, status):
    for _ in range(30):
        assert leg.poll() == status
        time.sleep(0.005)


def tell(server, event, request=FLUSHING, answer=None):
    answer = answer or ((True, "") if event == "loaded" else OK)
    for rank in server.ranks():
        with rank.active():
            getattr(rank.manager.weights, event)(request, answer)


def name(server, version):
    for rank in server.ranks():
        with rank.active():
            get_context().override("test", weight_version=version)
            rank.manager.step(is_idle=False)


def is_refused(sending, receiving, words):
    begin(sending, receiving)
    assert settle(sending, receiving) == [KVPoll.Failed] * 2
    sending.failure()
    return words in receiving.failure()


def test_prefill_waits_until_decode_has_pages(servers):
    sending, receiving = legs(*servers)
    stays(sending, KVPoll.Bootstrapping)
    hand_off(sending, receiving)
    marks.check(receiving)


def test_decode_may_come_first(servers):
    prefill, decode = servers
    receiving = DecodeLeg(decode, request := Request(prefill, 100))
    receiving.allocate()
    stays(receiving, KVPoll.WaitingForInput)
    marks.write(sending := PrefillLeg(prefill, request))
    eventually(lambda: sending.poll() == KVPoll.WaitingForInput)
    sending.send()
    assert settle(sending, receiving) == [KVPoll.Success] * 2
    marks.check(receiving)


def advance(sending, receiving, stage):
    if stage != "queued":
        begin(sending, receiving)
    stays(receiving, KVPoll.WaitingForInput)
    if stage == "computing":
        sending.send(48)
        eventually(lambda: marks.arrived_tokens(receiving) == 48)


@pytest.mark.parametrize("stage", ["queued", "allocated", "computing"])
def test_decodes_abort_ends_the_request_on_prefill(servers, stage):
    sending, receiving = legs(*servers)
    advance(sending, receiving, stage)
    receiving.abort()
    assert settle(receiving, sending) == [KVPoll.Failed] * 2
    assert "Aborted by decode-side abort" in sending.failure()


@pytest.mark.parametrize("stage", ["queued", "allocated", "computing"])
def test_prefills_abort_ends_the_request_on_decode(servers, stage):
    sending, receiving = legs(*servers)
    advance(sending, receiving, stage)
    sending.abort()
    assert servers[0].pinned_blocks() == 0
    assert settle(receiving) == [KVPoll.Failed]
    assert "cancelled" in receiving.failure()


def test_an_abort_on_decode_waits_for_a_late_prefill(servers):
    prefill, decode = servers
    receiving = DecodeLeg(decode, request := Request(prefill, 100))
    receiving.abort()
    receiving.clear()
    assert settle(PrefillLeg(prefill, request)) == [KVPoll.Failed]


def test_nothing_is_written_once_another_rank_has_failed(servers):
    sending, receiving = legs(*servers)
    advance(sending, receiving, "computing")
    assert "another rank" in receiving.failure()
    sending.send()
    assert settle(sending) == [KVPoll.Failed]
    assert marks.arrived_tokens(receiving) == 48


def test_a_retracted_request_comes_again_in_its_room(servers):
    prefill, decode = servers
    sending, receiving = legs(*servers)
    hand_off(sending, receiving)
    request, answer = sending.request, [5, 6, 7]
    again = DecodeLeg(decode, request)
    request.prompt = request.prompt + answer[:-1]
    for _, req in again.each():
        req.output_ids.extend(answer)
    marks.write(sending := PrefillLeg(prefill, request))
    hand_off(sending, again)
    assert marks.arrived_tokens(again) == 102


def test_another_prompt_in_the_room_is_refused(servers):
    assert is_refused(*legs(*servers, prompt=range(100)), "prompt")


def test_a_lost_prefill_fails_its_requests_and_its_successor_is_found(start):
    prefill, decode = start("prefill", pools.mha), start("decode", pools.mha)
    (sending, receiving), (_, queued) = legs(prefill, decode), legs(prefill, decode)
    advance(sending, receiving, "computing")
    prefill.close()
    assert settle(receiving, queued) == [KVPoll.Failed] * 2
    assert settle(DecodeLeg(decode, Request(prefill, 9))) == [KVPoll.Failed]
    hand_off(*legs(start("prefill", pools.mha, port=prefill.port), decode))


def test_both_sides_wake_from_sleep(servers):
    hand_off(*legs(*servers))
    for rank in [rank for server in servers for rank in server.ranks()]:
        rank.manager.deregister_buffer_to_engine()
        rank.manager.register_buffer_to_engine()
    hand_off(*legs(*servers))


@pytest.mark.parametrize("first", [0, 1])
def test_sides_agree_only_after_the_same_updates(servers, first):
    tell(servers[first], "loaded")
    assert is_refused(*legs(*servers), "update 1")
    tell(servers[1 - first], "session_began")
    tell(servers[1 - first], "loaded")
    assert is_refused(*legs(*servers), "weights")
    tell(servers[1 - first], "loaded")
    tell(servers[1 - first], "session_ended")
    hand_off(*legs(*servers))


def test_prefill_is_refused_until_it_has_flushed_its_old_prefixes(start):
    servers = start("prefill", pools.mha), start("decode", pools.mha)
    for server in servers:
        tell(server, "loaded", answer=(False, "the cache was not flushed"))
    assert is_refused(*legs(*servers), "needs /flush_cache")
    tell(servers[0], "flushed", answer=True)
    hand_off(*legs(*servers))


def test_a_failed_update_by_ipc_agrees_with_nothing(start):
    servers = start("prefill", pools.mha), start("decode", pools.mha)
    for server in servers:
        tell(server, "ipc_ended", answer=(False, "half done"))
    assert is_refused(*legs(*servers), "an unfinished update")


def test_a_name_that_comes_with_an_update_is_that_of_its_result(start):
    prefill, decode = start("prefill", pools.mha), start("decode", pools.mha, weight_version="v2")
    tell(prefill, "session_began")
    name(prefill, "v2")
    assert is_refused(*legs(prefill, decode), "an unfinished update")
    tell(prefill, "session_ended")
    hand_off(*legs(prefill, decode))


@pytest.mark.parametrize("side", [0, 1])
def test_an_update_fails_the_hand_offs_that_have_begun_and_no_others(servers, side):
    begun, queued = legs(*servers), legs(*servers)
    advance(*begun, "computing")
    with contextlib.ExitStack() as stack:
        for _, req in queued[0].each():  # It has no pages yet.
            stack.enter_context(mock.patch.object(req.kv, "req_pool_idx", None))
        tell(servers[side], "loaded")
        assert settle(*begun) == [KVPoll.Failed] * 2
        assert "the weights were updated" in begun[side].failure()
        tell(servers[1 - side], "loaded")
    hand_off(*queued)


def test_an_update_fails_a_request_that_prefill_has_computed_early(servers):
    sending, _ = legs(*servers)
    tell(servers[0], "loaded")
    assert sending.poll() == KVPoll.Failed


def test_an_update_brings_new_scales(start):
    prefill = start("prefill", pools.mha)
    decode = start("decode", pools.mha, dtype=torch.float8_e4m3fn, scale=0.25)
    decode.scale = 0.5
    for module in decode.ranks()[0].runner.model[1:]:
        module.k_scale_float *= 2
        module.v_scale_float *= 2
    for server in (prefill, decode):
        tell(server, "loaded")
    sending, receiving = legs(prefill, decode)
    hand_off(sending, receiving)
    marks.check(receiving)


def test_an_adapter_is_known_by_its_name_and_its_loads(start, tmp_path):
    prefill, decode = start("prefill", pools.mha), start("decode", pools.mha)

    def load(server, **path):
        tell(server, "adapter_loaded", SimpleNamespace(lora_id=server.mode, lora_name="a", **path))

    def with_adapter(here):
        request = Request(prefill, 20)
        return PrefillLeg(prefill, request, lora_id="prefill"), DecodeLeg(
            decode, request, lora_id=here
        )

    for server in (prefill, prefill, decode):
        load(server, lora_path=str(tmp_path))
    hand_off(*with_adapter("decode"))
    assert is_refused(*with_adapter(None), "adapter a")
    (tmp_path / "adapter_model.safetensors").touch()
    load(prefill, lora_path=str(tmp_path))
    assert is_refused(*with_adapter("decode"), "adapter load 2")
