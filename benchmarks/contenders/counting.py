"""Spark's own cost of handing rows to Python through Arrow."""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import DataFrame


def count(df: DataFrame) -> int:
    def rows(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch({"rows": [sum(batch.num_rows for batch in batches)]})

    return sum(row.rows for row in df.mapInArrow(rows, "rows long").collect())
