import codecs
import gzip
import io
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal

from learn.errors import ArgumentError, DataError
from tests.orca.data.pandas.helpers import read_csv

pytestmark = pytest.mark.usefixtures("mode")

CLEAN = 'id,name,score\n1,Zoë,1.5\n2,"say ""hi""",\n3,"two\nlines",1200.25\n4,C:\\temp,7\n'
HEADER, BODY = CLEAN.split("\n", 1)


def by_pandas(text=CLEAN, **keywords):
    return pd.read_csv(io.StringIO(text), **keywords)


SAVED = {
    "clean": CLEAN,
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-32": CLEAN.encode("utf-32"),
    "CRLF": by_pandas().to_csv(index=False, lineterminator="\r\n"),
    "CR": CLEAN.replace("\n", "\r").replace("two\r", "two\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "two colons": CLEAN.replace(",", "::"),
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": f"\n,,\n{HEADER}\n\n  \n{BODY},,\n\n",
    "no last line end": CLEAN.rstrip(),
    "separators at line ends": re.sub(r"(?<!two)\n", ",\n", CLEAN),
    "last gaps left out": CLEAN.replace('",\n', '"\n'),
    "header again": CLEAN.replace("3,", f"\ufeff{HEADER}\n3,"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_gives_the_clean_files_frame(save, form):
    assert_frame_equal(read_csv(save(SAVED[form])), by_pandas())


# Each case has a file, what its error must say, and the arguments that the error recommends.
AMBIGUOUS = {
    "title": ("Scores\n\n" + CLEAN, "skiprows=2", {"skiprows": 2}),
    "padded title": ("Scores,,\nAs of,May,\n,,\n" + CLEAN, "skiprows=3", {"skiprows": 3}),
    "title and semicolons": ("A, B\n" + CLEAN.replace(",", ";"), "skiprows=1", {"skiprows": 1}),
    "footer": (CLEAN + "\nSource: us\n", "Line 8 .*skipfooter=1", {"skipfooter": 1}),
    "note": (CLEAN.replace("2,", "# hm\n2,"), "Line 3 .*comment='#'", {"comment": "#"}),
    "long row": (CLEAN + "5,a,b,1\n", "Line 7 .*on_bad_lines='skip'", {"on_bad_lines": "skip"}),
    "long row, cut": (CLEAN[:-1] + ",x\n", "on_bad_lines='fit'", {"on_bad_lines": "fit"}),
    "cp1252": (CLEAN.encode("cp1252"), "1,Zo.*encoding='cp1252'", {"encoding": "cp1252"}),
    "no mark": (CLEAN.replace("ë", "\u0151").encode("utf-16-le"), "utf-16-le", None),
    "backslashes": (
        CLEAN.replace('""hi""', r"\"hi\"").replace("C:\\", "C:\\\\"),
        "escapechar='",
        {"escapechar": "\\"},
    ),
    "decimal commas": (CLEAN.replace(",", ";").replace(".", ","), "decimal=','", {"decimal": ","}),
    "thousands": (CLEAN.replace("1200.25", '"1,200.25"'), "thousands=','", {"thousands": ","}),
    "both": (
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        r"decimal=',', thousands='\.'",
        {"decimal": ",", "thousands": "."},
    ),
    "spaces": (CLEAN.replace(",", ", "), "skipinitialspace=True", {"skipinitialspace": True}),
    "no-break spaces": (
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1\u202f200"),
        "decimal=',', thousands=' '",
        {"decimal": ",", "thousands": " "},
    ),
    "JSON": ('{"a": 1, "b": 2}\n', "read_json", None),
    "unclosed quote": (CLEAN + '5,"x,1\n6,y,2\n', "line 7 .*never closed", None),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "cut short", None),
    "workbook": (b"PK\x03\x04\x14\0\0\0", "Excel", None),
    "Parquet": (by_pandas().to_parquet(), "read_parquet", None),
    "blank": ("\n\n", "no data", None),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_names_the_cause_and_an_argument_that_works(save, form):
    content, message, remedy = AMBIGUOUS[form]
    with pytest.raises(DataError, match=message):
        read_csv(save(content))
    if remedy:
        assert_frame_equal(read_csv(save(content), **remedy), by_pandas())


BIG = 2**53 + 1


@pytest.mark.parametrize(
    ("content", "first", "message", "remedy"),
    [
        ('a,b\n"x,1\ny,2\n', {}, "quoting=3", {"quoting": 3}),
        ('a,b\n"x" y,1\n', {}, "quoting=3", {"quoting": 3}),
        ("1,2\n3,4\n", {}, "header=0", {"header": 0}),
        ("alice,34,1.5\nbob,35,2.5\n", {}, "header=0", {"header": 0}),
        ("alice,34,1.5\nbob,35,2.5\n", {}, "names=", {"names": list("abc")}),
        ("alice,1990\nbob,1985\n", {}, "names=", {"names": list("ab")}),
        ("alice,0\nbob,1\n", {}, "names=", {"names": list("ab")}),
        ("2020-01-01,x\n2020-01-02,y\n", {}, "names=", {"names": list("ab")}),
        ("a,b\nr1,1,2\n", {}, "index_col=0", {"index_col": 0}),
        ("a,b\nr1,x,y\nr2,z,w\n", {"header": 0}, "index_col=0", {"index_col": 0}),
        ("genres\nA|B\nC|D\n", {}, "sep=','", {"sep": ","}),
        (
            "T\na|b\n1|2\n3|4\n5|6\nEnd\n",
            {},
            "skiprows=1",
            {"sep": "|", "skiprows": 1, "nrows": 3, "on_bad_lines": "skip"},
        ),
        ("a b\n1  2\n3  4\n", {"sep": " "}, r"sep=r'\\s\+'", {"sep": r"\s+"}),
        ("1,x\n3,x\n", {}, "names=", {"names": ["a", "b"]}),
        ("a,b\n1,2\n", {"names": ["a", "b"]}, "header=0", {"header": 0, "names": ["a", "b"]}),
        ("a;b,c\n1;x,3\n", {}, "sep=',' or sep=';'", {"sep": ";"}),
        ("a;b\n1;2\n", {"sep": ","}, r"names=\['text'\]", {"sep": ",", "names": ["text"]}),
        ("a, b\n1, x\n", {}, "skipinitialspace=True", {"skipinitialspace": True}),
        ("a, b\n1, x\n", {}, "skipinitialspace=False", {"skipinitialspace": False}),
        ("a b\n1  2\n3 4\n", {}, r"sep=r'\\s\+'", {"sep": r"\s+"}),
        ("a,,\nx,y,z\nu,v,w\n", {}, "header=0", {"header": 0}),
        ("a,b\n1,2,3\n4,5,6\n", {}, "names for all", {"header": 0, "names": list("abc")}),
        (
            "T,,\n1,2,3\n",
            {"names": list("abc")},
            "skiprows=0",
            {"names": list("abc"), "skiprows": 0},
        ),
        ('a,b\n"1,5",1\n', {}, "dtype={'a': str}", {"dtype": {"a": str}}),
        (f"a\n{BIG}\n0.5\n", {}, "dtype={'a': str}", {"dtype": {"a": str}}),
        (f"a\n{BIG}\n1\n0.5\n", {}, "dtype={'a': float}", {"dtype": {"a": float}}),
        ("a,b\n1,2\n,3\n", {"dtype": int}, "'a' .*'Int64'", {"dtype": "Int64"}),
        ("a\n1\n?\n", {"dtype": float}, "na_values", {"dtype": float, "na_values": ["?"]}),
        ("a\n300\n", {"dtype": "int8"}, "'a' cannot be int8", {"dtype": "int16"}),
        (b"a\nx\xff\n", {}, "encoding_errors='replace'", {"encoding_errors": "replace"}),
        ("a\nx\n".encode("utf-16-le"), {}, "'utf-16-le'", {"encoding": "utf-16-le"}),
        (
            "a\n01/02/2024\n02/02/2024\n13/02/2024\n",
            {"parse_dates": ["a"]},
            "date_format='%d/%m/%Y'",
            {"parse_dates": ["a"], "date_format": "%d/%m/%Y"},
        ),
    ],
)
def test_a_remedy_gives_what_pandas_does_with_it(save, content, first, message, remedy):
    path = save(content)
    with pytest.raises(DataError, match=message):
        read_csv(path, **first)
    assert_frame_equal(read_csv(path, **remedy), pd.read_csv(path, **remedy))


@pytest.mark.parametrize(
    "keywords",
    [
        {"usecols": ["score", "id"]},
        {"usecols": [0, 2], "dtype": {2: "float32"}},
        {"usecols": lambda name: name != "id"},
        {"header": 0, "names": ["a", "b", "c"]},
        {"header": 0, "names": ["a", "c"], "usecols": [0, 2]},
        {"header": 1, "names": ["a", "b", "c"]},
        {"skiprows": [1, 2]},
        {"skiprows": lambda line: line == 1},
        {"dtype": str},
        {"dtype": {"id": "int8", "name": "category"}},
        {"index_col": "id"},
        {"index_col": [0, 1]},
        {"nrows": 3},
        {"na_values": {"id": [4]}},
        {"keep_default_na": False},
        {"converters": {"name": str.upper}},
        {"delimiter": ",", "engine": "c", "low_memory": False, "encoding": None},
        {"dtype_backend": "numpy_nullable"},
        {"dtype_backend": "pyarrow"},
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_pandas_keywords_work_as_in_pandas(save, keywords):
    assert_frame_equal(read_csv(save(CLEAN), **keywords), by_pandas(**keywords))


@pytest.mark.parametrize(
    "column",
    [
        "1 2 3 4.5",
        "1 2 NA NA",
        "007 1.50 x y",
        "NA NA x y",
        "True False NA NA",
        "True False 1 2",
        f"1 2 {2**63} 4",
        f"{BIG} 1 2 3",
        "1e300 1 2 3",
        "1 2 3 4 5 6 A1 B2 C/3 D4 E5",
        "0 1 2 3+ " * 3,
        "2 3 4 5more " * 3,
    ],
)
def test_types_are_those_of_one_read(save, column):
    text = "a,b\n" + "".join(f"{value},0\n" for value in column.split())
    assert_frame_equal(read_csv(save(text)), by_pandas(text))


@pytest.mark.parametrize("values", [[BIG, None, 1, 2], [BIG, 1, None, None], [-BIG, 1, None, 2]])
def test_large_integers_with_gaps_stay_exact(save, values):
    text = "a,b\n" + "".join(f"{'' if value is None else value},0\n" for value in values)
    assert_series_equal(read_csv(save(text))["a"], pd.Series(pd.array(values, "Int64"), name="a"))


@pytest.mark.parametrize("values", [[2**70, 1, 2, 3], [2**63, "", 1, 2], [2**63, 1, -1, 2]])
def test_integers_beyond_int64_are_read_exactly(save, values):
    frame = read_csv(save("a,b\n" + "".join(f"{value},0\n" for value in values)))
    assert list(map(str, frame["a"].fillna(""))) == list(map(str, values))


def test_fractions_with_another_decimal_point_are_refused(save):
    with pytest.raises(DataError, match="check decimal"):
        read_csv(save("a;b\n1;0\n2;0\n3.5;0\n"), decimal=",")


def test_a_file_may_begin_with_two_byte_order_marks(save):
    assert_frame_equal(read_csv(save("\ufeff\ufeff" + CLEAN)), by_pandas())


def test_parsed_dates_take_a_requested_dtype_of_dates(save):
    kind = "datetime64[s, UTC]"
    frame = read_csv(save("a,b\n2024-01-02,1\n"), parse_dates=["a"], dtype={"a": kind})
    assert frame["a"].dtype == kind


def test_a_word_among_numbers_is_refused(save):
    path = save("a\n1\n2\n3\n#DIV/0!\n")
    with pytest.raises(DataError, match=r"na_values=\['#DIV/0!'\].*dtype=.'a': str"):
        read_csv(path)
    assert read_csv(path, na_values=["#DIV/0!"])["a"].sum() == 6
    assert read_csv(path, dtype={"a": str})["a"][0] == "1"
    assert read_csv(save("a\nkg\n1\n2\nTotal\n"), skiprows=[1], skipfooter=1)["a"].sum() == 3


@pytest.mark.parametrize("typo", ["1.2.3", "12O", "5 kg"])
def test_a_typing_error_among_numbers_is_not_taken_for_a_code(save, typo):
    with pytest.raises(DataError, match=f"mostly numbers.*'{typo}'"):
        read_csv(save(f"a,b\n1,0\n2,0\n{typo},0\n3,0\n"))


@pytest.mark.parametrize(
    ("column", "example"),
    [
        ([*range(90), *(f"{n}k" for n in range(1, 7))], "1k"),
        ([*range(90), *["3+"] * 5], "3+"),
        ([0, 1] * 20 + ["Total"], "Total"),
        ([0, 1, 2, 0, "3+", "?"] * 5, "?"),
        *(([0, 1, odd] * 5, odd) for odd in ("?", "-", "missing", "n.a.", "#DIV/0!", "$5")),
    ],
)
def test_numbers_with_units_or_gaps_are_not_taken_for_categories(save, column, example):
    with pytest.raises(DataError, match="mostly numbers") as raised:
        read_csv(save("a,b\n" + "".join(f"{value},0\n" for value in column)))
    assert f"such as {example!r}" in str(raised.value)


def test_amounts_are_refused(save):
    path = save("a\n$1.50\n$2\n")
    with pytest.raises(DataError, match="converters="):
        read_csv(path)
    assert read_csv(path, converters={"a": lambda text: float(text[1:])})["a"].sum() == 3.5


@pytest.mark.parametrize("negative", ["\u2212{}", "({})", "{}-"])
def test_negative_numbers_that_pandas_takes_for_text_are_refused(save, negative):
    cells = (negative.format(number) for number in (122.23, 122.5, 7))
    with pytest.raises(DataError, match=r"mostly numbers.*122\.23.*converters="):
        read_csv(save("a,b\n" + "".join(f"{cell},0\n" for cell in cells)))


def test_dates_have_one_type_whatever_a_shard_holds(save):
    text = "a,b\n,1\n,2\n2024-01-01T01:00+01:00,3\n2024-01-02T01:00+01:00,4\n"
    assert_frame_equal(read_csv(save(text), parse_dates=["a"]), by_pandas(text, parse_dates=["a"]))


def test_every_shard_reads_dates_in_the_format_of_the_first(save):
    text = "a\n13/01/2024\n14/01/2024\n01/02/2024\n"
    assert list(read_csv(save(text), parse_dates=["a"])["a"].dt.month) == [1, 1, 2]


def test_sparks_spellings_work(save):
    path = save("a||b\n'x||\\'y'||?\n#no\nz ||2\n1||2||3\n")
    frame = read_csv(
        path,
        sep="||",
        quote="'",
        escape="\\",
        nullValue="?",
        comment="#",
        mode="DROPMALFORMED",
        multiline=True,
        header=True,
        ignoreTrailingWhiteSpace=True,
    )
    assert_frame_equal(frame, pd.DataFrame({"a": ["x||'y", "z"], "b": [None, 2]}))


def test_runs_of_spaces_separate(save):
    text = ' a   b\n 1 "x  y"\n22   z\n'
    assert_frame_equal(read_csv(save(text), sep=r"\s+"), by_pandas(text, sep=r"\s+"))


@pytest.mark.parametrize("mode", [("spark", None), ("pandas", None)], indirect=True)
def test_columns_with_no_header_are_numbered(save, mode):
    names = ["0", "1", "2"] if mode == "spark" else [0, 1, 2]
    assert_frame_equal(read_csv(save(BODY), header=None), by_pandas(BODY, names=names))


def test_squeeze_gives_a_series(save):
    assert_series_equal(read_csv(save(CLEAN), usecols=["id"], squeeze=True), by_pandas()["id"])


def test_a_header_alone_gives_its_columns(save):
    assert list(read_csv(save("a,b,a\n"), usecols=[0, 2]).columns) == ["a", "a.1"]


def test_rows_of_gaps_can_be_kept(save):
    text = "a,b\n1,2\n,\n3,4\n"
    assert_frame_equal(read_csv(save(text), skip_blank_lines=False), by_pandas(text))


def test_a_bad_byte_deep_in_a_file_is_shown_with_its_row(save):
    path = save(b"a,b\n" + b"1,text\n" * 600 + b"2,caf\xe9\n")
    with pytest.raises(DataError, match=r"2,caf\\xe9.*encoding="):
        read_csv(path)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"chunksize": 2}, "does not take chunksize"),
        ({"skiprow": 2}, "Did you mean skiprows"),
        ({"quoting": 2}, "quoting"),
        ({"header": [0, 1]}, "header"),
        ({"sep": ",", "delimiter": ";"}, "sep and delimiter"),
        ({"encoding": "nope"}, "encoding='nope'"),
        ({"usecols": ["ID"]}, "usecols has 'ID'.*'id'"),
        ({"dtype": {"id": "whole"}}, "'whole'"),
        ({"index_col": "x"}, "index_col has 'x'"),
        ({"decimal": ",,"}, "decimal"),
        ({"dateFormat": "d/M/y", "decimal": ","}, "dateFormat"),
    ],
)
def test_a_keyword_that_cannot_work_is_refused_by_name(save, keywords, message):
    with pytest.raises((ArgumentError, DataError), match=message):
        read_csv(save(CLEAN), **keywords)


def test_whatever_pandas_writes_comes_back(save):
    cell = st.text(st.sampled_from(list('ab1 ,;"\\\n\r#é')), max_size=4)

    @settings(max_examples=25)
    @given(st.lists(st.tuples(cell, cell), min_size=1, max_size=4))
    def check(rows):
        text = (
            pd.DataFrame(rows, columns=["x", "y"])
            .assign(z=1)
            .to_csv(index=False, lineterminator="\r\n")
        )
        assert_frame_equal(read_csv(save(text), dtype=str), by_pandas(text, dtype=str))

    check()


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("0,1\n0,1\n1,1\n0,1\n5,2\n", {}),
        ("y,n\nn,n\ny,n\n", {"header": 0}),
        ("a b c\n1  3\n4 5.0 6\n", {"sep": " "}),
        ("country,2019,2020\nPeru,1,2\nChad,3,4\n", {}),
        ("id,0.5,0.9\n1,0.2,0.3\n", {}),
        ("word,0,1,2\nx,0.1,0.2,0.3\n", {}),
        ("genres\nA|B\nC|D\nE|F\nG\n", {}),
        ("genres\nA|B\nC|D\n", {"header": 0}),
        ("a,b\nr1,1,2\nr2,3,4\nr3,5,6\n", {"index_col": 0}),
    ],
)
def test_a_sound_file_that_resembles_a_faulty_one_is_read(save, text, keywords):
    assert_frame_equal(read_csv(save(text), **keywords), by_pandas(text, **keywords))


@pytest.mark.parametrize("kind", ["datetime64[ns]", "datetime64[s, UTC]", "timedelta64[ns]"])
def test_dtype_may_be_one_of_times(save, kind):
    cells = [None, None, "1 day" if kind.startswith("time") else "2020-01-02"]
    path = save(pd.DataFrame({"a": cells, "b": 1}).to_csv(index=False))
    found = read_csv(path, dtype={"a": kind})["a"]
    assert_series_equal(found, pd.Series(cells, dtype=kind, name="a"))


@pytest.mark.parametrize("key", ["absent", 5])
def test_a_dtype_for_no_column_is_refused(save, key):
    with pytest.raises(ArgumentError, match=f"dtype has {key!r}, which is not a column"):
        read_csv(save(CLEAN), dtype={"id": float, key: int})
