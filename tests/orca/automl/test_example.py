import pytest

from tests.programs.conftest import example


@pytest.mark.slow
def test_the_example_finds_a_good_network():
    assert example("tuning.py")["accuracy"] >= 93
