"""Refuses unknown keywords in functions that take `**kwargs`."""

import difflib
from collections.abc import Collection, Iterable


def refuse_unknown(
    function: str, given: Iterable[str], known: Collection[str], error: type[Exception]
) -> None:
    """Raises `error` if any name in `given` is not in `known`, and suggests the nearest that is."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {nearest[0]}=?" if nearest else "Leave it out."
            raise error(f"{function} has no argument {name}=. {hint}")
