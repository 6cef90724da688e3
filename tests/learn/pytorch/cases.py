"""Keeps the repeats of one check out of `make test`."""

import pytest


def parametrize_mostly_slow(names, cases, quick=(0,), **keywords):
    """Works as `pytest.mark.parametrize`, and marks the cases as slow, except the `quick` ones.

    `quick` holds indices into `cases`.
    """
    cases = list(cases)
    assert all(0 <= index < len(cases) for index in quick)
    marked = [
        pytest.param(
            *([case] if isinstance(names, str) else case),
            marks=() if index in quick else pytest.mark.slow,
        )
        for index, case in enumerate(cases)
    ]
    return pytest.mark.parametrize(names, marked, **keywords)
