"""Large requests beside small ones, and the soak."""

import json

import numpy as np

import kvlane
from support import BLOCK_SIZE, PATIENCE, command, make_arrays, make_cache


def test_a_request_of_2_gb_does_not_starve_small_ones(shared_memory):
    blocks = 32768
    source, target = make_arrays(4, seed=1), make_arrays(blocks + 1)
    with (
        kvlane.Agent(make_cache(source), shared_memory=shared_memory) as prefill,
        kvlane.Agent(make_cache(target)) as decode,
    ):
        offer = prefill.offer("large", [0] * blocks, blocks * BLOCK_SIZE)
        large = decode.pull(offer.ticket, range(blocks), blocks * BLOCK_SIZE, timeout_seconds=600)
        for _ in range(10):
            decode.pull(prefill.offer("small", [3], BLOCK_SIZE).ticket, [blocks], BLOCK_SIZE).wait(
                PATIENCE
            )
        assert not large.done()
        large.wait(600)
    assert large.bytes == 2 << 30
    assert np.array_equal(target[:, :, [0, blocks - 1, blocks]], source[:, :, [0, 0, 3]])


def test_a_short_soak_verifies_what_it_moves_and_leaks_nothing():
    report = json.loads(command("bench", "--soak", "--requests", "4000", "--json"))
    assert (report["requests"], report["segments_left"]) == (4000, 0)
    assert report["kills"] >= 8
    assert report["pulls"]["ok"] > 3000
    assert report["pulls"]["cancelled"] > 0
    assert [sample["pinned_blocks"] for sample in report["samples"]] == [0, 0]
