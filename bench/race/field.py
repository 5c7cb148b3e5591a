"""Who runs, and how each is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .flat_copy import CORES, FlatCopy
from .mover import Mover
from .sockets import Sockets
from .with_kvlane import Kvlane
from .with_mooncake import Mooncake
from .with_nixl import Nixl
from .with_release import FOLDER as RELEASE
from .with_release import Released

OWN, MAPPED, TCP = "own memory", "allocated", "TCP"
SETTINGS = (OWN, MAPPED, TCP)
ONE_HOST = (OWN, MAPPED)


@dataclass(frozen=True)
class Contestant:
    name: str
    kind: Literal["kvlane", "peer", "ceiling", "release"]
    settings: tuple[str, ...]  # In which it counts.
    mover: type[Mover]
    options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


# Without the last two, UCX drops shared memory for NIXL's endpoints, which report errors.
_QUEUE = {
    "UCX_TLS": "sysv,posix,tcp",
    "UCX_MM_SEG_SIZE": "60K",
    "UCX_POSIX_ERROR_HANDLING": "y",
    "UCX_SYSV_ERROR_HANDLING": "y",
}
_TCP = {"UCX_TLS": "tcp"}
_SEGMENTS = _TCP | {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}
_BATCHES = {"batch": 1024, "in_flight": 1, "own_thread": False}
_WRITES = _BATCHES | {"write": True}
_POOLED = {"MC_TCP_ENABLE_CONNECTION_POOL": "1", "MC_TCP_SLICE_SIZE": str(1 << 20)}

FIELD = [
    # The pools are kvlane's, so it is told to treat them as it does the caller's own memory.
    Contestant("kvlane, own memory", "kvlane", (OWN,), Kvlane, {"path": "packed"}),
    Contestant("kvlane, allocated", "kvlane", (MAPPED,), Kvlane),
    Contestant("kvlane, TCP", "kvlane", (TCP,), Kvlane, {"shared_memory": False}),
    Contestant("NIXL, default", "peer", ONE_HOST, Nixl),
    Contestant("NIXL, tuned queue", "peer", ONE_HOST, Nixl, _BATCHES, _QUEUE),
    Contestant("NIXL, tuned cma", "peer", ONE_HOST, Nixl, _BATCHES),
    Contestant("NIXL, TCP, default", "peer", (TCP,), Nixl, {}, _TCP),
    Contestant("NIXL, TCP, tuned reads", "peer", (TCP,), Nixl, _BATCHES, _SEGMENTS),
    Contestant("NIXL, TCP, tuned writes", "peer", (TCP,), Nixl, _WRITES, _SEGMENTS),
    Contestant("Mooncake, default", "peer", SETTINGS, Mooncake),
    Contestant("Mooncake, tuned", "peer", SETTINGS, Mooncake, {}, _POOLED),
    Contestant("memcpy", "ceiling", ONE_HOST, FlatCopy, {"threads": CORES, "streaming": False}),
    Contestant(
        "streamed copy", "ceiling", ONE_HOST, FlatCopy, {"threads": CORES, "streaming": True}
    ),
    Contestant("plain sockets", "ceiling", (TCP,), Sockets),
]

if RELEASE:
    FIELD[3:] = [
        Contestant("released, own memory", "release", (OWN,), Released, {"path": "packed"}),
        Contestant("released, allocated", "release", (MAPPED,), Released, {"mapped": True}),
        Contestant("released, TCP", "release", (TCP,), Released, {"shared_memory": False}),
    ]

# These lose at the run lengths of real models, so by default they race only by run length.
SLOWER = ("default", "cma", "writes")
