import warnings

import pytest

from orca.errors import ContextError
from ray_context.environment import comparison

DRIVER = {"Python": "3.11.7", "ray": "2.61.0", "numpy": "2.3.0", "torch": "2.13.0+cu130"}


def check(**changes):
    other = {name: version for name, version in (DRIVER | changes).items() if version is not None}
    comparison.check({"node a": DRIVER, "node b": other}, DRIVER)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Python": "3.12.1"}, "Python is 3.11.7 on the driver and 3.12.1 on node b"),
        ({"ray": "2.62.0"}, "ray is 2.61.0 on the driver and 2.62.0 on node b"),
        ({"numpy": "1.26.4"}, "numpy is 2.3.0 on the driver and 1.26.4 on node b"),
        ({"torch": "2.14.0"}, "torch is 2.13 on node a and 2.14 on node b.*"),
        ({"numpy": None}, "numpy is 2.3.0 on the driver and missing on node b"),
    ],
)
def test_a_difference_that_cannot_work_is_an_error(changes, message):
    with pytest.raises(ContextError, match=f"{message}. .*penv_archive"):
        check(**changes)


@pytest.mark.parametrize("changes", [{"torch": None}, {"torch": "2.13.1"}, {"numpy": "2.0.0"}])
def test_a_difference_that_may_work_is_a_warning(changes):
    with pytest.warns(UserWarning, match=f"{next(iter(changes))} is .* on node b"):
        check(**changes)


def test_a_patch_of_python_another_build_and_more_packages_are_no_difference():
    with warnings.catch_warnings(action="error"):
        check(Python="3.11.9", torch="2.13.0+cpu", keras="3.0.0")
