"""predict on a Spark DataFrame: a lazy pass that adds columns, and outlives the estimator."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark import SparkContext, TaskContext
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import types as sql
from pyspark.sql.pandas.types import to_arrow_type

from learn.distributed.worker_info import WorkerInfo
from learn.errors import DataError
from learn.prediction.outputs import Array, Output, Ragged, RowShape, empty_array, row_shapes
from orca._predict import broadcasts, output_columns
from orca._predict.scoring import Scorer, ScoringSpec
from orca.data._convert import spark_names
from ray_context.spark.probe import forget_archives
from ray_context.spark.session import retry_after_dead_workers


def broadcast_scorer(sc: SparkContext, scoring: ScoringSpec) -> Scorer:
    return Scorer(partial(getattr, broadcasts.share(sc, scoring), "value"), _worker_info_of_task)


def _worker_info_of_task(scoring: ScoringSpec) -> tuple[WorkerInfo, str | None]:
    if (task := TaskContext.get()) is None:
        return WorkerInfo(), None
    gpus = task.resources().get("gpu")
    # Spark hides no GPU from a task, and TensorFlow takes all the memory of each one that it sees.
    visible = gpus.addresses[0] if gpus else ""
    return WorkerInfo(threads=task.cpus(), has_gpu=scoring.use_gpu and gpus is not None), visible


class ProbeCache:
    """Probes plain numbers once, since they give the output the same form whatever their values."""

    def __init__(self) -> None:
        self._asked: object = None
        self._sample: Output | None = None

    def probe(self, df: DataFrame, names: list[str], scoring: ScoringSpec) -> Output | None:
        kinds = [field.dataType for field in spark_names.fields(df, names)]
        are_numbers = all(isinstance(kind, sql.NumericType | sql.BooleanType) for kind in kinds)
        if not are_numbers or scoring.selection.open().transform is not None:
            return probe(df, names, scoring)
        asked = kinds, scoring.factory, scoring.selection, scoring.options
        if asked != self._asked or self._sample is None:
            self._sample, self._asked = probe(df, names, scoring), asked
        return self._sample


def probe(df: DataFrame, names: list[str], scoring: ScoringSpec) -> Output | None:
    # Only a limit that ends a plan reads as few partitions as it can. So the row is collected,
    # inside the JVM where every type stays as it is, and only then sent as Arrow.
    first = spark_names.plain(df, names).limit(1)._jdf.toDF()  # spark.range gives no Rows
    if (rows := first.collectAsList()).isEmpty():
        return None
    alone = DataFrame(first.sparkSession().createDataFrame(rows, first.schema()), df.sparkSession)
    job = alone.mapInArrow(_as_stream, "stream binary").collect
    [sent] = retry_after_dead_workers(df.sparkSession.sparkContext, job)
    return scoring.probe(pa.ipc.open_stream(bytes(sent.stream)).read_all().rename_columns(names))


def _as_stream(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if batch.num_rows:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"stream": [sink.getvalue().to_pybytes()]})


def with_predictions(
    df: DataFrame, inputs: list[str], scoring: ScoringSpec, sample: Output, names: list[str] | None
) -> DataFrame:
    """`sample` is an output of the model, which gives the new columns' types."""
    columns = output_columns.as_columns(sample, names)
    output_columns.check_no_name_clash(list(columns), df.columns)
    as_array = output_columns.is_array_of_outputs(sample, names)
    final = [*df.columns, *columns]
    is_plain = spark_names.are_plain(final)
    carried = df if is_plain else spark_names.positional(df)
    added = [
        sql.StructField(name if is_plain else f"_{number}", _spark_type(column, as_array))
        for number, (name, column) in enumerate(columns.items(), len(df.columns))
    ]
    job = _Job(
        scorer=broadcast_scorer(df.sparkSession.sparkContext, scoring),
        inputs=dict(zip(inputs, spark_names.places(df, inputs), strict=True)),
        names=names,
        added=[(f.name, to_arrow_type(f.dataType)) for f in added],
        shapes=row_shapes(columns),
    )
    # The same pass carries each row and adds its prediction, so the two cannot drift apart.
    result = carried.mapInArrow(partial(_score, job), sql.StructType(carried.schema.fields + added))
    return result if is_plain else result.toDF(*final)


