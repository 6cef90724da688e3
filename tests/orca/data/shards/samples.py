"""A frame with unusual names and values, and uneven ways to cut it into shards."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from orca.data import SparkXShards

ROWS = 40
# For each partition, the lengths of its shards.
LAYOUTS = {"whole": [[40]], "even": [[20], [20]], "ragged": [[], [0, 1], [26, 0, 3], [], [10]]}
LAYOUT_NAMES = ["ragged", *(pytest.param(n, marks=pytest.mark.slow) for n in ("whole", "even"))]


def table(seed=0):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "a.b": random.integers(0, 6, ROWS),
            "te`xt x": pd.Series(random.choice(["x", "y", "it's", None], ROWS).tolist()),
            7: random.choice([0.0, -0.0, 1.0, 2.5, np.nan], ROWS),
            "id": 2**53 + random.integers(0, 3, ROWS),
        }
    )


def shards_of(sc, partitions):
    return SparkXShards(sc.parallelize(partitions, len(partitions)).flatMap(lambda own: own))


def cut(sc, frame, layout):
    spans = pairwise(np.cumsum([0, *(length for own in layout for length in own)]))
    return shards_of(sc, [[frame.iloc[slice(*next(spans))] for _ in own] for own in layout])


def assert_holds(shards, expected, *, index=True, **options):
    """Asserts that the concatenated shards equal this frame, and that each has its dtypes."""
    found = shards.collect()
    assert all(shard.dtypes.equals(found[0].dtypes) for shard in found)
    whole = pd.concat(found, ignore_index=not index)
    expected = expected if index else expected.reset_index(drop=True)
    pd.testing.assert_frame_equal(whole, expected, check_index_type=False, **options)
