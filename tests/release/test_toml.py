"""A release's TOML files under today's command, whose servers hand off with the release's."""

import json
import re
import subprocess

import pytest

from fixtures import free_port
from seeded_model import write_model
from servers import Server

TEXT = "/v1/completions"
BODY = {"prompt": "The quick brown fox " * 3, "temperature": 0, "max_tokens": 8, "ignore_eos": True}


class ServerOf(Server):
    def __init__(self, version, **flags):
        self.command = version.command
        super().__init__(**flags)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("seeded"))


def run(*command):
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=120
    ).stdout


@pytest.mark.parametrize("names", [("prefill", "decode"), ("multi-host", "multi-host")], ids=str)
def test_servers_hand_off_on_the_releases_files(versions, release, model, secret_file, names):
    def start(version, role, name):
        flags = {"config": release.root / f"configs/{name}.toml", "model": model}
        if name == "multi-host":  # A test stays on loopback.
            flags |= {"host": "127.0.0.1", "listen": "127.0.0.1:0"}
            flags |= {"role": role, "secret_file": secret_file}
        return ServerOf(version, **flags)

    with (
        start(versions[0], "prefill", names[0]) as prefill,
        start(versions[1], "decode", names[1]) as decode,
        ServerOf(release, model=model, quantization="fp8", kv_cache_dtype="fp8") as one,
    ):
        answer = decode.ask(TEXT, prefill.prefill(TEXT, BODY))
        assert answer["choices"][0]["text"] == one.ask(TEXT, BODY)["choices"][0]["text"]
        # All tokens but the last, in FP8: 2 layers, K and V, 3 heads of 16.
        pulled = (answer["usage"]["prompt_tokens"] - 1) * 2 * 2 * 3 * 16
        assert decode.metric("kvlane_bytes_total", "received") == pulled


def test_a_file_with_every_key_of_the_server_and_its_agents(release, today, model, secret_file):
    agent_port = free_port()
    settings = {
        "role": "prefill",
        "model": str(model),
        "served_model_name": "é",
        "host": "127.0.0.1",
        "port": 0,
        "api_key": "key",
        "max_body_bytes": 100_000,
        "idle_seconds": 20,
        "drain_seconds": 0.5,
        "max_queued": 3,
        "tp": 1,
        "threads": 1,
        "quantization": "fp8_tensor",
        "execution": "weight_only",
        "kv_cache_dtype": "fp8_e5m2",
        "block_size": 24,
        "cache_tokens": 480,
        "weights_version": "step 7",
        "update_root": str(model),
        "on_hand_off_failure": "fail",
        "hand_off_timeout_seconds": 15,
        "listen": f"127.0.0.1:{agent_port}",
        "advertise": "127.0.0.1",
        "transport": "libfabric",
        "provider": "tcp",
        "devices": ["lo"],
        "data_ports": "29410-29449",
        "allow_direct": True,
        "path": "direct",
        "shared_memory": False,
        "lease_seconds": 12.5,
        "peer_timeout_seconds": 8,
        "staging_bytes": 16 << 20,
        "allow_lossy": False,
        "peers": [f"127.0.0.1:{agent_port}"],
        "secret_file": str(secret_file),
        "allow_unauthenticated": False,
    }
    flags = re.findall(r"^ +--([a-z-]+)", run(release.command, "serve", "--help"), re.M)
    keys = {flag.replace("-", "_") for flag in flags} - {"config"}
    file = secret_file.with_name("all.toml")
    file.write_text("".join(f"{key} = {json.dumps(settings[key])}\n" for key in sorted(keys)))

    bearer = {"Authorization": "Bearer key"}
    other = {"role": "decode", "listen": "127.0.0.1:0"}
    with (
        ServerOf(today, config=file) as prefill,
        ServerOf(release, config=file, **other) as decode,
    ):
        second = prefill.prefill(TEXT, BODY, bearer)
        assert f"127.0.0.1:{agent_port}" in json.dumps(second["kv_transfer_params"])
        decode.ask(TEXT, second, bearer)
        assert decode.metric("kvlane_bytes_total", "libfabric tcp/lo direct") > 0
        [there], [here] = (s.ask("/v1/models", None, bearer)["data"] for s in (decode, prefill))
        assert (here["id"], here["max_model_len"]) == (there["id"], 480)


def test_model_files_give_a_request_the_same_size(release, today, tmp_path):
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"timestamp": 0, "input_length": 16, "hash_ids": [1]}\n')
    files = sorted(release.root.glob("configs/models/*.toml"))
    assert files
    for file in files:
        flags = ("bench", "--model", file, "--trace", trace, "--mib=8", "--transport=ucx", "--json")
        there, here = (json.loads(run(each.command, *flags)) for each in (release, today))
        assert here["gb"] == there["gb"] > 0
