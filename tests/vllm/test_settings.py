"""Start-up and settings."""

import contextlib
import importlib
import inspect
import json
import socket
import subprocess
import sys

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

import kvlane
from engine import RELEASE, hand_off, make_config, prompt_of, reason, run
from kvlane.vllm import KvlaneConnector
from kvlane.vllm._settings import Settings
from layers import attention
from page import FLAG, MULTI


def free_ports(count):
    """The first of so many in a row."""
    for first in range(21000, 22000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("no free ports")


def test_ports_follow_from_the_rank_and_a_secret_is_used(start, tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdef" * 2)
    secret, port = {"secret_file": str(tmp_path / "secret")}, free_ports(2)
    prefill = start(tp=2, extra={"listen": f"127.0.0.1:{port}", **secret})
    [tickets] = prefill.prefill("unused", prompt_of(20))["kvlane_tickets"]
    assert [t.split("/")[1] for t in tickets] == [f"127.0.0.1:{port + rank}" for rank in (0, 1)]
    prefill.withdraw_offers()

    decode = start(extra={"shared_memory": False, **secret})
    assert hand_off(prefill, decode, prompt_of(40)) == 1
    assert all("tcp" in transport for transport, _ in decode.seen("received"))
    stranger = start()
    stranger.add("denied", prompt_of(40), prefill.prefill("denied", prompt_of(40)))
    run(stranger)
    assert (reason(stranger, "denied"), stranger.outcomes("pull")) == ("error", {"denied": 1})


def test_a_data_parallel_rank_takes_the_ports_after_those_before_it(start):
    port = free_ports(4)
    engine = start(tp=2, extra={"listen": f"127.0.0.1:{port}"})
    for rank in engine.ranks:
        rank.config.parallel_config.data_parallel_index = 1
        rank.connector.register_kv_caches(rank.views)
    [tickets] = engine.prefill("request", prompt_of(20))["kvlane_tickets"]
    assert [t.split("/")[1] for t in tickets] == [f"127.0.0.1:{port + n}" for n in (2, 3)]


@pytest.mark.parametrize(
    ("given", "third"),
    [
        ({}, {}),
        ({"devices": ["a", "b", "c"]}, {"devices": ["a", "b", "c"]}),
        ({"devices": [["a"], ["b"], ["c", "d"]]}, {"devices": ["c", "d"]}),
        ({"devices": [["a"], ["b"]]}, {"devices": ["a"]}),
        ({"listen": "0.0.0.0:5600"}, {"listen": "0.0.0.0:5602", "advertise": "127.0.0.1"}),
        ({"listen": "[::]:0", "advertise": "[::1]"}, {"listen": "[::]:0", "advertise": "[::1]"}),
        ({"listen": "[::1]:70", "advertise": "a:80"}, {"listen": "[::1]:72", "advertise": "a:82"}),
    ],
)
def test_addresses(model_folder, given, third):
    assert Settings.of(make_config(model_folder(), extra=given)).agent_options(2) == third


def test_every_option_of_an_agent_is_taken(start):
    _cache, *parameters, _device = inspect.signature(kvlane.Agent).parameters.values()
    defaults = json.loads(json.dumps({each.name: each.default for each in parameters}))
    assert hand_off(start(extra=defaults), start(extra=defaults), prompt_of(20)) == 1


def test_the_flag_may_name_the_module(start):
    named = {"kv_connector_module_path": "kvlane.vllm"}
    assert hand_off(start(transfer=named), start(transfer=named), prompt_of(40)) == 1


DYNAMO = """
import sys, types
from dynamo.vllm.kv_connector_protocols import make_kv_connector_protocol
from vllm.config import KVTransferConfig
from vllm.plugins import load_general_plugins

load_general_plugins()
assert "kvlane" not in sys.modules
config = types.SimpleNamespace(kv_transfer_config=KVTransferConfig(**{flag}))
protocol = make_kv_connector_protocol(config)
assert protocol.prefill_request_kv_transfer_params()["do_remote_decode"]
answer = types.SimpleNamespace(kv_transfer_params={{"kvlane_tickets": [["a"]]}})
assert protocol.decode_request_kv_transfer_params(answer) == answer.kv_transfer_params
"""


@pytest.mark.parametrize(
    "flag", [FLAG, FLAG | MULTI | {"kv_connector_extra_config": {"connectors": [FLAG]}}]
)
def test_dynamo_finds_a_protocol_and_the_plug_in_loads_no_ucx(flag):
    subprocess.run([sys.executable, "-c", DYNAMO.format(flag=flag)], check=True)


def test_it_works_inside_a_multi_connector(start):
    prefill, decode = (start(tp=2, transfer=MULTI, extra={"connectors": [FLAG]}) for _ in range(2))
    assert hand_off(prefill, decode, prompt_of(40)) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"extra": {"kv_lease_duration": 5}}, "has 'kv_lease_duration'; .* takes .*lease_seconds"),
        ({"extra": {"lease_seconds": "30"}}, "lease_seconds must be one number"),
        ({"extra": {"timeout_seconds": 0}}, "timeout_seconds is 0"),
        ({"extra": {"model": 7}}, "model must be a str"),
        ({"extra": {"weights_version": "v" * 513}}, "weights_version may have up to 512 bytes"),
        ({"extra": {"listen": 5600}}, "listen must be a str"),
        ({"extra": {"listen": "127.0.0.1:99999"}}, "worker 0 would need port 99999"),
        ({"extra": {"listen": "0.0.0.0:5600"}}, "secret"),
        ({"extra": {"transfer_mode": "write"}}, "must be 'pull' or 'push'"),
        ({"layers": [attention("CPU_ATTN")]}, "layers.0.attn, whose pages are opaque"),
    ],
)
def test_start_up_refuses_by_name(start, options, words):
    with pytest.raises(kvlane.Error, match=words):
        start(**options)


