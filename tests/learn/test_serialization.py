import sys
import threading
from functools import partial

import pytest

from learn.creators import create
from learn.errors import ArgumentError
from learn.serialization import Serialized


def test_a_parcel_is_a_copy_of_that_moment():
    values = [1]
    parcel = Serialized.of(lambda: values)
    values.append(2)
    assert parcel.open()() == [1]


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
        parcel = Serialized.of(__import__("only_on_driver").Net)
    del sys.modules["only_on_driver"]
    with pytest.raises(ArgumentError, match=r"'only_on_driver'.*extra_python_lib"):
        parcel.open()


class Takes:
    def __init__(self, hidden=32, config=None):
        self.got = (hidden, config)


class Wants:
    def __init__(self, config=None):
        self.got = config


def test_creators_get_what_they_ask_for():
    assert create(lambda: "nothing", config=1) == "nothing"
    assert create(lambda c=None: c, config=1) == 1
    assert create(lambda *all: all, config=1, batch_size=2) == (1, 2)
    assert create(partial(lambda extra, c: (extra, c), "bound"), config=1) == ("bound", 1)
    assert create(Takes, config=1).got == (32, None)
    assert create(Wants, config=1).got == 1
    with pytest.raises(ArgumentError, match=r"called with \(config\), but requires \(a, b\)"):
        create(lambda a, b: None, config=1)
