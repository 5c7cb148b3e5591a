"""Requests of many chunks, each of which is converted in several slices."""

import numpy as np
import pytest

import kvlane


@pytest.mark.parametrize("dtypes", [("f4", "f2"), ("f2", "f4")], ids=["narrows", "widens"])
def test_a_slice_may_end_within_an_element(dtypes, shared_memory):
    values = np.random.default_rng(0).integers(0, 200, (3, 37, 1, 99_999))

    def layers(dtype, filled):
        # An odd number of bytes leads, so no later element lies at a multiple of its width.
        kinds = (values[..., :3], "u1"), (values, dtype)
        return [((array * filled).astype(kind),) for array, kind in kinds]

    source, target = layers(dtypes[0], True), layers(dtypes[1], False)
    with (
        kvlane.Agent(kvlane.Cache(source), shared_memory=shared_memory) as prefill,
        kvlane.Agent(kvlane.Cache(target), shared_memory=shared_memory) as decode,
    ):
        decode.pull(prefill.offer("one", [0, 1, 2], 111).ticket, [0, 1, 2], 111).wait()
    for (found,), (expected,) in zip(target, source, strict=True):
        assert np.array_equal(found, expected)
