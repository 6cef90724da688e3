"""Runs a model over tables, the same way in a Ray worker, a Spark task and the driver."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from learn import checks
from learn.columns import Batch, Rows, Selection
from learn.errors import DataError
from learn.runner import Output, Runner
from learn.survey import Survey


def predict_tables(
    runner: Runner, tables: Iterable[pa.Table], selection: Selection, batch_size: int, options: Any
) -> Iterator[Output]:
    """An output for each table, none of which is empty, before the next is read."""
    with runner.predicting(options) as predict:
        seen = Survey()
        for table in tables:
            if selection.transform is None:
                seen += Survey.of(table.select(selection.names), digest=False)
                for name, column in seen.columns.items():
                    checks.check_survey(
                        name,
                        column,
                        allow_nan=selection.allow_nan,
                        allow_ragged=selection.allow_ragged,
                    )
            rows = Rows([table], len(table), selection, runner.appetite)
            positions = np.arange(table.num_rows)
            parts = (positions[i : i + batch_size] for i in range(0, len(positions), batch_size))
            yield concatenate([_predict(predict, rows.batch(part), len(part)) for part in parts])


def concatenate(outputs: list[Output]) -> Output:
    def joined(parts: tuple[np.ndarray, ...]) -> np.ndarray:
        if len(shapes := {part.shape[1:] for part in parts}) > 1:
            raise DataError(f"The model's output changes shape between batches: {sorted(shapes)}.")
        return np.concatenate(parts)

    first = outputs[0]
    columns = [joined(parts) for parts in zip(*map(arrays_of, outputs), strict=True)]
    if isinstance(first, dict):
        return dict(zip(first, columns, strict=True))
    return columns if isinstance(first, list) else columns[0]


def arrays_of(output: Output) -> list[np.ndarray]:
    if isinstance(output, dict):
        return list(output.values())
    return output if isinstance(output, list) else [output]


def _predict(predict: Callable[[Batch, int], Output], batch: Batch, rows: int) -> Output:
    output = predict(batch, rows)
    for array in arrays_of(output):
        if array.shape[:1] != (rows,):
            raise DataError(
                f"The model returned the shape {array.shape} for a batch of {rows} rows. Every "
                "output needs one entry for each row, on its first axis."
            )
    return output
