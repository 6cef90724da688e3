import pytest

from learn.errors import ArgumentError, DataError
from tests.orca.data.pandas.helpers import read_csv

pytestmark = pytest.mark.usefixtures("mode")


def test_a_folder_gives_its_data_files_by_name(save, tmp_path):
    for name in ("_SUCCESS", ".hidden", "b.csv.crc", "_temporary/0/x.csv"):
        save("not,data\n", name)
    for name, text in {
        "c": "x\n3\n",
        "a": "\n",
        "b *[1],.csv": "x\n1\n2\n",
        "d": "",
        "e": "x",
    }.items():
        save(text, name)
    assert list(read_csv(tmp_path)["x"]) == [1, 2, 3]
    assert list(read_csv([tmp_path / "c", str(tmp_path / "b *[1],.csv")])["x"]) == [1, 2, 3]


def test_no_data_is_an_error(save, tmp_path):
    save("", "_SUCCESS")
    with pytest.raises(DataError, match="holds no data"):
        read_csv(tmp_path)
    with pytest.raises(DataError, match=r"no file or folder .*never a pattern"):
        read_csv(tmp_path / "*.csv")
    with pytest.raises(ArgumentError, match="empty"):
        read_csv([])


def test_headers_must_agree(save, tmp_path):
    save("x,y\n1,2\n", "a.csv")
    save("y,x\n4,3\n", "b.csv")
    save("X,Y\n5,6\n", "c.txt")
    with pytest.raises(DataError, match=r"headers differ.*c\.txt.*pathGlobFilter.*names="):
        read_csv(tmp_path)
    assert list(read_csv(tmp_path, pathGlobFilter="*.csv")["x"]) == [1, 3]
    assert list(read_csv(tmp_path, header=0, names=["p", "q"])["p"]) == [1, 3, 5]
    assert len(read_csv(tmp_path, header=None)) == 6


def test_files_with_no_header_must_be_equally_wide(save, tmp_path):
    save("1,2,3\n", "a.csv")
    save("4,5\n", "b.csv")
    with pytest.raises(DataError, match=r"b\.csv begins with 2 fields.*on_bad_lines='fit'"):
        read_csv(tmp_path, header=None)
    assert read_csv(tmp_path, header=None, on_bad_lines="fit").shape == (2, 3)


def test_a_folder_in_the_folder_is_not_passed_over_in_silence(save, tmp_path):
    save("x\n1\n", "a.csv")
    save("x\n2\n", "more/b.csv")
    with pytest.raises(DataError, match="recursiveFileLookup=True"):
        read_csv(tmp_path)
    assert list(read_csv(tmp_path, recursiveFileLookup=True)["x"]) == [1, 2]
    assert list(read_csv(tmp_path, recursiveFileLookup=False)["x"]) == [1]


def test_key_value_folders_give_columns(save, tmp_path):
    save("x\n1\n", "year=2023/city=a%2Fb/p.csv")
    save("x\n2\n", "year=2024/city=007/p.csv")
    found = read_csv(tmp_path).to_dict("list")
    assert found == {"x": [1, 2], "year": [2023, 2024], "city": ["a/b", "007"]}
