"""Servers without a model's forward pass, all in this process.

Pools, allocators, requests, queues and the code that lists a request's rows are SGLang's own. The
scheduler and the queues are made without their constructors, which need a running model.
"""

import contextlib
import itertools
import json
import os
import random
from array import array
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue
from sglang.srt.disaggregation.utils import (
    KVClassType,
    MetadataBuffers,
    ReqToMetadataIdxAllocator,
    TransferBackend,
    get_kv_class,
    is_mla_backend,
    pre_alloc_fill_len,
)
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import SpawnRanks, create_context, get_parallel, use_context
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs

import marks
from fixtures import free_port
from pools import HEAD_DIM, KV_HEADS, LAYERS, ROWS, TOKENS, Place
from programs import eventually

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": 8 * HEAD_DIM,
    "num_attention_heads": 8,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": 1000,
    "full_attention_layer_ids": [1, 3],  # SGLang reads it only for a recurrent family.
    "max_position_embeddings": TOKENS,
}
ENDED = {KVPoll.Success, KVPoll.Failed}
_rooms = itertools.count(1 << 62)


class MambaMixer2(torch.nn.Module):
    """Only its name tells kvlane how the convolution's parts lie."""


class OthersMissingError(Exception):
    pass


class Stages:
    """In place of a process group. Its ranks can't wait for each other, so each starts twice."""

    def __init__(self, size):
        self.world_size, self.layers, self.sent, self.is_whole = size, {}, None, False

    @property
    def rank_in_group(self):
        return get_parallel().pp_rank

    def broadcast_object(self, value, src):
        if not isinstance(value, int):  # SGLang's own message, from the first stage.
            self.sent = value or self.sent
            return self.sent
        self.layers[self.rank_in_group] = value
        if not self.is_whole:
            raise OthersMissingError
        return self.layers[src]


def bare(kind, **fields):
    made = kind.__new__(kind)
    vars(made).update(fields)
    return made


def make_runner(config, layers, scale, has_latents=False):
    model = torch.nn.ModuleList([MambaMixer2()])
    for layer in layers:
        model.append(module := RadixAttention(8, HEAD_DIM, 1.0, KV_HEADS, layer))
        if scale:
            module.k_scale_float, module.v_scale_float = scale * 2**layer, scale * 2
        if has_latents:  # Its second module, for prompts, has no scale.
            model.append(RadixAttention(8, HEAD_DIM, 1.0, KV_HEADS, layer))
    back_ends = {f"{leg}_attention_backend_str": "flashinfer" for leg in ("prefill", "decode")}
    return SimpleNamespace(
        model=model,
        model_config=config,
        kv_cache_dtype_str="auto",
        **back_ends,
    )


