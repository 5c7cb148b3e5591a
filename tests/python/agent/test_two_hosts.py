"""Agents in two network namespaces, as on real hosts: with bridges, pulled cables and resets."""

import functools
import json
import time

import pytest

import healing
from namespaces import CABLES, CONTROL, lay_cable, two_hosts
from programs import eventually
from support import PATIENCE, ROOT, transports

pytestmark = pytest.mark.parametrize("transport", transports())


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.fixture
def start(hosts, remote, transport):
    """Starts a prefill and a decode, by default with their control ports on a cable of its own."""

    def both(listen="10.0.2.{}:0", advertise="", blocks=healing.BLOCKS, **options):
        sides = [
            remote(
                launcher=host.launcher,
                blocks=blocks,
                seed=1 if number == 1 else None,
                listen=listen.format(number),
                advertise=advertise.format(number),
                transport=transport,
                **{"shared_memory": False} | options,
            )
            for number, host in enumerate(hosts, 1)
        ]
        for side in sides:
            side("0")  # Or a short lease could end while decode is still starting.
        return sides

    return both


@pytest.mark.parametrize("path", ["packed", "direct"])
def test_a_link_uses_every_device_that_is_named(hosts, transport, path):
    prefill, decode = hosts
    bench = [ROOT / "build/kvlane", "bench", f"--transport={transport}", f"--path={path}"]
    bench += ["--devices", ",".join(CABLES), "--data-ports=7200-7209"]
    listener = prefill.start(*bench, "--listen=0.0.0.0:7100")
    assert "Waiting on" in listener.stderr.readline()

    flags = ["--mib=32", "--block-size=256", "--rounds=1", "--json"]
    (row,) = json.loads(decode.run(*bench, "--connect=10.0.0.1:7100", *flags))["results"]

    assert listener.wait(PATIENCE) == 0
    assert row["path"].startswith(transport)
    assert row["path"].endswith("direct") == (path == "direct")
    assert all(f"tcp/{cable}" in row["path"] for cable in CABLES)
    received = [decode.received(cable) for cable in CABLES]
    assert min(received) > row["bytes"] / 4


@pytest.mark.parametrize("where", [{}, {"listen": "0.0.0.0:0", "advertise": "10.0.2.{}"}])
def test_by_default_a_link_takes_the_agents_own_device_whatever_else_comes_and_goes(
    hosts, start, transport, where
):
    for host in hosts:
        host.run("sh", "-ec", DOCKER)
    prefill, decode = start(**where)
    assert healing.hand_off(prefill, decode) == f"{transport} tcp/{CONTROL}"
    for host in hosts:
        host.run("ip", "link", "delete", "docker0")
        host.run("ip", "link", "delete", CABLES[hosts.index(host)])
    assert healing.hand_off(prefill, start(**where)[1]) == f"{transport} tcp/{CONTROL}"
    assert healing.metric(prefill, f'card_up{{card="{CONTROL}"}}') == 1


def test_containers_that_share_memory_but_no_network_wake_each_other(start, transport):
    prefill, decode = start(shared_memory=True)
    for _ in range(2):
        assert healing.hand_off(prefill, decode) == f"{transport} shared memory"
        time.sleep(0.1)
    assert healing.metric(decode, 'resumes_total{of="link"}') == 0


# Some kernels have no bridges, and UCX treats this alike.
DOCKER = """
ip link add name docker0 type veth peer name container
ip address add 172.17.0.1/16 dev docker0
ip link set container up
ip link set docker0 up
until ip link show docker0 | grep -q 'state UP'; do sleep 0.05; done
"""


@pytest.mark.parametrize("path", ["packed", "direct"])
@pytest.mark.parametrize("cable", CABLES)
def test_a_cable_is_pulled_in_mid_request_and_used_again_once_it_is_back(hosts, start, path, cable):
    prefill, decode = start(devices=CABLES, path=path)
    host = hosts[cable == CABLES[0]]
    healing.check_failover(
        prefill, decode, cable, functools.partial(host.run, "ip", "link", "set", cable)
    )


