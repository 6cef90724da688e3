"""XShards as an estimator's input. Each shard is read as the same data on the driver would be."""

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
from orca.data._blocks import stream, transfer
from orca.data._blocks.blocks import Blocks
from orca.data._convert import shard_tasks
from orca.data._convert.selection import ColumnArguments
from orca.data._shards.shard_rdd import ShardRDD, collect
from orca.data.shard import SparkXShards
from ray_context.context import RayContext


class ShardRows:
    def __init__(
        self,
        shards: SparkXShards,
        columns: ColumnArguments,
        *,
        labelled: bool,
        prepare: Callable[[Any], Any] | None = None,
    ) -> None:
        """`prepare` is applied to each shard that has rows, in the executors."""
        self._shards = ShardRDD.of(shards.rdd)
        if self._shards.holds_examples:
            raise ArgumentError(
                "Each of these shards is one example. Call stack_feature_labels() on them first."
            )
        read = partial(shard_tasks.read, replace(columns, transform=None), labelled, prepare)
        found = self._shards.map_partitions(partial(shard_tasks.first_row, read)).take(1)
        if not found and labelled:
            raise DataError("The data is empty: its shards have no rows. Check their filters.")
        self._row: pa.Table | None = found[0][0] if found else None
        selection = found[0][1] if found else Selection(features=())
        self.selection = replace(selection, transform=columns.transform)
        self._to_table = partial(shard_tasks.to_table, read, selection)

    def to_blocks(self, context: RayContext) -> Blocks:
        rdd, names, to_table = self._shards.rdd, self.selection.names, self._to_table

        def send(sender: stream.Sender) -> list[Any]:
            return collect(rdd.mapPartitions(partial(shard_tasks.send, to_table, sender)))

        route = partial(transfer.through_sockets, rdd.context, send, names)
        return transfer.to_blocks(route, names, context)

    def first_row(self) -> pa.Table | None:
        return self._row

    def with_predictions(
        self, scoring: ScoringSpec, sample: Output, names: list[str] | None
    ) -> SparkXShards:
        scorer = spark.broadcast_scorer(self._shards.rdd.context, scoring)
        empty = output_columns.empty_output(sample, None)
        score = partial(shard_tasks.score, self._to_table, scorer, empty, names)
        return SparkXShards(self._shards.map_partitions(score))
