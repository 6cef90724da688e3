import pytest

from learn.data.columns import ColumnGroup
from learn.errors import DataError
from learn.tf2.data.matching import match_columns


def matched(columns, inputs):
    groups = tuple(ColumnGroup((name,), is_encoded=True) for name in columns)
    found = match_columns("feature_cols", "inputs", columns, groups, dict.fromkeys(inputs))
    return {name: source.value for name, source in found.items()}


def test_a_preprocessor_s_inputs_go_by_position_if_no_name_says_otherwise():
    assert matched(["features", "user", "film"], ["dense", "user", "item"]) == {
        "dense": "features",
        "user": "user",
        "item": "film",
    }


def test_an_id_is_not_given_by_position_to_another_input_than_its_namesake():
    with pytest.raises(DataError, match=r"\['dense', 'item', 'user'\], but was given"):
        matched(["features", "user", "item"], ["dense", "item", "user"])
