"""These tests run in the guest of `./dev test rdma`."""

import contextlib
import os

import pytest

from support import Remote

os.environ["KVLANE_SECRET"] = "the secret of the guest"


@pytest.fixture
def remote():
    """Starts agents in processes of their own, and ends them after the test."""
    with contextlib.ExitStack() as stack:

        def start(**options):
            peer = Remote(**options)
            stack.enter_context(peer.process)
            stack.callback(peer.process.kill)
            return peer

        yield start


@pytest.fixture
def cards():
    return os.environ["KVLANE_TEST_CARDS"].split()
