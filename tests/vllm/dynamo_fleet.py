"""Dynamo's front end and two workers answer the chats on standard input.

Dynamo listens on every interface, so this runs in a network namespace of its own.
"""

import json
import sys
import tempfile
from pathlib import Path

from links import hosts
from page import FLAG
from programs import eventually
from vllm_servers import CHAT, Program, load_nixl_first

FOUND_BY_FILES = "--discovery-backend=file"
HELLO = {"model": "smol", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1}


def worker(role, model, env):
    flags = [FOUND_BY_FILES, f"--disaggregation-mode={role}", "--model", model, "--enforce-eager"]
    flags += ["--served-model-name=smol", "--dtype=float32", "--max-model-len=512"]
    flags += ["--block-size=32", "--kv-cache-memory-bytes=256M"]
    flags += ["--kv-transfer-config", json.dumps(FLAG | {"kv_load_failure_policy": "fail"})]
    command = "env", "DYN_SYSTEM_PORT={port}", sys.executable, "-m", "dynamo.vllm"
    return Program(*command, *flags, env=env)


def serve(model, folder):
    env = load_nixl_first(folder) | {"DYN_FILE_KV": str(folder / "registry")}
    command = sys.executable, "-m", "dynamo.frontend", FOUND_BY_FILES, "--http-port={port}"
    with (
        worker("prefill", model, env) as prefill,
        worker("decode", model, env) as decode,
        Program(*command, env=env) as front,
    ):
        eventually(lambda: prefill.is_up() and decode.is_up() and front.is_up())
        eventually(lambda: front.ask("/v1/models")["data"])
        # Until the front end has found prefill, decode computes the prompts.
        eventually(lambda: front.ask(CHAT, HELLO) and decode.prompt_tokens("external_kv_transfer"))
        before = decode.prompt_tokens("local_compute")
        answers = [front.ask(CHAT, body) for body in json.load(sys.stdin)]
        return {"answers": answers, "computed": decode.prompt_tokens("local_compute") - before}


if __name__ == "__main__":
    hosts.shell("ip link set lo up")
    # Dynamo takes no port above 32767.
    Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("20000 30000")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(serve(sys.argv[1], Path(folder))))
