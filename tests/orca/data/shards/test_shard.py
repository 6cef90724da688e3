import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal

from learn.errors import ArgumentError, DataError
from orca.data import SparkXShards, XShards
from tests.orca.data.shards.samples import (
    LAYOUT_NAMES,
    LAYOUTS,
    assert_holds,
    cut,
    shards_of,
    table,
)

X, Y = np.arange(20).reshape(10, 2), np.arange(10.0)


def test_importing_loads_no_runtime():
    script = (
        "import sys, orca.data.pandas, orca.data.shard, orca.data.transformer\n"
        "print({'pyspark', 'ray', 'torch', 'tensorflow', 'PIL'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_partition_splits_nested_arrays_evenly(fake_sc):
    shards = XShards.partition({"x": (X, [Y]), "y": Y}, 3)
    spans = slice(0, 4), slice(4, 7), slice(7, 10)
    assert_equal(shards.collect(), [{"x": (X[s], [Y[s]]), "y": Y[s]} for s in spans])
    assert type(shards.first()["x"]) is tuple
    assert len(shards) == 10
    assert XShards.partition(X).num_partitions() == fake_sc.defaultParallelism


@pytest.mark.parametrize(
    ("data", "count", "error", "message"),
    [
        (X, 11, ArgumentError, "10 rows, fewer than its 11"),
        (X, 1.5, ArgumentError, "whole number"),
        ((X, Y[:3]), 2, DataError, r"\[10, 3\]"),
        ([1, 2, 3], 2, ArgumentError, "numpy.asarray"),
    ],
)
def test_partition_refuses(fake_sc, data, count, error, message):
    with pytest.raises(error, match=message):
        XShards.partition(data, count)


@pytest.mark.parametrize("layout", LAYOUT_NAMES)
@pytest.mark.parametrize("parts", [1, 3, 45])
def test_repartition_of_frames_is_even_and_in_order(fake_sc, layout, parts):
    found = cut(fake_sc, table(), LAYOUTS[layout]).repartition(parts)
    assert_holds(found, table())
    assert found.num_partitions() == parts
    sizes = [len(part) for part in np.array_split(range(40), parts) if len(part)]
    assert list(map(len, found.collect())) == sizes


@pytest.mark.parametrize("make", [lambda x, y: x, lambda x, y: {"x": [x, y]}])
def test_repartition_of_arrays(fake_sc, make):
    shards = shards_of(
        fake_sc, [[make(X[:1], Y[:1]), make(X[:0], Y[:0])], [], [make(X[1:], Y[1:])]]
    )
    assert_equal(shards.repartition(2).collect(), [make(X[:5], Y[:5]), make(X[5:], Y[5:])])


@pytest.mark.parametrize(
    "make", [int, str, lambda n: [n, n], lambda n: {"id": n}, lambda n: (X, n)]
)
def test_repartition_joins_and_cuts_lists(fake_sc, make):
    items = list(map(make, range(7)))
    shards = shards_of(fake_sc, [[items[:1], []], [], [items[1:3], items[3:]]])
    for parts, spans in [(1, [(0, 7)]), (2, [(0, 4), (4, 7)]), (9, [(n, n + 1) for n in range(7)])]:
        found = shards.repartition(parts).collect()
        assert_equal(found, [items[start:stop] for start, stop in spans])
        assert {type(shard) for shard in found} == {list}
    assert shards_of(fake_sc, [[[]], [[]]]).repartition(2).collect() == [[]]


@pytest.mark.parametrize("example", [[X, 3], [X, Y], (1, 2)])
def test_repartition_keeps_the_parts_of_an_example_together(fake_sc, example):
    assert_equal(shards_of(fake_sc, [[example]] * 4).repartition(1).collect(), [example] * 4)


def test_repartition_moves_other_shards_whole(fake_sc):
    found = shards_of(fake_sc, [list("abcde"), []]).repartition(3)
    assert found.rdd.glom().collect() == [["a", "b"], ["c", "d"], ["e"]]
    with pytest.raises(DataError, match="differ in their number of rows"):
        shards_of(fake_sc, [[{"x": X, "y": Y[:2]}]]).repartition(2)


def test_zip_lines_rows_up_whatever_the_boundaries(fake_sc):
    pairs = cut(fake_sc, table(), LAYOUTS["ragged"]).zip(XShards.partition(np.arange(40), 3))
    assert [len(frame) for frame, _ in pairs.collect()] == [0, 1, 26, 0, 3, 10]
    for frame, numbers in pairs.collect():
        assert frame.index.tolist() == numbers.tolist()
    frames, numbers = pairs.split()
    assert_holds(frames, table())
    assert_equal(np.concatenate(numbers.collect()), np.arange(40))


def test_zip_of_other_shards_pairs_them_in_order(fake_sc):
    letters = shards_of(fake_sc, [["a", "b"], ["c"]])
    assert letters.zip(shards_of(fake_sc, [[1], [], [2, 3]])).collect() == [
        ("a", 1),
        ("b", 2),
        ("c", 3),
    ]
    with pytest.raises(ArgumentError, match="as many rows or as many shards"):
        letters.zip(shards_of(fake_sc, [[1]]))


def test_split(fake_sc):
    whole = XShards.partition(X)
    assert whole.split() == [whole]
    with pytest.raises(DataError, match="of one length"):
        shards_of(fake_sc, [[(1, 2), (1, 2, 3)]]).split()


def test_stack_feature_labels(fake_sc, setting):
    records = shards_of(fake_sc, [[(X[n], n) for n in range(5)], []])
    (found,) = records.stack_feature_labels().collect()
    np.testing.assert_array_equal(found["x"], X[:5].astype("float32"), strict=True)
    np.testing.assert_array_equal(found["y"], Y[:5].astype("float32"), strict=True)
    setting("_shard_size", 2)
    assert [len(shard["y"]) for shard in records.stack_feature_labels().collect()] == [2, 2, 1]
    with pytest.raises(DataError, match="one shape"):
        shards_of(fake_sc, [[(X, 0), (Y, 1)]]).stack_feature_labels()


def test_when_shards_are_computed(fake_sc, setting):
    def fail(shard):
        raise ZeroDivisionError

    shards = XShards.partition(X)
    with pytest.raises(ZeroDivisionError):
        shards.transform_shard(fail)
    lazy = shards.to_lazy().transform_shard(abs).transform_shard(fail)
    transient = SparkXShards(shards.rdd.map(fail), transient=True)
    setting("_eager_mode", False)
    waiting = shards.transform_shard(fail)
    assert [s.is_cached() for s in (shards, lazy, transient, waiting)] == [True, False, False, True]
    for unfinished in (lazy, transient, waiting):
        with pytest.raises(ZeroDivisionError):
            unfinished.compute()


def test_a_parent_is_kept_until_its_child_is_computed(fake_sc, setting):
    parent = XShards.partition(Y).transform_shard(lambda y: np.random.default_rng().random(len(y)))
    drawn, rdd = parent.collect(), parent.rdd
    setting("_eager_mode", False)
    child = SparkXShards(rdd.map(lambda shard: shard))
    del parent
    XShards.partition(Y)  # abandoned caches are freed when the next is made
    assert_equal(child.compute().collect(), drawn)
    XShards.partition(Y)
    assert not rdd.is_cached
    assert_equal(child.collect(), drawn)


def test_an_rdd_that_the_user_cached_stays_cached(fake_sc):
    rdd = fake_sc.parallelize([1, 2], 2)
    rdd.persist(None)
    SparkXShards(rdd)
    XShards.partition(Y)
    assert rdd.is_cached


def test_random_lazy_shards_are_drawn_once_for_an_operation(fake_sc):
    def thin(frame):
        return frame[np.random.default_rng().random(len(frame)) < 0.5]

    lazy = XShards.partition(pd.DataFrame({"n": range(2000)}), 4).to_lazy().transform_shard(thin)
    found = lazy.repartition(3).collect()
    assert np.ptp(list(map(len, found))) <= 1
    assert pd.concat(found)["n"].is_monotonic_increasing


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("parts", [2, 7])
def test_zip_pairs_shards_that_are_partitioned_by_key(fake_sc, parts, lazy):
    def keyed(keys, parts=parts):
        shards = XShards.partition(pd.DataFrame({"k": keys})).partition_by("k", parts)
        return (shards.to_lazy() if lazy else shards).transform_shard(lambda frame: frame)

    left, right = keyed([1, 1, 1, 2, 3, 4]), keyed([1, 2, 3, 3, 5, 5]).select("k")
    pairs = left.zip(right).collect()
    assert len(pairs) == parts
    assert sorted(k for a, b in pairs for k in a.merge(b)["k"]) == [1, 1, 1, 2, 3, 3]
    arrays = left.zip(right.assembleFeatureLabelCols("k")).collect()
    assert [b["x"][:, 0].tolist() for _, b in arrays] == [b["k"].tolist() for _, b in pairs]
    numbered = XShards.partition(np.arange(6)).zip(right).collect()
    assert [len(b) for _, b in numbered] == [len(b) for _, b in pairs]
    with pytest.raises(ArgumentError, match="same num_partitions"):
        left.zip(keyed([1, 2, 3, 4, 5, 6], 3))


@pytest.mark.parametrize("kind", [tuple, list])
def test_an_image_and_its_mask_are_not_rows(fake_sc, kind):
    def example(n):
        return kind([np.full((4, 4, 3), n), np.full((4, 4), n)])

    examples = list(map(example, range(3)))
    loaded = XShards.partition(np.arange(3), 3).transform_shard(lambda n: example(n[0]))
    for shards in (shards_of(fake_sc, [examples]), loaded):
        assert len(shards) == 3
        assert_equal(shards.repartition(2).collect(), examples)


@pytest.mark.parametrize("lazy", [False, True])
def test_tuples_that_are_known_to_be_rows_are_cut(fake_sc, lazy):
    def made(data):
        shards = XShards.partition(data, 3)
        return shards.to_lazy() if lazy else shards

    for shards in (
        made((X, Y)),
        made((X, Y)).repartition(4).transform_shard(lambda pair: pair),
        made({"x": X, "y": Y}).transform_shard(lambda shard: (shard["x"], shard["y"])),
        made(X).zip(made(Y)),
    ):
        assert len(shards) == 10
        assert_equal(shards.repartition(2).collect(), [(X[:5], Y[:5]), (X[5:], Y[5:])])
