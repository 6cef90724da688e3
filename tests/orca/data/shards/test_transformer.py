import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from learn.errors import ArgumentError, DataError
from orca.data import XShards
from orca.data.transformer import MinMaxScaler, StandardScaler, StringIndexer
from tests.orca.data.shards.samples import LAYOUT_NAMES, LAYOUTS, cut, shards_of

RANDOM = np.random.default_rng(0)
NUMBERS = pd.DataFrame({"a.b": 1e9 + RANDOM.normal(size=40), 3: range(40), "same": 0.1})


def scaled(shards):
    return np.stack(shards.concat_to_pdf()["out"])


def test_string_indexer(fake_sc):
    indexer = StringIndexer(["k", "n"])
    train = pd.DataFrame({"k": ["c", "b", "a", "c", None], "n": [2, 10, 2, 10, 7]})
    shards = XShards.partition(train, 3)
    found = indexer.fit_transform(shards).concat_to_pdf()
    assert found.to_dict("list") == {"k": [1, 3, 2, 1, 0], "n": [2, 1, 2, 1, 3]}
    pd.testing.assert_frame_equal(shards.concat_to_pdf(), train)

    test = XShards.partition(pd.DataFrame({"k": ["a", "new"], "n": [7.0, np.nan]}))
    assert indexer.transform(test).concat_to_pdf().to_dict("list") == {"k": [2, 0], "n": [3, 0]}
    strict = StringIndexer("k", handleInvalid="error")
    strict.fit_transform(XShards.partition(train.dropna()))
    with pytest.raises(DataError, match="'k' has 'new'"):
        strict.transform(test)


@pytest.mark.parametrize("layout", LAYOUT_NAMES)
def test_scalers_use_the_statistics_of_all_shards(fake_sc, layout):
    shards, values = cut(fake_sc, NUMBERS, LAYOUTS[layout]), NUMBERS.to_numpy()[:, :2]
    found = scaled(StandardScaler(True, True, list(NUMBERS), "out").fit_transform(shards))
    assert_allclose(found[:, :2], (values - values.mean(0)) / values.std(0, ddof=1), atol=1e-5)
    assert not found[:, 2].any()
    found = scaled(MinMaxScaler(-1, 3, list(NUMBERS), "out").fit_transform(shards))
    assert_allclose(found[:, :2], (values - values.min(0)) / np.ptp(values, 0) * 4 - 1, atol=1e-9)
    assert (found[:, 2] == 1).all()


def test_scalers_pass_over_nulls_and_keep_their_fit(fake_sc):
    scaler = MinMaxScaler(inputCol="v", outputCol="out")
    shards = shards_of(fake_sc, [[pd.DataFrame({"v": own})] for own in ([2, 4], [None], [6.0])])
    assert_allclose(scaled(scaler.fit_transform(shards)), [[0], [0.5], [np.nan], [1]])
    later = XShards.partition(pd.DataFrame({"v": [10, 0]}))
    assert_allclose(scaled(scaler.transform(later)), [[2], [-0.5]])
    with pytest.raises(DataError, match="2 values in a row, and had 1"):
        scaler.transform(XShards.partition(pd.DataFrame({"v": [[1, 2], [3, 4]]})))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: StringIndexer(3).transform(s), "fit_transform"),
        (lambda s: StandardScaler(inputCol=3, outputCol="o").transform(s), "fit_transform"),
        (lambda s: StringIndexer("nope").fit_transform(s), "not a column"),
        (lambda s: StringIndexer(3).fit_transform(NUMBERS), "XShards.partition"),
        (lambda s: MinMaxScaler(inputCol=3).fit_transform(s), "outputCol"),
        (lambda s: MinMaxScaler(1, 1), "below max"),
    ],
)
def test_bad_input(fake_sc, call, message):
    with pytest.raises(ArgumentError, match=message):
        call(XShards.partition(NUMBERS))


@pytest.mark.slow
def test_results_are_spark_mls(spark):
    from pyspark.ml import feature
    from pyspark.ml.linalg import Vectors

    frame = NUMBERS.assign(k=RANDOM.choice(list("abcdefghij"), 40).tolist(), same=2.0)
    shards = cut(spark.sparkContext, frame, LAYOUTS["even"])
    rows = [(Vectors.dense(row[:3]), row[3]) for row in frame.itertuples(index=False)]
    df = spark.createDataFrame(rows, ["v", "k"])
    for ours, options in [
        (MinMaxScaler, {"min": -1.0, "max": 2.0}),
        (StandardScaler, {}),
        (StandardScaler, {"withMean": True, "withStd": False}),
    ]:
        model = getattr(feature, ours.__name__)(inputCol="v", outputCol="out", **options).fit(df)
        found = ours(inputCol=list(NUMBERS), outputCol="out", **options).fit_transform(shards)
        expected = [row.out.toArray() for row in model.transform(df).collect()]
        assert_allclose(scaled(found), expected, rtol=1e-6, atol=1e-6)
    indexed = feature.StringIndexer(inputCol="k", outputCol="out").fit(df).transform(df)
    found = StringIndexer("k").fit_transform(shards).concat_to_pdf()
    assert found["k"].tolist() == [row.out + 1 for row in indexed.collect()]


@pytest.mark.parametrize(
    ("fitted", "given", "expected"),
    [
        (["1", "2", "A"], [1, 2], [1, 2]),
        (["1", "2", "A"], [2.0, np.nan, 1.5], [2, 0, 0]),
        ([1.0, 2.0], ["2", "2.0", "02"], [2, 2, 0]),
        (["1", "1.0"], [1.0], [2]),
        (["1", "1.0"], [1], [1]),
        (["0", "0", "1", 1, 1], ["1", 1, "0"], [1, 1, 2]),
        (["false", "true"], [True, False], [2, 1]),
        (["0.1"], np.float32([0.1]), [1]),
    ],
)
def test_string_indexer_matches_labels_by_their_text(fake_sc, fitted, given, expected):
    indexer = StringIndexer("k")
    indexer.fit_transform(XShards.partition(pd.DataFrame({"k": fitted}), 1))
    found = indexer.transform(XShards.partition(pd.DataFrame({"k": given}), 1))
    assert found.first()["k"].tolist() == expected
