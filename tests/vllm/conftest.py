import contextlib
import json
import logging
import os
import re

import pytest

from fixtures import real_model  # noqa: F401

# Nothing leaves loopback, and the CUDA wheel runs its scheduler as on a CPU.
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",
}
for name in ("KVLANE_SECRET", "KVLANE_SECRET_FILE"):
    os.environ.pop(name, None)

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 1024,
    "vocab_size": 128,
}


@pytest.fixture
def model_folder(tmp_path_factory):
    """Each call gives the same model at another path."""

    def make(**changes):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(MODEL | changes))
        return folder

    return make


@pytest.fixture
def start(model_folder):
    """Starts engines, by default with two dense layers, and ends them after the test."""
    from engine import Engine
    from layers import attention

    def start(layers=None, model=None, **options):
        engine = Engine(model_folder(**model or {}), layers or [attention()] * 2, **options)
        return stack.enter_context(contextlib.closing(engine))

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def agent():
    """A trainer's."""
    import kvlane

    with kvlane.Agent(None) as agent:
        yield agent


@pytest.fixture
def logged(capfd):
    """Whether the library or the connector has logged what that pattern matches."""
    lines = []

    def search(pattern):
        lines.extend(capfd.readouterr())  # A process's first engine removes the handler below.
        return re.search(pattern, "\n".join(lines))

    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm.kvlane").addHandler(handler)
    yield search
    logging.getLogger("vllm.kvlane").removeHandler(handler)
