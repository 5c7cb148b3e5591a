"""A head that the config ties to the embedding, whatever the files and the updates hold."""

import numpy as np
import pytest

import kvlane
from checkpoints import BF16, make_config, make_weights, write_folder
from reference import arrays, assert_holds, expected_shard, quantize, snapshot
from support import refused

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = make_config("qwen2", num_hidden_layers=1)
UNTIED = TIED | {"tie_word_embeddings": False}
REST = make_weights(TIED)
MATRIX = REST.pop(EMBEDDING)
OTHER = MATRIX.copy()
OTHER[-1, -1] += 1  # Only rank 1 of 2 holds it.
RANK = {"tp_rank": 1, "tp_size": 2}
DIFFERING = [{EMBEDDING: MATRIX, HEAD: OTHER}, {HEAD: OTHER, EMBEDDING: MATRIX}]


@pytest.fixture
def tied(tmp_path):
    folder = write_folder(tmp_path / "tied", TIED, REST | {EMBEDDING: -MATRIX})
    return kvlane.load_shard(folder, **RANK)


@pytest.mark.parametrize(
    "given",
    [
        {EMBEDDING: MATRIX},
        {HEAD: MATRIX},
        {HEAD: MATRIX, EMBEDDING: MATRIX},
        {EMBEDDING: MATRIX, HEAD: MATRIX.astype(np.float32)},
    ],
)
def test_one_matrix_is_stored_once_under_either_name_or_both(tmp_path, tied, given):
    expected = expected_shard(TIED, REST | {EMBEDDING: MATRIX}, 1, 2)
    created = kvlane.create_shard(write_folder(tmp_path, TIED), **RANK)
    write_folder(tmp_path, TIED, given | REST)
    with created.update("") as update:
        for name, tensor in (given | REST).items():
            update.push(name, tensor)
    with tied.update("") as update:
        update.load(tmp_path)
    for shard in (kvlane.load_shard(tmp_path, **RANK), created, tied):
        assert_holds(shard, expected)


@pytest.mark.parametrize("given", DIFFERING)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_head_that_differs_is_kept_on_every_rank(tmp_path, capfd, given, rank):
    write_folder(tmp_path, TIED, given | REST)
    shard = kvlane.load_shard(tmp_path, tp_rank=rank, tp_size=2)
    assert f'"{HEAD}" differs from the embedding' in capfd.readouterr().err
    shard.save(tmp_path / "shard")
    created = kvlane.create_shard(tmp_path, tp_rank=rank, tp_size=2)
    with created.update("") as update:
        update.load(tmp_path)
    for each in (shard, kvlane.load_shard(tmp_path / "shard"), created):
        assert_holds(each, expected_shard(UNTIED, given | REST, rank, 2))


def test_an_fp8_head_is_a_head_of_its_own(tmp_path, tied):
    head = quantize(MATRIX, "channel")
    given = REST | {EMBEDDING: MATRIX, HEAD: head.codes}
    with refused("mismatch", 'lm_head.weight_scale" (or _inv) is missing'):
        kvlane.load_shard(write_folder(tmp_path, TIED, given))
    write_folder(tmp_path, TIED, given | {HEAD + "_scale": head.grid})
    assert_holds(
        kvlane.load_shard(tmp_path), expected_shard(UNTIED, given | {HEAD: head.elements()})
    )
    with tied.update("") as update:
        for name, tensor in ((HEAD, head.codes), (HEAD + "_scale", head.grid)):
            with refused("mismatch", "is of an FP8 head"):
                update.push(name, tensor)


def test_a_wrong_or_repeated_head_is_named(tmp_path):
    given = REST | {EMBEDDING: MATRIX}
    with refused("mismatch", "has shape [3, 256]"):
        kvlane.load_shard(write_folder(tmp_path, TIED, given | {HEAD: MATRIX[:3]}))
    for name in (HEAD, EMBEDDING):
        write_folder(tmp_path, TIED, {HEAD: MATRIX} | given | {"module." + name: OTHER})
        with refused("mismatch", "is repeated"):
            kvlane.load_shard(tmp_path)


@pytest.mark.parametrize("given", DIFFERING)
def test_a_tied_shard_refuses_two_matrices(tmp_path, tied, given):
    before = snapshot(tied)
    with refused("mismatch", "tie_word_embeddings false"), tied.update("") as update:
        update.load(write_folder(tmp_path, TIED, REST | given))
    assert (tied.usable, snapshot(tied) == before) == (True, True)

    (first, matrix), second = given.items()
    with tied.update("") as update:
        update.push(first, matrix)
        with refused("mismatch", f'"{second[0]}" differs from'):
            update.push(*second)
        with refused("mismatch", f'"{second[0]}" differs from'):
            update.load(write_folder(tmp_path, TIED, dict([second])))
    assert_holds(tied, expected_shard(TIED, REST | {EMBEDDING: matrix}, 1, 2))


def test_a_head_alone_replaces_the_embedding_only_if_it_may_be_tied(tmp_path, capfd, tied):
    with tied.update("") as update:
        for name in (HEAD, EMBEDDING):
            with refused("mismatch", "would replace both"):
                update.load(write_folder(tmp_path, UNTIED, {name: MATRIX}))
        update.push(HEAD, MATRIX)
    assert (
        f'replaces the embedding too, to which the shard ties it: "{HEAD}"'
        in capfd.readouterr().err
    )


def test_a_tied_checkpoint_fills_a_head_that_is_stored_apart(tmp_path, capfd):
    kvlane.load_shard(write_folder(tmp_path / "a", TIED, REST | DIFFERING[0])).save(tmp_path / "s")
    shard = kvlane.load_shard(tmp_path / "s")
    with shard.update("") as update:
        update.load(write_folder(tmp_path / "b", TIED, REST | {EMBEDDING: -MATRIX}))
    assert_holds(shard, expected_shard(UNTIED, REST | {EMBEDDING: -MATRIX, HEAD: -MATRIX}))
    capfd.readouterr()
    with shard.update("") as update:
        update.load(write_folder(tmp_path / "c", TIED, {EMBEDDING: np.ones((100, 256), BF16)}))
    assert (arrays(shard)[HEAD][:100] == -MATRIX).all()
    assert f'despite tie_word_embeddings: "{HEAD}"' in capfd.readouterr().err
