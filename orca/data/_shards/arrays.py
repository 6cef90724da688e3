"""Columns and records as the arrays that a model takes."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import DataError
from orca.data._shards import rows


def matrix(frame: pd.DataFrame, names: list[Hashable]) -> np.ndarray:
    """(rows, k), with a column of arrays taking as many places as each has values."""
    return np.concatenate([_block(frame[name]) for name in names], axis=1)


def stacked(size: int | None, records: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """From (feature, label) or lone features to {"x", "y"} shards of up to `size` rows."""
    records = iter(records)
    while batch := list(islice(records, size)):
        widths = {len(record) if isinstance(record, tuple | list) else None for record in batch}
        if widths == {None} and not isinstance(batch[0], dict | pd.DataFrame):
            yield {"x": rows.stack(batch)}
        elif widths == {2}:
            x, y = zip(*batch, strict=True)
            yield {"x": rows.stack(x), "y": rows.stack(y)}
        else:
            raise DataError(
                "stack_feature_labels needs each shard to be (feature, label). Make them so with "
                "transform_shard, or for DataFrames call assembleFeatureLabelCols."
            )


def _block(values: pd.Series) -> np.ndarray:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(np.asarray(values), name=values.name)
    if values.dtype.kind in "iufb":
        if isinstance(values.dtype, np.dtype):
            return values.to_numpy()[:, None]
        if values.hasnans:
            return values.to_numpy(np.float64, na_value=np.nan)[:, None]
        return values.to_numpy(values.dtype.numpy_dtype)[:, None]
    try:
        if values.dtype.kind in "mM":
            raise TypeError(f"it is of type {values.dtype}")
        block = np.array([_cell(cell) for cell in values])
        if block.dtype.kind not in "iufbO":
            raise TypeError("it holds text")
        block = block.astype(np.float64) if block.dtype == object else block
        return block.reshape(len(block), -1)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Column {values.name!r} must hold numbers, or arrays of them of one length: "
            f"{str(error).rstrip('.')}. Convert it first, with StringIndexer if it is text."
        ) from None


def _cell(cell: Any) -> Any:
    if isinstance(cell, str | bytes):
        raise TypeError("it holds text")
    if hasattr(cell, "toArray"):  # a Spark ML vector
        return cell.toArray()
    return np.nan if cell is None or cell is pd.NA else cell
