"""What an agent tells its operator, as Prometheus's own parser reads it."""

import time
import typing

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvlane
from support import PATIENCE, ROOT, make_arrays, make_cache, refused


def value(agent, name, **labels):
    found = [
        sample.value
        for family in text_string_to_metric_families(agent.metrics())
        for sample in family.samples
        if sample.name == f"kvlane_{name}" and labels.items() <= sample.labels.items()
    ]
    assert found, agent.metrics()
    return sum(found)


@pytest.fixture
def pair(shared_memory):
    with (
        kvlane.Agent(make_cache(make_arrays(8)), shared_memory=shared_memory) as prefill,
        kvlane.Agent(make_cache(make_arrays(8))) as decode,
    ):
        yield prefill, decode


def test_a_hand_off_shows_its_blocks_bytes_time_and_transport(pair):
    prefill, decode = pair
    offer = prefill.offer("r", range(8), 40, ready=False)
    pull = decode.pull(offer.ticket, range(8), 40, skip_tokens=20)
    assert [value(side, "pinned_blocks") for side in pair] == [3, 2]
    assert [value(side, "running_requests") for side in pair] == [1, 1]
    time.sleep(0.1)
    offer.mark_ready()
    pull.wait(PATIENCE)
    offer.wait(PATIENCE)

    for side, direction, kind in [(prefill, "sent", "offer"), (decode, "received", "pull")]:
        link = {"direction": direction, "transport": pull.transport}
        assert value(side, "bytes_total", **link) == 20 * 4096
        assert value(side, "links", **link) == value(side, "peers") == 1
        assert value(side, "requests_total", kind=kind) == 1
        assert value(side, "request_duration_seconds_count", kind=kind) == 1
        assert value(side, "request_duration_seconds_bucket", kind=kind, le="0.05") == 0
        assert value(side, "pinned_blocks") == value(side, "failures_total") == 0
        assert value(side, "info", version=kvlane.__version__, library="ucx") == 1
    decode.close()
    assert value(decode, "links") == value(decode, "peers") == 0
    assert value(decode, "disconnects_total", reason="peer_lost") == 1

    manual = (ROOT / "docs/operations.md").read_text()
    names = [line.split()[2] for line in decode.metrics().splitlines() if line.startswith("# TYPE")]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_failures_are_counted_by_reason_and_logged_with_their_request(pair, capfd):
    prefill, decode = pair
    lapsed = prefill.offer("lapsed\n", [0], 16, lease_seconds=0.01)
    other = prefill.offer("other", [0], 16, weights_version="a")
    with refused("mismatch"):
        decode.pull(other.ticket, [0], 16).wait(PATIENCE)
    with refused("expired"):
        lapsed.wait(PATIENCE)
    with refused("expired"):
        decode.pull(lapsed.ticket, [0], 16).wait(PATIENCE)
    with refused("invalid_argument"):
        decode.pull("nonsense", [0], 16)

    for reason in ("mismatch", "expired", "invalid_argument"):
        assert value(decode, "failures_total", kind="pull", reason=reason) == 1
    assert value(decode, "requests_total") == value(decode, "failures_total") == 3
    assert [value(side, "expired_leases_total") for side in pair] == [1, 0]
    for side in pair:
        side.close()
    log = capfd.readouterr().err
    assert 'pull of request "other" failed (mismatch)' in log
    assert 'offer of request "lapsed\\x0a" failed (expired)' in log


def test_each_kind_of_error_has_the_recovery_that_the_manual_gives():
    manual = (ROOT / "docs/api.md").read_text()
    for kind in typing.get_args(kvlane._errors.Kind):
        assert f"| `{kind}` | `{kvlane.Error(kind, '').recovery}` |" in manual
