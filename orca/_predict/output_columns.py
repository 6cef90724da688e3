"""Names a model's outputs as columns, and attaches them to pandas, dict or NumPy data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from learn.data.whole_numbers import first_rounded
from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Output, flatten_rows, map_arrays, to_numpy

DEFAULT_NAME = "prediction"
_CLASH_REMEDY = "Drop or rename it, or name the predictions with output_cols=."


def output_names(output_cols: Any) -> list[str] | None:
    """Validates the `output_cols` argument of predict, and returns it as a list."""
    names = [output_cols] if isinstance(output_cols, str) else output_cols
    if names is None:
        return None
    are_strings = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not are_strings or not names or len(set(names)) < len(names):
        raise ArgumentError(f"output_cols= takes a list of different names, not {output_cols!r}.")
    return list(names)


def as_columns(output: Output, names: list[str] | None) -> dict[str, Any]:
    """Maps column names to the model's outputs. A nested dict or list becomes one struct column."""
    arrays = _top_level_outputs(output)
    if names is not None:
        if len(names) != len(arrays):
            raise ArgumentError(
                f"output_cols= has {len(names)} name(s), but the model returns {len(arrays)} "
                "output(s). Give one name for each output."
            )
        if isinstance(output, dict) and set(names) == set(output):
            return {name: output[name] for name in names}
        return dict(zip(names, arrays, strict=True))
    if isinstance(output, dict):
        return output
    if len(arrays) == 1:
        return {DEFAULT_NAME: arrays[0]}
    if is_array_of_outputs(output, names):
        return {DEFAULT_NAME: _stack(arrays)}
    return {f"{DEFAULT_NAME}_{number}": array for number, array in enumerate(arrays)}


def fields_of(column: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a struct column. A list's items are named _1, _2, ... as in Spark."""
    return column if isinstance(column, dict) else {f"_{n}": x for n, x in enumerate(column, 1)}


def _top_level_outputs(output: Output) -> list[Any]:
    if isinstance(output, dict):
        return list(output.values())
    return output if isinstance(output, list) else [output]


def _stack(arrays: list[np.ndarray]) -> np.ndarray:
    stacked = np.stack(arrays, axis=1)
    for array in arrays if stacked.dtype.kind == "f" else ():
        if (example := first_rounded(array, stacked.dtype.name)) is not None:
            raise DataError(
                f"The model returned the integer {example}, which would be rounded in one column "
                "with its float outputs. Give each output a column of its own, with output_cols=."
            )
    return stacked


def is_array_of_outputs(output: Output, names: list[str] | None) -> bool:
    """Returns whether the outputs are unnamed and of one shape. Orca puts those in one column."""
    if names is not None or not isinstance(output, list) or len(output) < 2:
        return False
    if not all(isinstance(array, np.ndarray) for array in output):
        return False
    return len({(array.shape, array.dtype.kind in "OSU") for array in output}) == 1


def empty_output(sample: Output | None, names: list[str] | None) -> Output:
    """Returns an output of zero rows, which determines the column types when the data is empty.

    It has the structure of `sample`, an earlier output. If there is none that matches `names`,
    each output is assumed to be one number per row.
    """
    if sample is None or (names is not None and len(names) != len(_top_level_outputs(sample))):
        return [np.empty(0)] * len(names) if names and len(names) > 1 else np.empty(0)
    return map_arrays(lambda array: array[:0].copy(), sample)


def check_no_name_clash(
    names: Sequence[str], existing: Sequence[Any], remedy: str = _CLASH_REMEDY
) -> None:
    taken = {str(name).lower() for name in existing}  # Spark ignores case in column names.
    if clashes := [name for name in names if name.lower() in taken]:
        raise ArgumentError(f"The data has a column {clashes[0]!r} already. {remedy}")


def attach_predictions(data: Any, output: Output, names: list[str] | None) -> Any:
    """Returns the result of `predict`: the frame or dict with new columns, or else only arrays."""
    if isinstance(data, pd.DataFrame):
        columns = as_columns(output, names)
        check_no_name_clash(list(columns), list(data.columns))
        result = data.copy(deep=False)
        for name, column in columns.items():
            result[name] = _pandas_cells(to_numpy(column))
        return result
    if isinstance(data, Mapping):
        return {**data, **to_numpy(as_columns(output, names))}
    if names is not None:
        return to_numpy(as_columns(output, names))
    return tuple(to_numpy(output)) if isinstance(output, list) else to_numpy(output)


def to_arrow(column: Output) -> pa.Array:
    """Converts a column to Arrow, in the type of its values. Each further axis becomes a list."""
    if isinstance(column, dict | list):
        fields = fields_of(column)
        return pa.StructArray.from_arrays(list(map(to_arrow, fields.values())), list(fields))
    if isinstance(column, np.ndarray) and column.ndim == 1:
        return pa.array(column, pa.string() if column.dtype == object and not len(column) else None)
    lengths, items = flatten_rows(column)
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, to_arrow(items))


def _pandas_cells(column: Any) -> np.ndarray:
    """Returns a pandas cell for each row: a number, an array, or a dict for a struct."""
    if isinstance(column, np.ndarray):
        return column if column.ndim == 1 else np.fromiter(column, object, len(column))
    fields = {name: _pandas_cells(member) for name, member in fields_of(column).items()}
    rows = zip(*fields.values(), strict=True)
    return np.fromiter((dict(zip(fields, row, strict=True)) for row in rows), object)
