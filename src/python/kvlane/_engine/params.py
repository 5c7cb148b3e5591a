"""`kv_transfer_params`: what one server answers, and a router passes on to another.

Any client can write them, so nothing here is believed that a pull doesn't check.
"""

import hashlib
import re
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .commands import INTRODUCTION, Report, Source
from .settings import bracketed

# Later samples of a prompt get no offer, and take what they can from decode's prefix cache.
MAX_SAMPLES = 32

_MAX_RANKS = 4096
_MAX_PREFIXES = 32
_MAX_ID_CHARACTERS = 200
_STAMP = re.compile(r"[0-9]{1,10}:[0-9a-f]{32}(\+media:[0-9a-f]{32})?")


def to_id(text: str) -> str:
    """A client chooses most of a request's id, and an agent's ids have a limit."""
    encoded = text.encode(errors="backslashreplace")
    if len(whole := encoded.decode()) <= _MAX_ID_CHARACTERS:
        return whole
    return f"{whole[: _MAX_ID_CHARACTERS - 17]}~{hashlib.sha256(encoded).hexdigest()[:16]}"


def text_in(params: dict[str, Any], name: str) -> str:
    value = params.get(name)
    return value if isinstance(value, str) else ""


def _count_in(params: dict[str, Any], name: str, most: int, default: int = 0) -> int:
    """Some routers pass numbers on as floats, or as text."""
    match = re.fullmatch(r"([0-9]{1,12})(\.0)?", str(params.get(name) or default))
    return int(match[1]) if match and int(match[1]) <= most else 0


@dataclass(frozen=True)
class Offered:
    """Prefill's answer, for a router that posts one leg after the other."""

    hand_off: str
    prompt: str  # Its stamp.
    tickets: list[list[str]]  # For each sample, one for each prefill rank, or none.

    @property
    def num_tokens(self) -> int:
        return int(self.prompt.partition(":")[0])

    @property
    def sources(self) -> list[Source]:
        return [Source(tuple(sample)) for sample in self.tickets]

    def format(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "kvlane_id": self.hand_off,
            "kvlane_prompt": self.prompt,
            "kvlane_tickets": self.tickets,
        }

    @classmethod
    def parse(cls, params: dict[str, Any]) -> "Offered | None":
        prompt, tickets = text_in(params, "kvlane_prompt"), params.get("kvlane_tickets")
        if not _STAMP.fullmatch(prompt):
            return None
        if not (isinstance(tickets, list) and len(tickets) <= MAX_SAMPLES):
            return None
        for sample in tickets:
            if not (isinstance(sample, list) and all(isinstance(each, str) for each in sample)):
                return None
        return cls(to_id(text_in(params, "kvlane_id")), prompt, tickets)


class Identity:
    """A server's agents, in the fields that routers remember of it."""

    def __init__(self, ranks: int, stages: int) -> None:
        self._ranks, self._stages = ranks, stages
        self._agents: dict[int, tuple[str, str]] = {}

    def learn(self, report: Report) -> None:
        self._agents |= {rank: (address, name) for rank, address, name in report.agents}

    def format(self) -> dict[str, Any]:
        """Empty until every worker has reported."""
        if len(self._agents) < self._ranks:
            return {}
        host, _, port = self._agents[0][0].rpartition(":")
        return {
            "remote_engine_id": " ".join(self._agents[rank][1] for rank in range(self._ranks)),
            "remote_host": host.strip("[]"),
            "remote_port": int(port),
            "tp_size": self._ranks // self._stages,
            "pp_size": self._stages,
        }

    @staticmethod
    def parse(params: dict[str, Any]) -> tuple[str, ...]:
        """Each rank's introduction, or its address if a router was told only of the first's."""
        if (names := text_in(params, "remote_engine_id")).startswith(INTRODUCTION):
            return tuple(names.split(" ", _MAX_RANKS))
        host, port = text_in(params, "remote_host"), _count_in(params, "remote_port", 65535)
        ranks = _count_in(params, "tp_size", _MAX_RANKS, 1)
        ranks *= _count_in(params, "pp_size", _MAX_RANKS, 1)
        if not (0 < len(host) < 256 and port and ranks <= _MAX_RANKS):
            return ()
        return tuple(f"{bracketed(host)}:{port + rank}" for rank in range(ranks))


def _digests(token_ids: Sequence[int], lengths: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Of the first so many tokens, the shortest first."""
    digest, done = hashlib.sha256(), 0
    for length in sorted(set(lengths)):
        digest.update(array("q", token_ids[done:length]))
        done = length
        yield length, digest.hexdigest()[:16]


@dataclass(frozen=True)
class Turn:
    """Decode's answer: its offer of a conversation so far, for the next turn's prefill.

    A chat template may write the history anew, so `prefixes` let prefill find how much still holds.
    """

    offer_id: str
    expires_at: int  # In seconds since the epoch.
    prefixes: dict[int, str]  # A digest of the first so many tokens.

    @classmethod
    def of(
        cls, offer_id: str, seconds: float, token_ids: Sequence[int], lengths: Iterable[int]
    ) -> "Turn":
        longest = sorted(set(lengths))[-_MAX_PREFIXES:]
        return cls(offer_id, int(time.time() + seconds) + 1, dict(_digests(token_ids, longest)))

    def shared_tokens(self, token_ids: Sequence[int], most: int) -> int:
        """The longest of its prefixes that those tokens begin with."""
        own = _digests(token_ids, (length for length in self.prefixes if length <= most))
        return max((length for length, digest in own if self.prefixes[length] == digest), default=0)

    def format(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": False,
            "do_remote_decode": True,
            "remote_request_id": self.offer_id,
            "kvlane_expires_at": self.expires_at,
            "kvlane_turn": " ".join(f"{n}:{digest}" for n, digest in self.prefixes.items()),
        }

    @classmethod
    def parse(cls, params: dict[str, Any]) -> "Turn | None":
        """None too if it has expired."""
        found = re.findall(r"\b([0-9]{1,10}):([0-9a-f]{16})\b", text_in(params, "kvlane_turn"))
        offer_id = to_id(text_in(params, "remote_request_id"))
        expires_at = _count_in(params, "kvlane_expires_at", 10**12)
        if not (offer_id and 0 < len(found) <= _MAX_PREFIXES and time.time() < expires_at):
            return None
        return cls(offer_id, expires_at, {int(length): digest for length, digest in found})
