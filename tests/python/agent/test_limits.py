"""What a peer costs, and a host whose System V memory is used up."""

import subprocess

import pytest

import healing
from support import ROOT, memory_of, transports

pytestmark = pytest.mark.parametrize("transport", transports())


def test_a_further_peer_over_tcp_takes_at_most_four_mib(remote, transport):
    options = {"blocks": healing.BLOCKS, "transport": transport, "shared_memory": False}
    prefill, decodes = remote(seed=1, **options), remote(**options)

    def add(count):
        for _ in range(count):
            decodes("(kept := [globals().get('kept'), agent := another_agent()])")
            healing.hand_off(prefill, decodes)
        return memory_of(prefill.process.pid, "VmRSS")

    before = add(2)
    assert (add(16) - before) / 16 <= 4


@pytest.mark.parametrize(("limit", "value"), [("shmmni", 0), ("shmall", 8)])
def test_without_system_v_memory_peers_fall_back_and_name_the_limit(
    remote, capfd, transport, limit, value
):
    script = f'echo {value} >/proc/sys/kernel/{limit} && exec "$@"'
    apart = ["unshare", "--ipc", "sh", "-c", script, "-"]
    if subprocess.run([*apart, "true"], check=False).returncode != 0:
        pytest.skip("it needs the right to make an IPC namespace")
    prefill = remote(blocks=healing.BLOCKS, seed=1, launcher=apart, transport=transport)
    prefill("0")
    beside = ["nsenter", "--ipc", f"--target={prefill.process.pid}"]
    decode = remote(blocks=healing.BLOCKS, launcher=beside, transport=transport)
    assert healing.hand_off(prefill, decode) == f"{transport} tcp/lo"
    prefill("agent.close()")
    log = capfd.readouterr().err
    assert (f"kernel.{limit}" in log, "data_ports" in log) == (True, False)

    doctor = subprocess.run(
        [*apart, ROOT / "build/kvlane", "doctor"], capture_output=True, text=True, check=False
    )
    (row,) = (line for line in doctor.stdout.splitlines() if line.startswith(f"  kernel.{limit}"))
    assert "raise it" in row
