"""A new replica fills itself from the shards of a running one."""

import numpy as np
import pytest

import kvlane
from checkpoints import FAMILIES, fuse_on_disk, make_config, make_weights, write_folder
from reference import quantize_offline, snapshot
from support import refused
from trainers import LAYOUTS, MOE, filled_from, pull_into


def offer_replica(agent, folder, size, **options):
    shards = [kvlane.load_shard(folder, tp_rank=r, tp_size=size, **options) for r in range(size)]
    return [agent.offer_weights("1", shard) for shard in shards]


def assert_seeds(tmp_path, config, server, offers, **options):
    """The new replica has only the config on its disk."""
    shard = kvlane.create_shard(write_folder(tmp_path / "bare", config), **options)
    pull_into(shard, server, offers)
    pulled, loaded = snapshot(shard), snapshot(filled_from(tmp_path, **options))
    assert [name for name in loaded if pulled[name] != loaded[name]] == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"])
def test_at_the_same_or_another_size(tmp_path, trainer, server, scheme, layout):
    tensors = make_weights(MOE)
    tensors["model.layers.1.self_attn.k_scale"] = np.float32([0.25])
    write_folder(tmp_path, MOE, tensors)
    options = {"quantization": scheme, **LAYOUTS[layout]}
    offers = offer_replica(trainer, tmp_path, 2, **options)
    for place in (
        {},
        {"tp_rank": 1, "tp_size": 2},
        {"tp_rank": 2, "tp_size": 4, "ep_rank": 2, "ep_size": 4},
    ):
        assert_seeds(tmp_path, MOE, server, offers, **options, **place)


@pytest.mark.parametrize("dialect", ["fp8_tensor", "fp8_block_64x32", "compressed_channel"])
def test_from_an_fp8_checkpoint_into_any_layout(tmp_path, trainer, server, dialect):
    config, tensors, _ = quantize_offline(MOE, make_weights(MOE), dialect)
    offers = offer_replica(trainer, write_folder(tmp_path, config, tensors), 2)
    for layout in LAYOUTS.values():
        assert_seeds(tmp_path, config, server, offers, **layout)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_from_wide_or_fp8_shards(tmp_path, trainer, server, family):
    config = make_config(family)
    tensors = make_weights(config)
    write_folder(tmp_path, config, fuse_on_disk(tensors) if family == "phi3" else tensors)
    for theirs in (None, "fp8_block"):
        offers = offer_replica(trainer, tmp_path, 4, quantization=theirs)
        assert_seeds(
            tmp_path, config, server, offers, tp_rank=1, tp_size=2, quantization="fp8_block"
        )


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [
        ({"layout": "marlin"}, {}, "are in the marlin layout for bfloat16, which has rounded"),
        ({}, {"quantization": "fp8_channel"}, "with a scale per block of 128x128, and this shard"),
        ({}, {"quantization": None}, "the shard keeps it unquantized"),
    ],
)
def test_what_would_not_equal_a_load_is_refused(tmp_path, trainer, server, theirs, ours, words):
    write_folder(tmp_path, MOE, make_weights(MOE))
    offers = offer_replica(trainer, tmp_path, 1, **{"quantization": "fp8_block"} | theirs)
    with refused("mismatch", words):
        assert_seeds(tmp_path, MOE, server, offers, **{"quantization": "fp8_block"} | ours)


def test_an_offered_shard_cannot_be_updated_and_an_unusable_one_cannot_be_offered(
    tmp_path, trainer, server
):
    shard = kvlane.load_shard(write_folder(tmp_path, MOE, make_weights(MOE)))
    standing, single = (trainer.offer_weights("1", shard, readers=n) for n in (None, 1))
    standing.cancel()
    with refused("invalid_argument", "the shard is offered"):
        shard.update("2")
    pull_into(kvlane.create_shard(tmp_path), server, [single])
    single.wait(60)
    with shard.update("2"), refused("invalid_argument", "while an update is open"):
        trainer.offer_weights("2", shard)
    with refused("invalid_argument", "until an update has filled it"):
        trainer.offer_weights("2", kvlane.create_shard(tmp_path))
