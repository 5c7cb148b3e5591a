"""A scheduler's holds and releases, so that each offer that it hears of is claimed once."""

from collections import OrderedDict
from collections.abc import Iterable

from .commands import Command, Hold, Release, Source

_REMEMBERED_SOURCES = 4096


class Claims:
    def __init__(self, commands: list[Command]) -> None:
        self._commands = commands
        self._held: dict[str, Hold] = {}
        # A list of equal prompts brings the same tickets several times, and so does a retry.
        self._taken: OrderedDict[int, None] = OrderedDict()

    def hold(self, request_id: str, hand_off: str, sources: list[Source]) -> bool:
        """The first that no request has taken, if there is one. The others are released."""
        if (own := next(filter(self._take, sources), None)) is not None:
            self._held[request_id] = Hold(request_id, hand_off, own)
            self._commands.append(self._held[request_id])
        self.waive(request_id, hand_off, sources)
        return own is not None

    def waive(self, request_id: str, hand_off: str, sources: Iterable[Source]) -> None:
        """Releases those that no request has taken."""
        for source in filter(self._take, sources):
            self._commands.append(Release(request_id, hand_off, source))

    def holds(self, request_id: str) -> bool:
        return request_id in self._held

    def hand_over(self, request_id: str) -> Source:
        """To the request's pull, which ends the hold."""
        return self._held.pop(request_id).source

    def release(self, request_id: str) -> None:
        if (hold := self._held.pop(request_id, None)) is not None:
            self._commands.append(Release(request_id, hold.hand_off, hold.source))

    def forget(self, source: Source) -> None:
        """For an id that a router may give to a later offer, as when it retries."""
        self._taken.pop(hash(source), None)

    def _take(self, source: Source) -> bool:
        key = hash(source)
        if not source.ranks or key in self._taken:
            return False
        self._taken[key] = None
        if len(self._taken) > _REMEMBERED_SOURCES:
            self._taken.popitem(last=False)
        return True
