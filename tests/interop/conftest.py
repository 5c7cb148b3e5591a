import contextlib
import os

import pytest

import kvlane
from fixtures import real_model  # noqa: F401
from servers import Server

os.environ.update(UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")


@pytest.fixture
def serve():
    """Starts servers, and ends them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(Server(model=model, **options))


@pytest.fixture(scope="module")
def agent():
    """Without a cache. It offers weights to itself."""
    with kvlane.Agent(None) as made:
        yield made
