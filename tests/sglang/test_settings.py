"""What an operator sets, and what start-up refuses."""

import subprocess
import sys

import pytest
from sglang.srt.runtime_context import get_context

import pools
from kvlane._sglang.settings import OPTIONS, Settings, check_supported
from ranks import hand_off, legs, settle
from support import refused

SECRET = "0123456789abcdef" * 2


@pytest.fixture
def read(start, monkeypatch):
    [rank] = start("decode", pools.mha).ranks()

    def read(text="", cards=None, gpu=0):
        monkeypatch.setenv(OPTIONS, text)
        return Settings.of(rank.scheduler.model_config, cards, gpu).agent

    return read


def test_it_listens_on_the_network_only_with_a_secret(read, monkeypatch):
    monkeypatch.setenv("SGLANG_HOST_IP", "fd00::7")
    assert read() == {}
    monkeypatch.setenv("KVLANE_SECRET", SECRET)
    assert read() == {"listen": "[fd00::7]:0"}
    assert read('\ufeff {"listen": "h:1"}\r\n') == {"listen": "h:1"}


def test_sglangs_flag_names_the_cards(read):
    assert read(cards="mlx5_0, mlx5_1:2") == {"devices": ["mlx5_0:1", "mlx5_1:2"]}
    assert read(cards='{"0": "mlx5_0", "1": "mlx5_3"}', gpu=1) == {"devices": ["mlx5_3:1"]}
    assert read('{"devices": ["eth0"]}', cards="mlx5_0") == {"devices": ["eth0"]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lanes=2", f"{OPTIONS} is not JSON"),
        ("[1]", "must be a JSON object"),
        ('{"lains": 2}', f"{OPTIONS} has 'lains'; kvlane takes model, drafts, listen"),
        ('{"drafts": "no"}', "drafts must be"),
    ],
)
def test_a_bad_option_is_named(read, text, words):
    with refused("invalid_argument", words):
        read(text)


def test_each_rank_has_its_own_port(start):
    port = 5600  # The system gives no socket so low a port by itself.
    prefill = start("prefill", pools.mha, tp=2, pp=2, options={"listen": f"127.0.0.1:{port}"})
    addresses = {rank.manager.worker._agent.address for rank in prefill.ranks()}
    assert addresses == {f"127.0.0.1:{port + rank}" for rank in range(4)}


def test_peers_must_share_the_secret(start, monkeypatch):
    monkeypatch.setenv("KVLANE_SECRET", SECRET)
    prefill = start("prefill", pools.mha)
    hand_off(*legs(prefill, start("decode", pools.mha)))
    monkeypatch.setenv("KVLANE_SECRET", SECRET[::-1])
    _, receiving = legs(prefill, start("decode", pools.mha))
    settle(receiving)
    assert "another secret" in receiving.failure()


def test_another_model_is_refused_and_decode_goes_on(start):
    decode = start("decode", pools.mha)
    _, receiving = legs(start("prefill", pools.mha, options={"model": "another"}), decode)
    receiving.allocate()
    settle(receiving)
    assert '"another" there' in receiving.failure()
    hand_off(*legs(start("prefill", pools.mha), decode))


def test_a_prefill_with_another_back_end_is_named(start):
    prefill, decode = start("prefill", pools.mha), start("decode", pools.mha)
    prefill.bootstrap.transfer_backend = "mooncake"
    assert "uses mooncake; give both servers" in legs(prefill, decode)[1].failure()


@pytest.mark.parametrize("flag", ["enable_hisparse", "enable_unified_memory"])
def test_a_cache_that_kvlane_cant_follow_is_refused(start, flag):
    [rank] = start("decode", pools.mha).ranks()
    with rank.active(), refused("unsupported", "--" + flag.replace("_", "-")):
        get_context().override("test", **{flag: True})
        check_supported(rank.manager.kv_args)


def run(change, then):
    program = f"""
import sys
from sglang.srt import plugins, server_args
from sglang.srt.disaggregation import utils
{change}
plugins.load_plugins()
{then}
"""
    command = [sys.executable, "-c", program, "--disaggregation-transfer-backend=kvlane"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "change",
    [
        "del server_args.add_disagg_transfer_backend_choices",
        "from sglang.srt.disaggregation import prefill\n"
        "del prefill.PrefillBootstrapQueue.create_sender",
    ],
)
def test_start_up_fails_if_sglang_has_changed(change):
    ended = run(change, "utils.TransferBackend('kvlane')")
    assert ended.returncode == 1
    assert "kvlane can't attach to" in ended.stderr.splitlines()[-1]


def test_another_back_end_runs_without_kvlanes_library():
    then = """
utils.get_kv_class(utils.TransferBackend("fake"), utils.KVClassType.SENDER)
assert "kvlane_plugins" in sys.modules and "kvlane" not in sys.modules"""
    ended = run("", then)
    assert ended.returncode == 0, ended.stderr