class Rank:
    def __init__(self, server, tp_rank, pp_rank, dp_rank):
        self.server, self.tp_rank, self.pp_rank, self.dp_rank = server, tp_rank, pp_rank, dp_rank
        world_rank = (pp_rank * server.dp + dp_rank) * server.tp + tp_rank
        ranks = SpawnRanks(world_rank=world_rank, gpu_id=0)
        self.context = create_context(server.args, role="scheduler", ranks=ranks)
        self.layers = range(pp_rank * LAYERS // server.pp, (pp_rank + 1) * LAYERS // server.pp)
        self.reqs = {}
        with self.active():
            self.context.parallel.override_permanently(pp_group=server.stages[dp_rank, tp_rank])
            self._make_pools()
            self._make_queue()
            self.manager = self.queue.kv_manager = self.queue._init_kv_manager()

    def active(self):
        return use_context(self.context)

    def _make_pools(self):
        server = self.server
        place = Place(self.layers, server.tp, server.page, server.dtype)
        self.pool, requests, window = server.family(place)
        self.requests = requests or ReqToTokenPool(ROWS, TOKENS, "cpu", False)
        common = server.page, server.dtype, "cpu", self.pool, False
        if window:
            self.allocator = SWATokenToKVPoolAllocator(TOKENS, TOKENS, *common, self.requests)
        else:
            self.allocator = PagedTokenToKVPoolAllocator(TOKENS, *common)
        if requests:
            self.allocator.state = requests.state
        kv_storage_of(self.requests, self.allocator).bind_window_retention(window, None)
        self.draft = None
        if server.draft and self.layers.stop == LAYERS:
            self.draft = server.draft(place._replace(layers=range(1))).kv
            if window:
                self.draft.full_to_swa_index_mapping = self.pool.full_to_swa_index_mapping
        self.metadata = MetadataBuffers(ROWS, 256 if server.draft else 16, torch.float32, 0)
        order = random.Random(server.mode)
        pages = range(1, TOKENS // server.page)
        self.free_pages, self.free_window_pages = (order.sample(pages, len(pages)) for _ in "ab")
        self.free_rows = order.sample(range(1, ROWS), ROWS - 1)

    def _make_queue(self):
        server = self.server
        config = ModelConfig.from_server_args(server.args)
        if hasattr(self.pool, "layers_mapping"):
            config.swa_attention_layer_ids, config.full_attention_layer_ids = [0, 2], [1, 3]
        self.runner = make_runner(config, self.layers, server.scale, is_mla_backend(self.pool))
        drafters = [("draft", make_runner(config, [0], server.scale))]
        pools = {"req_to_token_pool": self.requests, "token_to_kv_pool_allocator": self.allocator}
        back_end = TransferBackend("kvlane")
        self.scheduler = bare(
            Scheduler,
            **pools,
            server_args=server.args,
            model_config=config,
            tp_worker=SimpleNamespace(model_runner=self.runner),
            draft_worker=SimpleNamespace(weight_update_runners=lambda: drafters),
            spec_algorithm=SimpleNamespace(is_dflash_family=lambda: False),
            metrics_reporter=SimpleNamespace(enable_metrics=False),
            tree_cache=SimpleNamespace(supports_prefix_sharing=lambda: False),
            disaggregation_mode=DisaggregationMode(server.mode),
            transfer_backend=back_end,
            disagg_metadata_buffers=self.metadata,
            device_module=SimpleNamespace(current_stream=lambda: torch.cpu),
            rust_server=None,
            enable_hisparse=False,
            enable_staging=False,
        )
        self.queue = self.scheduler.disagg_prefill_bootstrap_queue = bare(
            PrefillBootstrapQueue if server.mode == "prefill" else DecodePreallocQueue,
            **pools,
            scheduler=self.scheduler,
            token_to_kv_pool=self.pool,
            draft_token_to_kv_pool=self.draft,
            metadata_buffers=self.metadata,
            req_to_metadata_buffer_idx_allocator=ReqToMetadataIdxAllocator(ROWS),
            transfer_backend=back_end,
            is_mla_backend=is_mla_backend(self.pool),
            tp_rank=get_parallel().tp_rank,
            pp_rank=self.pp_rank,
            bootstrap_port=server.port,
            draft_kv_ring=None,
            corrector_context=None,
            corrector_on_wire=False,
            enable_staging=False,
            transfer_queue=SimpleNamespace(enable_staging=False),
            published_destinations=0,
            prefix_destinations=0,
            prefix_destination_tokens=0,
            _num_published_destinations=0,
        )

    def add(self, request, **options):
        """Gives it scattered pages."""
        req = Req(
            f"{self.server.mode} {request.room}",
            "",
            array("q", options.pop("prompt", request.prompt)),
            SamplingParams(),
            bootstrap_host="127.0.0.1",
            bootstrap_port=request.port,
            bootstrap_room=request.room,
            disagg_prefill_dp_rank=request.dp_rank,
            **options,
        )
        page, row = self.server.page, self.free_rows.pop()
        count = -(-len(req.origin_input_ids) // page)

        def take(free):
            pages = torch.tensor([free.pop() for _ in range(count)])
            return (pages[:, None] * page + torch.arange(page)).flatten()

        req.kv.req_pool_idx = row
        self.requests.req_to_token[row, : count * page] = slots = take(self.free_pages)
        if hasattr(self.allocator, "set_full_to_swa_mapping"):
            self.allocator.set_full_to_swa_mapping(slots, take(self.free_window_pages))
        if self.allocator.state is not None:
            self.requests.req_index_to_mamba_index_mapping[row] = ROWS - row
        self.reqs[request.room] = req
        return req

    def slots(self, request):
        row = self.reqs[request.room].kv.req_pool_idx
        return self.requests.req_to_token[row, : len(request.prompt)].long()


class Server(contextlib.ExitStack):
    def __init__(self, mode, folder, family, *, tp=1, pp=1, dp=1, page=16, **given):
        super().__init__()
        self.mode, self.family, self.tp, self.pp, self.dp, self.page = (
            mode,
            family,
            tp,
            pp,
            dp,
            page,
        )
        self.dtype, self.scale = given.pop("dtype", torch.bfloat16), given.pop("scale", None)
        self.draft, self.port = given.pop("draft", None), given.pop("port", None) or free_port()
        self.options = given.pop("options", {})
        (folder / "config.json").write_text(json.dumps(CONFIG))
        self.args = ServerArgs(
            model_path=str(folder),
            device="cpu",
            attention_backend="torch_native",
            disable_overlap_schedule=True,
            disaggregation_mode=mode,
            disaggregation_transfer_backend="kvlane",
            disaggregation_bootstrap_port=self.port,
            tp_size=tp * dp,
            pp_size=pp,
            page_size=page,
            **({"attn_dp_size": dp} if dp > 1 else {}),
            **given,
        )
        self.stages = {place: Stages(pp) for place in itertools.product(range(dp), range(tp))}
        self.all_ranks = []

    def start(self):
        if self.mode == "prefill":
            kind = get_kv_class(TransferBackend("kvlane"), KVClassType.BOOTSTRAP_SERVER)
            self.bootstrap = self.enter_context(contextlib.closing(kind("127.0.0.1", self.port)))
        places = list(itertools.product(range(self.tp), range(self.pp), range(self.dp)))
        with mock.patch.dict(os.environ, SGLANG_KVLANE_OPTIONS=json.dumps(self.options)):
            for place in places if self.pp > 1 else ():
                with contextlib.suppress(OthersMissingError):
                    Rank(self, *place)
            for stages in self.stages.values():
                stages.is_whole, stages.sent = True, None
            for place in places:
                self.all_ranks.append(rank := Rank(self, *place))
                self.callback(self._close, rank.manager)
        return self

    @staticmethod
    def _close(manager):
        manager.deregister_buffer_to_engine()
        if hasattr(manager, "_heartbeat_shutdown"):
            manager._heartbeat_shutdown.set()

    def ranks(self, dp_rank=0):
        return [rank for rank in self.all_ranks if rank.dp_rank == dp_rank]

    def pinned_blocks(self):
        return sum(rank.manager.worker._agent.stats().pinned_blocks for rank in self.all_ranks)


class Leg:
    """One request on one server. It keeps the rows that SGLang lists, for each rank."""

    def __init__(self, server, request, dp_rank):
        self.request, self.ranks, self.ends = request, server.ranks(dp_rank), {}
        self.pages, self.states = {rank: [] for rank in self.ranks}, {}

    def each(self):
        for rank in self.ranks:
            with rank.active():
                yield rank, rank.reqs.get(self.request.room)

    def poll(self):
        """In one of the scheduler's steps."""
        for rank, _ in self.each():
            rank.manager.step(is_idle=False)
        return min(self.ends[rank].poll() for rank, _ in self.each())

    def abort(self):
        for rank, _ in self.each():
            self.ends[rank].abort()

    def clear(self):
        for rank, _ in self.each():
            self.ends[rank].clear()

    def failure(self):
        reasons = []
        for rank, _ in self.each():
            try:
                self.ends[rank].failure_exception()
            except Exception as error:
                reasons.append(str(error))
        return " ".join(reasons)

    def listen(self, rank, name, states_at):
        call = getattr(self.ends[rank], name)

        def heard(*arguments, **named):
            self.pages[rank] += arguments[0].tolist()
            self.states[rank] = arguments[states_at]
            call(*arguments, **named)

        setattr(self.ends[rank], name, heard)


class PrefillLeg(Leg):
    def __init__(self, server, request, **options):
        super().__init__(server, request, request.dp_rank)
        for rank, _ in self.each():
            req = rank.add(request, **options)
            rank.queue.create_sender(req, KV_HEADS)
            self.ends[rank] = req.disagg_kv_sender
            self.listen(rank, "send", 1)

    def send(self, tokens=None):
        tokens = tokens or len(self.request.prompt)
        for rank, req in self.each():
            if req.pending_bootstrap:
                assert rank.queue.finalize_bootstrap(req)
            req.extend_end = tokens
            if tokens == len(self.request.prompt):
                req.output_ids.append(self.request.first_token + rank.tp_rank)
            rank.scheduler._send_kv(req, tokens)


class DecodeLeg(Leg):
    def __init__(self, server, request, dp_rank=0, **options):
        super().__init__(server, request, dp_rank)
        self.queued = {}
        for rank, _ in self.each():
            with mock.patch("sglang.srt.disaggregation.decode.move"):
                rank.queue.queue = None
                queued = rank.queue._create_receiver_and_enqueue(rank.add(request, **options))
            self.queued[rank], self.ends[rank] = queued, queued.kv_receiver
            self.listen(rank, "send_metadata", 2)
            assert rank.manager.try_ensure_parallel_info(f"127.0.0.1:{request.port}")
            queued.kv_receiver.init(request.dp_rank)

    def allocate(self, prefix=0):
        for rank, req in self.each():
            rank.queue._publish_destination(
                self.queued[rank],
                dst_kv_indices=None,
                prefix_len=prefix,
                total_prefix_len=prefix,
                fill_len=pre_alloc_fill_len(req),
            )

    def first_tokens(self):
        rows = ((rank, self.queued[rank].metadata_buffer_index) for rank in self.ranks)
        return [rank.metadata.output_ids[row, 0].item() for rank, row in rows]


class Request:
    def __init__(self, prefill, tokens, dp_rank=0):
        self.room, self.port, self.dp_rank = next(_rooms), prefill.port, dp_rank
        self.prompt = [(self.room + 7 * i) % 1000 for i in range(tokens)]
        self.first_token = 1000 + self.room % 1000


def legs(prefill, decode, tokens=100, from_dp_rank=0, **options):
    """Those of a new request, whose marks prefill has. `options` are for decode's."""
    request = Request(prefill, tokens, from_dp_rank)
    marks.write(sending := PrefillLeg(prefill, request))
    return sending, DecodeLeg(decode, request, **options)


def settle(*legs):
    eventually(lambda: {leg.poll() for leg in legs} <= ENDED)
    return [leg.poll() for leg in legs]


def begin(sending, receiving, prefix=0):
    """Until prefill would compute."""
    receiving.allocate(prefix)
    eventually(lambda: sending.poll() != KVPoll.Bootstrapping)


def hand_off(sending, receiving, *chunk_ends, prefix=0):
    begin(sending, receiving, prefix)
    finish(sending, receiving, *chunk_ends)


def finish(sending, receiving, *chunk_ends):
    for end in (*chunk_ends, None):
        sending.send(end)
    polls = settle(sending, receiving)
    assert polls == [KVPoll.Success] * 2, receiving.failure() + sending.failure()
    sending.clear()
    receiving.clear()
