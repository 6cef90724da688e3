"""Checks the values that users pass: counts, durations, sizes and keyword names."""

import difflib
import re
from collections.abc import Collection, Iterable
from numbers import Integral, Real

from ray_context.errors import ContextError

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def positive_int(name: str, value: object) -> int:
    """Returns `value` as an int of at least 1.

    Text is accepted, because command lines and Spark settings give numbers as text.
    """
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ContextError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def positive_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1e9:
        raise ContextError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def size_in_bytes(name: str, value: object) -> int:
    """Parses a number of bytes, or a size such as "250m" or "2GB"."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)b?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise ContextError(f'{name} must be a size such as "250m" or "2g", not {value!r}.')
    return int(float(match[1]) * _UNITS[match[2]])


def refuse_unknown(
    function: str, names: Iterable[str], known: Collection[str], error: type[Exception]
) -> None:
    """Raises `error` for the first keyword that is not in `known`, and suggests the nearest one."""
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {nearest[0]}=?" if nearest else "Leave it out."
            raise error(f"{function} has no argument {name}=. {hint}")
