"""Hands out a reader's keywords, so that each one is either used or refused by name."""

from __future__ import annotations

import codecs
import difflib
import io
from collections.abc import Collection
from typing import Any

from pandas.api.types import is_list_like

from learn.errors import ArgumentError
from orca.common import OrcaContext
from orca.data.pandas._files import DataFile, Encoding, find_files


class Keywords:
    """Each method removes the keywords that it reads. As in Spark, their case is ignored."""

    def __init__(self, reader: str, given: dict[str, Any]) -> None:
        self.reader, self.backend = reader, OrcaContext.pandas_read_backend
        self.unused = dict(given)
        self._known: set[str] = set()

    def pop(self, *synonyms: str, default: Any = None) -> Any:
        """Returns the value under any one of these names. None counts as not given."""
        self._known.update(synonyms)
        names = [name for name in self.unused if name.lower() in map(str.lower, synonyms)]
        values = [value for value in map(self.unused.pop, names) if value is not None]
        if any(value != values[0] for value in values[1:]):
            raise ArgumentError(f"{' and '.join(names)} mean the same. Pass only one of them.")
        return values[0] if values else default

    def pop_all(self, names: Collection[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := self.pop(name)) is not None}

    def flag(self, *synonyms: str, default: bool | None = None) -> Any:
        if (value := self.pop(*synonyms, default=default)) is None:
            return None
        if str(value).lower() not in ("true", "false", "0", "1"):
            raise ArgumentError(f"{synonyms[0]} must be True or False, not {value!r}.")
        return str(value).lower() in ("true", "1")

    def count(self, name: str) -> int | None:
        value = self.pop(name)
        if value is not None and (not hasattr(value, "__index__") or value < 0):
            raise ArgumentError(f"{name} must be a whole number from 0 up, not {value!r}.")
        return value

    def choice(self, name: str, choices: Collection[Any]) -> Any:
        value, by_text = self.pop(name), {str(choice).lower(): choice for choice in choices}
        if value is not None and str(value).lower() not in by_text:
            options = ", ".join(map(repr, choices))
            raise ArgumentError(
                f"In {self.reader}, {name} must be one of {options}, not {value!r}."
            )
        return by_text.get(str(value).lower())

    def column_names(self) -> list[Any] | None:
        if (names := self.pop("names")) is None:
            return None
        if not is_list_like(names, allow_sets=False) or not 0 < len(set(names)) == len(names):
            raise ArgumentError(f"names must be a list with no name twice, not {names!r}.")
        return list(names)

    def spark_options(self, names: Collection[str]) -> dict[str, Any]:
        """Returns the given options that only Spark's own parser can apply."""
        options = self.pop_all(names)
        if options and self.backend != "spark":
            raise ArgumentError(
                f"{', '.join(options)} can be used only with Spark's parser. Leave it out, or set "
                "OrcaContext.pandas_read_backend = 'spark'."
            )
        return options

    def encoding(self) -> Encoding:
        # These three change nothing: a file's first bytes tell how it is compressed, and any of
        # the usual line ends ends a line.
        self.choice("compression", ("infer", "gzip", "bz2", "xz"))
        self.choice("lineterminator", ("\n", "\r\n", "\r"))
        self.choice("lineSep", ("\n", "\r\n", "\r"))
        name = self.pop("encoding", "charset", default="utf-8")
        errors = self.pop("encoding_errors", default="strict")
        try:
            io.TextIOWrapper(io.BytesIO(), name)
            codecs.lookup_error(errors)
        except (LookupError, TypeError) as error:
            raise ArgumentError(
                f"Python cannot decode text with encoding={name!r} and "
                f"encoding_errors={errors!r}: {error}. Check the spelling of both."
            ) from None
        return Encoding(name, errors)

    def files(self, paths: Any) -> list[DataFile]:
        """Lists the files. Call it last, because it refuses every keyword that is still unused."""
        recursive, pattern = self.flag("recursiveFileLookup"), self.pop("pathGlobFilter")
        for name in (name for name, value in self.unused.items() if value is not None):
            close = difflib.get_close_matches(name, self._known, 1, 0.75)
            hint = (
                f"Did you mean {close[0]}?"
                if close
                else "The manual's reference on data lists its keywords."
            )
            raise ArgumentError(f"{self.reader} does not take {name}. {hint}")
        return find_files(paths, recursive=recursive, pattern=pattern)
