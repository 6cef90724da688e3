"""The only dispatch on the kind of input. Every check that needs no cluster is made here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd
import pyarrow as pa

from learn.creators import count_arguments
from learn.data import column_checks
from learn.data.batches import CreatorFeed, Feed, TableFeed
from learn.data.columns import Selection
from learn.data.table_stats import TableStats
from learn.errors import ArgumentError, DataError
from learn.serialization import Serialized
from orca.common import OrcaContext
from orca.data._blocks import limits
from orca.data._blocks.blocks import Blocks, is_intact, split_into_blocks
from orca.data._convert import local
from orca.data._convert.selection import AllColumns, ColumnArguments, check_column_name
from orca.data.shard import SparkXShards
from orca.data.tf import data as tf_data

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from learn.runner import Output
    from orca._predict.scoring import ScoringSpec
    from ray_context.context import RayContext


@dataclass(frozen=True)
class BatchOptions:
    size: int
    shuffle: bool | None = False  # None: yes for rows, and as a creator's data set says
    drop_last: bool = False


class Scattered(Protocol):
    """Rows in the cluster whose types are known only once they have been read."""

    selection: Selection

    def to_blocks(self, context: RayContext) -> Blocks: ...

    def first_row(self) -> pa.Table | None: ...

    def with_predictions(
        self, scoring: ScoringSpec, sample: Output, names: list[str] | None
    ) -> Any:
        """`sample` is an output of the model."""


class TableInput:
    """Data with rows and columns, checked by name and by type."""

    def __init__(self, data: Any, columns: ColumnArguments, *, labelled: bool = True) -> None:
        self.data, self._takes_text = data, columns.takes_text
        self._has_ragged_inputs = columns.has_ragged_inputs
        columns = replace(columns, has_ragged_inputs=None)  # which cannot go to the executors
        self.distributed = _scattered(data, columns, labelled)
        self._rows: DataFrame | pa.Table | Blocks | Scattered = self.distributed or data
        if self.distributed is not None:
            self.selection = self.distributed.selection
        elif is_spark_frame(data) or isinstance(data, Blocks):
            self.selection = columns.resolve(_column_names(data))
        elif local.is_local(data):
            self._rows, self.selection = local.table_of(data, columns, labelled=labelled)
        else:
            raise ArgumentError(
                "The data must be a Spark or pandas DataFrame, XShards, a Ray Dataset, NumPy "
                "arrays, or (except to predict) a function that makes a data set on each worker, "
                f"not {type(data)}."
            )
        if is_spark_frame(data):
            limits.check_columns(len(self.selection.names))
        if is_spark_frame(data) and columns.transform is None:
            from orca.data._blocks.transfer import arrow_schema

            self._check_types(arrow_schema(data, self.selection.names), dict(data.dtypes))
        elif isinstance(self._rows, pa.Table | Blocks):
            self.check_types_of(self._rows)
        self.serialized_selection: Serialized[Selection] = Serialized.of(self.selection)

    def can_convert_while_workers_start(self) -> bool:
        """Whether converting takes time, and none of Ray's CPUs, which workers may then hold."""
        from ray_context.runtime import spark_on_ray
        from ray_context.spark import session as spark

        is_sparks = is_spark_frame(self.data) or isinstance(
            self.data, SparkXShards | tf_data.Dataset
        )
        sc = spark.live_context() if is_sparks else None
        if sc is None or not spark_on_ray.is_raydp(sc):
            return sc is not None
        return sc.getConf().get("spark.dynamicAllocation.enabled", "").lower() != "true"

    def check_types_of(self, rows: pa.Table | Blocks) -> None:
        if rows.num_rows and self.selection.transform is None:  # an empty list has no type
            self._check_types(rows.schema, {})

    def _check_types(self, schema: pa.Schema, shown: dict[str, str]) -> None:
        for name in self.selection.names:
            kind = schema.field(name).type
            column_checks.check_type(
                name, kind, shown.get(name, str(kind)), takes_text=self._takes_text
            )

    def feed(self, batching: BatchOptions, role: str | None) -> tuple[TableFeed, Blocks]:
        """Converts the rows and checks their values. With a `role`, there must be some."""
        names = self.selection.names
        blocks = _blocks(self._rows, names)
        if role is not None and not blocks.num_rows:
            raise DataError(f"The {role} is empty: it has no rows. Check its filters and joins.")
        if batching.drop_last and blocks.num_rows < batching.size:
            raise DataError(
                f"drop_last leaves no batch: the {role} has {blocks.num_rows} rows and batch_size "
                f"is {batching.size}. Lower batch_size, or turn drop_last off."
            )
        if self.distributed is not None:
            self.check_types_of(blocks)
        survey = blocks.stats
        if self.selection.transform is None and survey.rows:
            allow_ragged = self.selection.allow_ragged
            lengths = (axis for name in names for axis in survey.columns[name].lengths.values())
            if self._has_ragged_inputs is not None and any(low < high for low, high in lengths):
                allow_ragged = self._has_ragged_inputs()
            for name in names:
                column_checks.check_values(
                    name,
                    survey.columns[name],
                    allow_nan=self.selection.allow_nan,
                    allow_ragged=allow_ragged,
                )
        feed = TableFeed(
            refs=blocks.refs,
            block_rows=blocks.block_rows,
            row_bytes=survey.row_bytes(names) if survey.rows else 1,
            selection=self.serialized_selection,
            batch_size=batching.size,
            shuffle=batching.shuffle is not False,
            drop_last=batching.drop_last,
            remote_blocks=blocks.remote_blocks,
        )
        return feed, blocks


