"""The real model under a whole Dynamo, which has no patch."""

import json
import os
import subprocess
import sys
from pathlib import Path

from links.hosts import apart
from programs import eventually
from vllm_servers import CHAT
from whole import PAD, vllm


def test_the_output_is_one_servers(real_model):
    bodies = [
        {"model": "smol", "messages": [{"role": "user", "content": f"{land}! {PAD}Its capital?"}]}
        | {"temperature": 0, "max_tokens": 16}
        for land in ("France", "Japan", "Italy")
    ]
    command = [*apart(), sys.executable, Path(__file__).with_name("dynamo_fleet.py"), real_model]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with vllm(real_model) as one:
        got = json.loads(
            subprocess.check_output(command, input=json.dumps(bodies).encode(), env=env)
        )
        eventually(one.is_up)
        right = [one.ask(CHAT, body) for body in bodies]
    for answers in zip(got["answers"], right, strict=True):
        assert len({each["choices"][0]["message"]["content"] for each in answers}) == 1
    assert got["computed"] == len(bodies)
