"""A shard that holds an offer's previous version gets only what has changed."""

import numpy as np
import pytest

import kvlane
from checkpoints import BF16, make_config, make_weights, write_folder
from reference import snapshot
from support import refused
from trainers import LAYOUTS, at_random, pull_into

CONFIG = make_config(num_hidden_layers=1, hidden_size=544, intermediate_size=1024)
OLD = make_weights(CONFIG)


def stepped(share):
    """That share of the values are halved, so that no scale changes much."""
    random = np.random.default_rng(1)
    return {
        name: np.where(random.random(array.shape) < share, array / 2, array).astype(BF16)
        for name, array in OLD.items()
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("old"), CONFIG, OLD)


@pytest.fixture
def share_sent(folder, trainer, server):
    """Of a whole pull's bytes. It checks that both leave the same."""

    def measure(new, previous=OLD, version="0", **options):
        offers = [
            trainer.offer_weights("1", now, previous=("0", before))
            for now, before in zip(at_random(new), at_random(previous), strict=True)
        ]
        options |= {"tp_rank": 1, "tp_size": 2}
        shard = kvlane.load_shard(folder, version=version, **options)
        empty = kvlane.create_shard(folder, **options)
        sent, whole = (pull_into(each, server, offers).bytes for each in (shard, empty))
        assert snapshot(shard) == snapshot(empty)
        return sent / whole

    return measure


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"])
def test_few_changes_take_few_bytes(share_sent, scheme, layout):
    most = 0.2 if scheme == "mxfp8" else 0.1  # Its scales are an eighth, and are all sent.
    assert share_sent(stepped(0.001), quantization=scheme, **LAYOUTS[layout]) < most


@pytest.mark.parametrize("scheme", [None, "fp8_block"])
def test_a_list_that_overflows_is_asked_for_again_unless_the_whole_is_less(share_sent, scheme):
    assert 0.1 < share_sent(stepped(0.05), quantization=scheme) < 0.4
    assert 1 < share_sent(make_weights(CONFIG, 1), quantization=scheme) < 1.06


def test_a_shard_of_another_version_gets_all(share_sent):
    assert share_sent(stepped(0.001), version="other", quantization="fp8") == 1


def test_a_shard_that_is_not_what_its_version_says_gets_all_after_all(share_sent):
    unknown = make_weights(CONFIG, 1)
    assert 1 < share_sent(unknown, previous=unknown, quantization="fp8_block") < 1.06


@pytest.mark.parametrize(
    ("previous", "words"),
    [
        (OLD, "previous must be a pair"),
        (("0", {}), "the previous version must have the same slice"),
        (("0", {"w": np.ones((2, 2), np.float16)}), '"w": the previous version must have the same'),
    ],
)
def test_a_previous_version_of_other_slices_is_refused(trainer, previous, words):
    with refused("invalid_argument", words):
        trainer.offer_weights("1", {"w": np.ones((2, 2), np.float32)}, previous=previous)