@pytest.mark.parametrize("host", [0, 1], ids=["prefill", "decode"])
def test_the_control_connection_moves_off_a_cable_that_is_pulled(hosts, start, host):
    prefill, decode = start(listen="10.0.0.{}:0", devices=CABLES, peer_timeout_seconds=3600)
    for cable in CABLES:
        healing.check_failover(
            prefill, decode, cable, functools.partial(hosts[host].run, "ip", "link", "set", cable)
        )
    assert healing.metric(decode, 'resumes_total{of="connection"}') == 2

    late = start(listen="10.0.0.{}:0", devices=CABLES)[1]
    hosts[host].run("ip", "link", "set", CABLES[0], "down")
    eventually(lambda: healing.metric(late, f'card_up{{card="{CABLES[0]}"}}') == 0)
    assert healing.hand_off(prefill, late).endswith(CABLES[1])


def test_a_cable_that_is_made_anew_with_other_addresses_is_used_again(hosts, start):
    prefill, decode = start(devices=CABLES)
    eventually(lambda: "+" in healing.hand_off(prefill, decode))
    hosts[0].run("ip", "link", "delete", CABLES[1])
    assert CABLES[1] not in healing.hand_off(prefill, decode)
    lay_cable(hosts, CABLES[1], net=9)
    eventually(lambda: "+" in healing.hand_off(prefill, decode))


def test_agents_start_and_meet_while_a_cable_is_out(hosts, start):
    hosts[0].run("ip", "link", "set", CABLES[0], "down")
    prefill, decode = start(devices=CABLES)
    assert healing.hand_off(prefill, decode).endswith(f" tcp/{CABLES[1]}")
    hosts[0].run("ip", "link", "set", CABLES[0], "up")
    eventually(lambda: CABLES[0] in healing.hand_off(prefill, decode))


def test_a_device_that_is_down_for_good_is_named(hosts, start):
    prefill, decode = start(devices=CABLES[:1], lease_seconds=1, peer_timeout_seconds=1)
    healing.hand_off(prefill, decode)
    hosts[1].run("ip", "link", "set", CABLES[0], "down")
    ticket = prefill("agent.offer('r', [0], 16).ticket")
    error = decode(f"failure_of(agent.pull({ticket!r}, [0], 16))")
    assert (f'"{CABLES[0]}" is down' in error["message"], error["recovery"]) == (True, "retry")


@pytest.mark.parametrize("victim", [0, 1], ids=["prefill", "decode"])
def test_a_reset_of_every_socket_costs_no_hold_and_no_streamed_pull(hosts, start, victim):
    prefill, decode = start(blocks=21, lease_seconds=2)
    tickets = prefill(
        "[t := [agent.offer('r', [i], 16) for i in range(20)], [o.ticket for o in t]][1]"
    )
    decode(f"(holds := [agent.hold(ticket) for ticket in {tickets}])")
    ticket = prefill("(streamed := agent.offer('s', [20], 16, ready=False)).ticket")
    prefill("streamed.mark_ready(layer=0)")
    decode(f"(pull := agent.pull({ticket!r}, [20], 16)).wait_layer(0)")

    hosts[victim].run("ss", "--kill", "state", "established")
    try:
        eventually(lambda: healing.metric(decode, 'resumes_total{of="connection"}'), 5)
    except TimeoutError:
        pytest.skip("this kernel can't reset another process's sockets")
    time.sleep(3)  # Longer than the lease.
    prefill("streamed.mark_ready()")
    decode(f"[agent.pull(t, [i], 16).wait() for i, t in enumerate({tickets})]")
    decode("[request.wait() for request in (pull, *holds)]")
    prefill("[offer.wait() for offer in (streamed, *t)]")
    assert decode("digest(arrays)") == prefill("digest(arrays)")