@pytest.mark.skipif(RELEASE < (0, 36), reason="this vLLM has no checksums")
@pytest.mark.parametrize(("outer", "extra"), [({}, {}), (MULTI, {"connectors": [FLAG]})])
def test_vllms_own_checksums_are_refused(start, monkeypatch, outer, extra):
    on_a_gpu = "vllm.distributed.kv_transfer.kv_checksum.checksum.kv_checksum_platform_supported"
    monkeypatch.setattr(on_a_gpu, lambda: True)
    with pytest.raises(kvlane.Error, match="doesn't support enable_kv_checksum"):
        start(transfer=outer | {"enable_kv_checksum": True}, extra=extra)


# Each was read, and its default is right for the connector.
INHERITED_HOOKS = """
    bind_connector_metadata bind_gpu_block_pool bind_kv_cache_manager checkpoint_prepare
    checkpoint_restore clear_connector_metadata finish_forward get_block_ids_with_load_errors
    get_external_cache_hit_sources get_finished get_finished_count get_handshake_metadata
    get_kv_connector_kv_cache_events get_loadable_window_group_ids
    get_loaded_kv_cache_group_ids_for_prefix get_mem_pool_context get_required_kvcache_layout
    has_connector_metadata has_unordered_loads
    load_range_alignment on_kv_cache_ready only_restores_canonical_kv
    register_finished_partial_tail requests_sliding_window_replay requires_piecewise_for_cudagraph
    reset_capture_state role set_host_xfer_buffer_ops set_xfer_handshake_metadata
    set_xfer_handshake_metadata_pp_aware supports_checkpoint supports_load_range
    supports_lookahead_block_hashes supports_sleep_mode take_events
    update_state_after_alloc_for_range
"""


def test_no_hook_is_new_or_gone():
    """Either would pass silently: a default that is wrong here, or an override never called."""
    theirs, ours = (
        {name for name in vars(kind) if not name.startswith("_")}
        for kind in (KVConnectorBase_V1, KvlaneConnector)
    )
    assert theirs - ours - set(INHERITED_HOOKS.split()) == set()
    assert ours - theirs == {"request_finished_all_groups"}  # From SupportsHMA.


@pytest.mark.parametrize("lacks_a_module", [False, True])
def test_another_vllm_is_named(monkeypatch, lacks_a_module):
    if lacks_a_module:
        monkeypatch.setitem(sys.modules, "vllm.v1.outputs", None)
    else:
        monkeypatch.setattr("vllm.__version_tuple__", (0, 30, 0))
    for name in ("kvlane.vllm", "kvlane.vllm._connector"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"doesn't support vLLM 0\.\d+.*tested with 0\.31"):
        importlib.import_module("kvlane.vllm")
