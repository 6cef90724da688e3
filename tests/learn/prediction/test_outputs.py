"""Tests how the outputs of several batches are joined."""

import numpy as np
import pytest

from learn.errors import DataError
from learn.prediction import outputs


@pytest.mark.parametrize(
    ("shapes", "common", "restored"),
    [
        ([(), (5,)], (None,), [(1,), (5,)]),
        ([(3,), (5, 3)], (None, 3), [(1, 3), (5, 3)]),
        ([(3,), (3, 5)], (3, None), [(3, 1), (3, 5)]),
        ([(3,), (3, 3), (4, 3)], (None, 3), [(1, 3), (3, 3), (4, 3)]),
        ([(), (2, 2), (4, 4)], (None, None), [(1, 1), (2, 2), (4, 4)]),
    ],
)
def test_a_batch_of_one_token_gets_its_axis_back(shapes, common, restored):
    joined = outputs.concatenate([np.ones((1, *shape)) for shape in shapes])
    assert joined.row_shape == common
    assert [row.shape for row in joined.rows] == restored


def test_outputs_that_cannot_be_joined_are_refused():
    with pytest.raises(DataError, match="pad each to at least 2"):
        outputs.concatenate([np.ones((1, 2, 3)), np.ones((1, 4, 5)), np.ones((1, 6))])
    with pytest.raises(DataError, match="other outputs for some batches"):
        outputs.concatenate([{"a": np.ones(1)}, {"b": np.ones(1)}])
