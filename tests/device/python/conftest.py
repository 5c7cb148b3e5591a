import os
import sys

import pytest

import stand_in
from mock_torch import make_torch
from seeded_model import write_model

os.environ.update(UCX_NET_DEVICES="lo", FI_TCP_IFACE="lo")


@pytest.fixture(autouse=True)
def driver():
    if not stand_in.LIBRARY.exists():
        pytest.skip("this build has no CUDA Toolkit, and so no stand-in driver")
    return stand_in.load()


@pytest.fixture
def torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", make_torch())
    return sys.modules["torch"]


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("seeded"))
