import contextlib
import os
import signal
import threading

import pytest

import kvlane
from fixtures import isolate_environment
from seeded_model import write_model
from servers import Server
from support import remote  # noqa: F401

isolate_environment()


@pytest.fixture(params=[True, False], ids=["shared_memory", "tcp"])
def shared_memory(request):
    return request.param


@pytest.fixture
def press_ctrl_c():
    """Interrupts the test shortly, even in a background job, which starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="module")
def trainer():
    with kvlane.Agent(None) as agent:
        yield agent


@pytest.fixture(scope="module")
def server():
    with kvlane.Agent(None) as agent:
        yield agent


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("seeded"))


@pytest.fixture
def serve(seeded):
    """Starts servers, by default on the seeded model, and ends them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Server(**{"model": seeded, **options}))
