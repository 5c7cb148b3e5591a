"""Who may connect, which tickets count, and what a peer may ask for."""

import contextlib
import hmac
import json
import resource
import socket
import struct

import numpy as np
import pytest

import kvlane
from support import PATIENCE, make_arrays, make_cache, refused

SECRET = "correct horse battery staplé"


@pytest.fixture
def start(tmp_path):
    """Makes an agent, with its arrays as `.arrays`. A secret is text, or a file's bytes."""
    with contextlib.ExitStack() as stack:

        def make(secret=None, seed=None, **options):
            if secret is not None:
                options["secret_file"] = tmp_path / "secret"
                options["secret_file"].write_bytes(
                    secret.encode() if isinstance(secret, str) else secret
                )
            arrays = make_arrays(4, seed)
            agent = stack.enter_context(kvlane.Agent(make_cache(arrays), **options))
            agent.arrays = arrays
            return agent

        yield make


def hand_off(prefill, decode):
    decode.pull(prefill.offer("r", [2], 16).ticket, [1], 16).wait(PATIENCE)
    return np.array_equal(decode.arrays[:, :, 1], prefill.arrays[:, :, 2])


class Wire:
    """One end of a control connection, written from docs/protocol.md."""

    def __init__(self, connection):
        self.socket = connection
        self.file = connection.makefile("rb")

    @classmethod
    def to(cls, agent):
        host, port = agent.address.split(":")
        return cls(socket.create_connection((host, int(port)), PATIENCE))

    def send(self, kind, **fields):
        text = json.dumps({"type": kind, **fields}).encode()
        self.socket.sendall(struct.pack("<I", len(text)) + text)

    def receive(self):
        length = self.file.read(4)
        return json.loads(self.file.read(struct.unpack("<I", length)[0])) if length else None

    def expect(self, kind):
        return next(message for message in iter(self.receive, None) if message["type"] == kind)

    def prove(self, secret=SECRET, prover="decode", wanted=0):
        theirs = self.expect("challenge")["nonce"]
        self.send("challenge", nonce=[1, 2])
        self.statement = f"/1/2/{theirs[0]:x}/{theirs[1]:x}/{wanted:x}/"
        self.signature = sign(secret, prover + self.statement)
        self.send("proof", wanted_incarnation=wanted, signature=self.signature)

    def say_hello(self):
        plane = {"total_heads": 8, "heads": 8, "head_size": 128, "block_size": 16}
        cache = {"total_layers": 2, "layers": [[plane, plane]] * 2}
        terms = {"peer_timeout_ms": 3_600_000, "transports": ["ucx", "libfabric"]}
        self.send("hello", address="me:1", cache=cache, **terms)
        return self.expect("hello")

    def refusal(self):
        """The agent's last word, before which it must have said nothing of itself."""
        *earlier, last = iter(self.receive, None)
        assert [message for message in earlier if message["type"] != "challenge"] == []
        return last["error"]["kind"], last["error"]["message"]


def sign(secret, text):
    return hmac.new(secret.encode(), text.encode(), "sha256").hexdigest()[:32]


@pytest.mark.parametrize(
    "saved",
    [
        (SECRET + "\n").encode(),
        f"  {SECRET}\r\n\r\n".encode("utf-8-sig"),
        (SECRET + "\r\n").encode("utf-16"),
        ("\ufeff" + SECRET).encode("utf-16-be"),
    ],
)
def test_a_secret_is_the_same_however_it_was_saved(start, saved):
    assert hand_off(start(SECRET, seed=1), start(saved))


def test_the_secret_comes_from_the_option_or_else_the_environment(start, tmp_path, monkeypatch):
    prefill = start(SECRET, seed=1)
    monkeypatch.setenv("KVLANE_SECRET", SECRET)
    assert hand_off(prefill, start())
    (tmp_path / "named").write_text(SECRET, "utf-8")
    monkeypatch.setenv("KVLANE_SECRET", "another secret altogether")
    monkeypatch.setenv("KVLANE_SECRET_FILE", str(tmp_path / "named"))
    assert hand_off(prefill, start())
    binary = bytes(range(200, 232))
    assert hand_off(start(binary, seed=1), start(binary))
    with refused("denied", "another secret"):
        hand_off(prefill, start(binary))


