"""A trainer's offers as a served checkpoint's tensors, against a quantized copy of that step."""

import contextlib
import itertools
import re

import numpy as np
import pytest

import kvlane
from checkpoints import (
    BF16,
    FP8,
    LAYER,
    fuse_on_disk,
    make_config,
    make_weights,
    read_folder,
    write_folder,
)
from kvlane._engine.checkpoint import Checkpoint
from kvlane._engine.incoming import Incoming
from kvlane._reading import WeightReader
from support import refused

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
UP = LAYER + "mlp.up_proj.weight"


def small(family, **changes):
    sizes = {"num_hidden_layers": 1, "intermediate_size": 128, "first_k_dense_replace": 0}
    return make_config(family, **sizes | changes)


def stack(tensors, transposed=False):
    """As transformers has experts in memory."""
    names = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    renamed = {".".join(names.get(x, x) for x in n.split(".")): a for n, a in tensors.items()}
    stacked = {}
    for name, array in sorted(renamed.items()):
        stacked.setdefault(re.sub(r"(experts)\.\d+(.*)\.weight", r"\1\2", name), []).append(array)
    stacked = {n: np.stack(a) if ".experts." in n else a[0] for n, a in stacked.items()}
    for name in [name for name in stacked if name.endswith("experts.gate_proj")]:
        halves = stacked.pop(name), stacked.pop(name.replace("gate", "up"))
        stacked[name.replace("gate", "gate_up")] = np.concatenate(halves, 1)
    return {n: a.swapaxes(1, 2) if transposed and a.ndim == 3 else a for n, a in stacked.items()}


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def write(config, tensors, scheme=None):
        wide, out = (tmp_path / str(next(numbers)) for _ in range(2))
        write_folder(wide, config, tensors, files=2)
        if scheme:
            kvlane.quantize_model(wide, out, quantization=scheme)
        return out if scheme else wide

    return write


@pytest.fixture
def receive(trainer, server):
    def receive(served, tensors):
        offer = trainer.offer_weights("step-1", tensors)
        ending.callback(offer.cancel)
        reader = ending.enter_context(WeightReader(server, "step-1", [offer.ticket]))
        return Incoming(Checkpoint(served), reader, np.empty)

    with contextlib.ExitStack() as ending:
        yield receive


def assert_same(got, right):
    describe = [{n: (a.dtype, a.shape) for n, a in each.items()} for each in (got, right)]
    assert describe[0] == describe[1]
    assert [name for name in right if got[name].tobytes() != right[name].tobytes()] == []


@pytest.mark.parametrize(
    ("family", "scheme", "on_disk", "in_trainer"),
    [
        ("llama", "mxfp8", dict, fuse_on_disk),
        ("phi3", "fp8_tensor", fuse_on_disk, dict),
        ("phi3", "fp8_block", fuse_on_disk, fuse_on_disk),  # Its v begins within a block.
        ("mixtral", "fp8_block", dict, lambda tensors: stack(tensors, transposed=True)),
        ("mixtral", None, stack, dict),
        ("deepseek_v32", "fp8_tensor", dict, stack),
    ],
)
def test_the_tensors_are_those_of_a_quantized_step(
    write, receive, scheme, family, on_disk, in_trainer
):
    config = small(family)
    old, new = make_weights(config, 0), make_weights(config, 1)
    incoming = receive(write(config, on_disk(old), scheme), in_trainer(new))
    got = dict(incoming.whole_tensors(batch_bytes=100_000))
    assert_same(got, read_folder(write(config, on_disk(new), scheme)))
    assert incoming.forms == {name: (a.dtype.name, a.shape) for name, a in got.items()}


@pytest.mark.parametrize("scheme", ["fp8_tensor", "fp8_channel", "fp8_block"])
def test_a_region_has_the_codes_and_scales_of_the_whole(write, receive, scheme):
    config = small("llama", intermediate_size=384)
    new = make_weights(config, 1)
    new[LAYER + "mlp.gate_proj.weight"][5, 5] = 9  # Under fp8_tensor it decides up's scale.
    right = read_folder(write(config, new, scheme))
    incoming = receive(write(config, make_weights(config), scheme), fuse_on_disk(new))
    out = np.zeros((100, 120), FP8).T
    [scales] = incoming.read({UP: [((200, 130), out)]}).values()
    assert out.tobytes() == right[UP][200:320, 130:230].tobytes()
    cells = {
        "fp8_tensor": np.s_[:],
        "fp8_channel": np.s_[200:320],
        "fp8_block": np.s_[1:3, 1:2],
    }[scheme]
    assert scales[cells].tobytes() == right[UP + "_scale"][cells].tobytes()


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_family_that_the_loader_lacks_has_the_usual_names(write, receive, family):
    config = small(family)
    old, new = make_weights(config, 0), make_weights(config, 1)
    served = write(config, old, "fp8_tensor")
    (served / "config.json").write_text('{"model_type": "unheard_of"}')
    got = dict(
        receive(served, stack(new) if family == "mixtral" else fuse_on_disk(new)).whole_tensors()
    )
    assert_same(got, read_folder(write(config, new, "fp8_tensor")))


