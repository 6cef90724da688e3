"""Tests the number of trials that a search expects."""

from orca.automl import hp
from orca.automl._search.run import count_grid_points


def test_nested_grids_multiply():
    inner = {"widths": [hp.grid_search([1, 2]), 8], "rate": hp.uniform(0, 1)}
    assert count_grid_points({"a": hp.grid_search([1, 2, 3]), "b": inner}) == 6
