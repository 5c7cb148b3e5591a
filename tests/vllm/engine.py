"""vLLM's scheduler, cache planner and worker-side glue around the connector, without kernels.

In their place a step writes values that depend on the prompt so far, after it has checked all that
attention would read. So any request that finishes had the right KV.
"""

import copy
import itertools
import json
import pickle
import time
import types
from collections import Counter, deque

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.plugins import load_general_plugins
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from page import FLAG

PATIENCE = 30
STRICT_FLAG = FLAG | {"kv_load_failure_policy": "fail"}  # So that no fault is covered up.
RELEASE = vllm.__version_tuple__[:2]
kv_cache_utils.init_none_hash(sha256)
load_general_plugins()


def make_config(folder, tp=1, extra=None, transfer=None, overlap=False, **options):
    flag = {**STRICT_FLAG, "kv_connector_extra_config": extra or {}, **(transfer or {})}
    defaults = {"block_size": 16, "max_model_len": 208, "max_num_batched_tokens": 208}
    config = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        tensor_parallel_size=tp,
        kv_transfer_config=flag,
        **(defaults | options),
    ).create_engine_config()
    config.scheduler_config.async_scheduling = overlap  # As on a GPU.
    return config


def plan_caches(config, needs):
    """The scheduler's plan, and each worker's."""
    groups = planning.get_global_kv_cache_groups(config, needs)
    arguments = config, needs, [1 << 30] * len(needs), groups
    if RELEASE >= (0, 36):
        return planning.plan_kv_cache(*arguments)
    plans = planning.get_kv_cache_configs(*arguments)
    return kv_cache_utils.generate_scheduler_kv_cache_config(plans), plans


