import contextlib
import os

import pytest

from demo import fetch_model
from servers import Server

os.environ.update(UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")


@pytest.fixture
def serve():
    """Starts servers, and ends them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(Server(model=model, **options))


@pytest.fixture(scope="session")
def real_model():
    folder = fetch_model()
    if folder is None:
        pytest.skip("the model can't be had from the hub")
    return folder
