"""Tests a fitted TabularPreprocessor on rows other than those that it was fitted on."""

import datetime as dt
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from learn.data.decode import gather
from learn.errors import DataError
from tests.learn.data.test_decoded_rows import VECTOR, vector
from tests.learn.preprocessing.helpers import encode, fit

TRAIN = {
    "age": [20, 40],
    "job": ["cook", "nurse"],
    "day": [dt.date(2024, 1, 1), dt.date(2024, 1, 3)],
    "user": [7, 9],
}
ROW = {"age": [50], "job": ["nurse"], "day": [dt.date(2024, 1, 1)], "user": [9]}
FITTED = fit(TRAIN, ids="user")


def inputs_with(**columns):
    inputs = encode(FITTED, ROW | columns)
    return inputs["features"][0].tolist() + inputs["user"].tolist()


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"age": pa.array([50], pa.int32()), "user": pa.array([9], pa.uint8())},
        {"age": [50.0], "user": [9.0]},
        {"age": [Decimal("50.00")], "user": [Decimal("9")]},
        {"job": pa.array(["nurse"], pa.large_string())},
        {"job": pa.array(["nurse"], pa.string_view())},
        {"job": pa.array(["nurse"]).dictionary_encode()},
        {"day": pa.array([dt.datetime(2024, 1, 1)], pa.timestamp("ns"))},
        {"day": ["2024-01-01"]},
        {"other": [{"never": "read"}]},
    ],
)
def test_the_type_in_which_a_value_comes_makes_no_difference(columns):
    assert inputs_with(**columns) == [2, 0, 0, 1, -1, 2]


@pytest.mark.parametrize("nulls", [pa.nulls(1), pa.nulls(1, pa.string()), pa.array([np.nan])])
def test_a_column_of_nulls_may_have_any_type(nulls):
    assert inputs_with(**dict.fromkeys(ROW, nulls)) == [0, 1, 0, 0, 0, 0]


def test_unseen_values_are_the_unknown_category():
    assert inputs_with(job=["pilot"], user=[8]) == [2, 1, 0, 0, -1, 0]


def test_a_fractional_category_is_the_same_in_every_float_type():
    values = [0.1, 4.3, 2.0**40]
    narrow = np.array(values, np.float32)
    forms = [values, narrow, narrow.astype(np.float64), [Decimal(str(x)) for x in values]]
    for trained in forms:
        fitted = fit({"size": trained}, one_hot="size")
        assert fitted.vocabularies["size"].to_pylist() == values
        for later in forms:
            assert encode(fitted, {"size": later})["features"].argmax(1).tolist() == [1, 2, 3]
    close = [0.1, 0.1 + 1e-12]
    assert fit({"size": close}, one_hot="size").vocabularies["size"].to_pylist() == close


def test_a_column_that_did_not_vary_in_training_never_reaches_the_model():
    empty = {name: pa.nulls(2) for name in ("x", "job", "id")}
    fitted = fit({"year": [2024, 2024], **empty}, one_hot="job", ids="id")
    inputs = encode(fitted, {"year": [1e9], "x": ["a"], "job": ["a"], "id": [3]})
    assert inputs["features"].tolist() == [[0, 0, 1]] and inputs["id"].tolist() == [0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"age": ["50"]}, "'age' has the type string, but it held whole numbers"),
        ({"job": [3]}, "'job' has the type int64, but it held text"),
        ({"user": ["9"]}, "'user' has the type string"),
        ({"day": [19723]}, "'day' has the type int64, but it held dates"),
        ({"day": ["soon"]}, "'day' cannot be read as dates"),
        ({"age": [-np.inf]}, "'age' has infinite values"),
        ({"user": [float(2**53 + 1)]}, "'user' holds ids as floats"),
        ({"user": pa.array([2**24], pa.float32())}, "'user' holds ids as floats"),
    ],
)
@pytest.mark.parametrize("fitted", [FITTED, FITTED.for_checks()], ids=["whole", "for_checks"])
def test_a_wrong_column_is_named(fitted, columns, message):
    with pytest.raises(DataError, match=message):
        encode(fitted, ROW | columns)


