"""Checks plain arguments, so that a wrong one is named instead of failing an overload."""

import operator
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias, TypeVar

from . import _core
from ._errors import invalid
from ._torch import check_readable

Blocks: TypeAlias = Iterable[SupportsIndex] | Iterable[Iterable[SupportsIndex]]
Path: TypeAlias = str | bytes | os.PathLike[str]
T = TypeVar("T")


def to_int(name: str, value: SupportsIndex, bits: int = 64) -> int:
    check_readable(name, value)
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    # A bool among block indices is most likely a mask.
    if number is None or isinstance(value, bool):
        raise invalid(f"{name} must be an integer, not {type(value).__name__}")
    if number.bit_length() >= bits:
        raise invalid(f"{name} is out of range: it doesn't fit {bits} bits")
    return number


def to_optional_int(name: str, value: SupportsIndex | None) -> int | None:
    return None if value is None else to_int(name, value)


def to_float(name: str, value: SupportsFloat) -> float:
    check_readable(name, value)
    if not isinstance(value, str | bytes):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
    raise invalid(f"{name} must be one number, not {type(value).__name__}")


def to_optional_float(name: str, value: SupportsFloat | None) -> float | None:
    return None if value is None else to_float(name, value)


def to_seconds(name: str, value: SupportsFloat, most: int) -> float:
    if not 0 < (seconds := to_float(name, value)) <= most:
        raise invalid(f"{name} is {seconds}; it must be above 0 and at most {most}")
    return seconds


def to_flag(name: str, value: object) -> bool:
    check_readable(name, value)
    # The text "false", as from an environment variable, would be true.
    if isinstance(value, str | bytes):
        raise invalid(f"{name} must be True or False, not {value!r:.64}")
    return bool(value)


def to_text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise invalid(f"{name} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise invalid(f"{name} {value[:64]!r} is not valid Unicode") from None
    return value


def dtype_name(dtype: object) -> str:
    """Of a name, or of a NumPy, ml_dtypes or PyTorch type."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def to_dtype(name: str, value: object) -> str:
    check_readable(name, value)
    return to_text(name, dtype_name(value))


def to_path(name: str, value: Path) -> bytes:
    check_readable(name, value)
    try:
        return os.fsencode(value)
    except (TypeError, UnicodeEncodeError):
        raise invalid(f"{name} must be a path, not {value!r:.64}") from None


def to_callable(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise invalid(f"{name} must be a function, not {type(value).__name__}")
    return value


def to_list(name: str, values: Iterable[Any]) -> list[Any]:
    """Takes any ordered iterable, and converts arrays in one step."""
    check_readable(name, values)
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str | bytes | Set | Mapping) or not isinstance(items, Iterable):
        raise invalid(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


def to_texts(name: str, values: Iterable[str]) -> list[str]:
    return [to_text(f"{name}[{i}]", value) for i, value in enumerate(to_list(name, values))]


def to_one_or_more(name: str, values: str | Iterable[str]) -> list[str]:
    return to_texts(name, [values] if isinstance(values, str) else values)


def to_indices(name: str, values: Iterable[SupportsIndex]) -> list[int]:
    items = to_list(name, values)
    # Block tables are long, and nearly always plain ints already.
    if _core.are_plain_ints(items):
        return items
    return [to_int(f"{name}[{i}]", item) for i, item in enumerate(items)]


def to_tables(name: str, blocks: Blocks) -> list[list[int]]:
    """From one list of blocks, or from a list for each group."""
    items = to_list(name, blocks)
    # An element of an array can be iterable by its type, and still be one number.
    if items and isinstance(items[0], Iterable) and getattr(items[0], "ndim", 1) != 0:
        return [to_indices(f"{name}[{i}]", table) for i, table in enumerate(items)]
    return [to_indices(name, items)]
