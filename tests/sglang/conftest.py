import contextlib
import os

import pytest

from fixtures import real_model  # noqa: F401
from sglang_servers import ENVIRONMENT

os.environ["SGLANG_HOST_IP"] = ENVIRONMENT["SGLANG_HOST_IP"]


@pytest.fixture
def start(tmp_path):
    """Starts a server of `ranks`, and closes it after the test."""
    from sglang.srt.plugins import load_plugins

    from ranks import Server

    load_plugins()
    with contextlib.ExitStack() as stack:
        yield lambda mode, family, **options: stack.enter_context(
            Server(mode, tmp_path, family, **options)
        ).start()