def test_a_checkpoint_may_stack_and_transpose_its_fp8_experts(write, receive):
    def stacked(tensors):
        quantized = read_folder(write(config, tensors, "fp8_channel"))
        scales = {n[: -len("_scale")]: quantized.pop(n) for n in list(quantized) if "_scale" in n}
        scales = {f"{n}_scale": a for n, a in stack(scales, True).items()}
        return stack(quantized, True) | scales

    config = small("mixtral")
    old, new = make_weights(config, 0), make_weights(config, 1)
    incoming = receive(write(config, stacked(old)), new)
    assert_same(dict(incoming.whole_tensors()), stacked(new))


@pytest.mark.parametrize("served", [[EMBEDDING], [EMBEDDING, HEAD]])
@pytest.mark.parametrize("offered", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_either_side_may_lack_a_tied_head(write, receive, served, offered):
    config = small("qwen2")
    tensors = make_weights(config)
    tied = tensors.pop(EMBEDDING)
    folder = write(config, tensors | dict.fromkeys(served, np.zeros_like(tied)))
    incoming = receive(folder, tensors | dict.fromkeys(offered, tied))
    assert_same(dict(incoming.whole_tensors()), tensors | dict.fromkeys(served, tied))


def test_a_head_of_its_own_is_not_dropped(write, receive):
    config = small("qwen2")
    tensors = make_weights(config)
    with refused("mismatch", "the served checkpoint ties them"):
        receive(write(config, tensors), tensors | {HEAD: -tensors[EMBEDDING]})


def test_any_model_keeps_its_calibration_and_loses_its_drafter(write, receive):
    def model(value, dtype):
        shapes = {"layers.0.conv.weight": (4, 1, 3), "layers.0.gain": (), "wte.weight": (4, 2)}
        return {name: np.full(shape, value, dtype) for name, shape in shapes.items()}

    kept = {"layers.0.attn.k_scale": np.array(0.5, np.float32)}
    drafter = {"layers.1.gain": np.ones(1, BF16), "mtp.norm.weight": np.ones(1, BF16)}
    config = {"model_type": "unheard_of", "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    folder = write(config, model(1, BF16) | kept | drafter)
    offered = {f"transformer.{name}": array for name, array in model(2.001, np.float32).items()}
    assert_same(dict(receive(folder, offered).whole_tensors()), model(2, BF16) | kept)


def test_fp8_is_passed_on_only_with_its_scales(write, receive):
    config = small("llama")
    served, new = (write(config, make_weights(config, seed), "fp8_block") for seed in (0, 1))
    tensors = read_folder(new)
    assert_same(dict(receive(served, tensors).whole_tensors()), tensors)
    with refused("mismatch", "can't convert"):
        receive(served, tensors | {UP: tensors[UP].astype(BF16)})
    del tensors[UP + "_scale"]
    with refused("mismatch", "up_proj.weight_scale"):
        receive(served, tensors)


def test_what_does_not_fit_is_refused_before_any_read(write, receive):
    config = small("llama")
    tensors = make_weights(config)
    served = write(config, tensors, "fp8_channel")
    for changes, words in [
        ({HEAD: None}, "'lm_head.weight' of the served checkpoint is not offered"),
        ({UP: None}, "up_proj.weight' [128, 256], but the trainer offers"),
        ({LAYER + "self_attn.q_proj.bias": None}, "q_proj.bias' [256]"),
        ({UP: np.ones((128, 128), BF16)}, "up_proj.weight' [128, 128]"),
        ({UP: np.ones((128, 256), np.int32)}, "offered as int32"),
        ({"score.weight": np.ones(2, BF16)}, "'score.weight' is offered, but"),
        (
            {UP.replace("0", "1"): np.ones((128, 256), BF16)},
            "layers.1.mlp.up_proj.weight' is offered",
        ),
        ({UP.removeprefix("model."): np.ones((128, 256), BF16)}, "are the same weights"),
    ]:
        offered = {name: array for name, array in (tensors | changes).items() if array is not None}
        with refused("mismatch", words):
            receive(served, offered)


def test_a_checkpoint_without_weights_is_refused(write):
    with refused("unsupported", "has no safetensors files"):
        Checkpoint(write(small("llama"), None))
