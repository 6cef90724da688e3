"""Small answers about pandas shards, computed in the executors and returned to the driver."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import ArgumentError, DataError
from orca.data._shards import exchange
from orca.data._shards.exchange import Piece
from orca.data._shards.frames import Frames
from orca.data._shards.stage import Stage, collect
from orca.data._shards.survey import SERIES


def concat(stage: Stage, axis: Any) -> Any:
    if axis not in (0, 1, "index", "columns"):
        raise ArgumentError(f"axis must be 0 or 1, not {axis!r}.")
    stage = stage.steady()
    if list(stage.survey().kinds) == [SERIES]:
        return pd.concat(stage.collect(), axis=axis)
    frames = Frames(stage, "concat_to_pdf")
    found = frames.gather(lambda frame: frame) if axis in (0, "index") else stage.collect()
    return pd.concat(found or [frames.empty], axis=axis)


def null_counts(frames: Frames) -> pd.Series:
    counts = frames.gather(lambda frame: frame.isna().sum().to_numpy(np.int64))
    return pd.Series(sum(counts, np.zeros(len(frames.dtypes), np.int64)), frames.empty.columns)


def maximum(frames: Frames, col_name: Any) -> Any:
    (name,) = frames.names([col_name], "col_name")

    def greatest(values: pd.Series) -> pd.Series:
        try:
            known = values.dropna()
            return pd.Series([known.max()] if len(known) else [], dtype=values.dtype)
        except (TypeError, ValueError) as error:
            raise DataError(f"Column {name!r} has no maximum: {error}. Cast it first.") from None

    found = frames.gather(lambda frame: greatest(frame[name]))
    return greatest(pd.concat(found or [frames.empty[name]])).max()


def unique(stage: Stage) -> Any:
    stage = stage.steady()
    if any(kind != SERIES for kind in stage.survey().kinds):
        raise ArgumentError("unique needs shards that are pandas Series: shards['name'].unique().")
    frames = Frames(stage.map(lambda values: values.drop_duplicates().to_frame(0)), "unique")
    found = frames.gather(lambda frame: frame[0])
    values = pd.concat(found).unique() if found else np.array([])
    return np.asarray(values) if isinstance(values.dtype, pd.StringDtype) else values


def describe(frames: Frames, cols: Any) -> pd.DataFrame:
    """Each column meets in one executor, since exact quartiles need all of its values."""
    chosen = frames.names(list(frames.dtypes) if cols is None else cols, "cols")
    blank = frames.empty[chosen].describe()  # pandas chooses the columns and the statistics
    if not frames.total:
        return blank
    names = list(blank.columns)

    def columns(piece: Piece) -> Iterator[tuple[int, Any]]:
        for place, name in enumerate(names):
            yield place, (piece.numbers[0], piece.frame[name].reset_index(drop=True))

    def described(parcels: list[Any]) -> pd.Series:
        return pd.concat([part for _, part in sorted(parcels, key=lambda p: p[0])]).describe()

    found = collect(exchange.deliver(frames.pieces().flatMap(columns), len(names)).map(described))
    table = pd.concat([column.reindex(blank.index) for column in found], axis=1)
    return table.set_axis(blank.columns, axis=1)
