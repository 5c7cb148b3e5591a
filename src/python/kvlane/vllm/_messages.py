"""What the scheduler tells every worker in a step, and what the workers answer."""

from dataclasses import dataclass
from typing import TypeAlias

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

Tables: TypeAlias = dict[int, list[int]]  # By the index of vLLM's group.


@dataclass(frozen=True)
class Offer:
    """Offers what this step completes. It replaces an earlier offer of the request."""

    request_id: str
    serial: int
    tables: Tables
    num_tokens: int
    prompt: str


@dataclass(frozen=True)
class Keep:
    """The request has finished, and its blocks wait to hear that its offer has ended."""

    request_id: str


@dataclass(frozen=True)
class Hold:
    request_id: str
    tickets: list[str]


@dataclass(frozen=True)
class Pull:
    request_id: str
    tickets: list[str]
    tables: Tables
    num_tokens: int
    skip_tokens: int
    prompt: str


@dataclass(frozen=True)
class Release:
    request_id: str
    tickets: list[str]


@dataclass(frozen=True)
class Cancel:
    """Ends the request's offer, hold or pull, if it has one that still runs."""

    request_id: str


Command: TypeAlias = Offer | Keep | Hold | Pull | Release | Cancel


@dataclass
class Commands(KVConnectorMetadata):
    in_order: list[Command]


@dataclass
class Tickets(KVConnectorWorkerMetadata):
    made: list[tuple[str, int, str]]  # An offer's request id and serial, and one rank's ticket.

    def aggregate(self, other: "Tickets") -> "Tickets":
        return Tickets(self.made + other.made)
