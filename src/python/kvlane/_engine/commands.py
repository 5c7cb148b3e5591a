"""What a scheduler tells every worker in a step, and what the workers answer.

`request_id` is the engine's own name for a request. `hand_off` is the same on both sides, and joins
their logs.
"""

from dataclasses import dataclass, field
from typing import TypeAlias

from .._errors import Error

Tables: TypeAlias = dict[int, list[int]]  # By the index of the engine's group.

INTRODUCTION = "kvi1/"  # What each begins with, and no address does.


@dataclass(frozen=True)
class Source:
    """Where a request's KV is offered: each rank's ticket, or with an `offer_id` its name."""

    ranks: tuple[str, ...]
    offer_id: str | None = None


@dataclass(frozen=True)
class _Call:
    request_id: str
    hand_off: str  # Also the id of an offer.
    # It moves no KV, and only tells the other side something. So it is neither logged nor counted.
    is_signal: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class Offer(_Call):
    """Offers what this step completes. It replaces an earlier offer of the request."""

    serial: int
    tables: Tables | None  # None if they come with each `Grow`.
    num_tokens: int
    version: str
    by_id: bool = False
    is_computed: bool = False  # Before this step.
    token_ids: list[int] | None = None
    lease_seconds: float | None = None


@dataclass(frozen=True)
class Grow:
    """This step completes the first so many tokens of the request's offer."""

    request_id: str
    tables: Tables
    num_tokens: int


@dataclass(frozen=True)
class Keep:
    """The request has finished, and its blocks wait to hear that its offer has ended."""

    request_id: str


@dataclass(frozen=True)
class Hold(_Call):
    source: Source


@dataclass(frozen=True)
class Pull(_Call):
    source: Source
    tables: Tables
    num_tokens: int
    skip_tokens: int
    version: str
    timeout_seconds: float
    offer_timeout_seconds: float | None = None
    token_ids: list[int] | None = None


@dataclass(frozen=True)
class Release(_Call):
    source: Source
    timeout_seconds: float = 30  # How long one by id waits for its offer, beyond a lease.


@dataclass(frozen=True)
class Cancel:
    """Ends the request's offer, hold or pull, if it has one that still runs."""

    request_id: str


Call: TypeAlias = Offer | Hold | Pull | Release
Command: TypeAlias = Call | Grow | Keep | Cancel


@dataclass
class Report:
    """What only workers know. That of several is the sum of their lists."""

    # An offer's request id and serial, and one rank's ticket.
    tickets: list[tuple[str, int, str]] = field(default_factory=list)
    # A rank whose agent has started, with its address and its introduction.
    agents: list[tuple[int, str, str]] = field(default_factory=list)


@dataclass
class Ended:
    """Request ids. Each kept offer and each pull is named once by each worker."""

    offers: set[str] = field(default_factory=set)
    pulls: set[str] = field(default_factory=set)
    failed_pulls: set[str] = field(default_factory=set)
    errors: dict[str, Error] = field(default_factory=dict)  # The first, of a call of any kind.
