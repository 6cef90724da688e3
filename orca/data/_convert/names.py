"""Finds the columns that a name refers to."""

from collections.abc import Sequence


class CaseInsensitiveNames(list[str]):
    """The column names of a DataFrame whose Spark session ignores case."""


def matching(name: str, available: Sequence[str]) -> list[str]:
    """Returns the columns that `name` may refer to. More than one means that it is ambiguous.

    An exact spelling wins, so that columns which differ only in case can still be selected.
    """
    exact = [name] * available.count(name)
    if exact or not isinstance(available, CaseInsensitiveNames):
        return exact
    return [known for known in available if known.lower() == name.lower()]
