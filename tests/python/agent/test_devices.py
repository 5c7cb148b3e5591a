"""What holds for CUDA without a GPU. tests/device and tests/gpu have the rest."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kvlane
from servers import COMMAND
from support import refused

NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def test_asking_for_a_gpu_without_one_is_a_clear_error(seeded):
    program = f"import kvlane; kvlane.load_shard({str(seeded)!r}, device='cuda:1')"
    run = subprocess.run(
        [sys.executable, "-c", program], env=NO_GPU, capture_output=True, text=True
    )
    last = run.stderr.splitlines()[-1]
    assert "can't use cuda:1" in last
    assert "NVIDIA driver" in last or "built without CUDA" in last
    with refused("unsupported", "use cpu, cuda or cuda:N"):
        kvlane.load_shard(seeded, device="mps")
    assert kvlane.load_shard(seeded, device="cpu").tensors["model.norm.weight"].device == "cpu"


def test_the_doctor_and_the_gpu_check_say_why_there_is_none():
    assert "cuda: none; " in subprocess.check_output([COMMAND, "doctor"], env=NO_GPU, text=True)
    probe = [COMMAND.parent / "bench/gpu_bench", "--probe"]
    run = subprocess.run(probe, env=NO_GPU, capture_output=True, text=True)
    assert (run.returncode, run.stdout.startswith("no GPU: ")) == (2, True)


@pytest.mark.parametrize("after", ["stream", 1.5, -1, 7, True])
def test_what_is_no_stream_is_refused(after):
    pool = np.zeros((2, 2), np.uint8)
    with refused("invalid_argument", "after must be a CUDA stream"):
        kvlane.insert_blocks_to_device(pool, pool, [0], [1], after=after)


def test_a_stream_for_host_memory_is_refused_and_not_ignored():
    pool = np.zeros((2, 2, 1, 2), np.uint8)
    with kvlane.Agent(kvlane.Cache([(pool,)])) as agent, refused("invalid_argument", "the host's"):
        agent.offer("request", [0], 1, after=0)