class Rank:
    def __init__(self, config, rank, layers):
        self.weights = 0  # Other weights give other KV.
        self.config = copy.copy(config)
        self.config.parallel_config = copy.copy(config.parallel_config)
        self.config.parallel_config.rank = rank
        self.config.compilation_config = copy.copy(config.compilation_config)
        self.config.compilation_config.static_forward_context = {}
        names = (f"model.layers.{i}.attn" for i in itertools.count())
        with set_current_vllm_config(self.config):
            self.layers = {n: make(self.config, n) for n, make in zip(names, layers, strict=False)}
            self.needs = get_kv_cache_layer_configs(self.config)

    def start(self, plan, layout, kernel_block_size):
        self.plan = plan
        with set_current_vllm_config(self.config):
            self.connector = KVConnectorFactory.create_connector(
                self.config, KVConnectorRole.WORKER, plan
            )
        sizes = [kernel_block_size or group.block_size for group in plan.kv_cache_groups]
        self.views = allocate_kv_cache(
            plan, "cpu", layout, sizes, lambda size: torch.full([size], -1, dtype=torch.int8)
        )
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        if RELEASE < (0, 36):
            self.runner = ActiveKVConnector(self.config, self.views)
        else:
            self.runner = ActiveKVConnector(self.config, plan, self.views, None)

    def prepare(self, step):
        """What the model runner does to blocks before a forward pass."""
        if RELEASE >= (0, 36):
            self.runner.handle_preemptions(step)
        for name, view in self.views.items():
            pages = view.unflatten(0, (self.plan.num_blocks, -1))
            if not isinstance(self.layers[name], MambaBase):
                pages[step.new_block_ids_to_zero or []] = 0
            for source, target in step.kv_cache_block_copies or ():
                pages[target] = pages[source]

    def forward(self, tokens, begin, tables, first_visible):
        seeds = itertools.accumulate(tokens, lambda seed, token: (seed * 31 + token) % 65521)
        seeds = torch.tensor(list(seeds)) + self.weights
        for group, table in zip(self.plan.kv_cache_groups, tables, strict=True):
            for name in group.layer_names:
                salted = seeds + 1009 * list(self.layers).index(name)
                if isinstance(self.layers[name], MambaBase):
                    self.recur(name, salted, begin, table, group.block_size)
                else:
                    visible = 0 if group.prefix_cacheable else first_visible
                    self.attend(name, salted, begin, torch.tensor(table), group, visible)

    def recur(self, name, seeds, begin, table, block_size):
        layer, view = self.layers[name], self.views[name]
        whole = [(view.flatten(1)[:, None], self.config.parallel_config.rank)]
        parts = layer.components(view) if hasattr(layer, "components") else whole

        def state(part, first, tokens):
            page = part[table[(tokens - 1) // block_size]]
            lanes = (first + torch.arange(len(page)))[:, None] * 997 + torch.arange(page.shape[1])
            return page, ((seeds[tokens - 1] + number) * (lanes + 1) % 65521 % 127).to(page.dtype)

        for number, part in enumerate(parts):  # noqa: B007
            assert begin == 0 or torch.equal(*state(*part, begin)), f"{name} has a wrong state"
            torch.Tensor.copy_(*state(*part, len(seeds)))

    def attend(self, name, seeds, begin, table, group, first):
        layer, parallel = self.layers[name], self.config.parallel_config
        first = max(first, begin + 1 - (getattr(layer, "sliding_window", None) or begin + 1))
        if hasattr(layer, "chunk"):
            first = begin - begin % layer.chunk
        # An entry is made from the last of its tokens.
        ratio = group.kv_cache_specs[name].tokens_per_state
        seeds, entries = seeds[ratio - 1 :: ratio], group.block_size // ratio
        places = torch.arange(first // ratio, len(seeds))
        if group.dcp_sharded:
            size, run = parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size
            places = places[places // run % size == parallel.rank % size]
            local = places // (run * size) * run + places % run
        else:
            local = places
        if is_ring := hasattr(layer, "is_ring"):
            local = places % entries
        slots = table[local // entries] * entries + local % entries
        old = int((places < begin // ratio).sum())
        new = slice(max(old, len(places) - entries) if is_ring else old, None)
        for number, (cells, scale) in enumerate(layer.cells(layer, self.views[name])):
            _, tokens, heads, size = cells.shape
            lanes = (layer.first_head + torch.arange(heads))[:, None] * 997 + torch.arange(size)
            real = (seeds[places, None, None] + 1) * (lanes + 1 + 499 * number) % 65521 % 15 - 7
            right = (real / scale.reshape(-1, 1)).to(cells.dtype)
            bits = {1: torch.int8, 2: torch.int16}[cells.itemsize]
            cells, right = cells.view(bits), right.view(bits)
            where = slots // tokens, slots % tokens
            assert torch.equal(cells[where][:old], right[:old]), f"{name} has wrong KV"
            cells[where[0][new], where[1][new]] = right[new]


class Engine:
    def __init__(
        self,
        folder,
        layers,
        blocks=64,
        layout="LBNHC",
        kernel_block_size=None,
        media=False,
        **options,
    ):
        self.config = config = make_config(folder, num_gpu_blocks_override=blocks, **options)
        config.cache_config.kv_cache_layout = layout
        cache, length = config.cache_config, config.model_config.max_model_len
        cache.mamba_block_size = cache.block_size if cache.enable_prefix_caching else length
        self.ranks = [Rank(config, r, layers) for r in range(config.parallel_config.world_size)]
        needs = [rank.needs for rank in self.ranks]
        plan, plans = plan_caches(config, needs)
        config.cache_config.num_gpu_blocks = plan.num_blocks
        block_size, plan.hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(plan, config)
        self.hasher = kv_cache_utils.get_request_block_hasher(plan.hash_block_size, sha256)
        for rank, own in zip(self.ranks, plans, strict=True):
            rank.start(own, KVCacheLayout[layout], kernel_block_size)
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config,
            plan,
            StructuredOutputManager(config),
            block_size,
            plan.hash_block_size,
            collect_stats=True,
        )
        if media:  # A text model has no budget for an encoder.
            self.scheduler.max_num_encoder_input_tokens = 64
            self.scheduler.encoder_cache_manager = EncoderCacheManager(64)
        self.aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(needs))
        self.in_flight = deque()
        self.computed = Counter()  # Prompt tokens, by request.
        self.answers = {}  # Each finished request's last output.
        self.stats = []
        self._core = None

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def add(self, name, prompt, params=None, max_tokens=3, sampling=None, **options):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        asked = SamplingParams(max_tokens=max_tokens, extra_args=extra, **(sampling or {}))
        request = Request(name, list(prompt), asked, None, block_hasher=self.hasher, **options)
        self.scheduler.add_request(request)
        return request

    @property
    def core(self):
        """vLLM's own, as far as updates and pauses go. An update writes the given weights."""

        def collective_rpc(method, timeout, args, kwargs):
            for rank in self.ranks:
                rank.weights = (kwargs or {}).get("update_info", rank.weights)

        if self._core is None:
            self._core = object.__new__(EngineCore)
            executor = types.SimpleNamespace(collective_rpc=collective_rpc, add_lora=bool)
            vars(self._core).update(
                scheduler=self.scheduler, model_executor=executor, _weight_version="default"
            )
        return self._core

    def update(self, weights, name=None, parts=1):
        self.core.collective_rpc("start_weight_update")
        for _ in range(parts):
            self.core.collective_rpc("update_weights", kwargs={"update_info": weights})
        self.core.collective_rpc("finish_weight_update")
        if name is not None:
            self.core.set_weight_version(name)

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def launch(self):
        step = self.scheduler.schedule()
        work, sampled = [], []
        for name, scheduled in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))  # All are rejected.
            count, end = scheduled - drafts, request.num_computed_tokens - drafts
            prompt = request.num_prompt_tokens
            tokens = [*request.prompt_token_ids, *[7] * (end - prompt)][:end]
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            work.append((tokens, end - count, tables, request.replay_start))
            sampled.append([7] if end >= max(prompt, request.num_tokens) else [])
            self.computed[name] += max(0, min(end, prompt) - (end - count))
        outputs = []
        for rank in self.ranks:
            own = copy.copy(step)
            own.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
            rank.prepare(own)
            if not work:
                outputs.append((rank.runner.no_forward(own), None))
                continue
            rank.runner.pre_forward(own)
            for arguments in work:
                rank.forward(*arguments)
            names = list(step.num_scheduled_tokens)
            output = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
            outputs.append((output, rank.runner.transfer_results_taker()))
            output.kv_connector_output = rank.runner.post_forward(own.finished_req_ids)
        self.in_flight.append((step, outputs))

    def land(self):
        step, outputs = self.in_flight.popleft()
        for output, take_results in outputs:
            if take_results:
                take_results(output)
        output = self.aggregator.aggregate([pickle.loads(pickle.dumps(o)) for o, _ in outputs])
        for sent in self.scheduler.update_from_output(step, output).values():
            got = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(sent))
            self.answers |= {each.request_id: each for each in got.outputs if each.finished}
            if got.scheduler_stats and got.scheduler_stats.kv_connector_stats:
                self.stats.append(got.scheduler_stats.kv_connector_stats)

    def step(self):
        launched = self.scheduler.has_requests()
        if launched:
            self.launch()
        while len(self.in_flight) > (launched and self.config.scheduler_config.async_scheduling):
            self.land()

    def seen(self, name):
        return [each for stats in self.stats for each in stats.get(name, ())]

    def outcomes(self, kind):
        return Counter(outcome for what, outcome, _ in self.seen("ended") if what == kind)

    def received(self):
        return sum(size for _, size in self.seen("received"))

    def is_idle(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        busy = self.in_flight or self.scheduler.has_requests()
        return not busy and pool.get_num_free_blocks() == pool.num_gpu_blocks - 1

    def withdraw_offers(self):
        """For those that nobody will pull, which would last for a lease."""
        self.scheduler.reset_connector_cache()
        run(self)

    def prefill(self, name, prompt, params=None, **options):
        """A router's first leg. Returns the parameters for the second."""
        self.add(
            name,
            prompt,
            {**(params or {}), "do_remote_decode": True},
            **{"max_tokens": 1, **options},
        )
        run(self, until=lambda: name in self.answers)
        return self.answers[name].kv_transfer_params


def run(*engines, until=None):
    """By default, until all are idle and have every block back."""
    deadline = time.monotonic() + PATIENCE
    while not (until() if until else all(engine.is_idle() for engine in engines)):
        assert time.monotonic() < deadline, "the engines are stuck"
        for engine in engines:
            engine.step()
        time.sleep(0.001)


def prompt_of(tokens, seed=0):
    return [(i * i + 13 * seed) % 97 + 10 for i in range(tokens)]


def reason(engine, name):
    return str(engine.answers[name].finish_reason)


def hand_off(prefill, decode, prompt, name="request"):
    """Returns how many of the prompt's tokens decode computed, or None if it failed."""
    decode.add(name, prompt, prefill.prefill(name, prompt))
    run(prefill, decode)
    return decode.computed[name] if reason(decode, name) == "length" else None