def test_a_missing_column_is_named():
    with pytest.raises(DataError, match="no column 'job'"):
        encode(FITTED, {name: ROW[name] for name in ROW if name != "job"})


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "GMT+09:00", "GMT+9", "UTC+0900"])
@pytest.mark.parametrize("is_fitted_with_zone", [True, False])
def test_a_time_without_a_zone_is_read_in_the_zone_of_the_fit(zone, is_fitted_with_zone):
    local = pd.Series(pd.to_datetime(["2024-01-01 09:00", "2024-01-01 11:00"]))
    utc = local.dt.tz_localize("Asia/Tokyo").dt.tz_convert("UTC")
    if is_fitted_with_zone:
        fitted = fit({"t": pa.array(utc).cast(pa.timestamp("us", zone))})
    else:
        fitted = fit({"t": local}, time_zone=zone)
    assert fitted.statistics["t"].mean == dt.datetime(2024, 1, 1, 1, tzinfo=dt.UTC).timestamp()
    texts = ["2024-01-01T00:00:00Z", "2024-01-01T03:00:00+01:00"]
    for times in (local, local.dt.as_unit("s"), utc, utc.dt.tz_convert("America/Lima"), texts):
        assert encode(fitted, {"t": times})["features"].tolist() == [[-1], [1]]


def test_many_sliced_rows_are_standardised_in_their_order():
    values = np.random.default_rng(0).normal(size=(2, 70_001))
    values[values > 2] = np.nan
    table = pa.table(pd.DataFrame({"a": values[0], "b": values[1]}))[1:]
    kept = values[:, 1:].T
    expected = np.nan_to_num((kept - np.nanmean(kept, 0)) / np.nanstd(kept, 0))
    np.testing.assert_allclose(encode(fit(table), table)["features"], expected, atol=1e-12)


def test_arrays_and_vectors_are_passed_on_and_can_stand_for_each_other():
    dense = np.eye(9)[:2] * 5
    vectors = pa.array([vector(row, sparse=True) for row in dense], VECTOR)
    fitted = fit({"a": [1, 3], "v": vectors, "job": ["x", "x"]})
    expected = np.column_stack([[-1, 1], dense, [0, 0], [1, 1]])
    for column in (vectors, dense.tolist()):
        inputs = encode(fitted, {"a": [1, 3], "v": column, "job": ["x", "x"]})
        np.testing.assert_array_equal(inputs["features"], expected)


def test_arrays_are_checked_as_they_are_without_a_preprocessor():
    fitted = fit({"v": [[1.0, 2.0]]})
    for column, message in [
        ([[1.0]], "lengths 1 and 2"),
        ([[1.0, None]], "nulls inside"),
        ([[1.0, np.nan]], "allow_nan=True"),
        ([[1, 2**24 + 1]], "float32 would round"),
        ([1.0], "held flat arrays"),
    ]:
        with pytest.raises(DataError, match=f"'v'.*{message}"):
            encode(fitted, {"v": column}, "float32")
    assert np.isnan(encode(fitted, {"v": [[1.0, np.nan]]}, allow_nan=True)["features"][0, 1])


def test_a_wide_one_hot_column_is_expanded_only_for_a_batch():
    table = pa.table({"city": [f"{n % 1000:03}" for n in range(20_000)]})
    fitted = fit(table)
    tracemalloc.start()
    try:
        window = fitted.encode_features(table, np.dtype("float32"))["features"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * len(table)
    assert gather(window, np.array([19_999, 5])).argmax(axis=1).tolist() == [1000, 6]


def test_text_labels_are_numbered_in_sorted_order_and_others_are_left_alone():
    fitted = fit({"x": [1, 2, 3], "y": ["no", "yes", "maybe"], "z": [7, 8, 9]}, ["y", "z"])
    assert fitted.class_names["y"].to_pylist() == ["maybe", "no", "yes"]
    labels = fitted.encode_labels(pa.table({"z": [5, 9], "y": ["yes", "maybe"]}))
    assert labels.to_pydict() == {"z": [5, 9], "y": [2, 0]}
    with pytest.raises(DataError, match=r"label column 'y' has the value 'never'.*'maybe', 'no'"):
        fitted.encode_labels(pa.table({"y": ["no", "never"]}))
    with pytest.raises(DataError, match="label column 'y' has null values"):
        fitted.encode_labels(pa.table({"y": ["no", None]}))


def jobs(*values):
    return {name: column * len(values) for name, column in ROW.items()} | {"job": list(values)}


def test_a_column_of_unknown_values_gets_one_warning():
    fitted = fit(TRAIN, ids="user")
    with pytest.warns(UserWarning, match="'job'.*have ' nurse', .* knows 'nurse'") as caught:
        for _ in range(2):
            encode(fitted, jobs(None, *[" nurse"] * 100))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_nulls_ids_and_some_unknown_values_get_no_warning():
    fitted = fit(TRAIN, ids="user")
    encode(fitted, jobs(*["judge"] * 99, *[None] * 200))
    encode(fitted, jobs(*["judge"] * 190, *["cook"] * 10) | {"user": [1] * 200})
    encode(fitted.for_checks(), jobs(*["cook"] * 200))
