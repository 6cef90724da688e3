import gzip
import json

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from learn.errors import ArgumentError, DataError
from tests.orca.data.pandas.helpers import read_json

pytestmark = pytest.mark.usefixtures("mode")

ROWS = [
    {"id": 1, "name": "Zoë", "score": 1, "tags": ["a"]},
    {"id": 2, "name": "007", "score": 2, "tags": []},
    {"id": 3, "name": "a\u2028b", "score": 0.25, "tags": ["b", "c"]},
]
FRAME = pd.DataFrame(ROWS)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "lines": LINES,
    "byte-order mark, CRLF, blank lines": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "UTF-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_gives_the_clean_files_frame(save, form):
    path = save(SAVED[form])
    assert_frame_equal(read_json(path), FRAME)
    assert_frame_equal(read_json(save(LINES)), pd.read_json(path, lines=True))


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_one_object_needs_its_orient(save, orient):
    path = save(FRAME.to_json(orient=orient))
    with pytest.raises(DataError, match=f"'{orient}'"):
        read_json(path)
    assert_frame_equal(read_json(path, orient=orient), FRAME)


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_row_labels_are_kept(save, orient):
    labelled = FRAME.set_axis(["x", "y", "z"])
    frame = read_json(save(labelled.to_json(orient=orient)), orient=orient)
    assert_frame_equal(frame, labelled.reset_index())


def test_half_an_emoji_is_kept_and_no_rows_are_an_error(save):
    assert read_json(save('{"a": "x"}\n' * 2 + r'{"a": "\ud83d"}'))["a"][2] == "\ud83d"
    with pytest.raises(DataError, match="no data"):
        read_json(save("[]"))


def test_other_layouts(save):
    table = save(FRAME.to_json(orient="table", index=False))
    assert_frame_equal(read_json(table, orient="table"), FRAME)
    assert read_json(save('{"a": [1]}'), orient="records").to_dict("list") == {"a": [[1]]}
    with pytest.raises(DataError, match="orient='values'"):
        read_json(save("[[1, 2], [3, 4]]"))
    assert read_json(save("[[1, 2], [3, 4]]"), orient="values").values.tolist() == [[1, 2], [3, 4]]
    assert_frame_equal(read_json(save(LINES), orient="columns", lines=True), FRAME)


@pytest.mark.parametrize("line", ['{"id": 4', "17", '{"id": 4, "id": 5}', "{'id': 4}"])
def test_a_malformed_line_is_named(save, line):
    path = save(LINES + line)
    with pytest.raises(DataError, match=r"Line 4 .*on_bad_lines='skip'"):
        read_json(path)
    assert_frame_equal(read_json(path, on_bad_lines="skip"), FRAME)


def test_values_over_several_lines(save):
    path = save(SAVED["indented objects"])
    with pytest.raises(DataError, match="lines=False"):
        read_json(path, lines=True)
    assert_frame_equal(read_json(path, lines=False), FRAME)
    with pytest.raises(DataError, match="not valid JSON at line"):
        read_json(save(SAVED["indented array"][:-9]))


def test_other_encodings_are_asked_for(save):
    path = save('{"a": "é"}\n'.encode("cp1252"))
    with pytest.raises(DataError, match="encoding='cp1252'"):
        read_json(path)
    assert read_json(path, encoding="cp1252")["a"][0] == "é"


def test_types_are_settled_over_all_rows(save):
    big = 2**53 + 1
    rows = [{"a": big, "b": 1}, {"a": 1, "b": 2}, {"b": "x", "c": True}, {"b": 3, "d": "y"}]
    frame = read_json(save(json.dumps(rows)))
    assert frame["a"].tolist() == [big, 1, pd.NA, pd.NA]
    assert frame["b"].tolist() == [1, 2, "x", 3]
    assert frame["c"].isna().tolist() == [True, True, False, True]
    assert frame["d"].dtype == pd.Series(["y"]).dtype


def test_a_large_integer_among_fractions_is_not_rounded(save):
    save(json.dumps([{"a": 2**53 + 1}, {"a": 1}]), "data/a.json")
    path = save(json.dumps([{"a": 0.5}]), "data/b.json").parent
    with pytest.raises(DataError, match=r"dtype=\{'a': str\}"):
        read_json(path)
    assert read_json(path, dtype={"a": str})["a"].tolist() == [str(2**53 + 1), "1", "0.5"]
    assert read_json(path, dtype={"a": float})["a"].dtype == float


def test_all_shards_have_the_same_categories(save):
    frame = read_json(save(LINES), dtype={"name": "category"})
    assert list(frame["name"].cat.categories) == sorted(FRAME["name"])
    assert list(frame["name"]) == list(FRAME["name"])


def test_columns_are_chosen_and_converted(save):
    frame = read_json(save(LINES), usecols=["id", "score"], dtype={2: "float32"}, index_col="id")
    assert_frame_equal(frame, FRAME.set_index("id")[["score"]].astype("float32"))
    with pytest.raises(DataError, match="'score' cannot be int"):
        read_json(save(LINES), dtype={"score": int})
    with pytest.raises(ArgumentError, match="does not take date_unit"):
        read_json(save(LINES), date_unit="s")
    dates = read_json(save('{"a": "2024-01-02"}'), convert_dates=["a"])
    assert dates["a"][0] == pd.Timestamp(2024, 1, 2)


@pytest.mark.parametrize("form", SAVED)
def test_names_rename_the_columns_in_order(save, form):
    names = ["id", "who", "points", "labels"]
    assert_frame_equal(read_json(save(SAVED[form]), names=names), FRAME.set_axis(names, axis=1))


def test_names_follow_the_keys_and_not_their_places_in_a_row(save, tmp_path):
    save('{"z": 1, "a": 9007199254740993}\n{"a": 2, "z": 2}\n', "data/day=1/rows.json")
    save('{"m": 0.5, "a": "x"}\n{"z": 4}\n', "data/day=2/rows.json")
    options = {"usecols": ["first", "second", "day"], "dtype": {"first": "float32"}}
    found = read_json(tmp_path / "data", names=["first", "second", "third"], **options)
    assert list(found) == ["first", "second", "day"]
    assert found["first"].dtype == "float32"
    assert found["first"].fillna(0).tolist() == [1, 2, 0, 4]
    assert found["second"][:3].tolist() == [9007199254740993, 2, "x"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a", "b"], r"2 names for the 4 columns \['id', 'name'"),
        (["a", "a", "b", "c"], "no name twice"),
        (["name", "id", "a", "b"], "rename the column 'id' to 'name'"),
    ],
)
def test_names_that_do_not_fit_are_refused(save, names, message):
    with pytest.raises(ArgumentError, match=message):
        read_json(save(LINES), names=names)
