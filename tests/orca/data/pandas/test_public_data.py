"""Compares read_csv with plain pandas on every file of the public data sets."""

from pathlib import Path

import pandas as pd
import pytest

from learn.errors import DataError
from orca.data.pandas import read_csv
from tests.orca.data.pandas.helpers import concat_shards

DATA = Path(__file__).parents[5] / "shared" / "data"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data"),
    pytest.mark.usefixtures("spark", "backend"),
]

ADULT = {"header": None, "skipinitialspace": True, "na_values": "?"}
TABLES = {
    "adult/adult.data": (32_561, ADULT),
    "adult/adult.test": (16_281, ADULT | {"skiprows": 1}),
    "california_housing/housing.csv": (20_640, {}),
    "mnist_5k/mnist_5k.csv.gz": (5_000, {"header": None}),
    "movietweetings_100k/movies.dat": (10_506, {"header": None, "sep": "::"}),
    "movietweetings_100k/ratings.dat": (100_000, {"header": None, "sep": "::"}),
    "sms_spam/SMSSpamCollection": (5_574, {"header": None, "sep": "\t", "quoting": 3}),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_what_pandas_reads(name):
    rows, keywords = TABLES[name]
    engine = "python" if name.endswith(".dat") else "c"
    expected = pd.read_csv(DATA / name, engine=engine, **keywords).rename(columns=str)
    found = concat_shards(read_csv(DATA / name, **keywords).collect()).rename(columns=str)
    is_equal = len(found) == rows and found.equals(
        expected
    )  # A failure must not print the SMS texts.
    assert is_equal


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("adult/adult.data", {}, "header=None"),
        ("adult/adult.test", {"header": None}, "skiprows=1"),
        ("mnist_5k/mnist_5k.csv.gz", {}, "header=None"),
        ("movietweetings_100k/ratings.dat", {"header": None}, "sep='::'"),
        ("sms_spam/SMSSpamCollection", {"header": None, "sep": "\t"}, "quoting=3"),
        ("adult/adult.names", {}, None),
        ("movietweetings_100k/LICENSE", {}, None),
        ("sms_spam/readme", {}, None),
        ("SOURCES.md", {}, None),
    ],
)
def test_a_quirk_or_prose_is_not_read_in_silence(name, keywords, message):
    with pytest.raises(DataError, match=message):
        read_csv(DATA / name, **keywords)
