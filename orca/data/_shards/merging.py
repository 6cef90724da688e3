"""Joins two sets of pandas shards, with pandas's rows in pandas's order."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards import exchange, keys, reordering
from orca.data._shards.exchange import Piece
from orca.data._shards.frames import Frames
from orca.data._shards.stage import Stage

# pandas's names, and Spark's for the same joins.
_HOW = {how: how for how in ("inner", "left", "right", "outer", "cross")}
_HOW |= {"leftouter": "left", "rightouter": "right", "full": "outer", "fullouter": "outer"}
_NUMBERS = ["\0left", "\0right"]  # columns that carry each side's row numbers through pandas


def merge(left: Frames, right: Frames, how: Any, on: Any) -> Stage:
    if (kind := _HOW.get(str(how).lower().replace("_", ""))) is None:
        raise ArgumentError(f"how must be inner, left, right, outer or cross, not {how!r}.")
    names = _key_names(left, right, kind, on)
    blanks = [Piece(side.empty, np.empty(0, np.int64)) for side in (left, right)]
    empty = _merged(left.empty, right.empty, kind, names)
    parts, total = max(left.parts, right.parts), (right if kind == "right" else left).total

    def targets(piece: Piece) -> np.ndarray:
        return keys.hashed(piece.frame[names], parts) if names else piece.numbers * parts // total

    def join(parcels: list[tuple[int, Piece]]) -> Piece:
        sides = []
        for side, blank in enumerate(blanks):
            piece = exchange.joined([p for own, p in parcels if own == side] or [blank])
            sides.append(piece.frame.assign(**{_NUMBERS[side]: piece.numbers}))
        both = _merged(sides[0], sides[1], kind, names)
        leading = _NUMBERS[::-1] if kind == "right" else _NUMBERS
        both = both.sort_values(leading)
        numbers = both[leading[0]].fillna(0).to_numpy(np.int64)
        return Piece(both.drop(columns=_NUMBERS).set_axis(empty.columns, axis=1), numbers)

    lefts = exchange.addressed(left.pieces(), targets)
    if names:
        rights = exchange.addressed(right.pieces(), targets)
    else:
        rights = right.pieces().flatMap(lambda piece: [(part, piece) for part in range(parts)])
    parcels = lefts.mapValues(lambda p: (0, p)).union(rights.mapValues(lambda p: (1, p)))
    joined = exchange.deliver(parcels, parts).map(join)
    if kind != "outer":
        return left.result(exchange.in_order(joined, total, parts).map(_renumbered), empty, right)
    unsorted = Frames(left.result(joined.map(lambda piece: piece.frame), empty, right), left.method)
    return reordering.sort(unsorted, names, True).map(_renumbered)


def _key_names(left: Frames, right: Frames, how: str, on: Any) -> list[Hashable]:
    if how == "cross":
        if on is not None:
            raise ArgumentError("A cross merge has no keys. Leave out on=.")
        return []
    if on is None and not (on := [name for name in left.dtypes if name in right.dtypes]):
        raise ArgumentError(
            f"The two sides have no column in common: {list(left.dtypes)} and "
            f"{list(right.dtypes)}. Give the key one name, or use how='cross'."
        )
    names = right.names(left.names(on, "on"), "on")
    for name in names:
        # pandas would notice only in a partition that had rows of both sides.
        for text, other in ((left, right), (right, left)):
            if text.is_text(name) and other.total and other.dtypes[name].kind in "iufb":
                raise DataError(
                    f"The key {name!r} is text on one side and {other.dtypes[name]} on the other. "
                    "Give both one type with transform_shard."
                )
    return names


def _merged(left: pd.DataFrame, right: pd.DataFrame, how: str, on: list[Hashable]) -> pd.DataFrame:
    try:
        # Without their indexes, whose names might be taken for keys.
        return _renumbered(left).merge(_renumbered(right), how=how, on=on or None)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The shards cannot be merged on {on}: {str(error).rstrip('.')}. Cast or rename the "
            "columns with transform_shard."
        ) from None


def _renumbered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.reset_index(drop=True)
