"""A DataFrame's top-level columns: by their names, and as Arrow types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StructField

from learn.errors import DataError
from orca.data._convert.names import CaseInsensitiveNames, matching


def column_names(df: DataFrame) -> list[str]:
    """Returns the names in a form that `matching` compares as the DataFrame's session does."""
    is_sensitive = str(df.sparkSession.conf.get("spark.sql.caseSensitive")).lower() == "true"
    return df.columns if is_sensitive else CaseInsensitiveNames(df.columns)


def positions(df: DataFrame, columns: Sequence[str]) -> list[int]:
    """Returns the position of each of these columns, whose names have been checked already."""
    names = CaseInsensitiveNames(df.columns)
    exact = {name: place for place, name in enumerate(names)}
    return [exact[name if name in exact else matching(name, names)[0]] for name in columns]


def fields(df: DataFrame, columns: Sequence[str]) -> list[StructField]:
    return [df.schema.fields[place] for place in positions(df, columns)]


def quote(name: str) -> str:
    """The name as Spark SQL must be given it, so that a dot or a backtick is just a character."""
    return "`" + name.replace("`", "``") + "`"


def are_safe_names(names: Sequence[str]) -> bool:
    """Whether Spark finds each by its bare name. Then nothing needs renaming, which takes time."""
    is_distinct = len({name.lower() for name in names}) == len(names)
    return is_distinct and all(name.isascii() and name.isidentifier() for name in names)


def select_with_safe_names(df: DataFrame, columns: Sequence[str] | None = None) -> DataFrame:
    """These columns, by default all, in this order, under whatever names mapInArrow can take."""
    renamed = df if are_safe_names(df.columns) else with_positional_names(df)
    if columns is None or list(columns) == df.columns:
        return renamed
    names, chosen = renamed.columns, positions(df, columns)
    selected = renamed.selectExpr(*(quote(names[place]) for place in chosen))
    # One column may have been asked for under two spellings.
    return selected if len(set(chosen)) == len(chosen) else with_positional_names(selected)


def with_positional_names(df: DataFrame) -> DataFrame:
    """The same columns under plain names. Spark cannot tell "x" from "X", even when quoted."""
    return df.toDF(*(f"_{index}" for index in range(len(df.columns))))


def select(df: DataFrame, columns: Sequence[str]) -> DataFrame:
    """Exactly these columns, in this order. Each must exist."""
    names = df.columns
    return (
        with_positional_names(df)
        .select(*(f"_{names.index(name)}" for name in columns))
        .toDF(*columns)
    )


def arrow_types(fields: Iterable[StructField]) -> list[pa.DataType]:
    kinds = []
    for field in fields:
        try:
            kinds.append(to_arrow_type(field.dataType))
            _refuse_repeated_members(kinds[-1])
        except (TypeError, ValueError, NotImplementedError):
            raise DataError(
                f"Column {field.name!r} is of type {field.dataType.simpleString()}, which Spark "
                "cannot send as Arrow. Cast it, or drop it first."
            ) from None
    return kinds


def _refuse_repeated_members(kind: pa.DataType) -> None:
    members = [kind.field(place) for place in range(kind.num_fields)]
    if len({member.name for member in members}) < len(members):
        raise TypeError(kind)
    for member in members:
        _refuse_repeated_members(member.type)
