"""Deals out a reader's keywords, so that each one is either used or refused by name."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from typing import Any

from pandas.api.types import is_list_like

from learn.errors import ArgumentError
from orca.data.pandas._files import File, find
from orca.data.pandas._opening import Decoding


class Keywords:
    def __init__(self, reader: str, backend: str, given: dict[str, Any]) -> None:
        self.reader, self.backend = reader, backend
        self._left = dict(given)
        self._known: set[str] = set()

    def take(self, *names: str, default: Any = None) -> Any:
        """The value under any one of these names. Like Spark, it ignores their case."""
        self._known.update(names)
        lowered = {name.lower() for name in names}
        found = {key: self._left.pop(key) for key in list(self._left) if key.lower() in lowered}
        values = [value for value in found.values() if value is not None]
        if any(value != values[0] for value in values[1:]):
            raise ArgumentError(f"{' and '.join(found)} mean the same. Pass only one of them.")
        return values[0] if values else default

    def is_none(self, name: str) -> bool:
        return name in self._left and self._left[name] is None

    def flag(self, *names: str, default: bool | None = None) -> Any:
        value = self.take(*names, default=default)
        if value is None or isinstance(value, bool):
            return value
        if str(value).lower() not in ("true", "false", "0", "1"):
            raise ArgumentError(f"{names[0]} must be True or False, not {value!r}.")
        return str(value).lower() in ("true", "1")

    def count(self, name: str) -> int | None:
        value = self.take(name)
        if value is not None and (not hasattr(value, "__index__") or value < 0):
            raise ArgumentError(f"{name} must be a whole number from 0 up, not {value!r}.")
        return value

    def choice(self, name: str, choices: Collection[Any]) -> Any:
        value = self.take(name)
        for choice in choices:
            if str(value).lower() == str(choice).lower():
                return choice
        if value is not None:
            listed = ", ".join(map(repr, choices))
            raise ArgumentError(f"{self.reader} takes as {name} one of {listed}, not {value!r}.")
        return None

    def names(self) -> list[Any] | None:
        if (names := self.take("names")) is None:
            return None
        if not is_list_like(names, allow_sets=False) or not 0 < len(set(names)) == len(names):
            raise ArgumentError(f"names must be a list with no name twice, not {names!r}.")
        return list(names)

    def some(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := self.take(name)) is not None}

    def for_spark(self, names: Collection[str]) -> dict[str, Any]:
        """Options that only Spark's own parser can apply."""
        options = self.some(names)
        if options and self.backend != "spark":
            raise ArgumentError(
                f"{', '.join(options)}: only Spark's parser takes that. Leave it out, or set "
                "OrcaContext.pandas_read_backend = 'spark'."
            )
        return options

    def decoding(self) -> Decoding:
        self.choice("compression", ("infer", "gzip", "bz2", "xz"))  # the first bytes tell
        self.choice("lineterminator", ("\n", "\r\n", "\r"))  # any of them ends a line
        self.choice("lineSep", ("\n", "\r\n", "\r"))
        encoding = self.take("encoding", "charset", default="utf-8")
        return Decoding(encoding, self.take("encoding_errors", default="strict"))

    def files(self, paths: Any) -> list[File]:
        """The last step: any keyword that is still left is refused."""
        recursive, pattern = self.flag("recursiveFileLookup"), self.take("pathGlobFilter")
        for name, value in self._left.items():
            if value is not None:
                close = difflib.get_close_matches(name, self._known, 1, 0.75)
                hint = (
                    f"Did you mean {close[0]}?" if close else "docs/readers.md lists its keywords."
                )
                raise ArgumentError(f"{self.reader} does not take {name}. {hint}")
        return find(paths, recursive=recursive, pattern=pattern)
