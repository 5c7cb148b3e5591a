"""kvlane in one process with PyTorch and with nixl, whose wheel has its own copy of UCX."""

import subprocess
import sys

import pytest

PROGRAM = """
import re, time
import {}

computed = torch.rand(8, 16, 2, 64)
by_kvlane, by_nixl = torch.zeros(2, *computed.shape)
prefill, decode = (
    kvlane.Agent(kvlane.Cache([(each,)]), shared_memory=False) for each in (computed, by_kvlane)
)

settings = nixl_cu13.nixl_agent_config(enable_listen_thread=False, backends=["UCX"])
source, reader = (nixl_cu13.nixl_agent(name, settings) for name in ("source", "reader"))
there, here = source.register_memory([computed]), reader.register_memory([by_nixl])
peer = reader.add_remote_agent(source.get_agent_metadata())
read = reader.initialize_xfer("READ", here.trim(), there.trim(), peer)

pull = decode.pull(prefill.offer("request", range(8), 128).ticket, range(8), 128)
reader.transfer(read)
while reader.check_xfer_state(read) == "PROC":
    time.sleep(0.01)
pull.wait()

assert torch.equal(by_kvlane, computed) and torch.equal(by_nixl, computed)
assert len(set(re.findall(r"/\\S*/libucp\\S*", open("/proc/self/maps").read()))) == 2
"""


# nixl crashes if it is loaded after conda-forge's PyTorch, with kvlane or without.
@pytest.mark.parametrize("order", ["kvlane, nixl_cu13, torch", "nixl_cu13, torch, kvlane"])
def test_both_move_bytes_and_the_process_ends_well(order):
    subprocess.run([sys.executable, "-c", PROGRAM.format(order)], check=True, timeout=120)
