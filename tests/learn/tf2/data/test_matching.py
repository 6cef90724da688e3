import pytest

from learn.data.columns import ColumnGroup
from learn.errors import DataError
from learn.tf2.data.matching import match_columns


def matched(columns, inputs):
    groups = tuple(ColumnGroup((name,)) for name in columns)
    found = match_columns("feature_cols", "inputs", columns, groups, dict.fromkeys(inputs))
    return {name: source.value for name, source in found.items()}


def test_columns_go_by_position_if_no_name_says_otherwise():
    assert matched(["age", "user", "film"], ["dense", "user", "item"]) == {
        "dense": "age",
        "user": "user",
        "item": "film",
    }


def test_a_column_is_not_given_by_position_to_another_input_than_its_namesake():
    with pytest.raises(DataError, match=r"\['dense', 'item', 'user'\], but was given"):
        matched(["features", "user", "item"], ["dense", "item", "user"])
