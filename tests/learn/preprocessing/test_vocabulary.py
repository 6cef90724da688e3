import numpy as np
import pyarrow as pa
import pytest

from learn.preprocessing.kinds import WIDE_INTEGER
from learn.preprocessing.vocabulary import Counts, look_up

FORMS = {
    "text": (lambda n: ["", "Z", "é", "\uffff", "😀"][n % 5] + str(n), pa.large_string()),
    "binary": (lambda n: n.to_bytes(2, "little", signed=True), pa.large_binary()),
    "integer": (lambda n: 2**60 + n, pa.int64()),
    "wide": (lambda n: 2**63 + n, WIDE_INTEGER),
    "number": (lambda n: n / 4, pa.float64()),
}


# The three numbers of rows take the three ways of searching.
@pytest.mark.parametrize("rows", [10, 50, 2000])
@pytest.mark.parametrize("form", FORMS)
def test_look_up_agrees_with_a_dict(form, rows):
    make, arrow_type = FORMS[form]
    known = [make(n) for n in range(0, 2000, 2)]
    vocabulary = Counts.of(pa.array(known, arrow_type)).vocabulary()
    numbers = {value: number for number, value in enumerate(sorted(known), 1)}
    drawn = np.random.default_rng(0).integers(-5, 2005, rows).tolist()
    values = [None, min(known), max(known), make(-1), make(2001), *map(make, drawn)]
    found = look_up(vocabulary, pa.array(values, arrow_type))
    assert found.dtype == np.int64
    assert found.tolist() == [numbers.get(value, 0) for value in values]


@pytest.mark.parametrize("repeats", [1, 20])
def test_an_integer_beyond_int64_is_not_mistaken_for_a_small_one(repeats):
    values = pa.array([2**64 - 1, 5, 2**64 + 5] * repeats, WIDE_INTEGER)
    assert look_up(pa.array([-1, 5]), values).tolist() == [0, 2, 0] * repeats


def test_the_most_frequent_values_stay_and_ties_go_to_those_that_sort_first():
    counts = Counts.of(pa.array([*"zzzddccbba", None, None, None, None]))
    assert counts.vocabulary(min_count=2).to_pylist() == list("bcdz")
    assert counts.vocabulary(max_size=3).to_pylist() == list("bcz")
    assert counts.vocabulary(min_count=3, max_size=3).to_pylist() == ["z"]
