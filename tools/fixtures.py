"""What the test tiers that serve the real model have in common."""

import socket
from pathlib import Path

import pytest

from demo import fetch_model


@pytest.fixture(scope="session")
def real_model() -> Path:
    return fetch_model() or pytest.skip("the model can't be had from the hub")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
