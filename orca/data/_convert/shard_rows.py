"""Converts XShards to Blocks, and adds predictions to them. This is the driver's side."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from learn.data.columns import Selection
from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Output
from orca._predict import output_columns, spark
from orca._predict.scoring import ScoringSpec
from orca.data._blocks import schemas, stream, transfer
from orca.data._blocks.blocks import Blocks
from orca.data._convert import shard_tasks
from orca.data._convert.rows import DistributedRows
from orca.data._convert.selection import ColumnArguments, with_preprocessor
from orca.data._shards.shard_rdd import ShardRDD, collect
from orca.data.shard import SparkXShards
from ray_context.context import RayContext


class ShardRows(DistributedRows):
    """The rows of XShards. Each shard is read as the same data would be on the driver.

    The constructor runs a Spark job that reads the first row, from which it learns the columns.
    `prepare` is applied in the executors to each shard that has rows, before it is read.
    """

    converts_on_spark = True

    def __init__(
        self,
        shards: SparkXShards,
        columns: ColumnArguments,
        *,
        labelled: bool,
        prepare: Callable[[Any], Any] | None = None,
    ) -> None:
        self._shards = ShardRDD.of(shards.rdd)
        if self._shards.holds_examples:
            raise ArgumentError(
                "Each of these shards is one example. Call stack_feature_labels() on them first."
            )
        reader = shard_tasks.ShardReader(columns.for_executors(), labelled, prepare)
        first = self._shards.map_partitions(reader.first_row).take(1)
        if not first and labelled:
            raise DataError("The data is empty: its shards have no rows. Check their filters.")
        row, selection = first[0] if first else (None, Selection(features=()))
        self._first_row: pa.Table | None = row
        self.selection = replace(selection, transform=columns.transform)
        if first:
            self.selection = with_preprocessor(self.selection, columns.preprocessor)
        self._to_table = partial(reader.to_table, selection.names)

    def to_blocks(self, context: RayContext) -> Blocks:
        rdd, names = self._shards.rdd, self.selection.names

        def run_job(sender: stream.Sender) -> list[Any]:
            send = partial(shard_tasks.send_partition, self._to_table, sender)
            return collect(rdd.mapPartitions(send))

        store_rows = partial(transfer.store_through_sockets, rdd.context, run_job, names)
        return transfer.to_blocks(store_rows, schemas.untyped(names), context)

    def first_row(self) -> pa.Table | None:
        return self._first_row

    def with_predictions(
        self, scoring: ScoringSpec, sample: Output, names: list[str] | None
    ) -> SparkXShards:
        scorer = spark.broadcast_scorer(self._shards.rdd.context, scoring)
        empty = output_columns.empty_output(sample, None)
        score = partial(shard_tasks.score_partition, self._to_table, scorer, empty, names)
        return SparkXShards(self._shards.map_partitions(score))
