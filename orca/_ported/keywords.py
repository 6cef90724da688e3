"""Accepts arguments under their old names, or in their old place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from learn.errors import ArgumentError
from orca.learn import _arguments as arguments

F = TypeVar("F", bound=Callable[..., Any])


def accepts_old_keywords(**names: str) -> Callable[[F], F]:
    """Returns a decorator that lets a function take old keywords, given as `old="new"`."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            for old in names.keys() & kwargs.keys():
                if names[old] in kwargs:
                    raise ArgumentError(f"{old}= is an old name of {names[old]}=. Pass only one.")
                kwargs[names[old]] = kwargs.pop(old)
            return function(*args, **kwargs)

        return cast(F, wrapper)

    return decorate


def read_batch_size(config: dict[str, Any] | None) -> tuple[dict[str, Any], int]:
    """Returns a checked copy of `config`, and the batch size that Analytics Zoo kept in it."""
    config = arguments.CheckedConfig(config or {})
    size = config.get("batch_size")
    return config, 32 if size is None else arguments.count("batch_size", size)
