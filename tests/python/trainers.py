"""A trainer of two ranks, for the tests of servers."""

import contextlib

import kvlane


@contextlib.contextmanager
def offer_in_halves(agents, version, tensors):
    """Each rank offers an uneven part of every tensor's rows. Yields their tickets."""
    offers = []
    for rank, agent in enumerate(agents):
        slices = {}
        for name, whole in tensors.items():
            first, end = [0, len(whole) // 2 + 1, len(whole)][rank : rank + 2]
            offset = first, *[0] * (whole.ndim - 1)
            slices[name] = kvlane.Slice(whole[first:end], shape=whole.shape, offset=offset)
        offers.append(agent.offer_weights(version, slices))
    try:
        yield [offer.ticket for offer in offers]
    finally:
        for offer in offers:
            offer.cancel()
