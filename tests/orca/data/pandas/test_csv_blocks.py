"""A file is checked in large blocks, and only a block that is not plain is split into rows."""

import pytest

from learn.errors import DataError
from tests.orca.data.pandas.helpers import read_csv

pytestmark = pytest.mark.usefixtures("fake_sc")

ROW = f"1,{'x' * 1000},2.5\n"
NUM_ROWS = 1100  # They fill more than one of the blocks in which a file is checked.


@pytest.mark.parametrize("line", ["", ",,", "a,b,c", '"a","b","c"', "\ufeffa,b,c", '"",""," "'])
def test_a_row_to_drop_is_found_between_blocks_of_plain_rows(save, line):
    rows = ROW * NUM_ROWS
    frame = read_csv(save(f"a,b,c\n{rows}{line}\n{rows * 2}"))
    assert frame["a"].tolist() == [1] * 3 * NUM_ROWS


@pytest.mark.parametrize("line", ["note", "1,x,2,3", '1,"x" y,2', "1,\0,2"])
def test_a_bad_row_after_blocks_of_plain_rows_is_found_by_its_line(save, line):
    with pytest.raises(DataError, match=f"[Ll]ine {NUM_ROWS + 2} of"):
        read_csv(save(f"a,b,c\n{ROW * NUM_ROWS}{line}\n{ROW}"))


def test_a_block_may_end_within_a_quoted_field(save):
    text = "line\n" * 200
    frame = read_csv(save("a,b\n" + f'1,"{text}"\n' * 3 * NUM_ROWS))
    assert frame["b"].tolist() == [text] * 3 * NUM_ROWS


def test_one_word_among_many_numbers_is_refused(save):
    with pytest.raises(DataError, match=r"mostly numbers.*'n\.d\.'"):
        read_csv(save("a,b\n" + "1,2\n" * 5001 + "n.d.,2\n" + "3,2\n" * 5000))


def test_a_word_in_every_third_row_is_refused(save):
    with pytest.raises(DataError, match=r"mostly numbers.*'\?'"):
        read_csv(save("a,b\n" + "?,0\n1,0\n2,0\n" * 900))
