import contextlib
import os
import signal

import pytest

from support import Remote

os.environ["UCX_NET_DEVICES"] = "lo"
for name in ("KVLANE_SECRET", "KVLANE_SECRET_FILE"):
    os.environ.pop(name, None)


@pytest.fixture(params=[True, False], ids=["shared_memory", "tcp"])
def shared_memory(request):
    return request.param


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
