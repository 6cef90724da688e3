"""The public readers, with their shards concatenated into one frame that a test can compare."""

import pandas as pd

import orca.data.pandas as readers


def read_csv(path, **keywords):
    return concat_shards(readers.read_csv(path, **keywords).collect())


def read_json(path, **keywords):
    return concat_shards(readers.read_json(path, **keywords).collect())


def read_parquet(path, columns=None, **keywords):
    return concat_shards(readers.read_parquet(path, columns, **keywords).collect())


def concat_shards(shards):
    """Asserts that the shards have the same columns and dtypes, and concatenates them."""
    dtypes = [list(pd.DataFrame(shard).dtypes.items()) for shard in shards]
    assert all(shard_dtypes == dtypes[0] for shard_dtypes in dtypes), dtypes
    index = shards[0].index
    return pd.concat(shards, ignore_index=index.names == [None] and index.dtype.kind == "i")
