import contextlib
import os
import signal
import threading

import pytest

import kvlane
from seeded_model import write_model
from servers import Server
from support import Remote

os.environ.update(UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")
for name in ("KVLANE_SECRET", "KVLANE_SECRET_FILE", "KVLANE_API_KEY", "KVLANE_UPDATE_KEY"):
    os.environ.pop(name, None)


@pytest.fixture(params=[True, False], ids=["shared_memory", "tcp"])
def shared_memory(request):
    return request.param


@pytest.fixture
def press_ctrl_c():
    """Interrupts the test shortly, even in a background job, which starts with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def remote():
    """Starts agents in processes of their own, and ends them after the test."""
    started = []

    def start(**options):
        started.append(Remote(**options))
        return started[-1]

    yield start
    for peer in started:
        with contextlib.suppress(ProcessLookupError):
            peer.process.send_signal(signal.SIGKILL)
        peer.process.communicate()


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
