"""A DataFrame's top-level columns: by their exact names, and as Arrow types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import StructField

from learn.errors import DataError


def quoted(name: str) -> str:
    """The name as Spark SQL must be given it, so that a dot or a backtick is just a character."""
    return "`" + name.replace("`", "``") + "`"


def are_plain(names: Sequence[str]) -> bool:
    """Whether Spark finds each by its bare name. Then nothing needs renaming, which takes time."""
    is_distinct = len({name.lower() for name in names}) == len(names)
    return is_distinct and all(name.isascii() and name.isidentifier() for name in names)


def plain(df: DataFrame, columns: Sequence[str] | None = None) -> DataFrame:
    """These columns, by default all, in this order, under whatever names mapInArrow can take."""
    names = df.columns
    if not are_plain(names):
        df = positional(df)
    if columns is None or list(columns) == names:
        return df
    now = dict(zip(names, df.columns, strict=True))
    return df.selectExpr(*(quoted(now[name]) for name in columns))


def positional(df: DataFrame) -> DataFrame:
    """The same columns under plain names. Spark cannot tell "x" from "X", even when quoted."""
    return df.toDF(*(f"_{index}" for index in range(len(df.columns))))


def select(df: DataFrame, columns: Sequence[str]) -> DataFrame:
    """Exactly these columns, in this order. Each must exist."""
    names = df.columns
    return positional(df).select(*(f"_{names.index(name)}" for name in columns)).toDF(*columns)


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
