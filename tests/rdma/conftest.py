"""These tests run in the guest of `./dev test rdma`."""

import os

import pytest

from support import remote  # noqa: F401

os.environ["KVLANE_SECRET"] = "the secret of the guest"


@pytest.fixture
def cards():
    return os.environ["KVLANE_TEST_CARDS"].split()
