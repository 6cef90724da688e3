"""Ray Datasets as an estimator's input, and from a Spark DataFrame."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa
import ray
from ray.data import Dataset
from ray.data.dataset import MaterializedDataset
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from learn.distributed.worker_info import WorkerInfo
from learn.errors import ArgumentError, DataError
from learn.prediction.outputs import Output, Ragged, rows_of
from orca._predict import output_columns
from orca._predict.scoring import Scorer, ScoringSpec
from orca.common import OrcaContext
from orca.data._blocks import transfer
from orca.data._blocks.blocks import Blocks
from orca.data._blocks.locations import Home
from orca.data._convert import inputs, local
from orca.data._convert.selection import ColumnArguments
from ray_context.context import RayContext
from ray_context.errors import ResourceError

__all__ = ["spark_df_to_ray_dataset"]

_RESULT = "prediction_result"
_WAIT_SECONDS = 120.0
_BLOCK_SECONDS = 600.0
_BLOCKS_AT_ONCE = 4


def spark_df_to_ray_dataset(df: Any) -> Dataset:
    """The rows, in their order, from one evaluation. They last until the context stops.

    Spark ML vectors become arrays of doubles.
    """
    if not inputs.is_spark_frame(df):
        raise ArgumentError(f"spark_df_to_ray_dataset takes a Spark DataFrame, not {type(df)}.")
    # These load pyspark, which a Ray Dataset as an estimator's input does not need.
    from pyspark.ml.functions import vector_to_array

    from orca.data._convert import spark_columns

    plain = spark_columns.with_positional_names(df)
    columns = (vector_to_array(plain[n]) if t == "vector" else plain[n] for n, t in plain.dtypes)
    blocks = inputs.to_blocks(plain.select(*columns).toDF(*df.columns))
    _free_a_core()
    if not blocks.num_rows:
        return ray.data.from_arrow(blocks.schema.empty_table())
    return ray.data.from_arrow_refs(list(blocks.refs))


class DatasetRows:
    def __init__(self, dataset: Dataset, columns: ColumnArguments) -> None:
        OrcaContext.get_ray_context()
        self._given = dataset
        # A deep copy has a context of its own. Without the setting, blocks come as they are ready.
        self._dataset = Dataset.copy(dataset, _deep_copy=True)
        self._dataset.context.execution_options = copy.deepcopy(dataset.context.execution_options)
        self._dataset.context.execution_options.preserve_order = True
        self._make_room()
        if (schema := self._dataset.schema()) is None:
            raise DataError("The data is empty: the Ray Dataset has no rows. Check its filters.")
        self._names = schema.names
        self.selection = columns.resolve(self._names)

    def to_blocks(self, context: RayContext) -> Blocks:
        self._make_room()
        return transfer.to_blocks(self._route, self.selection.names, context)

    def _route(self, homes: list[Home], keeper_at: transfer.OwnerAt) -> transfer.Placed:
        homes, names = [home for home in homes if home.has_cpus] or homes, self.selection.names
        placed, asked = [], deque[tuple[Home, Any]]()

        def take() -> None:
            home, part = asked.popleft()
            placed.append((home, ray.get(part, timeout=_BLOCK_SECONDS)))

        bundles = self._dataset.iter_internal_ref_bundles()
        for number, ref in enumerate(ref for bundle in bundles for ref in bundle.block_refs):
            home = homes[number % len(homes)]
            asked.append((home, keeper_at(home).adopt.remote(names, partial(_table, names), ref)))
            if len(asked) > _BLOCKS_AT_ONCE * len(homes):
                take()
        while asked:
            take()
        return placed

    def first_row(self) -> pa.Table | None:
        self._make_room()
        batches = self._dataset.limit(1).iter_batches(batch_size=1, batch_format=None)
        return next((_table(self.selection.names, batch) for batch in batches), None)

    def with_predictions(
        self, scoring: ScoringSpec, sample: Output, names: list[str] | None
    ) -> Dataset:
        output_columns.check_no_name_clash(list(_columns(sample, names)), self._names)
        scorer = Scorer(partial(_fetch, [ray.put(scoring)]), _worker_info_of_task)
        used = self.selection.names

        def predict(batch: pa.Table) -> Iterator[pa.Table]:
            if batch.num_rows:
                [output] = scorer.outputs(iter([_table(used, batch)]))
                for name, column in _columns(output, names).items():
                    batch = batch.append_column(name, _to_arrow(column))
                yield batch

        return self._dataset.map_batches(
            predict, batch_size=None, batch_format="pyarrow", num_gpus=int(scoring.use_gpu) or None
        )

    def _make_room(self) -> None:
        if not isinstance(self._given, MaterializedDataset):
            _free_a_core()


def _free_a_core() -> None:
    """Ray Data waits for ever for one."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while ray.available_resources().get("CPU", 0) < 1:
        if time.monotonic() > deadline:
            raise ResourceError(
                f"A Ray Dataset needs a CPU, and after {_WAIT_SECONDS:g} s none of Ray's "
                f"{ray.cluster_resources().get('CPU', 0):g} is free. End what holds them."
            )
        RayContext.get().cluster.pool.drop_idle()
        time.sleep(0.1)


def _table(names: list[str], block: pa.Table | pd.DataFrame) -> pa.Table:
    if not len(block):  # it may have no columns either
        return pa.table({})
    present = (
        list(map(str, block.columns)) if isinstance(block, pd.DataFrame) else block.schema.names
    )
    if missing := [name for name in names if name not in present]:
        raise DataError(f"Some of the Ray Dataset's blocks have no column {missing[0]!r}. Add it.")
    if isinstance(block, pd.DataFrame):
        return local.frame_table(block, names)
    return pa.table({name: local.plain(name, block[name]) for name in names})


def _columns(output: Output, names: list[str] | None) -> dict[str, Any]:
    columns = output_columns.as_columns(output, names)
    if names is not None or isinstance(output, dict):
        return columns
    return {name.replace(output_columns.DEFAULT_NAME, _RESULT): x for name, x in columns.items()}


def _to_arrow(column: Output, *, is_field: bool = False) -> pa.Array:
    """Arrays become Ray's tensors. In a struct they become lists, which Ray can nest."""
    if isinstance(column, dict | list):
        fields = output_columns.fields_of(column)
        members = [_to_arrow(member, is_field=True) for member in fields.values()]
        return pa.StructArray.from_arrays(members, list(fields))
    if isinstance(column, Ragged) and not is_field and column.dtype.kind not in "OSU":
        return ArrowVariableShapedTensorArray.from_numpy(column.rows)
    if isinstance(column, Ragged) or (is_field and column.ndim > 1):
        return pa.array([row.tolist() for row in rows_of(column)])
    return ArrowTensorArray.from_numpy(column) if column.ndim > 1 else pa.array(column)


def _fetch(refs: list[Any]) -> ScoringSpec:
    return ray.get(refs[0], timeout=_BLOCK_SECONDS)


def _worker_info_of_task(scoring: ScoringSpec) -> tuple[WorkerInfo, str | None]:
    # Ray leaves every GPU visible to a task that asked for none.
    return WorkerInfo(threads=1, has_gpu=scoring.use_gpu), None if scoring.use_gpu else ""
