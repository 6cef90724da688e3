from functools import partial

import pytest

from learn.creators import create
from learn.errors import ArgumentError


class HasDefaults:
    def __init__(self, hidden=32, config=None):
        self.got = (hidden, config)


class NamesConfig:
    def __init__(self, config=None):
        self.got = config


def test_creators_get_what_they_ask_for():
    assert create(lambda: "nothing", config=1) == "nothing"
    assert create(lambda c=None: c, config=1) == 1
    assert create(lambda *all: all, config=1, batch_size=2) == (1, 2)
    assert create(partial(lambda extra, c: (extra, c), "bound"), config=1) == ("bound", 1)
    assert create(HasDefaults, config=1).got == (32, None)
    assert create(NamesConfig, config=1).got == 1
    with pytest.raises(ArgumentError, match=r"called with \(config\), but requires \(a, b\)"):
        create(lambda a, b: None, config=1)
