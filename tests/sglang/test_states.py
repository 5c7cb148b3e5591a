"""Each of SGLang's kinds of state arrives where its own back ends would write it, or is refused."""

import ctypes
from functools import partial

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.utils import build_transfer_entry_pairs, dsa_tail_slot_rows
from sglang.srt.mem_cache.memory_pool import MiniMaxSparseKVPool

import pools
from kvlane._sglang.kinds import KINDS, rows_of
from ranks import DecodeLeg, PrefillLeg, Request, begin, finish, settle
from support import ROOT, refused

V4 = {"family": pools.deepseek_v4, "page": 256}
MODELS = {
    "mxfp8": {"family": pools.mxfp8},
    "mxfp8 windows": {"family": pools.mxfp8_swa},
    "indexer": {"family": pools.dsa, "page": 64},
    "indexer with a draft": {
        "family": pools.pooled_dsa,
        "page": 256,
        "draft": pools.draft_pooled_dsa,
    },
    "qsa": {"family": pools.qsa},
    "minimax": {"family": pools.minimax},
    "v4": V4,
    "v4 with a draft": V4 | {"draft": pools.draft_deepseek_v4},
}
REPLICATED = ["indexer", "v4", "v4 with a draft"]


def buffers(rank, index):
    """Each as `[row, byte]`, by its address."""
    args, found = rank.manager.kv_args, []
    lists = args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens
    if index is not None:
        lists = (
            args.state_data_ptrs[index],
            args.state_data_lens[index],
            args.state_item_lens[index],
        )
    for address, size, item in zip(*lists, strict=True):
        if size and index is not None and args.state_types[index] == StateType.DSA_TAIL:
            item //= rank.pool.full_kv_pool.index_kpool + rank.pool.full_kv_pool.tail_extra_slots
        memory = (ctypes.c_uint8 * (size // item * item)).from_address(address) if size else None
        found.append(memory and np.frombuffer(memory, np.uint8).reshape(-1, item))
    return found


def indices(rank):
    return [None, *range(len(rank.manager.kv_args.state_types))]


def listed(leg, rank, index):
    if index is None:
        return leg.pages[rank]
    rows = leg.states[rank][index]
    is_tail = rank.manager.kv_args.state_types[index] == StateType.DSA_TAIL
    return dsa_tail_slot_rows(rows)[0] if is_tail else np.asarray(rows).reshape(-1)


def pair_as_sglang(source, target, index):
    ours, theirs = source.manager.kv_args, target.manager.kv_args
    counts = len(buffers(source, index)), len(buffers(target, index))
    ids = [
        each.kv_layer_ids if index is None else each.state_layer_ids[index]
        for each in (ours, theirs)
    ]
    if all(ids) or counts[0] == counts[1]:
        return build_transfer_entry_pairs(*ids, *counts)
    kind, places = index is not None and ours.state_types[index], [list(range(n)) for n in counts]
    if source.manager.is_mla_backend:
        return zip(*source.manager.get_mla_kv_ptrs_with_pp(*places, kind or None)[:2], strict=True)
    k, v, to_k, to_v, _ = source.manager.get_mha_kv_ptrs_with_pp(*places, kind or None)
    return zip(k + v, to_k + to_v, strict=True)


def fill(leg):
    """Replicas alike. kvlane leaves out the end of the last page wherever it can tell."""
    for rank, req in leg.each():
        generator = np.random.default_rng(rank.pp_rank)
        for index in indices(rank):
            for buffer in filter(lambda each: each is not None, buffers(rank, index)):
                buffer[:] = generator.integers(1, 100, buffer.shape[1], np.uint8)
                buffer += generator.integers(0, 20, (len(buffer), 1), np.uint8)
        row, tokens = rank.requests.req_to_token[req.kv.req_pool_idx], len(leg.request.prompt)
        unused = row[tokens : tokens + -tokens % rank.server.page].long()
        for pool in filter(None, [rank.pool, rank.draft]):
            pool = getattr(
                pool, "main_pool" if isinstance(pool, MiniMaxSparseKVPool) else "full_kv_pool", pool
            )
            for name in ("k_buffer", "v_buffer", "kv_buffer"):
                for tensor in getattr(pool, name, None) or ():
                    tensor.view(torch.uint8)[unused] = 0


def check(sending, receiving, before):
    for target in receiving.ranks:
        for index in indices(target):
            expected = before[target, index]
            rows = listed(receiving, target, index)
            for source in {rank.pp_rank: rank for rank in sending.ranks}.values():
                if index not in indices(source) or not len(rows):
                    continue
                from_rows = listed(sending, source, index)[-len(rows) :]
                for i, j in pair_as_sglang(source, target, index):
                    if expected[j] is not None:
                        expected[j][rows] = buffers(source, index)[i][from_rows]
            for wanted, found in zip(expected, buffers(target, index), strict=True):
                assert wanted is None or np.array_equal(wanted[1:], found[1:]), index


def run(prefill, decode, tokens, prefix=0):
    request = Request(prefill, tokens)
    sending, receiving = PrefillLeg(prefill, request), DecodeLeg(decode, request)
    for rank in sending.ranks[1:]:  # So that replicas have the same rows.
        assert rank.slots(request).equal(sending.ranks[0].slots(request))
    fill(sending)
    begin(sending, receiving, prefix)  # SGLang itself resets a compressor's state then.
    before = {
        (rank, index): [None if each is None else each.copy() for each in buffers(rank, index)]
        for rank in receiving.ranks
        for index in indices(rank)
    }
    finish(sending, receiving, 256, 512)
    check(sending, receiving, before)


@pytest.mark.parametrize(("tokens", "prefix"), [(768, 0), (903, 0), (903, 256)])
@pytest.mark.parametrize("model", MODELS)
def test_every_row_arrives(start, model, tokens, prefix):
    run(start("prefill", **MODELS[model]), start("decode", **MODELS[model]), tokens, prefix)


@pytest.mark.parametrize("model", [name for name in MODELS if name != "indexer with a draft"])
def test_two_stages_feed_one(start, model):
    run(start("prefill", **MODELS[model], pp=2), start("decode", **MODELS[model]), 903)


@pytest.mark.parametrize(("there", "here"), [(4, 1), (1, 2)])
@pytest.mark.parametrize("model", REPLICATED)
def test_replicated_rows_go_between_tp_sizes(start, model, there, here):
    run(start("prefill", **MODELS[model], tp=there), start("decode", **MODELS[model], tp=here), 903)


def test_an_indexers_tail_goes_to_a_ring_of_another_size(start):
    wider = partial(pools.pooled_dsa, extra=3)
    run(start("prefill", pools.pooled_dsa, page=256), start("decode", wider, page=256), 903)


def test_qsa_is_stored_without_the_layers_scales(start):
    fp8 = {"family": pools.qsa, "dtype": torch.float8_e4m3fn}
    run(start("prefill", **fp8, scale=0.25), start("decode", **fp8, scale=2), 903)


def test_a_prefix_cache_on_decode_gets_a_windows_whole_first_page(start):
    decode = start("decode", pools.swa, disaggregation_decode_enable_radix_cache=True)
    run(start("prefill", pools.swa), decode, 768)


@pytest.mark.parametrize(
    ("there", "here", "words"),
    [
        (MODELS["mxfp8"], {"tp": 2}, "needs the same tp_size"),
        (MODELS["qsa"], {"page": 32}, "block size is 16 there and 32 here"),
        (MODELS["mxfp8"], {"family": pools.mha}, "the number of layers"),
    ],
)
def test_rows_that_kvlane_cant_read_must_be_alike(start, there, here, words):
    prefill, decode = start("prefill", **there), start("decode", **there | here)
    PrefillLeg(prefill, request := Request(prefill, 70))
    (receiving := DecodeLeg(decode, request)).allocate()
    settle(receiving)
    assert words in receiving.failure()


def test_each_kind_is_tested_above_or_refused_for_a_reason(start):
    servers = [start("decode", **options) for options in MODELS.values()]
    tested = {kind for server in servers for kind in server.ranks()[0].manager.kv_args.state_types}
    page = (ROOT / "docs/sglang.md").read_text()
    for kind in StateType:
        assert f"`{kind.value}`" in page
        if kind not in tested:
            assert isinstance(KINDS[kind], str)
            with refused("unsupported", f"the state {kind.value!r}: {KINDS[kind]}"):
                rows_of(kind, None, None)
