"""Whatever a loader does with an update's tensors, it sees the checkpoint's values."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

import kvlane
from kvlane._engine.checkpoint import Checkpoint
from kvlane._engine.incoming import Incoming
from kvlane._reading import WeightReader
from kvlane._sglang.slices import Tensors
from steps import DOWN, write_steps

SCALE = f"{DOWN}_scale"


@pytest.fixture(scope="module")
def agents():
    with kvlane.Agent(None) as trainer, kvlane.Agent(None) as server:
        yield trainer, server


@pytest.fixture(scope="module")
def load(agents, tmp_path_factory):
    """Runs a loader on the update and on the files. Returns the share of DOWN that was read."""
    steps = {}

    def load(quantization, loader):
        if quantization not in steps:
            steps[quantization] = write_steps(tmp_path_factory.mktemp("s"), "qwen3", quantization)
        folder, tensors, _ = steps[quantization]
        offer = agents[0].offer_weights("1", tensors, readers=1)
        with WeightReader(agents[1], "1", [offer.ticket]) as reader:
            found = loader(dict(Tensors(Incoming(Checkpoint(folder), reader))))
        [stored] = map(load_file, folder.glob("*.safetensors"))
        for ours, theirs in zip(found, loader(stored), strict=True):
            assert type(ours) is torch.Tensor
            assert torch.equal(ours.float(), theirs.float())
        return reader.pull.bytes / stored[DOWN].nbytes

    return load


def changed_and_cut(x):
    x[:64].mul_(2)
    return x[32:96].clone()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("use", "share"),
    [
        (lambda x: x.narrow(0, 64, 64).clone(), 1 / 4),
        (lambda x: torch.empty(256, 128).copy_(x.data.narrow(1, 384, 128)), 1 / 4),
        (lambda x: x.t().chunk(2)[1].contiguous(), 1 / 2),
        (lambda x: x.view(4, 64, 512)[2].to(torch.float32), 1 / 4),
        (lambda x: x.reshape(256, 4, 128)[:128, 1] + 1, 1 / 8),
        (lambda x: torch.cat([x[:128], x[:64], x[:0]]), 1 / 2),
        (lambda x: x.flatten()[500:600].clone(), 1),
        (lambda x: x.view(torch.uint8)[:2].clone(), 1),
        (changed_and_cut, 1),
    ],
)
def test_a_view_is_read_when_it_is_used(load, mode, use, share):
    with mode():
        assert load(None, lambda given: [use(given[DOWN])]) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(
    ("quantization", "rows"), [("fp8_channel", 128), ("fp8_block", 1), ("mxfp8", 128)]
)
@pytest.mark.parametrize(("names", "share"), [((DOWN, SCALE), 0.5), ((SCALE, DOWN), 1)])
def test_scales_come_with_their_slices_in_either_order(load, quantization, rows, names, share):
    def loader(given):
        return [given[name][128 if name == DOWN else rows :].clone() for name in names]

    assert share <= load(quantization, loader) < 1.2 * share  # With the scales.


def test_the_scales_of_two_slices_are_joined(load):
    def loader(given):
        return [*(half.clone() for half in given[DOWN].chunk(2)), given[SCALE].clone()]

    assert load("fp8_channel", loader) == pytest.approx(1, abs=0.05)
