"""vLLM's scheduler, cache planner and worker-side glue around the connector, without kernels.

In their place a step writes values that depend on the prompt so far, after it has checked all that
attention would read. So any request that finishes had the right KV.
"""

import copy
import itertools
import json
import pickle
import time
from collections import Counter, deque

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

from layers import Mamba
from page import FLAG

PATIENCE = 30
RELEASE = vllm.__version_tuple__[:2]
kv_cache_utils.init_none_hash(sha256)


def make_config(folder, tp=1, extra=None, transfer=None, overlap=False, **options):
    flag = {**FLAG, "kv_connector_extra_config": extra or {}, **(transfer or {})}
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
            if not isinstance(self.layers[name], Mamba):
                pages[step.new_block_ids_to_zero or []] = 0
            for source, target in step.kv_cache_block_copies or ():
                pages[target] = pages[source]

    def forward(self, tokens, begin, tables):
        seeds = itertools.accumulate(tokens, lambda seed, token: (seed * 31 + token) % 65521)
        seeds = torch.tensor(list(seeds))
        for group, table in zip(self.plan.kv_cache_groups, tables, strict=True):
            for name in group.layer_names:
                salted = seeds + 1009 * list(self.layers).index(name)
                run = self.recur if isinstance(self.layers[name], Mamba) else self.attend
                run(name, salted, begin, torch.tensor(table), group.block_size)

    def recur(self, name, seeds, begin, table, block_size):
        def state(tokens):
            page = self.views[name][table[(tokens - 1) // block_size]].flatten()
            mixed = (seeds[tokens - 1] + self.config.parallel_config.rank) * torch.arange(len(page))
            return page, (mixed % 251).to(page.dtype)

        assert begin == 0 or torch.equal(*state(begin)), f"{name} has a wrong state"
        torch.Tensor.copy_(*state(len(seeds)))

    def attend(self, name, seeds, begin, table, block_size):
        layer = self.layers[name]
        first = max(0, begin + 1 - (getattr(layer, "sliding_window", None) or begin + 1))
        places = torch.arange(first, len(seeds))
        slots = table[places // block_size] * block_size + places % block_size
        for number, (cells, scale) in enumerate(layer.cells(layer, self.views[name])):
            _, tokens, heads, size = cells.shape
            lanes = (layer.first_head + torch.arange(heads))[:, None] * 997 + torch.arange(size)
            real = (seeds[first:, None, None] + 1) * (lanes + 1 + 499 * number) % 65521 % 15 - 7
            right = (real / scale.reshape(-1, 1)).to(cells.dtype)
            bits = {1: torch.int8, 2: torch.int16}[cells.itemsize]
            cells, right, old = cells.view(bits), right.view(bits), begin - first
            where = slots // tokens, slots % tokens
            assert torch.equal(cells[where][:old], right[:old]), f"{name} has wrong KV"
            cells[where[0][old:], where[1][old:]] = right[old:]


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
        if Mamba in layers:
            cache = config.cache_config
            cache.mamba_block_size = cache.block_size if cache.enable_prefix_caching else 208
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

    def close(self):
        for rank in self.ranks:
            rank.connector.shutdown()

    def add(self, name, prompt, params=None, max_tokens=3, sampling=None, **options):
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        asked = SamplingParams(max_tokens=max_tokens, extra_args=extra, **(sampling or {}))
        request = Request(name, list(prompt), asked, None, block_hasher=self.hasher, **options)
        self.scheduler.add_request(request)
        return request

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
            work.append((tokens, end - count, self.scheduler.kv_cache_manager.get_block_ids(name)))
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

    def prefill(self, name, prompt, **options):
        """A router's first leg. Returns the parameters for the second."""
        self.add(name, prompt, {"do_remote_decode": True}, **{"max_tokens": 1, **options})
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


def hand_off(prefill, decode, prompt, name="request"):
    """Returns how many of the prompt's tokens decode computed, or None if it failed."""
    decode.add(name, prompt, prefill.prefill(name, prompt))
    run(prefill, decode)
    return decode.computed[name] if str(decode.answers[name].finish_reason) == "length" else None
