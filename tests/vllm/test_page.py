"""What docs/vllm.md tells an operator to set, and to watch."""

import ctypes
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import prometheus_client
import pytest
import yaml
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.v1.metrics.prometheus import unregister_vllm_metrics

from engine import hand_off, prompt_of, run
from page import FLAG, PAGE, flags_in
from support import ROOT

POD_IP = "10.0.0.7"


@pytest.fixture
def in_a_pod(monkeypatch, tmp_path):
    """Runs a function on a thread whose network has `POD_IP` and no way out, beside a secret."""
    if not shutil.which("ip"):
        pytest.skip("it needs iproute2")
    (tmp_path / "kvlane.secret").write_text("0123456789abcdef" * 2)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_HOST_IP", POD_IP)
    with ThreadPoolExecutor(1) as thread:
        clone_newnet = 0x40000000
        if thread.submit(ctypes.CDLL(None).unshare, clone_newnet).result() != 0:
            pytest.skip("it needs the right to make network namespaces")
        script = f"ip link set lo up && ip address add {POD_IP}/32 dev lo"
        thread.submit(subprocess.run, script, shell=True, check=True).result()
        yield lambda function: thread.submit(function).result()


def addresses(engine):
    [tickets] = engine.prefill("unused", prompt_of(20, seed=9))["kvlane_tickets"]
    return [ticket.split("/")[1] for ticket in tickets]


def on_other_ports(flag):
    """For a decode in prefill's own network."""
    return flag["kv_connector_extra_config"] | {"listen": "0.0.0.0:0", "shared_memory": False}


def test_the_readme_has_the_same_flag():
    assert flags_in((ROOT / "README.md").read_text()) == [FLAG]


def test_the_flag_for_several_hosts(start, in_a_pod):
    @in_a_pod
    def _():
        [_, flag] = flags_in(PAGE)
        prefill, decode = start(tp=2, transfer=flag), start(extra=on_other_ports(flag))
        assert hand_off(prefill, decode, prompt_of(40)) == 1
        assert addresses(prefill) == [f"{POD_IP}:5600", f"{POD_IP}:5601"]


def test_the_pod_listens_on_the_ports_that_it_states(start, in_a_pod, monkeypatch):
    [manifest] = re.findall(r"^```yaml\n(.*?)^```", PAGE, re.S | re.M)
    [container] = yaml.safe_load(manifest)["spec"]["containers"]
    tp, flag = (yaml.safe_load(each.partition("=")[2]) for each in container["args"])
    monkeypatch.setenv(container["env"][0]["name"], "kvlane.secret")
    stated = [each["containerPort"] for each in container["ports"]]
    first, last = map(int, flag["kv_connector_extra_config"]["data_ports"].split("-"))

    @in_a_pod
    def _():
        prefill = start(tp=tp, transfer=flag)
        decode = start(extra=on_other_ports(flag) | {"listen": "0.0.0.0:5599"})
        assert hand_off(prefill, decode, prompt_of(40)) == 1
        assert addresses(prefill) == [f"{POD_IP}:{port}" for port in stated]
        listening = subprocess.check_output(["ss", "-Hltn"], text=True)
        ports = {int(port) for port in re.findall(r":(\d+) ", listening)} - {5599, *stated}
        assert len(ports) == 2 * tp
        assert ports <= set(range(first, last + 1))


def test_metrics_reach_prometheus_and_the_log(start):
    prefill, decode = start(tp=2), start()
    assert hand_off(prefill, decode, prompt_of(41)) == 1
    decode.add("bare", prompt_of(9), {"do_remote_prefill": True})
    prefill.prefill("unclaimed", prompt_of(9))
    run(decode)

    unregister_vllm_metrics()
    metrics = KVConnectorProm(decode.config, ["engine"], {0: ["prefill"], 1: ["decode"]})
    log = KVConnectorLogging(decode.config.kv_transfer_config)
    for index, engine in enumerate((prefill, decode)):
        for stats in engine.stats:
            log.observe(stats)
            metrics.observe(stats, index)

    def value(name, engine, **labels):
        sample = prometheus_client.REGISTRY.get_sample_value
        return sample(f"vllm:kvlane_{name}", {"engine": engine, **labels})

    assert value("requests_total", "prefill", kind="offer", outcome="ok") == 2
    assert value("requests_total", "decode", kind="pull", outcome="peer_lost") == 0
    assert value("request_duration_seconds_count", "decode", kind="pull") == 1
    assert value("received_bytes_total", "decode", transport=decode.seen("received")[0][0]) == 40960
    assert value("declined_total", "decode", reason="no_tickets") == 1
    assert value("pinned_requests", "prefill") == 1
    lines = []
    log.log(lambda text, summary: lines.append(summary))
    assert re.fullmatch(r"offer ok=2, pull ok=1, mean pull .*, declined=1", lines[0])

    exposed = re.findall(
        r"^# TYPE (vllm:kvlane_\w+)", prometheus_client.generate_latest().decode(), re.M
    )
    documented = set(re.findall(r"vllm:kvlane_\w+", PAGE))
    assert {name for name in exposed if not name.endswith("_created")} == documented
