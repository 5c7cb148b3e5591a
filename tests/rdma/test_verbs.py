"""Hand-offs on Soft-RoCE, with no variable set. Card number i lies on eth<i>, at 10.77.<i>.1."""

import mmap
import re
import subprocess
import sys

import pytest

import healing
from programs import eventually
from support import ROOT, memory_of

pytestmark = pytest.mark.parametrize("transport", ["ucx", "libfabric"])
VERBS = {"ucx": "ucx rc_verbs/{0}:1", "libfabric": "libfabric verbs/{0}"}
LOW_LIMIT = ["prlimit", "--memlock=8388608", "setpriv", "--bounding-set=-ipc_lock"]


@pytest.fixture
def start(remote, transport):
    def both(**options):
        options |= {"transport": transport, "shared_memory": False, "peer_timeout_seconds": 80}
        return [remote(blocks=healing.BLOCKS, seed=seed, **options) for seed in (1, None)]

    return both


def set_cable(number, state):
    """Only the carrier: after an interface was down, Soft-RoCE may never connect on it again."""
    carrier = {"up": "on", "down": "off"}[state]
    subprocess.run(["ip", "link", "set", f"eth{number}", "carrier", carrier], check=True)


@pytest.mark.parametrize("path", ["packed", "direct"])
def test_a_request_is_striped_over_two_cards_and_outlasts_one(start, cards, transport, path):
    prefill, decode = start(devices=cards, path=path, writable=True)
    try:
        healing.check_failover(prefill, decode, cards[1], lambda state: set_cable(1, state))
    finally:
        set_cable(1, "up")
    route = healing.hand_off(prefill, decode)
    assert route.startswith(VERBS[transport].format("rxe0"))
    assert ("tcp" in route, route.endswith(" direct")) == (False, path == "direct")


def test_direct_reads_on_one_card(start, cards, transport):
    route = healing.hand_off(*start(devices=cards[:1], path="direct", writable=True))
    assert route == VERBS[transport].format("rxe0") + " direct"


def test_by_default_a_link_takes_the_agents_card_and_a_peer_pins_at_most_four_mib(start, transport):
    prefill, decodes = start(listen="10.77.1.1:0")

    def add(count):
        for _ in range(count):
            decodes("(kept := [globals().get('kept'), agent := another_agent()])")
            assert healing.hand_off(prefill, decodes) == VERBS[transport].format("rxe1")
        return [memory_of(prefill.process.pid, field) for field in ("VmPin", "VmRSS")]

    before = add(1)
    pinned, resident = ((more - less) / 3 for less, more in zip(before, add(3), strict=True))
    print(f"a further peer pins {pinned:.2f} MiB and takes {resident:.2f} MiB")
    assert 0 < pinned <= 4
    assert resident <= 4


def test_a_spare_card_stands_in_until_the_agents_own_is_back(start, transport):
    prefill, decode = start(listen="0.0.0.0:0", advertise="127.0.0.1")
    assert healing.hand_off(prefill, decode) == VERBS[transport].format("rxe0")
    set_cable(0, "down")
    try:
        assert healing.hand_off(prefill, decode) == VERBS[transport].format("rxe1")
    finally:
        set_cable(0, "up")
    eventually(lambda: "rxe0" in healing.hand_off(prefill, decode))


def test_a_decode_that_closes_in_mid_pull_leaves_prefill_alive(start, cards):
    prefill, decode = start(devices=cards[:1], env={"MALLOC_PERTURB_": "165"})
    for _ in range(15):
        healing.begin(prefill, decode)
        decode("[pull.wait_layer(0), agent.close(), agent := another_agent()]")
        prefill("[offer.cancel(), failure_of(offer)]")
    healing.hand_off(prefill, decode)


def test_a_read_only_mapping_is_read_or_is_packed_and_says_why(
    start, cards, transport, capfd, tmp_path
):
    prefill, decode = start(devices=cards[:1], path="direct")
    # Private, since the guest's kernel pins no page of a shared mapping that is read-only.
    file, how = str(tmp_path / "cache"), f"{mmap.MAP_PRIVATE}, {mmap.PROT_READ}"
    prefill(f"[agent.close(), arrays.tofile({file!r}), file := open({file!r})]")
    prefill(f"(pages := __import__('mmap').mmap(file.fileno(), 0, {how}))")
    prefill("(arrays := np.frombuffer(pages, np.uint8).reshape(arrays.shape)).shape")
    prefill("(agent := kvlane.Agent(make_cache(arrays), **another_agent.keywords))")
    route = healing.hand_off(prefill, decode)
    decode("agent.close()")
    log = capfd.readouterr().err
    assert ("tcp" in route, "ulimit" in log) == (False, False)
    # UCX asks a card for the right to write, whatever it is told.
    assert route.endswith(" direct") == (transport == "libfabric")
    assert ("the cache is read-only" in log) == (transport == "ucx")


@pytest.mark.parametrize("cached", [True, False])
def test_no_key_that_writes_is_given_out_by_a_libfabric_that_is_not_known(
    start, cards, transport, capfd, cached
):
    """A hook hides verbs' domain, as a later version or a vendor's build might."""
    if transport != "libfabric":
        pytest.skip("all of UCX's keys write")
    env = {"FI_HOOK": "noop"} | ({} if cached else {"FI_MR_CACHE_MAX_COUNT": "0"})
    prefill, decode = start(devices=cards[:1], path="direct", writable=True, env=env)
    route = healing.hand_off(prefill, decode)
    assert route == VERBS[transport].format("rxe0") + ("" if cached else " direct")
    decode("agent.close()")
    assert ("would let a peer write the cache" in capfd.readouterr().err) == cached


def test_a_low_limit_on_locked_memory_is_named(start, cards, transport, capfd):
    program = f"""
import kvlane, numpy
try:
    cache = kvlane.Cache([(numpy.zeros((1, 1, 1, 1), "uint8"),)])
    kvlane.Agent(cache, transport={transport!r}, devices={cards[:1]})
except kvlane.Error as error:
    print(error.recovery, error)
"""
    said = subprocess.check_output([*LOW_LIMIT, sys.executable, "-c", program], text=True)
    assert re.match(r"fix .*`ulimit -l`.* 8(\.0)? MiB", said)

    prefill, decode = start(listen="10.77.0.1:0", launcher=LOW_LIMIT)
    assert healing.hand_off(prefill, decode) == f"{transport} tcp/eth0"
    decode("agent.close()")
    assert "links will take TCP" in capfd.readouterr().err


def test_doctor_tries_each_card(cards, transport):
    said = subprocess.check_output([ROOT / "build/kvlane", "doctor"], text=True)
    for card in cards:
        route = VERBS[transport].format(card.partition(":")[0])
        assert re.search(f"{transport}, {card} +works, over {route}\n", said)

    command = [*LOW_LIMIT, ROOT / "build/kvlane", "doctor"]
    limited = subprocess.run(command, capture_output=True, text=True, check=False)
    assert limited.returncode == 1
    assert re.search(f"{transport}, {cards[0]} +FAILED: .*ulimit -l", limited.stdout)
