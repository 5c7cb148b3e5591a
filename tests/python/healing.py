"""Checks of two `Remote` agents that hold for any kind of card."""

from programs import eventually
from support import BLOCK_SIZE

BLOCKS = 128  # 8 MiB.


def metric(agent, series):
    lines = agent("agent.metrics()").splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"kvlane_{series} "))


def begin(prefill, decode, ready=True):
    whole = f"range({BLOCKS}), {BLOCKS * BLOCK_SIZE}"
    ticket = prefill(f"(offer := agent.offer('r', {whole}, ready={ready})).ticket")
    decode(f"[arrays.fill(0), pull := agent.pull({ticket!r}, {whole}, timeout_seconds=300)]")


def finish(prefill, decode):
    """Returns the route."""
    assert (decode("failure_of(pull)"), prefill("failure_of(offer)")) == (None, None)
    assert decode("digest(arrays)") == prefill("digest(arrays)")
    return decode("pull.transport")


def hand_off(prefill, decode):
    begin(prefill, decode)
    return finish(prefill, decode)


def check_failover(prefill, decode, card, set_cable):
    """The agents have two cards. `set_cable` takes "up" or "down"."""
    device = card.partition(":")[0]
    eventually(lambda: "+" in hand_off(prefill, decode))

    # While decode is frozen, the links fill with chunks or wait for it.
    begin(prefill, decode, ready=False)
    prefill("offer.mark_ready(layer=0)")
    decode("pull.wait_layer(0)")
    with decode.frozen():
        prefill("offer.mark_ready()")
        set_cable("down")
    finish(prefill, decode)
    for agent in prefill, decode:
        eventually(lambda agent=agent: metric(agent, f'card_up{{card="{card}"}}') == 0)
    assert device not in hand_off(prefill, decode)

    set_cable("up")
    eventually(lambda: device in hand_off(prefill, decode))
    assert metric(decode, f'card_up{{card="{card}"}}') == 1
    assert metric(decode, 'resumes_total{of="link"}') >= 1
