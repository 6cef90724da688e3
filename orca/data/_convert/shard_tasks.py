"""Reads, sends and scores XShards inside Spark's tasks. It must not import Ray."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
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

# Converts a shard to a table, or returns None if it has no rows.
ToTable = Callable[[Any], pa.Table | None]


@dataclass(frozen=True)
class ShardReader:
    """Converts shards to Arrow tables, according to one call's column arguments."""

    columns: ColumnArguments
    labelled: bool
    prepare: Callable[[Any], Any] | None

    def first_row(self, shards: Iterable[Any]) -> list[tuple[pa.Table, Selection]]:
        """Returns a list with a partition's first row and its Selection, or an empty list."""
        first = None
        for shard in shards:  # Spark would end this Python worker if any input were left unread.
            first = first or self._read(rows.take(shard, 0, 1) if rows.count(shard) else shard)
        if first is None:
            return []
        table, selection = first
        return [(table.take([0]), selection)]

    def to_table(self, names: list[str], shard: Any) -> pa.Table | None:
        """Converts a shard, which must have the same columns, `names`, as the first one."""
        if (result := self._read(shard)) is None:
            return None
        table, _ = result
        if set(table.column_names) != set(names):
            raise DataError(
                f"One shard holds {names} and another {table.column_names}. Make them alike with "
                "transform_shard."
            )
        return table.select(names)

    def _read(self, shard: Any) -> tuple[pa.Table, Selection] | None:
        if shard is None or rows.count(shard) == 0:
            return None
        if self.prepare is not None:
            shard = self.prepare(shard)
        if not local.is_local(shard):
            raise ArgumentError(
                "A shard must be a pandas DataFrame or a dict {'x': x, 'y': y} of arrays, and one "
                f"is a {type(shard).__name__}. Convert them with transform_shard."
            )
        table, selection = local.to_table(shard, self.columns, labelled=self.labelled)
        return (table, selection) if table.num_rows else None


def send_partition(
    to_table: ToTable, sender: stream.Sender, shards: Iterable[Any]
) -> Iterator[Any]:
    """Sends a partition's shards to a BlockOwner, and yields each stream's receiver and receipt.

    An Arrow stream has one schema, so a new stream starts wherever the shards' types change.
    """
    tables = (table for table in map(to_table, shards) if table is not None)
    for _, same_schema in itertools.groupby(tables, lambda table: table.schema):
        if answer := sender(batch for table in same_schema for batch in table.to_batches()):
            yield answer


def score_partition(
    to_table: ToTable, scorer: Scorer, empty: Output, names: list[str] | None, shards: Iterable[Any]
) -> Iterator[Any]:
    """Yields each shard with its predictions. A shard without rows gets the output `empty`."""
    pending: deque[Any] = deque()  # any shards without rows, and last the one being scored

    def tables() -> Iterator[pa.Table]:
        for shard in shards:
            pending.append(shard)
            if (table := to_table(shard)) is not None:
                yield table

    for output in scorer.outputs(tables()):
        while pending:
            shard = pending.popleft()
            yield attach_predictions(shard, empty if pending else output, names)
    yield from (attach_predictions(shard, empty, names) for shard in pending)


def attach_predictions(shard: Any, output: Output, names: list[str] | None) -> Any:
    """Returns the shard with the predictions added, in the form that BigDL Orca gives them.

    A frame's cells hold lists rather than arrays. A dict gets the key "prediction", and also
    "output_0", "output_1" and so on if the model has several outputs.
    """
    if isinstance(shard, pd.DataFrame):
        frame = output_columns.attach_predictions(shard, output, names)
        for name in frame.columns[shard.shape[1] :]:
            if frame[name].dtype == object:
                frame[name] = frame[name].map(_arrays_to_lists)
        return frame
    arrays = shard if isinstance(shard, Mapping) else {"x": shard}
    if names is not None:
        output_columns.check_no_name_clash(names, list(arrays))
        return {**arrays, **to_numpy(output_columns.as_columns(output, names))}
    output = to_numpy(output)
    result = {**arrays, output_columns.DEFAULT_NAME: output}
    if isinstance(output, list):
        result |= {f"output_{index}": array for index, array in enumerate(output)}
    return result


def _arrays_to_lists(cell: Any) -> Any:
    return map_arrays(lambda value: value.tolist() if hasattr(value, "tolist") else value, cell)
