"""A shard that pulls a trainer's slices equals one that loads the same weights from a folder."""

import ml_dtypes
import numpy as np
import pytest
from stacks import stack_experts

import kvlane
from checkpoints import (
    BF16,
    FAMILIES,
    LAYER,
    fuse_on_disk,
    make_config,
    make_weights,
    write_folder,
)
from kvlane._reading import Box, Quantization, WeightReader
from programs import eventually
from reference import quantize, quantize_offline, snapshot, soiled
from support import PATIENCE, make_arrays, make_cache, refused, transports
from trainers import LAYOUTS, MOE, at_random, by_rows, filled_from, offer, pull_into, tickets_of

SCHEMES = [None, "fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"]


def assert_pull_equals_load(folder, server, offers, **options):
    shard = kvlane.create_shard(folder, allocate=soiled, **options)
    addresses = {name: tensor.data_ptr() for name, tensor in shard.tensors.items()}
    pull = pull_into(shard, server, offers)
    pulled, loaded = snapshot(shard), snapshot(kvlane.load_shard(folder, **options))
    assert [name for name in loaded if pulled[name] != loaded[name]] == []
    assert addresses == {name: tensor.data_ptr() for name, tensor in shard.tensors.items()}
    assert (shard.usable, shard.version) == (True, offers[0].request_id)
    return pull, shard


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    tensors = make_weights(MOE)
    return write_folder(tmp_path_factory.mktemp("moe"), MOE, tensors), tensors


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scheme", SCHEMES[1:])
def test_any_slices_fill_any_rank_in_every_scheme_and_layout(moe, trainer, server, scheme, layout):
    folder, tensors = moe
    places = [(0, 1, 0, 1), (1, 2, 0, 1), (3, 4, 1, 2)]
    for seed, (tp_rank, tp_size, ep_rank, ep_size) in enumerate(places):
        offers = offer(trainer, at_random(tensors, seed))
        options = {"tp_rank": tp_rank, "tp_size": tp_size, "ep_rank": ep_rank, "ep_size": ep_size}
        assert_pull_equals_load(
            folder, server, offers, quantization=scheme, **options, **LAYOUTS[layout]
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, trainer, server, family):
    config = make_config(family)
    tensors = make_weights(config)
    tensors = fuse_on_disk(tensors) if family == "phi3" else tensors
    write_folder(tmp_path, config, tensors)
    offers = offer(trainer, at_random(tensors))
    for scheme in (None, "fp8_tensor", "fp8_block"):
        options = {"tp_rank": 1, "tp_size": 2, "quantization": scheme}
        shard = kvlane.create_shard(tmp_path, **options)
        pull_into(shard, server, offers)
        assert snapshot(shard) == snapshot(filled_from(tmp_path, **options))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_matrices_of_many_cuts_and_chunks_from_float32(tmp_path, trainer, server, scheme):
    config = make_config(num_hidden_layers=1, hidden_size=1056, intermediate_size=2176)
    tensors = make_weights(config, dtype=np.float32)
    options = {"tp_rank": 1, "tp_size": 2, "quantization": scheme}
    shard = kvlane.create_shard(write_folder(tmp_path, config, tensors), **options)
    pull = pull_into(shard, server, offer(trainer, at_random(tensors, 5)))
    assert snapshot(shard) == snapshot(filled_from(tmp_path, **options))
    held = sum(len(data) for _, _, data in snapshot(shard).values())
    assert 0.97 * held < pull.bytes < 1.03 * held


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stacked_experts_under_wrapped_names_in_strided_arrays(moe, trainer, server, scheme):
    folder, tensors = moe
    stacked = stack_experts(tensors)
    wrapped = {
        "module._orig_mod." + name: np.asfortranarray(array) for name, array in stacked.items()
    }
    offers = offer(trainer, at_random(wrapped, 1))
    assert_pull_equals_load(folder, server, offers, tp_rank=1, tp_size=2, quantization=scheme)
    assert_pull_equals_load(folder, server, offers, ep_rank=2, ep_size=3, quantization=scheme)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dialect", ["fp8_tensor", "fp8_block", "compressed_mx"])
def test_a_trainer_may_offer_fp8_with_its_scales(tmp_path, trainer, server, dialect, layout):
    config, tensors, _ = quantize_offline(MOE, make_weights(MOE), dialect)
    tensors[LAYER + "self_attn.k_scale"] = np.float32([0.02])
    write_folder(tmp_path, config, tensors)
    offers = offer(trainer, at_random(tensors))
    assert_pull_equals_load(tmp_path, server, offers, tp_rank=1, tp_size=2, **LAYOUTS[layout])


def test_a_tied_head_is_compared_and_not_sent(tmp_path, trainer, server):
    config = make_config("qwen2", vocab_size=4000)
    tensors = make_weights(config)
    write_folder(tmp_path, config, tensors)
    head = tensors["model.embed_tokens.weight"].astype(np.float32)
    offers = offer(trainer, at_random(tensors | {"lm_head.weight": head}))
    pull, shard = assert_pull_equals_load(tmp_path, server, offers)
    assert pull.bytes < 1.02 * sum(array.nbytes for array in tensors.values())

    head = head.copy()
    head[3999, 255] *= 2
    with refused("mismatch", '"lm_head.weight" differs from the embedding'):
        pull_into(shard, server, offer(trainer, by_rows(tensors | {"lm_head.weight": head})))
    assert shard.usable


