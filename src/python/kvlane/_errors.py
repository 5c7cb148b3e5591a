from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from . import _core

Kind: TypeAlias = Literal[
    "invalid_argument",
    "mismatch",
    "expired",
    "cancelled",
    "timed_out",
    "peer_lost",
    "corrupt",
    "denied",
    "exhausted",
    "unsupported",
    "io",
]
Recovery: TypeAlias = Literal["retry", "recompute", "fix"]


class Error(Exception):
    """Any failure of kvlane. `kind` is for programs; the message is for people."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)  # Both, so that it can be pickled.
        self.kind: Kind = kind
        self.message = message

    @property
    def recovery(self) -> Recovery:
        """What to do about a hand-off that failed so; docs/api.md explains each."""
        return dict(_core.recoveries())[self.kind]

    def __str__(self) -> str:
        return self.message


Error.__module__ = "kvlane"


def invalid(message: str) -> Error:
    return Error("invalid_argument", message)


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts an argument's name before an error's message."""
    try:
        yield
    except Error as error:
        raise Error(error.kind, f"{name}: {error.message}") from None
