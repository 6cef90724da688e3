"""Aggregates pandas shards by key. Each group meets in one executor, where pandas does the sum."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards import exchange, reordering
from orca.data._shards.exchange import Piece
from orca.data._shards.frames import Frames
from orca.data._shards.stage import Stage

_PANDAS = "count sum min max mean median std var first last nunique prod"
_FUNCTIONS: dict[str, Any] = {name: name for name in _PANDAS.split()} | {
    "avg": "mean",
    "stddev": "std",
    "variance": "var",
    "count_distinct": "nunique",
    "countDistinct": "nunique",
    "collect_list": lambda values: values.dropna().tolist(),
    "collect_set": lambda values: values.dropna().drop_duplicates().tolist(),
}


class _Output(NamedTuple):
    name: str
    column: Hashable
    function: Any  # None counts the rows


def group_by(frames: Frames, columns: Any, agg: Any, join: bool) -> Stage:
    names = frames.names([] if columns is None else columns, "columns", at_least=0)
    outputs = _outputs(frames, names, agg)
    for output in outputs:
        if output.name in (frames.dtypes if join else names):
            raise ArgumentError(
                f"group_by would add {output.name!r}, which is a column already. Rename that first."
            )

    def aggregate(piece: Piece) -> Piece:
        return Piece(_aggregated(piece.frame, names, outputs, join), piece.numbers)

    empty = _aggregated(frames.empty, names, outputs, join)
    pieces = frames.pieces()
    if not join:
        used = [output.column for output in outputs if output.function is not None]
        used = list(dict.fromkeys([*names, *used]))
        pieces = pieces.map(lambda piece: Piece(piece.frame[used], piece.numbers))
    groups = reordering.by_key(pieces, names, frames.parts if names else 1).map(aggregate)
    if join:
        return frames.result(exchange.in_order(groups, frames.total, frames.parts), empty)
    stage = frames.result(groups.map(lambda piece: piece.frame), empty)
    if not names:
        return stage
    ordered = reordering.sort(Frames(stage, frames.method), names, True)
    return ordered.map(lambda frame: frame.reset_index(drop=True))


def _outputs(frames: Frames, keys: list[Hashable], agg: Any) -> list[_Output]:
    if isinstance(agg, str) and agg == "count":
        return [_Output("count", None, None)]
    if not isinstance(agg, Mapping):
        agg = {name: agg for name in frames.dtypes if name not in keys}
    outputs = []
    for column, functions in agg.items():
        for function in functions if isinstance(functions, list | tuple) else [functions]:
            if not isinstance(function, str) or function not in _FUNCTIONS:
                raise ArgumentError(f"agg has {function!r}. Choose from {', '.join(_FUNCTIONS)}.")
            if (column, function) == ("*", "count") and column not in frames.dtypes:
                outputs.append(_Output("count(1)", None, None))
                continue
            frames.names([column], "agg")
            name = f"{'avg' if function == 'mean' else function}({column})"  # as Spark names it
            outputs.append(_Output(name, column, _FUNCTIONS[function]))
    if not outputs:
        raise ArgumentError("group_by has no column to aggregate. Name one, or use agg='count'.")
    return outputs


def _aggregated(
    frame: pd.DataFrame, keys: list[Hashable], outputs: list[_Output], join: bool
) -> pd.DataFrame:
    plain = frame.reset_index(drop=True)
    if keys:
        numbers = plain.groupby(keys, dropna=False, observed=True, sort=False).ngroup().to_numpy()
    else:
        numbers = np.zeros(len(plain), np.int64)
    groups, values = plain.groupby(numbers), {}
    for name, column, function in outputs:
        try:
            values[name] = groups.size() if function is None else groups[column].agg(function)
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{name} cannot be computed: {error}. Give agg as a dict of the columns to use."
            ) from None
    table = pd.DataFrame(values)  # a row for each group, by its number
    if join:
        beside = table.take(numbers).set_axis(plain.index)
        return pd.concat([plain, beside], axis=1).set_axis(frame.index)
    firsts = plain[keys].take(np.unique(numbers, return_index=True)[1])
    return pd.concat([firsts.reset_index(drop=True), table.reset_index(drop=True)], axis=1)