def _spark_type(array: Output, as_array: bool) -> sql.DataType:
    if isinstance(array, dict | list):
        fields = output_columns.fields_of(array).items()
        return sql.StructType([sql.StructField(n, _spark_type(x, False)) for n, x in fields])
    is_text = array.dtype.kind in "OSU"
    if array.ndim == 2 and not (is_text or as_array or isinstance(array, Ragged)):
        return VectorUDT()
    kind: sql.DataType = sql.StringType() if is_text else sql.DoubleType()
    for _ in array.shape[1:]:
        kind = sql.ArrayType(kind)
    return kind


@dataclass(frozen=True, kw_only=True)
class _Job:
    scorer: Scorer
    inputs: dict[str, int]  # the place of each column that the model reads
    names: list[str] | None
    added: list[tuple[str, pa.DataType]]
    shapes: tuple[RowShape, ...]  # of a row in each array of the probe's columns


def _score(job: _Job, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    forget_archives()
    waiting: deque[pa.RecordBatch] = deque()

    def tables() -> Iterator[pa.Table]:
        for batch in batches:
            if batch.num_rows:
                waiting.append(batch)
                yield pa.table({name: batch.column(place) for name, place in job.inputs.items()})

    for output in job.scorer.outputs(tables()):
        batch = waiting.popleft()
        columns = output_columns.as_columns(output, job.names)
        if list(map(len, shapes := row_shapes(columns))) != list(map(len, job.shapes)):
            raise DataError(
                f"The model's outputs have the shapes {shapes} for these rows, and had "
                f"{job.shapes} for the first row, which gave the columns their types. If their "
                "lengths vary, name them with output_cols=, and have transform= pad every batch "
                "to at least 2 tokens."
            )
        for column, (name, kind) in zip(columns.values(), job.added, strict=True):
            batch = batch.append_column(name, _to_arrow(column, kind))
        yield batch


def _to_arrow(array: Output, kind: pa.DataType) -> pa.Array:
    if isinstance(array, dict | list):
        fields = output_columns.fields_of(array)
        members = [_to_arrow(fields[field.name], field.type) for field in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind))
    rows = len(array)
    if pa.types.is_struct(kind):
        members = [pa.repeat(pa.scalar(1, pa.int8()), rows)]  # 1: dense
        members += [pa.nulls(rows, kind.field(name).type) for name in ("size", "indices")]
        members += [_to_arrow(array, kind.field("values").type)]
        return pa.StructArray.from_arrays(members, fields=list(kind))
    if pa.types.is_list(kind):
        lengths, inner = _without_first_axis(array)
        offsets = pa.array(np.cumsum(np.r_[0, lengths]), pa.int32())
        return pa.ListArray.from_arrays(offsets, _to_arrow(inner, kind.value_type), kind)
    assert isinstance(array, np.ndarray)
    if array.dtype.kind in "OSU":
        return pa.array(array).cast(kind)
    doubles = array.astype(np.float64)
    if array.dtype.kind in "iu" and (np.abs(doubles) >= 2**53).any():
        raise DataError(
            "The model returned integers of 2^53 or more, which a prediction's doubles cannot "
            "hold exactly. Ids need not pass through the model: predict keeps every column."
        )
    return pa.array(doubles)


def _without_first_axis(array: Array) -> tuple[np.ndarray, Array]:
    """Returns the length of each row, and the members of all rows one after the other."""
    if isinstance(array, np.ndarray):
        rows, length, *rest = array.shape
        return np.full(rows, length), array.reshape(rows * length, *rest)
    lengths = np.fromiter(map(len, array.rows), int)
    if None in (inner := array.row_shape[1:]):
        return lengths, Ragged.of((x for row in array.rows for x in row), inner, array.dtype)
    return lengths, np.concatenate([empty_array(inner, array.dtype), *array.rows])
