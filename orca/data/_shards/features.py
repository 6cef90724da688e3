"""Turns the columns of frames, or single examples, into the {"x", "y"} arrays of a model."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from learn.errors import DataError
from orca.data._shards import rows
from orca.data._shards.frames.sharded_frame import ShardedFrame
from orca.data._shards.shard_rdd import ShardRDD


def assemble(frames: ShardedFrame, feature_cols: Any, label_cols: Any) -> ShardRDD:
    """Returns a dict for each frame, with a matrix under "x" and, if there are labels, "y"."""
    columns = {"x": frames.column_names(feature_cols, "featureCols")}
    if labels := frames.column_names(label_cols, "labelCols", optional=True):
        columns["y"] = labels

    def to_dict(frame: pd.DataFrame) -> dict[str, Any]:
        return {key: to_matrix(frame, names) for key, names in columns.items()}

    dicts = frames.shards.derive(frames.nonempty().map(to_dict))
    if not (frames.shards.is_keyed and frames.num_rows):
        return dicts
    # After partition_by, zip needs the empty shards too. Only a shard with rows knows the widths.
    (empty,) = dicts.map(lambda shard: rows.take(shard, 0, 0)).take(1)
    return frames.map(lambda frame: to_dict(frame) if len(frame) else dict(empty))


def stack_examples(shard_size: int | None, examples: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Stacks (feature, label) pairs, or features alone, into dicts of up to `shard_size` rows."""
    examples = iter(examples)
    while batch := list(islice(examples, shard_size)):
        lengths = {len(item) if isinstance(item, tuple | list) else None for item in batch}
        if lengths == {None} and not isinstance(batch[0], dict | pd.DataFrame):
            yield {"x": rows.stack(batch)}
        elif lengths == {2}:
            x, y = zip(*batch, strict=True)
            yield {"x": rows.stack(x), "y": rows.stack(y)}
        else:
            raise DataError(
                "stack_feature_labels needs each shard to be (feature, label). Convert them with "
                "transform_shard, or for DataFrames call assembleFeatureLabelCols."
            )


def to_matrix(frame: pd.DataFrame, names: list[Hashable]) -> np.ndarray:
    """Returns the columns side by side. A column of arrays takes one position for each value."""
    return np.concatenate([_column_to_matrix(frame[name]) for name in names], axis=1)


def _column_to_matrix(values: pd.Series) -> np.ndarray:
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
        matrix = np.array([_cell_to_numbers(cell) for cell in values])
        if matrix.dtype.kind not in "iufbO":
            raise TypeError("it holds text")
        matrix = matrix.astype(np.float64) if matrix.dtype == object else matrix
        return matrix.reshape(len(matrix), -1)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Column {values.name!r} must hold numbers, or arrays of them of one length: "
            f"{str(error).rstrip('.')}. Convert it first, with StringIndexer if it is text."
        ) from None


def _cell_to_numbers(cell: Any) -> Any:
    if isinstance(cell, str | bytes):
        raise TypeError("it holds text")
    if hasattr(cell, "toArray"):  # a Spark ML vector
        return cell.toArray()
    return np.nan if cell is None or cell is pd.NA else cell
