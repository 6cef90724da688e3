"""What Spark's tasks do with the shards that an estimator is given. It loads no Ray."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from learn.data.columns import Selection
from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Output, map_arrays, to_numpy
from orca._predict import output_columns
from orca._predict.scoring import Scorer
from orca.data._blocks import stream
from orca.data._convert import local
from orca.data._convert.selection import ColumnArguments
from orca.data._shards import rows

ToTable = Callable[[Any], pa.Table | None]  # None for a shard with no rows


def read(
    columns: ColumnArguments, labelled: bool, prepare: Callable[[Any], Any] | None, shard: Any
) -> tuple[pa.Table, Selection] | None:
    if shard is None or rows.count(shard) == 0:
        return None
    if not local.is_local(shard := shard if prepare is None else prepare(shard)):
        raise ArgumentError(
            "A shard must be a pandas DataFrame or a dict {'x': x, 'y': y} of arrays, and one is a "
            f"{type(shard).__name__}. Convert them with transform_shard."
        )
    table, selection = local.table_of(shard, columns, labelled=labelled)
    return (table, selection) if table.num_rows else None


def first_row(reader: Callable[[Any], Any], shards: Iterable[Any]) -> list[Any]:
    """Of a partition, with its selection. All is read, or Spark would end this Python worker."""
    found = None
    for shard in shards:
        found = found or reader(rows.take(shard, 0, 1) if rows.count(shard) else shard)
    return [(found[0].take([0]), found[1])] if found else []


def to_table(reader: Callable[[Any], Any], selection: Selection, shard: Any) -> pa.Table | None:
    if (found := reader(shard)) is None:
        return None
    if set(found[0].column_names) != set(selection.names):
        raise DataError(
            f"One shard holds {selection.names} and another {found[0].column_names}. Make them "
            "alike with transform_shard."
        )
    return found[0].select(selection.names)


def send(table_of: ToTable, sender: stream.Sender, shards: Iterable[Any]) -> Iterator[Any]:
    """A stream for each run of shards that have the same types."""
    tables = (table for table in map(table_of, shards) if table is not None)
    for _, run in itertools.groupby(tables, lambda table: table.schema):
        for answer in sender(batch for table in run for batch in table.to_batches()):
            yield tuple(answer.to_pylist()[0].values())


def score(
    table_of: ToTable, scorer: Scorer, empty: Output, names: list[str] | None, shards: Iterable[Any]
) -> Iterator[Any]:
    waiting: deque[Any] = deque()  # shards with no rows, and then the one that is being scored

    def tables() -> Iterator[pa.Table]:
        for shard in shards:
            waiting.append(shard)
            if (table := table_of(shard)) is not None:
                yield table

    for output in scorer.outputs(tables()):
        while waiting:
            shard = waiting.popleft()
            yield _beside(shard, empty if waiting else output, names)
    yield from (_beside(shard, empty, names) for shard in waiting)


def _beside(shard: Any, output: Output, names: list[str] | None) -> Any:
    """In Orca's forms: lists in a frame's cells, and several outputs apart."""
    if isinstance(shard, pd.DataFrame):
        result = output_columns.attach_predictions(shard, output, names)
        for name in result.columns[shard.shape[1] :]:
            if result[name].dtype == object:
                result[name] = result[name].map(_with_lists)
        return result
    kept = shard if isinstance(shard, Mapping) else {"x": shard}
    if names is not None:
        output_columns.check_no_name_clash(names, list(kept))
        return {**kept, **to_numpy(output_columns.as_columns(output, names))}
    output = to_numpy(output)
    apart = enumerate(output) if isinstance(output, list) else ()
    return {**kept, output_columns.DEFAULT_NAME: output, **{f"output_{n}": x for n, x in apart}}


def _with_lists(cell: Any) -> Any:
    return map_arrays(lambda value: value.tolist() if hasattr(value, "tolist") else value, cell)
