"""What connectors read from operators, routers and clients."""

import json
import random
import subprocess
import sys

import pytest

from kvlane._engine.params import Identity, Offered, Turn, to_id
from kvlane._engine.settings import Settings
from kvlane._engine.version import Version
from support import refused


def read(**given):
    return Settings.read("the flag", given, lambda: "fd00::7")


def test_the_package_imports_no_engine():
    program = (
        "import importlib, pkgutil, sys, kvlane._engine as package\n"
        "for each in pkgutil.iter_modules(package.__path__, 'kvlane._engine.'):\n"
        "    importlib.import_module(each.name)\n"
        "assert 'kvlane._engine.worker' in sys.modules\n"
        "assert not {'vllm', 'sglang', 'torch', 'kvlane.vllm'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_worker_has_its_own_port_and_cards():
    settings = read(listen="[::]:5600", devices=[["a"], ["b"]])
    assert settings.agent_options(3) == {
        "listen": "[::]:5603",
        "advertise": "[fd00::7]",
        "devices": ["b"],
    }
    assert read(listen="h:0", advertise="n:70").agent_options(2) == {
        "listen": "h:0",
        "advertise": "n:72",
    }


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"lisen": "h:1"}, "the flag has 'lisen'; kvlane takes"),
        ({"model": 7}, "model must be"),
        ({"listen": "h:65535"}, "worker 1 would need port 65536"),
    ],
)
def test_a_bad_setting_is_named(given, words):
    with refused("invalid_argument", words):
        read(**given).agent_options(1)


def test_versions_agree_only_after_the_same_updates():
    one, other = Version("base"), Version("base")
    one.begin_update()
    other.begin_update()
    assert one.label() != other.label()
    one.finish_update()
    other.finish_update()
    assert one.label() == other.label() != "base"
    one.rename("step-1")
    assert one.label() == Version("step-1").label()
    assert [one.load_adapter("french", path, False) for path in "aab"] == [False, False, True]
    assert one.label("french") != one.label("german") == one.label()


def test_a_long_id_stays_apart_from_its_neighbour():
    ids = {to_id("x" * 300 + end) for end in ("a", "b", "\ud800")}
    assert (len(ids), {len(each) for each in ids}) == (3, {200})


@pytest.mark.parametrize("number", [5600, 5600.0, "5600"])
def test_a_router_may_pass_numbers_in_any_form(number):
    params = {"remote_host": "fd00::7", "remote_port": number, "tp_size": 2.0}
    assert Identity.parse(params) == ("[fd00::7]:5600", "[fd00::7]:5601")


def test_a_turn_shares_its_longest_unchanged_prefix():
    tokens = list(range(100))
    sent = json.loads(json.dumps(Turn.of("id", 60, tokens, [100, 96, 50]).format()))
    turn = Turn.parse(sent)
    assert turn.shared_tokens([*tokens, 1], 100) == 100
    assert turn.shared_tokens(tokens, 99) == turn.shared_tokens([*tokens[:97], 0, 0, 0], 100) == 96
    assert turn.shared_tokens([1, *tokens], 100) == 0
    assert Turn.parse(sent | {"kvlane_expires_at": 1}) is None


def test_no_parameters_of_a_client_raise():
    offered = Offered("id", f"9:{'0' * 32}", [["a", "b"], []])
    assert Offered.parse(offered.format()) == offered
    good = offered.format() | Turn.of("id", 60, [1, 2], [2]).format()
    good |= {"remote_host": "h", "remote_port": 1, "tp_size": 2, "remote_engine_id": "e"}
    odd = [
        None,
        True,
        -1,
        1e300,
        float("nan"),
        10**30,
        "",
        "\ud800",
        "9" * 5000,
        [],
        [[1]],
        {"a": 1},
    ]
    draw = random.Random(0)
    for _ in range(2000):
        params = good | {name: draw.choice(odd) for name in draw.sample(sorted(good), 2)}
        parsed, turn = Offered.parse(params), Turn.parse(params)
        assert parsed is None or parsed.num_tokens == 9
        assert turn is None or turn.shared_tokens([1, 2], 2) == 2
        assert len(Identity.parse(params)) <= 2
