"""Arrays that the caller lends to kvlane, whose memory Python code can move or free."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator

from . import _core
from ._arrays import share
from ._errors import Error, invalid
from ._owners import Owner, Probe, find_owners, is_stale

# For all pins. Nothing waits while it is held, and a child never inherits it from another thread.
_LOCK = threading.RLock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class Loan:
    """A `with` block refuses to begin if an array has moved, and keeps all in place until it ends.

    `remedy` says what to do about one that has moved.
    """

    def __init__(self, remedy: str = "leave it alone during the call") -> None:
        self._remedy = remedy
        self._owners: dict[object, Owner] = {}
        self._pinnable: list[Owner] = []
        self._probes: list[Probe] = []
        self._answers: list[object] = []
        self._names: list[str] = []
        self._blocks = 0

    def share(self, name: str, array: object, *, written: bool = False) -> _core.Array:
        shared = share(name, array, written)
        with _LOCK:
            for key, make in find_owners(array, shared).items():
                if key not in self._owners:
                    self._add(name, key, make())
        if is_stale(array, shared):
            raise self._moved(name)
        return shared

    def _add(self, name: str, key: object, owner: Owner) -> None:
        self._answers += [probe() for probe in owner.probes]
        self._probes += owner.probes
        self._names += [name] * len(owner.probes)
        self._owners[key] = owner
        if type(owner) is Owner:  # It has only probes.
            return
        self._pinnable.append(owner)
        if self._blocks != 0:
            owner.pin()

    def check(self) -> None:
        answers = [probe() for probe in self._probes]
        if answers == self._answers:
            return
        changes = zip(self._names, answers, self._answers, strict=True)
        raise self._moved(next(name for name, now, before in changes if now != before))

    def _moved(self, name: str) -> Error:
        return invalid(
            f"{name}: its memory has been moved or freed, as by share_memory_(), resize_(), set_(),"
            f" resizing its storage or closing its mapping; {self._remedy}"
        )

    def __enter__(self) -> None:
        with _LOCK:
            self._blocks += 1
            if self._blocks == 1:
                for owner in self._pinnable:
                    owner.pin()
            try:
                self.check()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            self._blocks -= 1
            if self._blocks == 0:
                for owner in self._pinnable:
                    owner.unpin()


class LayerLoans:
    """A shard's loans, one for each layer, so that a call on one tensor checks only that layer."""

    def __init__(self) -> None:
        self._loans: dict[int | None, Loan] = {}

    def of(self, name: str) -> Loan:
        """By the name of a tensor or a module, in the shard or in a checkpoint."""
        found = re.search(r"\blayers\.\D*?([0-9]{1,9})\.", name)
        return self._loans.setdefault(
            int(found[1]) if found else None, Loan("load the shard again")
        )

    def check(self) -> None:
        for loan in list(self._loans.values()):
            loan.check()

    @contextlib.contextmanager
    def all(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for loan in list(self._loans.values()):
                stack.enter_context(loan)
            yield


class Borrower:
    """Keeps an agent's cache in place from a request's start until the agent is seen to be idle."""

    def __init__(self, loan: Loan, agent: _core.Agent) -> None:
        self._loan = loan
        self._agent = agent
        self._process = os.getpid()
        self._busy = False
        self._unseen: set[int] = set()  # The requests that have not been seen to end.
        self.faults: dict[int, Error] = {}  # Of those under which the cache has moved.
        self._offered: list[tuple[_core.Handle, contextlib.ExitStack, object]] = []

    def check(self) -> None:
        self._loan.check()

    def start(self, begin: Callable[[], _core.Handle]) -> _core.Handle:
        with _LOCK:
            if self._busy:
                self._loan.check()
            else:
                self._loan.__enter__()
                self._busy = True
            try:
                handle = begin()
            except Error:
                self.settle()
                raise
            self._unseen.add(handle.id())
            return handle

    def lend(
        self,
        begin: Callable[[], _core.Handle],
        loan: contextlib.AbstractContextManager[None],
        arrays: object,
    ) -> _core.Handle:
        """For an offer of weights, which keeps its arrays until it is seen to have ended."""
        self.settle()
        with contextlib.ExitStack() as stack:
            stack.enter_context(loan)
            handle = begin()
            with _LOCK:
                self._offered.append((handle, stack.pop_all(), arrays))
        return handle

    def settle(self, ended: Iterable[_core.Handle] = (), closed: bool = False) -> None:
        """Whenever a request may have ended. Those of `ended` are known to have."""
        with _LOCK:
            for offered in [entry for entry in self._offered if closed or entry[0].done()]:
                self._offered.remove(offered)
                offered[1].close()
            if not self._busy:
                return
            try:
                self._loan.check()
            except Error as error:
                self.faults |= dict.fromkeys(self._unseen, error.with_traceback(None))
            self._unseen.difference_update(handle.id() for handle in ended)
            # In a forked child, the agent's threads and their requests are the parent's.
            if closed or os.getpid() != self._process or self._agent.stats()[0] == 0:
                self._busy = False
                self._unseen.clear()
                self._loan.__exit__()

    def close(self) -> None:
        self._agent.close()
        self.settle(closed=True)
