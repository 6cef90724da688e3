import sys
import threading
from functools import partial

import pytest

from learn.errors import ArgumentError
from learn.serialization import Serialized


def test_later_changes_do_not_reach_a_serialized_value():
    values = [1]
    serialized = Serialized.of(lambda: values)
    values.append(2)
    assert serialized.open()() == [1]


def test_what_cannot_be_pickled_is_named_however_it_is_reached():
    guard = threading.Lock()

    def helper():
        return guard

    class Net:
        def forward(self):
            return helper()

    for value in (helper, partial(helper), {"model": Net}, Net(), Net().forward):
        with pytest.raises(ArgumentError, match="'guard', a lock"):
            Serialized.of(value)


def test_a_module_that_the_worker_lacks_is_named_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "only_on_driver.py").write_text("class Net: pass\n")
    with monkeypatch.context() as driver:
        driver.syspath_prepend(tmp_path)
        serialized = Serialized.of(__import__("only_on_driver").Net)
    del sys.modules["only_on_driver"]
    with pytest.raises(ArgumentError, match=r"'only_on_driver'.*extra_python_lib"):
        serialized.open()