def test_an_unusable_secret_is_an_error_that_does_not_show_it(start, tmp_path, monkeypatch):
    for secret, words in [
        ("\n", "fewer than 16"),
        ("hunter2", "fewer than 16"),
        ("x" * 20000, "limit"),
    ]:
        with refused("invalid_argument", words):
            start(secret)
    with refused("io", "secret_file: can't read"):
        start(secret_file=tmp_path)
    monkeypatch.setenv("KVLANE_SECRET_FILE", SECRET)
    with pytest.raises(kvlane.Error, match="KVLANE_SECRET_FILE: can't open") as caught:
        start()
    assert "horse" not in str(caught.value)


def test_the_secret_is_in_no_log_ticket_or_metric(remote, capfd):
    env = {"KVLANE_SECRET": SECRET, "KVLANE_LOG": "debug"}
    prefill, decode = remote(env=env), remote(env=env)
    ticket = prefill("agent.offer('request-7', [0], 16).ticket")
    said = decode(f"agent.pull({ticket!r}, [0], 16).wait(), agent.metrics()")[1]
    for side in (prefill, decode):
        side("agent.close()")
    log = capfd.readouterr().err
    assert "horse" not in ticket + said + log
    assert ticket.split("/")[4] not in log
    assert 'offer of request "request-7" began' in log
    assert 'pull of request "request-7" succeeded' in log


def test_listening_beyond_loopback_needs_a_secret_or_an_explicit_option(start):
    # Each fails before it listens: the last two only for want of `advertise`.
    with refused("denied", "allow_unauthenticated"):
        start(listen="0.0.0.0:0", advertise="localhost")
    with refused("invalid_argument", "must be True or False"):
        start(listen="0.0.0.0:0", allow_unauthenticated="false")
    for options in ({"secret": SECRET}, {"allow_unauthenticated": True}):
        with refused("invalid_argument", "set `advertise`"):
            start(listen="0.0.0.0:0", **options)


@pytest.mark.parametrize(
    ("there", "here", "words"),
    [
        (SECRET, None, "the other has none"),
        (None, SECRET, "the other has none"),
        (SECRET, SECRET + "x", "secret"),
    ],
)
def test_sides_that_differ_in_their_secret_are_told_so(start, there, here, words):
    prefill = start(there, seed=1)
    decode = start(here, peers=[prefill.address])
    offer = prefill.offer("r", [0], 16, by_id=True)
    with refused("denied", words):
        decode.pull(offer.ticket, [0], 16)
    with refused("denied", words):
        decode.pull_by_id("r", prefill.address, [0], 16).wait(PATIENCE)
    assert (offer.done(), decode.arrays.any()) == (False, False)


def test_a_stranger_learns_nothing_and_a_peer_is_given_proof(start):
    agent = start(SECRET)
    peer = Wire.to(agent)
    peer.prove()
    assert peer.expect("proof")["signature"] == sign(SECRET, "prefill" + peer.statement)
    assert peer.say_hello()["cache"]["total_layers"] == 2

    def replay(wire):
        wire.send("challenge", nonce=[1, 2])
        wire.send("proof", signature=peer.signature)

    for attempt, kind, words in [
        (lambda wire: wire.send("hello"), "denied", "the other has none"),
        (lambda wire: wire.send("hello", address="x" * 2000), "denied", "the other has none"),
        (lambda wire: (wire.send("challenge"), wire.send("claim")), "denied", "before the proof"),
        (lambda wire: wire.prove("some other secret"), "denied", "different secrets"),
        (lambda wire: wire.prove(prover="prefill"), "denied", "different secrets"),
        (replay, "denied", "different secrets"),
        (lambda wire: wire.prove(wanted=5), "expired", "another has its port"),
    ]:
        wire = Wire.to(agent)
        attempt(wire)
        answer = wire.refusal()
        assert (answer[0], words in answer[1]) == (kind, True), answer


def test_a_silent_stranger_is_dropped(start):
    kind, message = Wire.to(start(SECRET, peer_timeout_seconds=0.1)).refusal()
    assert (kind, "no proof of the secret came in 100 ms" in message) == ("peer_lost", True)


