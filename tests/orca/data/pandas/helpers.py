"""The readers' own steps with no Spark, on pieces so small that they disagree about types."""

import pandas as pd

from orca import OrcaContext
from orca.data.pandas import _csv_keywords, _json, _parquet
from orca.data.pandas._format import Limit
from orca.data.pandas._keywords import Keywords


def read_csv(path, rows=2, **given):
    return _run(_csv_keywords.plan(path, _keywords("read_csv", given)), rows)


def read_json(path, rows=2, **given):
    return _run(_json.plan(path, _keywords("read_json", given)), rows)


def read_parquet(path, columns=None, rows=2, **given):
    return _run(_parquet.plan(path, columns, None, _keywords("read_parquet", given)), rows)


def concat_shards(shards):
    """One frame, from shards that must be alike."""
    kinds = [list(pd.DataFrame(shard).dtypes.items()) for shard in shards]
    assert all(kind == kinds[0] for kind in kinds), kinds
    index = shards[0].index
    return pd.concat(shards, ignore_index=index.names == [None] and index.dtype.kind == "i")


def _keywords(reader, given):
    return Keywords(reader, OrcaContext.pandas_read_backend, given)


def _run(reading, rows):
    assert not reading.spark_options
    pieces = [p for file in reading.files for p in reading.format.cut(file, Limit(rows=rows))]
    pieces = [piece for piece in pieces if piece.rows] or pieces[:1]
    plan = reading.plan([reading.survey(piece) for piece in pieces])
    return concat_shards([reading.shard(piece, plan) for piece in pieces])
