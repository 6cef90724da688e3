"""Each operation gives what pandas gives on the concatenated frame."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

from learn.errors import ArgumentError, DataError
from orca.data import XShards
from tests.orca.data.shards.samples import (
    LAYOUT_NAMES,
    LAYOUTS,
    assert_holds,
    cut,
    shards_of,
    table,
)

FRAME = table()
TEXT = "te`xt x"


@pytest.fixture(params=LAYOUT_NAMES)
def shards(request, fake_sc):
    return cut(fake_sc, FRAME, LAYOUTS[request.param])


@pytest.mark.parametrize(
    ("by", "ascending"), [("a.b", True), (7, False), ([TEXT, 7], [False, True]), (None, True)]
)
def test_sort_values(shards, by, ascending):
    expected = FRAME.sort_values(by or list(FRAME), ascending=ascending, kind="stable")
    assert_holds(shards.sort_values(by, ascending), expected)


def test_sorting_equal_keys_keeps_shards_even(fake_sc):
    shards = XShards.partition(pd.DataFrame({"k": np.zeros(4000)}), 4).sort_values("k")
    assert [len(shard) for shard in shards.collect()] == pytest.approx([1000] * 4, abs=50)


@pytest.mark.parametrize("columns", [[TEXT, 7], ["a.b", "id"]])
def test_deduplicates(shards, columns):
    assert_holds(shards.select(columns).deduplicates(), FRAME[columns].drop_duplicates())


def test_deduplicates_compares_arrays_by_value(fake_sc):
    cells = [np.array([1, 2]), [1.0, 2.0], np.array([2, 1]), None, np.nan]
    shards = XShards.partition(pd.DataFrame({"v": pd.Series(cells, dtype=object)}), 5)
    assert shards.deduplicates().concat_to_pdf().index.tolist() == [0, 2, 3]


@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
@pytest.mark.parametrize("on", [pytest.param("a.b", marks=pytest.mark.slow), [TEXT, 7], None])
def test_merge(fake_sc, how, on):
    other = table(1).iloc[:9].assign(extra=range(9), flag=True).drop(columns="id")
    merged = cut(fake_sc, FRAME, LAYOUTS["ragged"]).merge(XShards.partition(other, 2), how, on)
    assert_holds(merged, FRAME.merge(other, how, on), index=False)


def test_cross_merge(shards):
    other = pd.DataFrame({"k": [3, 1, 2]})
    merged = shards.merge(XShards.partition(other), "cross")
    assert_holds(merged, FRAME.merge(other, "cross"), index=False)


@pytest.mark.parametrize(
    "convert",
    [
        lambda k: k.astype("float32"),
        lambda k: k.astype("Int64"),
        lambda k: k.astype("category"),
        lambda k: k.astype(object),
        lambda k: k.map(Decimal),
    ],
)
def test_equal_keys_of_different_types_meet(fake_sc, convert):
    left = pd.DataFrame({"k": range(12)})
    right = pd.DataFrame({"k": convert(left["k"]), "v": range(12)})
    if right["k"].dtype == object:
        left = left.astype(object)
    merged = XShards.partition(left, 5).merge(XShards.partition(right, 3), on="k")
    assert merged.concat_to_pdf()["v"].tolist() == list(range(12))


def test_times_of_different_units_meet(fake_sc):
    left = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=9, unit="ns")})
    right = left.astype("datetime64[s]").assign(d=datetime.date(2020, 1, 1))
    assert len(XShards.partition(left, 4).merge(XShards.partition(right, 3))) == 9


@pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
def test_merge_with_no_rows_on_one_side(fake_sc, how):
    none = pd.DataFrame({"a.b": [1], "v": [0.5]}).iloc[:0]
    merged = XShards.partition(FRAME).merge(shards_of(fake_sc, [[none]]), how)
    assert_holds(merged, FRAME.merge(none, how), index=False)


def test_partition_by(shards):
    found = shards.partition_by(7, 3)
    assert found.num_partitions() == len(found.collect()) == 3
    for shard in found.collect():
        assert_frame_equal(shard, FRAME[FRAME[7].isin(shard[7])], check_index_type=False)
    assert len(found) == len(FRAME)


def test_group_by_counts_rows_and_keeps_the_null_key(shards):
    expected = FRAME.groupby([TEXT, 7], dropna=False).size().reset_index(name="count")
    assert_holds(shards.group_by([TEXT, 7]), expected, index=False)


def test_group_by_names_results_as_spark_does(shards):
    found = shards.group_by("a.b", {7: ["mean", "stddev", "count"], "id": "sum", TEXT: "first"})
    named = {
        "avg(7)": (7, "mean"),
        "stddev(7)": (7, "std"),
        "count(7)": (7, "count"),
        "sum(id)": ("id", "sum"),
        f"first({TEXT})": (TEXT, "first"),
    }
    expected = FRAME.groupby("a.b").agg(**named).reset_index()
    assert_holds(found, expected, index=False, check_column_type=False)


def test_group_by_with_join_or_with_no_keys(shards):
    expected = FRAME.assign(**{"max(7)": FRAME.groupby(TEXT, dropna=False)[7].transform("max")})
    assert_holds(shards.group_by(TEXT, {7: "max"}, join=True), expected)
    assert shards.group_by().concat_to_pdf().to_dict("list") == {"count": [40]}
    found = shards.select(["a.b"]).group_by(agg=["min", "median"]).concat_to_pdf()
    assert found.to_dict("list") == {"min(a.b)": [0], "median(a.b)": [FRAME["a.b"].median()]}


def test_summaries(shards):
    assert_frame_equal(shards.describe(), FRAME.describe())
    assert_frame_equal(shards.describe(TEXT), FRAME[[TEXT]].describe(), check_column_type=False)
    assert_series_equal(shards.get_null_sum()["total"], FRAME.isna().sum(), check_names=False)
    assert shards.get_null_sum()["col"].tolist() == list(FRAME)
    assert_holds(shards.drop_missing_value(), FRAME.dropna(axis=1))
    assert (shards.max_values("id"), shards.max_values(TEXT)) == (2**53 + 2, "y")
    np.testing.assert_array_equal(shards[7].unique(), FRAME[7].unique())
    assert_series_equal(shards.get_schema()["dtypes"], FRAME.dtypes)
    assert_frame_equal(shards.concat_to_pdf(), FRAME)
    assert shards.len() == len(shards) == 40


@pytest.mark.parametrize("n", [0, 5, 30, 99, -3])
def test_head(shards, n):
    assert_frame_equal(shards.head(n), FRAME.head(n), check_index_type=False)


def test_shards_whose_dtypes_differ(fake_sc):
    parts = [
        pd.DataFrame({"k": [2, 1], "big": [2**53 + 1, 0], "b": [True, False]}),
        pd.DataFrame({"k": pd.Series(dtype=object)}),
        pd.DataFrame({"b": [None, None], "big": [None, None], "k": [None, None]}),
        pd.DataFrame({"k": [1.0, 0.5]}),
    ]
    whole = pd.DataFrame(
        {
            "k": [2, 1, np.nan, np.nan, 1, 0.5],
            "big": pd.array([2**53 + 1, 0, None, None, None, None], "Int64"),
            "b": [True, False, None, None, np.nan, np.nan],
        }
    )
    shards = shards_of(fake_sc, [[part] for part in parts])
    assert_holds(shards.repartition(2), whole, index=False)
    assert_holds(shards.sort_values("k"), whole.sort_values("k", kind="stable"), index=False)
    assert_holds(shards.select("k").deduplicates(), whole[["k"]].drop_duplicates(), index=False)
    assert_frame_equal(shards.describe("k"), whole[["k"]].describe())
    assert shards.get_null_sum()["total"].tolist() == [2, 4, 4]
    assert shards.max_values("big") == 2**53 + 1


def test_no_rows_keep_their_columns(fake_sc):
    none = FRAME.iloc[:0]
    shards = shards_of(fake_sc, [[], [none], [none]])
    for found in (
        shards.sort_values(7),
        shards.deduplicates(),
        shards.partition_by(7),
        shards.repartition(3),
        shards.sample(0.5),
    ):
        assert_holds(found, none)
    assert list(shards.group_by(7).concat_to_pdf()) == [7, "count"]
    assert_frame_equal(shards.describe(), none.describe())
    assert np.isnan(shards.max_values(7))


def test_sample_draws_from_the_whole(shards):
    drawn = shards.sample_to_pdf(0.25, random_state=1)
    assert len(drawn) == drawn.index.nunique() == 10
    assert_frame_equal(drawn, FRAME.loc[drawn.index])
    assert_frame_equal(drawn, shards.sample_to_pdf(0.25, random_state=1))
    assert set(drawn.index) != set(shards.sample_to_pdf(0.25, random_state=2).index)
    assert (shards.sample_to_pdf(0.3, weights=7)[7] > 0).all()
    assert shards.sample_to_pdf(0.5, axis=1).shape == (40, 2)
    many = shards.sample_to_pdf(200, replace=True, weights="a.b", random_state=0)
    assert len(many) == 8000
    assert many["a.b"].mean() == pytest.approx(np.average(FRAME["a.b"], None, FRAME["a.b"]), 0.02)


def test_assemble_feature_label_cols(shards):
    with_arrays = shards.transform_shard(lambda f: f.assign(v=[[k, -k] for k in f["a.b"]]))
    found = with_arrays.assembleFeatureLabelCols([7, "v"], ["id"]).collect()
    x, y = (np.concatenate([shard[role] for shard in found]) for role in "xy")
    np.testing.assert_array_equal(x, np.column_stack([FRAME[7], FRAME["a.b"], -FRAME["a.b"]]))
    np.testing.assert_array_equal(y, FRAME[["id"]].to_numpy(), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.select("nope"), ArgumentError, "'nope', which is not a column"),
        (lambda s: s["nope"], ArgumentError, "no 'nope'"),
        (lambda s: s.sort_values([7], [True, False]), ArgumentError, "ascending"),
        (lambda s: s.merge(FRAME), ArgumentError, "XShards.partition"),
        (lambda s: s.merge(s, "sideways"), ArgumentError, "how must be"),
        (lambda s: s.select(7).merge(s.select("id")), ArgumentError, "no column in common"),
        (
            lambda s: s.merge(XShards.partition(FRAME.astype(str)), on="id"),
            DataError,
            "text on one side",
        ),
        (lambda s: s.group_by(7, "total"), ArgumentError, "'total'"),
        (lambda s: s.group_by(7, "mean"), DataError, r"avg\(te`xt x\)"),
        (lambda s: s.unique(), ArgumentError, "Series"),
        (lambda s: s[7].describe(), ArgumentError, "of type Series"),
        (lambda s: s.sample(2), ArgumentError, "replace=True"),
        (lambda s: s.sample(1, weights=7), DataError, "a weight above 0"),
        (lambda s: s.assembleFeatureLabelCols([TEXT], []), DataError, "StringIndexer"),
        (lambda s: s.repartition(0), ArgumentError, "at least 1"),
        (lambda s: s[[7, 7]].describe(), DataError, "several columns named 7"),
    ],
)
def test_bad_input(fake_sc, call, error, message):
    with pytest.raises(error, match=message):
        call(XShards.partition(FRAME))
