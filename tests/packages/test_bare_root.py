"""The wheels in a minimal Debian 12, which has only a Python mounted into it."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

BARE = os.environ["KVLANE_TEST_BARE_ROOT"]
PYTHONS = [Path(each) for each in os.environ["KVLANE_TEST_PYTHONS"].split()]

HAND_OFFS = """
import kvlane

def hand_off(make):
    for shared_memory, route in ((True, "ucx shared memory"), (False, "ucx tcp/lo")):
        ones, zeros = make(1), make(0)
        with kvlane.Agent(kvlane.Cache([(ones,)]), shared_memory=shared_memory) as prefill:
            with kvlane.Agent(kvlane.Cache([(zeros,)]), shared_memory=shared_memory) as decode:
                pull = decode.pull(prefill.offer("one", [3], 16).ticket, [2], 16)
                pull.wait()
        assert pull.transport == route, pull.transport
        assert zeros.tobytes().count(1) == 2048
"""
WITH_BYTES = """
hand_off(lambda value: memoryview(bytearray([value]) * 8192).cast("B", (4, 16, 1, 128)))
"""
WITH_TORCH = "hand_off(lambda value: torch.full((4, 16, 1, 128), value).byte().numpy())"
# Even without kvlane, NIXL crashes if it is loaded after conda-forge's PyTorch.
LOAD_NIXL = """
import ctypes, glob
ctypes.CDLL(*glob.glob("/opt/lib/python3.11/site-packages/nixl_cu13/_bindings.*so"))
"""
WITH_NIXL = """
import nixl, torch
rivals = [nixl.nixl_agent(name) for name in "ab"]
sent, got = torch.ones(256), torch.zeros(256)
for rival, tensor in zip(rivals, (got, sent)):
    rival.register_memory([tensor])
ends = [rivals[0].get_xfer_descs([tensor]) for tensor in (got, sent)]
peer = rivals[0].add_remote_agent(rivals[1].get_agent_metadata())
read = rivals[0].initialize_xfer("READ", *ends, peer)
rivals[0].transfer(read)
while rivals[0].check_xfer_state(read) == "PROC":
    pass
assert got.all()
"""


@pytest.fixture
def enter(tmp_path):
    """Installs kvlane for a Python, and returns what runs commands in the root."""

    def enter(python):
        def run(*command, mounts=()):
            walls = ["--ro-bind", BARE, "/", "--unshare-net", "--proc", "/proc", "--dev", "/dev"]
            walls += ["--ro-bind", "/sys", "/sys", "--bind", tmp_path, "/tmp", *mounts]
            walls += ["--ro-bind", python, "/opt", "--ro-bind", ROOT / "dist", "/mnt"]
            done = subprocess.run(
                ["bwrap", *walls, "--chdir", "/tmp", *command],
                env={"PATH": "/tmp/env/bin:/usr/bin", "UCX_NET_DEVICES": "lo", "HOME": "/tmp"},
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout + done.stderr

        run("/opt/bin/python", "-m", "venv", "--system-site-packages", "env")
        run("pip", "install", "--no-index", "--find-links=/mnt", "--ignore-installed", "kvlane")
        return run

    return enter


@pytest.mark.skipif(not PYTHONS, reason="Pythons that can be mounted need micromamba")
@pytest.mark.parametrize("python", PYTHONS, ids=lambda python: python.name)
def test_a_wheel_needs_nothing_else(enter, python):
    run = enter(python)
    assert "libucp" not in run("/sbin/ldconfig", "-p")
    run("python", "-c", HAND_OFFS + WITH_BYTES)
    doctor = run("kvlane", "doctor")
    assert re.search(r"ucx +1\.22\.0, from /tmp/env/\S+/kvlane/ucx/libucp", doctor)
    assert "kvlane works on this host" in doctor
    # Python's own folder could make up for a library that the wheel lacks.
    linked = run("sh", "-c", "ldd env/lib/python3.??/*/kvlane/_core*.so")
    assert set(re.findall(r"(\S+) => not found", linked)) == {"libucp.so.0", "libucs.so.0"}


@pytest.mark.parametrize("first", ["kvlane", "nixl"])
def test_it_works_beside_pytorch_and_nixl(enter, first, readme_example):
    if not (python := os.environ.get("KVLANE_TEST_TORCH")):
        pytest.skip("a Python with PyTorch that can be mounted needs micromamba")
    steps = [f"import torch\n{HAND_OFFS}\n{WITH_TORCH}", WITH_NIXL]
    order = 1 if first == "kvlane" else -1
    loads = ["import kvlane", LOAD_NIXL][::order]
    script = "\n".join([*loads, *steps[::order], WITH_TORCH, readme_example])
    enter(python)("python", "-c", script)
