"""Arguments that had other names, or another place."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from learn.errors import ArgumentError
from orca.learn import _arguments as arguments

F = TypeVar("F", bound=Callable[..., Any])


def renamed(**names: str) -> Callable[[F], F]:
    """Takes each old name for the new one that it is given."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def translating(*args: Any, **kwargs: Any) -> Any:
            for old in names.keys() & kwargs.keys():
                if names[old] in kwargs:
                    raise ArgumentError(f"{old}= is an old name of {names[old]}=. Pass only one.")
                kwargs[names[old]] = kwargs.pop(old)
            return function(*args, **kwargs)

        return cast(F, translating)

    return decorate


def with_batch_size(config: dict[str, Any] | None) -> tuple[dict[str, Any], int]:
    """Zoo kept the batch size in the config. Gives one that may still hold it, and the size."""
    config = arguments.CheckedConfig(config or {})
    size = config.get("batch_size")
    return config, 32 if size is None else arguments.count("batch_size", size)
