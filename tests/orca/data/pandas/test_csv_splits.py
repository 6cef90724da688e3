"""Several tasks read one large file, and give what one task would."""

import codecs
import gzip
import io

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from learn.errors import DataError
from orca.data.pandas import read_csv
from tests.orca.data.pandas.helpers import concat_shards

pytestmark = pytest.mark.usefixtures("fake_sc")

NUM_ROWS = 2500  # They are 5 MB, which is two splits.
HEADER = "id,text\n"
ROWS = "".join(f"{n},é{'x' * 2000}\n" for n in range(NUM_ROWS))
TEXT = HEADER + ROWS


def by_pandas(text, **keywords):
    return pd.read_csv(io.StringIO(text), **keywords)


@pytest.mark.parametrize(
    ("content", "keywords"),
    [
        (TEXT, {}),
        (TEXT.replace("\n", "\r\n").rstrip(), {}),
        (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        (codecs.BOM_UTF8 + TEXT.encode(), {"encoding": "cp1252"}),
        ("Title\n\n" + TEXT, {"skiprows": 2}),
        ("sep=;\n" + TEXT.replace(",", ";"), {}),
        ("Title\n" + ROWS, {"skiprows": 1, "names": ["id", "text"]}),
    ],
    ids=["plain", "CRLF", "cp1252", "byte-order mark", "title", "Excel's hint", "no header"],
)
def test_a_large_file_is_read_in_even_splits(save, content, keywords):
    shards = read_csv(save(content), **keywords).collect()
    assert_frame_equal(concat_shards(shards), by_pandas(TEXT))
    # One task would fill a shard of 4 MB first.
    assert [len(shard) for shard in shards] == pytest.approx([NUM_ROWS / 2] * 2, abs=2)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: gzip.compress(text.encode(), compresslevel=0),
    ],
    ids=["UTF-16", "CR", "gzip"],
)
def test_a_file_that_cannot_be_cut_at_line_ends_is_read_whole(save, encode):
    assert_frame_equal(concat_shards(read_csv(save(encode(TEXT))).collect()), by_pandas(TEXT))


@pytest.mark.parametrize(
    "keywords",
    [{"nrows": 3}, {"skiprows": [1]}, {"skipfooter": 1, "engine": "python"}],
    ids=lambda keywords: next(iter(keywords)),
)
def test_positions_count_in_the_whole_file(save, keywords):
    found = concat_shards(read_csv(save(TEXT), **keywords).collect())
    assert_frame_equal(found, by_pandas(TEXT, **keywords))


@pytest.mark.parametrize("on_bad_lines", ["error", "skip"])
def test_a_split_does_not_end_within_a_quoted_field(save, on_bad_lines):
    cell = "7,like a row\n" * 100 + "7,end"
    text = f'{TEXT}1,"{cell}"\n{ROWS}'  # The middle of the file is in that cell.
    found = concat_shards(read_csv(save(text), on_bad_lines=on_bad_lines).collect())
    assert_frame_equal(found, by_pandas(text))


def test_skipped_lines_may_be_longer_than_a_split(save):
    shards = read_csv(save(ROWS + "a,b\n1,2\n"), skiprows=NUM_ROWS).collect()
    assert concat_shards(shards).to_dict("list") == {"a": [1], "b": [2]}


def test_each_split_has_the_column_order_of_its_own_file(save, tmp_path):
    save(HEADER + "-1,x\n", "a.csv")
    save(by_pandas(TEXT)[["text", "id"]].to_csv(index=False), "b.csv")
    assert list(concat_shards(read_csv(tmp_path).collect())["id"]) == list(range(-1, NUM_ROWS))


def test_an_error_in_a_later_split_has_its_line_in_the_file(save):
    with pytest.raises(DataError, match=f"^Line {NUM_ROWS + 2} of"):
        read_csv(save(TEXT + "1,2,3\n"))
