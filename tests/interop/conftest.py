import contextlib
import os

import pytest

from fixtures import real_model  # noqa: F401
from servers import Server

os.environ.update(UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")


@pytest.fixture
def serve():
    """Starts servers, and ends them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(Server(model=model, **options))
