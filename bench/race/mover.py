"""What a contestant does in each of its two processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

from .pools import Pools
from .workloads import Turn, Workload


class Mover(ABC):
    """One end. The active one starts the transfer and is timed; the passive one only serves."""

    converts: ClassVar[bool] = False
    flat: ClassVar[bool] = False  # It moves as many bytes, in one run.
    spins: ClassVar[bool] = False  # It takes a core while idle, so it is stopped between turns.

    def __init__(self, workload: Workload, pools: Pools, active: bool) -> None:
        self.workload, self.pools, self.active = workload, pools, active

    def address(self) -> Any:
        """Passive: what `connect` needs."""
        return None

    def invite(self, turn: Turn) -> Any:
        """Passive: what `prepare` needs."""
        return None

    @abstractmethod
    def connect(self, address: Any) -> None: ...

    @abstractmethod
    def prepare(self, turn: Turn, invitation: Any) -> Callable[[], None]:
        """Builds all lists, and returns the part that is timed."""

    @abstractmethod
    def close(self) -> None: ...

    def ends(self, write: bool) -> tuple[Any, Any]:
        """The active end's pool and the passive end's, if the first reads or writes."""
        size = self.workload.pool_bytes
        source, target = self.pools.source[:size], self.pools.target[:size]
        return (source, target) if write else (target, source)
