"""Implements predict on a Spark DataFrame as a lazy `mapInArrow` that outlives the estimator."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark import SparkContext, TaskContext
from pyspark.errors import PythonException
from pyspark.sql import DataFrame
from pyspark.sql import types as sql
from pyspark.sql.pandas.types import to_arrow_type

from learn.distributed.worker_info import WorkerInfo
from learn.errors import DataError
from learn.prediction.outputs import Output, RowShape, row_shapes
from orca._predict import broadcasts, output_columns
from orca._predict.scoring import Scorer, ScoringSpec
from orca._predict.spark_types import spark_type_of, to_arrow
from orca.data._convert import spark_columns
from ray_context.environment.extras import MissingPackageError
from ray_context.spark.probe import clear_zip_importers
from ray_context.spark.session import retry_after_dead_workers
from ray_context.tracebacks import short_tracebacks


def check_frame(df: DataFrame) -> None:
    """Raises unless the session is running, and every column can pass through Arrow."""
    spark_columns.check_session(df)
    spark_columns.arrow_types(df.schema)


def broadcast_scorer(sc: SparkContext, scoring: ScoringSpec) -> Scorer:
    """Broadcasts the spec, and returns a Scorer that Spark tasks can run."""
    return Scorer(partial(getattr, broadcasts.share(sc, scoring), "value"), worker_info_of_task)


def worker_info_of_task(scoring: ScoringSpec) -> tuple[WorkerInfo, str | None]:
    """Returns the current Spark task's resources, and the CUDA_VISIBLE_DEVICES for its model."""
    if (task := TaskContext.get()) is None:
        return WorkerInfo(), None
    gpus = task.resources().get("gpu")
    # A Spark task sees all GPUs of its host, and TensorFlow takes the memory of every visible GPU.
    visible = gpus.addresses[0] if gpus else ""
    return WorkerInfo(threads=task.cpus(), has_gpu=scoring.use_gpu and gpus is not None), visible


class ProbeCache:
    """Reuses the result of `probe` for scalar numeric inputs, which saves a Spark job per call.

    With such inputs and no transform, the structure of the output does not depend on the values.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._sample: Output | None = None

    def probe(self, df: DataFrame, names: list[str], scoring: ScoringSpec) -> Output | None:
        dtypes = [field.dataType for field in spark_columns.fields(df, names)]
        are_numbers = all(isinstance(dtype, sql.NumericType | sql.BooleanType) for dtype in dtypes)
        if not are_numbers or scoring.selection.open().batch_functions:
            return probe(df, names, scoring)
        key = dtypes, scoring.factory, scoring.selection, scoring.options
        if key != self._key or self._sample is None:
            self._sample, self._key = probe(df, names, scoring), key
        return self._sample


def probe(df: DataFrame, names: list[str], scoring: ScoringSpec) -> Output | None:
    """Returns the model's output for the first row, or None if the DataFrame is empty."""
    return None if (row := first_row(df, names)) is None else scoring.probe(row)


def first_row(df: DataFrame, names: list[str]) -> pa.Table | None:
    """Returns these columns of the first row, or None if the DataFrame is empty."""
    # Spark stops reading partitions early only if the limit is the last step of the plan. So the
    # row is first collected inside the JVM, which preserves its types, and then converted to Arrow.
    # toDF is needed because the Dataset behind spark.range holds Longs instead of Rows.
    first = spark_columns.select_with_safe_names(df, names).limit(1)._jdf.toDF()
    if (rows := first.collectAsList()).isEmpty():
        return None
    row = DataFrame(first.sparkSession().createDataFrame(rows, first.schema()), df.sparkSession)
    job = row.mapInArrow(_to_ipc_stream, "stream binary").collect
    try:
        [result] = retry_after_dead_workers(df.sparkSession.sparkContext, job)
    except PythonException as error:
        if not (missing := re.search(r"No module named '([\w.]+)'", str(error))):
            raise
        raise MissingPackageError(
            f"Spark's executors cannot import {missing[1]}, which predict needs there. Install "
            "orca and the model's extra for the Python that PYSPARK_PYTHON names, on every node.",
            name=missing[1],
        ) from error
    return pa.ipc.open_stream(bytes(result.stream)).read_all().rename_columns(names)


def _to_ipc_stream(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if batch.num_rows:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"stream": [sink.getvalue().to_pybytes()]})


def with_predictions(
    df: DataFrame, inputs: list[str], scoring: ScoringSpec, sample: Output, names: list[str] | None
) -> DataFrame:
    """Adds the prediction columns lazily. `sample`, an output of the model, decides their types."""
    columns = output_columns.as_columns(sample, names)
    output_columns.check_no_name_clash(list(columns), df.columns)
    as_array = output_columns.is_array_of_outputs(sample, names)
    result_names = [*df.columns, *columns]
    # Names that mapInArrow cannot resolve are replaced by positions, and restored at the end.
    has_safe_names = spark_columns.are_safe_names(result_names)
    source = df if has_safe_names else spark_columns.with_positional_names(df)
    new_fields = [
        sql.StructField(name if has_safe_names else f"_{number}", spark_type_of(column, as_array))
        for number, (name, column) in enumerate(columns.items(), len(df.columns))
    ]
    job = _ScoringJob(
        scorer=broadcast_scorer(df.sparkSession.sparkContext, scoring),
        inputs=dict(zip(inputs, spark_columns.positions(df, inputs), strict=True)),
        names=names,
        new_columns=[(f.name, to_arrow_type(f.dataType)) for f in new_fields],
        shapes=row_shapes(columns),
    )
    # One pass copies each row and appends its prediction, so the two cannot become misaligned.
    result = source.mapInArrow(
        partial(_score_partition, job), sql.StructType(source.schema.fields + new_fields)
    )
    return result if has_safe_names else result.toDF(*result_names)


@dataclass(frozen=True, kw_only=True)
class _ScoringJob:
    """The arguments that `_score_partition` needs in a task."""

    scorer: Scorer
    inputs: dict[str, int]  # The index of each column that the model reads.
    names: list[str] | None
    new_columns: list[tuple[str, pa.DataType]]
    shapes: tuple[RowShape, ...]  # The row shapes that the new columns' types were made for.


@short_tracebacks
def _score_partition(
    job: _ScoringJob, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    clear_zip_importers()
    pending: deque[pa.RecordBatch] = deque()

    def tables() -> Iterator[pa.Table]:
        for batch in batches:
            if batch.num_rows:
                pending.append(batch)
                yield pa.table({name: batch.column(index) for name, index in job.inputs.items()})

    for output in job.scorer.outputs(tables()):
        batch = pending.popleft()
        columns = output_columns.as_columns(output, job.names)
        if list(map(len, shapes := row_shapes(columns))) != list(map(len, job.shapes)):
            raise DataError(
                f"The model's outputs have the shapes {shapes} for these rows, and had "
                f"{job.shapes} for the first row, which gave the columns their types. If their "
                "lengths vary, name them with output_cols=, and have transform= pad every batch "
                "to at least 2 tokens."
            )
        for column, (name, arrow_type) in zip(columns.values(), job.new_columns, strict=True):
            batch = batch.append_column(name, to_arrow(column, arrow_type))
        yield batch
