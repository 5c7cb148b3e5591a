"""The offers of all of a trainer's ranks, for one call that the first rank makes."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from .._agent import Agent
from .._errors import Error, invalid

_Outcome = TypeVar("_Outcome")


def _as_error(error: Exception) -> Error:
    return error if isinstance(error, Error) else Error("io", repr(error))


def _exchange(group: Any, own: Any) -> list[Any]:
    if group is None:
        return [own]
    outcomes = [None] * group.size()
    importlib.import_module("torch.distributed").all_gather_object(outcomes, own, group)
    return outcomes


def gather(group: Any, own: Callable[[], _Outcome]) -> list[_Outcome]:
    """Each rank's result, in a group of torch.distributed. If any rank raises, all do."""
    try:
        outcome = own()
    except Exception as error:
        _exchange(group, _as_error(error))
        raise
    outcomes = _exchange(group, outcome)
    for rank, other in enumerate(outcomes):
        if isinstance(other, Error):
            raise Error(other.kind, f"rank {rank}: {other.message}")
    return outcomes


@contextlib.contextmanager
def together(group: Any) -> Iterator[None]:
    """If the block raises on any rank of the group, it raises on all."""
    try:
        yield
    except Exception as error:
        _exchange(group, _as_error(error))
        raise
    gather(group, lambda: None)


def while_offered(
    agent: Agent,
    version: str,
    tensors: Any,
    group: Any,
    call: Callable[[list[str]], _Outcome],
    previous: Any = None,
) -> _Outcome:
    """Every rank returns what `call(tickets)` did, and its tensors may then change again."""
    if group is not None and not callable(getattr(group, "rank", None)):
        raise invalid(f"group must be one of torch.distributed with this rank, not {group!r:.64}")
    with contextlib.ExitStack() as stack:

        def offer() -> str:
            made = agent.offer_weights(version, tensors, previous=previous)
            stack.callback(made.cancel)
            return made.ticket

        tickets = gather(group, offer)
        is_first = group is None or group.rank() == 0
        return cast(_Outcome, gather(group, lambda: call(tickets) if is_first else None)[0])
