"""Which partition a row's key sends it to. Keys that pandas finds equal go to the same one."""

import datetime
import numbers
import zlib
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import DataError


def hashed(keys: pd.DataFrame, parts: int) -> np.ndarray:
    """The same in every process and for every dtype, so that 1 meets 1.0 and None meets NaN."""
    mixed = np.zeros(len(keys), np.uint64)
    for _, column in comparable(keys).items():
        codes, distinct = pd.factorize(column)
        stand_ins = np.append(_stand_ins(distinct), -0.5)  # the last is for code -1, a null
        stand_ins = np.nan_to_num(stand_ins, nan=-0.5) + 0.0  # which also turns -0.0 into 0.0
        mixed = pd.util.hash_array(mixed ^ pd.util.hash_array(stand_ins)[codes])
    return (mixed % np.uint64(parts)).astype(np.int64)


def ranged(keys: pd.DataFrame, bounds: pd.DataFrame, ascending: list[bool]) -> np.ndarray:
    """For each row, the number of bounds that sort before it."""
    both = pd.concat([keys, bounds], ignore_index=True) if len(bounds) else keys
    ranks = order(both, ascending)
    before = np.empty(len(both), np.int64)
    before[ranks] = np.cumsum(ranks >= len(keys))
    return before[: len(keys)]


def order(keys: pd.DataFrame, ascending: list[bool]) -> np.ndarray:
    """The places of the rows in pandas's stable order, with nulls last."""
    plain = keys.reset_index(drop=True).set_axis(range(keys.shape[1]), axis=1)
    try:
        return plain.sort_values(list(plain), ascending=ascending, kind="stable").index.to_numpy()
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The values cannot be put in order: {error}. Give each key column one type of "
            "scalar with transform_shard."
        ) from None


def comparable(frame: pd.DataFrame) -> pd.DataFrame:
    """With tuples for the arrays, lists and dicts in its cells, and one kind of null."""
    columns = [
        pd.Series(list(map(_frozen, values)), dtype=object)
        if values.dtype == object
        else values.reset_index(drop=True)
        for _, values in frame.items()
    ]
    return pd.DataFrame(dict(enumerate(columns)), index=range(len(frame)))


def _frozen(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell
    if hasattr(cell, "toArray"):  # a Spark ML vector
        cell = cell.toArray()
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    if isinstance(cell, list | tuple):
        return tuple(map(_frozen, cell))
    if isinstance(cell, dict):
        return frozenset((key, _frozen(value)) for key, value in cell.items())
    if isinstance(cell, set):
        return frozenset(cell)
    return None if pd.isna(cell) is True else cell


def _stand_ins(values: pd.Index) -> np.ndarray:
    if values.dtype.kind in "iufb":
        return values.to_numpy(np.float64)
    if isinstance(values, pd.DatetimeIndex):
        return values.as_unit("s").asi8.astype(np.float64)
    return np.array([_stand_in(value) for value in values.tolist()], np.float64)


def _stand_in(value: Any) -> float:
    """Unequal values may share one, which costs only balance."""
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if isinstance(value, numbers.Number | np.bool_):
        return float(value.real)  # type: ignore[union-attr]
    if isinstance(value, datetime.datetime):
        return int(pd.Timestamp(value).as_unit("s").asm8.view("i8"))
    if isinstance(value, datetime.date):
        return value.toordinal()
    if isinstance(value, datetime.timedelta):
        return value.days * 86400 + value.seconds
    if isinstance(value, tuple):
        return zlib.crc32((np.array(list(map(_stand_in, value)), np.float64) + 0.0).tobytes())
    return 0