class CreatorInput:
    """A function that makes a data set on each worker."""

    def __init__(self, function: Callable[..., Any], columns: ColumnArguments) -> None:
        if columns.weight_col is not None or columns.transform is not None:
            raise ArgumentError(
                "weight_col= and transform= work on columns, which a data creator does not have. "
                "Do that work inside its data set."
            )
        count_arguments(function, "The data creator", "config", "batch_size")
        self._feed = CreatorFeed(
            creator=Serialized.of(function),
            batch_size=1,
            one_at_a_time=OrcaContext.serialize_data_creator,
        )

    def can_convert_while_workers_start(self) -> bool:
        return False

    def feed(self, batching: BatchOptions, role: str | None) -> tuple[Feed, None]:
        return replace(self._feed, batch_size=batching.size, shuffle=batching.shuffle), None


def as_input(data: Any, columns: ColumnArguments) -> TableInput | CreatorInput:
    return CreatorInput(data, columns) if callable(data) else TableInput(data, columns)


def _scattered(data: Any, columns: ColumnArguments, labelled: bool) -> Scattered | None:
    """Their modules load Spark and Ray."""
    if isinstance(data, SparkXShards | tf_data.Dataset):
        from orca.data._convert.shard_rows import ShardRows

        if isinstance(data, SparkXShards):
            return ShardRows(data, columns, labelled=labelled)
        named = replace(columns, transform=None)
        prepare = partial(tf_data._elements, data._functions, named, labelled)
        return ShardRows(data._shards, columns, labelled=labelled, prepare=prepare)
    if _is_ray_dataset(data):
        from orca.data._convert.ray_datasets import DatasetRows

        return DatasetRows(data, columns)
    return None


def _is_ray_dataset(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("ray.data"), "Dataset", ()))


def is_spark_frame(data: Any) -> bool:
    spark = sys.modules.get("pyspark.sql")
    is_connect = type(data).__module__.startswith("pyspark.sql.connect.dataframe")
    return is_connect or (spark is not None and isinstance(data, spark.DataFrame))


def to_blocks(data: Any, columns: Sequence[str] | None = None) -> Blocks:
    """Copies a table's columns (by default all) into Ray's object store, once.

    The table is a Spark or pandas DataFrame, a Ray Dataset, or XShards of frames or of dicts of
    arrays. `fit` and `evaluate` take the result in its place, also after Spark has stopped.
    """
    if isinstance(data, SparkXShards) or _is_ray_dataset(data):
        OrcaContext.get_ray_context().cluster.wait_for_nodes()
        rows = _scattered(data, AllColumns(feature_cols=columns), True)
        assert rows is not None
        return _blocks(rows, rows.selection.names)
    if not (is_spark_frame(data) or isinstance(data, pd.DataFrame)):
        raise ArgumentError(
            "to_blocks takes a Spark or pandas DataFrame, XShards or a Ray Dataset, not "
            f"{type(data)}."
        )
    available = _column_names(data)
    wanted = available if columns is None else [columns] if isinstance(columns, str) else columns
    names = list(dict.fromkeys(check_column_name("columns", name, available) for name in wanted))
    if not names:
        raise ArgumentError("to_blocks needs at least one column.")
    if is_spark_frame(data):
        limits.check_columns(len(names))
    OrcaContext.get_ray_context().cluster.wait_for_nodes()
    return _blocks(data if is_spark_frame(data) else local.frame_table(data, names), names)


def _column_names(data: Any) -> list[str]:
    if is_spark_frame(data):
        from orca.data._blocks import transfer  # They load pyspark.
        from orca.data._convert import spark_columns

        transfer.check_session(data)
        return spark_columns.column_names(data)
    return data.schema.names if isinstance(data, Blocks) else [str(name) for name in data.columns]


def _blocks(rows: Any, names: list[str]) -> Blocks:
    from orca.data._blocks.transfer import spark_to_blocks
    from ray_context import object_store

    context = OrcaContext.get_ray_context()
    if isinstance(rows, Blocks):
        if rows.connection is not context.cluster.connection:
            raise DataError("These Blocks went with the Ray that held them. Call to_blocks again.")
        if not is_intact(rows):
            raise DataError(
                "Some of these Blocks went with a lost node. Call to_blocks again, or pass the "
                "DataFrame itself, whose rows can be made anew."
            )
        return rows
    if is_spark_frame(rows):
        return spark_to_blocks(rows, names, context)
    if not isinstance(rows, pa.Table):
        return rows.to_blocks(context)
    blocks, survey = [], TableStats()
    for table in split_into_blocks(rows):
        blocks.append((object_store.put(table), table.num_rows))
        survey += TableStats.of(table)
    return Blocks(
        schema=rows.schema,
        refs=tuple(ref for ref, _ in blocks),
        block_rows=tuple(count for _, count in blocks),
        stats=survey,
        connection=context.cluster.connection,
    )
