"""Finds out which axes of a model's outputs follow the length of its input.

One row cannot show that, and a lazy predict must know its column types before it reads more. So
the model is also run on copies of that row whose lists or texts have other lengths.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from learn.data.columns import Batch, Rows, Selection
from learn.data.table_stats import TableStats
from learn.prediction import outputs
from learn.prediction.outputs import Output, RowShape
from learn.prediction.tables import check_table, predict_batch
from learn.runner import Runner

# Both are above 1, since torch drops an axis of that length. 9 outgrows padding to multiples of 8.
_LENGTHS = (2, 9)
_MOST_SEQUENCES = 16


def find_row_shapes(
    runner: Runner, row: pa.Table, selection: Selection, batch_size: int, options: Any
) -> tuple[RowShape, ...]:
    """Returns a row's shape in each output, or nothing if the model takes no other lengths."""
    batches = []
    for table in _resized_tables(row, with_short_row=batch_size > 1):
        # Whatever fails on a made-up row only shows that this column's length is fixed.
        with suppress(Exception):
            check_table(
                pa.concat_tables([row, table]), selection, runner.input_signature, TableStats()
            )
            batches.append((_batch(runner, table, selection), len(table)))
    if not batches:
        return ()
    with suppress(Exception):
        batches.append((_batch(runner, row, selection), 1))
    found: list[Output] = []
    with runner.predicting(options) as predict:
        for batch, rows in batches:
            with suppress(Exception):
                found.append(predict_batch(predict, batch, rows))
    with suppress(Exception):
        return outputs.row_shapes(outputs.concatenate(found))
    return ()


def _batch(runner: Runner, table: pa.Table, selection: Selection) -> Batch:
    return Rows([table], len(table), selection, runner.input_signature).batch(np.arange(len(table)))


def _resized_tables(row: pa.Table, *, with_short_row: bool) -> Iterator[pa.Table]:
    """Yields copies of the row in which one sequence has another length.

    With a short row beside it, a copy makes a batch only where the call takes ragged columns.
    """
    for names, separator in _sequences(row)[:_MOST_SEQUENCES]:
        for length in _LENGTHS:
            lengths = [length, 1] if with_short_row else [length]
            table = pa.concat_tables([row] * len(lengths))
            with suppress(pa.ArrowException):  # An empty list may have no element to make up.
                for name in names:
                    column = _resized(row[name], lengths, separator)
                    table = table.set_column(row.column_names.index(name), name, column)
                yield table


def _sequences(row: pa.Table) -> list[tuple[list[str], str]]:
    """Returns the columns to resize together, and what separates a text's tokens, longest first.

    Lists of one length go together, as tokens and their mask must.
    """
    lists: dict[int, list[str]] = defaultdict(list)
    texts = []
    for name, kind in zip(row.column_names, row.schema.types, strict=True):
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            lists[len(row[name][0].values or ())].append(name)
        elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
            text = row[name][0].as_py() or ""
            texts += [(len(text), [name], gap) for gap in ([" "] if " " in text else [" ", ""])]
    found = [(length, names, "") for length, names in lists.items()] + texts
    return [(names, gap) for _, names, gap in sorted(found, key=lambda each: -each[0])]


def _resized(column: pa.ChunkedArray, lengths: list[int], separator: str) -> pa.Array:
    """Repeats or cuts the tokens of a column's one value, to make a row of each length."""
    value = column[0].as_py()
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if is_text:
        tokens = ((value or "").split() if separator else value) or ["a"]
    else:
        tokens = value or pa.array([0]).cast(column.type.value_type).to_pylist()
    rows = [list(itertools.islice(itertools.cycle(tokens), length)) for length in lengths]
    return pa.array([separator.join(row) for row in rows] if is_text else rows, column.type)