def test_decode_tells_a_false_prefill_nothing(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        pull = start(SECRET, peers=[address]).pull_by_id("r", address, [0], 16)
        wire = Wire(listener.accept()[0])
    wire.send("challenge", nonce=[1, 2])
    wire.send("proof", signature=wire.expect("proof")["signature"])
    with refused("denied", "different secrets"):
        pull.wait(PATIENCE)
    assert wire.receive() is None


def test_silent_strangers_are_limited_and_keep_no_peer_out(start):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    prefill = start(SECRET, seed=1, peer_timeout_seconds=3600)
    strangers = [Wire.to(prefill) for _ in range(513)]
    assert strangers[0].refusal() == ("exhausted", "512 callers may be proving the secret at once")
    assert hand_off(prefill, start(SECRET))
    assert prefill.stats().peers == 1


def test_refusals_are_all_counted_but_not_all_logged(start, capfd):
    agent = start(SECRET)
    for _ in range(150):
        wire = Wire.to(agent)
        wire.send("goodbye", error={"kind": "io", "message": "a stranger's words"})
        assert wire.refusal()[0] == "denied"
    agent.close()
    log = capfd.readouterr().err
    assert (log.count("the other has none"), "stranger" in log) == (100, False)
    assert 'kvlane_disconnects_total{reason="denied"} 150' in agent.metrics()


def test_a_release_waits_for_the_handshake_even_if_decode_closes_at_once(start):
    offer, decode = start(SECRET).offer("r", [0], 16), start(SECRET)
    decode.pull(offer.ticket, [], 0)
    decode.close()
    offer.wait(10)


@pytest.mark.parametrize("secret", [SECRET, None])
def test_no_altered_ticket_gives_a_byte_or_ends_the_offer(start, secret):
    prefill = start(secret, seed=1)
    decode = start(secret, peers=[prefill.address])
    offer = prefill.offer("request", [0], 16, weights_version="v")
    ticket = offer.ticket
    altered = [ticket + "/", ticket + "0/", ticket.upper(), ticket.replace("/10/", "/010/")]
    for at, old in enumerate(ticket):
        altered += [
            ticket[:at] + new + ticket[at + 1 :] for new in ("", "1" if old != "1" else "2")
        ]
    for text in altered:
        with pytest.raises(kvlane.Error):
            decode.pull(text, [0], 16, weights_version="v").wait(PATIENCE)
    assert not decode.arrays.any()
    decode.pull(ticket, [0], 16, weights_version="v").wait(PATIENCE)
    offer.wait(PATIENCE)


def test_a_ticket_is_dialed_only_if_signed_or_listed_or_else_on_loopback(start):
    listed, unlisted = start(seed=1), start()
    decode = start(peers=[listed.address])
    assert hand_off(listed, decode)
    with refused("denied", "not among this agent's peers"):
        hand_off(unlisted, decode)
    assert hand_off(start(SECRET, seed=1), start(SECRET, peers=[listed.address]))

    # Not a loopback address, though a dial would still stay on this host, at a port of our own.
    ticket = listed.offer("r", [0], 16).ticket.replace("127.0.0.1", "0.0.0.0")
    with refused("denied", "not on loopback"):
        unlisted.pull(ticket, [0], 16)
    with refused("denied", "listens on loopback"):
        start(peers=[ticket.split("/")[1]]).pull(ticket, [0], 16).wait(PATIENCE)
    assert unlisted.stats().peers == 0
    with refused("invalid_argument", "4097 bytes; the limit is 4096"):
        decode.pull("x" * 4097, [0], 16)


@pytest.mark.parametrize(
    ("part", "pull", "answer", "words"),
    [
        ({}, {"end_token": 17}, "refuse", "only 16 were offered"),
        ({}, {"first_token": 32, "end_token": 48}, "refuse", "only 16 were offered"),
        ({}, {"first_token": -16}, "goodbye", "first_token"),
        ({"first_head": 8}, {}, "goodbye", "first_head is 8"),
        ({"layer": 2}, {}, "goodbye", "layer is 2"),
        ({"unit_tokens": 64}, {}, "goodbye", "unit_tokens is 64"),
    ],
)
def test_a_peer_that_reaches_outside_its_offer_is_refused(start, part, pull, answer, words):
    prefill = start(SECRET, seed=1)
    prefill.offer("r", [0, 1, 2], 16, by_id=True)
    wire = Wire.to(prefill)
    wire.prove()
    wire.say_hello()
    wire.send("claim_by_id", claim=1, request_id="r")
    wire.send("use_plan", parts=[{"heads": 8, "unit_bytes": 1024, **part}])
    wire.send("pull", **{"claim": 1, "end_token": 16, **pull})
    assert words in wire.expect(answer)["error"]["message"]
    assert hand_off(prefill, start(SECRET))
