"""The offers of all of a trainer's ranks, for one call that the first rank makes."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from .._agent import Agent
from .._errors import Error

_Outcome = TypeVar("_Outcome")


def gather(group: Any, own: Callable[[], _Outcome]) -> list[_Outcome]:
    """Each rank's result, in a group of torch.distributed. If any rank raises, all do."""
    if group is None:
        return [own()]
    distributed = importlib.import_module("torch.distributed")
    outcomes: list[Any] = [None] * distributed.get_world_size(group)
    try:
        outcome = own()
    except Exception as error:
        told = error if isinstance(error, Error) else Error("io", repr(error))
        distributed.all_gather_object(outcomes, told, group)
        raise
    distributed.all_gather_object(outcomes, outcome, group)
    for rank, other in enumerate(outcomes):
        if isinstance(other, Error):
            raise Error(other.kind, f"rank {rank}: {other.message}")
    return outcomes


def while_offered(
    agent: Agent,
    version: str,
    tensors: Any,
    group: Any,
    call: Callable[[list[str]], _Outcome],
) -> _Outcome:
    """Every rank returns what `call(tickets)` did, and its tensors may then change again."""
    offers = []

    def offer() -> str:
        offers.append(agent.offer_weights(version, tensors))
        return offers[0].ticket

    is_first = group is None or group.rank() == 0
    try:
        tickets = gather(group, offer)
        outcomes: list[Any] = gather(group, lambda: call(tickets) if is_first else None)
    finally:
        for each in offers:
            each.cancel()
    outcome: _Outcome = outcomes[0]
    return outcome
