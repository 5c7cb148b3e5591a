import pytest

import kvlane


@pytest.fixture(scope="module")
def trainer():
    with kvlane.Agent(None) as agent:
        yield agent


@pytest.fixture(scope="module")
def server():
    with kvlane.Agent(None) as agent:
        yield agent
