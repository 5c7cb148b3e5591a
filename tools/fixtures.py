"""What the tiers of Python tests have in common."""

import os
import socket
from pathlib import Path

import pytest

from demo import fetch_model


@pytest.fixture(scope="session")
def real_model() -> Path:
    return fetch_model() or pytest.skip("the model can't be had from the hub")


def isolate_environment() -> None:
    """Keeps the tests' traffic on loopback, and the machine's own keys out of them."""
    os.environ.update(UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")
    for name in ("KVLANE_SECRET", "KVLANE_SECRET_FILE", "KVLANE_API_KEY", "KVLANE_UPDATE_KEY"):
        os.environ.pop(name, None)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
