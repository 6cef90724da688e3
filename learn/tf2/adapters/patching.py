"""Changes Keras and TensorFlow for the length of a block, so that a saved model is a plain one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Goes round an instance's __setattr__, with which Keras would track the value."""
    old = vars(owner).get(name, _ABSENT)
    _set(owner, name, value)
    try:
        yield
    finally:
        _set(owner, name, old)


def _set(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, type):
        if value is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


@contextmanager
def keeping(variables: Iterable[Any]) -> Iterator[None]:
    """Undoes what the block does to these variables."""
    kept = [(variable, variable.numpy()) for variable in variables]
    yield
    for variable, value in kept:
        variable.assign(value)