def sent_bytes(agent):
    lines = agent.metrics().splitlines()
    return sum(float(line.split()[-1]) for line in lines if 'direction="sent"' in line)


def test_replicas_share_the_load(moe, server):
    folder, tensors = moe
    with kvlane.Agent(None) as a, kvlane.Agent(None) as b, kvlane.Agent(None) as c:
        offers = [agent.offer_weights("1", tensors) for agent in (a, b, c)]
        pull, _ = assert_pull_equals_load(folder, server, offers, quantization="fp8_block")
        eventually(lambda: sum(map(sent_bytes, (a, b, c))) >= pull.bytes, PATIENCE)
        assert all(0.28 < sent_bytes(agent) / pull.bytes < 0.39 for agent in (a, b, c))


def test_slices_may_overlap(moe, trainer, server):
    folder, tensors = moe
    offers = offer(trainer, [*by_rows(tensors, 3)[1:], *at_random(tensors), by_rows(tensors)[0]])
    assert_pull_equals_load(folder, server, offers, quantization="fp8_block")


@pytest.mark.parametrize("transport", transports())
def test_weights_and_kv_share_agents_and_links(moe, transport, shared_memory):
    folder, tensors = moe
    ours, theirs = make_arrays(4), make_arrays(4, seed=1)
    options = {"transport": transport, "shared_memory": shared_memory, "path": "direct"}
    with (
        kvlane.Agent(make_cache(theirs), **options) as prefill,
        kvlane.Agent(make_cache(ours), **options) as decode,
    ):
        for _ in range(2):
            offers = offer(prefill, by_rows(tensors), readers=1)
            pull, _ = assert_pull_equals_load(folder, decode, offers, quantization="fp8")
            assert pull.transport.startswith(transport)
            ours[:] = 0
            decode.pull(prefill.offer("r", range(4), 64).ticket, range(4), 64).wait()
            assert (ours == theirs).all()
        assert (prefill.stats().peers, len(decode.poll())) == (1, 4)


def test_progress_is_told_of_each_module_once_it_is_written(moe, trainer, server):
    folder, tensors = moe
    options = {"quantization": "fp8_block"}
    shard, calls = kvlane.create_shard(folder, allocate=soiled, **options), []
    loaded = snapshot(kvlane.load_shard(folder, **options))

    def progress(module, done, total):
        own = [name for name in loaded if name.startswith(module)]
        now = {name: np.asarray(shard.tensors[name]).tobytes() for name in own}
        calls.append((done, total, now == {name: loaded[name][2] for name in own}))

    with shard.update("1", progress=progress) as update:
        update.pull(server, tickets_of(offer(trainer, by_rows(tensors))))
    assert [call[:2] for call in calls] == [(i + 1, len(calls)) for i in range(len(calls))]
    assert all(written for *_, written in calls)


class TestBoxes:
    """The reader for engines, which knows no model."""

    STACK = np.random.default_rng(0).standard_normal((3, 300, 520), np.float32).astype(BF16)

    @pytest.mark.parametrize("transposed", [False, True])
    @pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
    def test_a_box_of_one_half_of_an_expert(self, trainer, server, granularity, transposed):
        stack = self.STACK.transpose(0, 2, 1).copy() if transposed else self.STACK
        codes, grid, _ = quantize(self.STACK[2, 150:], granularity)
        cells = {"tensor": grid, "channel": grid[20:140], "block": grid[:, 1:4]}[granularity]
        out = np.zeros((300, 120, 1), ml_dtypes.float8_e4m3fn).T
        scales = np.zeros(cells.shape, np.float32)
        tickets = tickets_of(offer(trainer, at_random({"module.w": stack}, 3)))
        with WeightReader(server, "1", tickets) as reader:
            assert reader.tensors == {"w": ("bfloat16", stack.shape)}
            how = Quantization(granularity)
            reader.read([Box("w", (2, 170, 130), out, how, scales, (150, 150), transposed)])
        assert out[0].tobytes() == codes[20:140, 130:430].tobytes()
        assert scales.tobytes() == cells.tobytes()
        assert reader.pull.bytes < 1.1 * out.size

    @pytest.mark.parametrize(
        ("box", "kind", "words"),
        [
            (Box("v", (0,), np.zeros(1, BF16)), "mismatch", '"v": no offer holds it'),
            (Box("w", (2, 0, 0), np.zeros((2, 1, 1), BF16)), "mismatch", "no box of shape"),
            (
                Box("w", (0, 0, 0), np.zeros((1, 1, 1), ml_dtypes.float8_e4m3fn)),
                "mismatch",
                "can't be written as float8_e4m3fn unconverted",
            ),
        ],
    )
    def test_a_wrong_box_is_refused_before_any_is_written(self, trainer, server, box, kind, words):
        out = np.zeros((3, 300, 520), np.float16)
        with WeightReader(server, "1", tickets_of(offer(trainer, [{"w": self.STACK}]))) as reader:
            with refused(kind, words):
                reader.read([Box("w", (0, 0, 0), out), box])
            assert (reader.has_written, out.any()) == (False, False)
            reader.read([Box("w", (0, 0, 0), out)])
        assert out.tobytes() == self.STACK.astype(np.float16).tobytes()
