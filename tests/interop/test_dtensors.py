"""DTensors are offered as they are. One process plays each of four ranks in turn."""

import contextlib

import pytest
import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import kvlane
from reference import snapshot
from support import refused
from trainers import pull_into

RANKS = 4
# No side is a multiple of 128, and neither the width nor the vocabulary is one of the ranks.
CONFIG = transformers.LlamaConfig(
    num_hidden_layers=1,
    hidden_size=160,
    intermediate_size=266,
    num_attention_heads=4,
    num_key_value_heads=4,
    vocab_size=5,
)


@contextlib.contextmanager
def as_rank(rank):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    try:
        yield
    finally:
        distributed.destroy_process_group()
        _clear_sharding_prop_cache()  # It would give the next rank this one's mesh.


def make_model():
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)


def split_model(**sizes):
    model = make_model()
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "tp" in sizes:
        plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
        plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        parallelize_module(model.model.layers[0], mesh["tp"], plan, src_data_rank=None)
    if data := tuple(name for name in sizes if name != "tp"):
        fully_shard(model, mesh=mesh[data])
    return model


@pytest.mark.parametrize(
    "sizes", [{"fsdp": 4}, {"tp": 4}, {"fsdp": 2, "tp": 2}, {"replicas": 2, "fsdp": 2}], ids=str
)
def test_a_pull_equals_a_load(tmp_path, agent, sizes):
    make_model().save_pretrained(tmp_path)
    offers = []
    for rank in range(RANKS):
        with as_rank(rank):
            parameters = dict(split_model(**sizes).named_parameters())
            assert isinstance(parameters["model.layers.0.mlp.up_proj.weight"], DTensor)
            offers.append(agent.offer_weights("1", parameters))
    for quantization in ("fp8_channel", "fp8_block"):
        options = {"tp_rank": 1, "tp_size": 2, "quantization": quantization}
        shard = kvlane.create_shard(tmp_path, **options)
        pull_into(shard, agent, offers)
        assert snapshot(shard) == snapshot(kvlane.load_shard(tmp_path, **options))


@pytest.mark.parametrize(
    ("placement", "kind", "words"),
    [
        (Partial(), "invalid_argument", "'w': the DTensor is a partial sum"),
        (_StridedShard(0, split_factor=2), "unsupported", "isn't one box"),
    ],
)
def test_a_part_that_is_no_box_of_the_tensor_is_refused(agent, placement, kind, words):
    with as_rank(1):
        mesh = init_device_mesh("cpu", (RANKS,))
        tensor = DTensor.from_local(torch.ones(4, 4), mesh, [placement])
        with refused(kind, words):
            agent.offer_weights("1", {"w": tensor})
        agent.offer_weights("1", {"w": DTensor.from_local(torch.ones(4, 4), mesh, [Shard(1)])})
