from typing import Literal, TypeAlias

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


class Error(Exception):
    """Any failure of kvlane. `kind` is for programs; the message is for people."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)  # Both, so that it can be pickled.
        self.kind: Kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


Error.__module__ = "kvlane"


def invalid(message: str) -> Error:
    return Error("invalid_argument", message)
