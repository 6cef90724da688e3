"""Runs a test with Keras 3 and with tf_keras, and keeps one of the two out of the quick tier."""

import importlib

import pytest

LIBRARIES = ("keras", "tf_keras")


def creator(make, keras):
    """Returns a model creator that calls `make(keras)`, and that can be sent to a worker."""
    name = keras.__name__
    return lambda config: make(importlib.import_module(name))


def quick_on(library):
    """Runs a test with both libraries, and marks the run with the other one as slow."""
    both = [pytest.param(name, marks=[pytest.mark.slow] * (name != library)) for name in LIBRARIES]
    return pytest.mark.parametrize("keras", both, indirect=True)


def only_on(library):
    """Runs a test with one library, for a feature that the other lacks."""
    return pytest.mark.parametrize("keras", [library], indirect=True)


def cases_on_both(*, quick=(), slow=()):
    """Returns (case, library) parameters that run each case with both libraries.

    The `quick` cases take turns in which library's run is in the quick tier.
    """
    return [
        pytest.param(
            case,
            library,
            id=f"{case.__name__}-{library}",
            marks=[pytest.mark.slow] * (case in slow or library != LIBRARIES[number % 2]),
        )
        for number, case in enumerate([*quick, *slow])
        for library in LIBRARIES
    ]
