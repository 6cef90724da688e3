"""Calls the user's creators: the functions and classes that make a model, an optimizer or data.

A creator need not take all the arguments that orca offers, so each call goes by its signature.
"""

import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from learn.errors import ArgumentError

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def create(creator: Callable[..., Any], **offered: Any) -> Any:
    """Calls the creator with as many of the offered values as it takes, by position."""
    return creator(*list(offered.values())[: count_arguments(creator, "The creator", *offered)])


def data_creator_lock(
    one_at_a_time: bool, timeout: float
) -> contextlib.AbstractContextManager[Any]:
    """Returns a lock to hold while a data creator runs, or a no-op unless `one_at_a_time`.

    It keeps the workers of one machine from all downloading the same files at once.
    """
    if not one_at_a_time:
        return contextlib.nullcontext()
    return FileLock(Path(tempfile.gettempdir(), f"orca-data-creator-{os.getuid()}.lock"), timeout)


def count_arguments(creator: Callable[..., Any], role: str, *offered: str) -> int:
    """Returns how many of the offered arguments to pass, or raises if the creator needs others.

    A function gets as many as it accepts. A class gets only those that it requires or that it
    names, because `def __init__(self, hidden=32)` does not want the config as `hidden`. `role` is
    what the error calls the creator.
    """
    try:
        parameters = list(inspect.signature(creator).parameters.values())
    except ValueError:  # A function that is written in C may have no signature.
        return len(offered)
    positional = [p for p in parameters if p.kind in _POSITIONAL]
    required = [p for p in parameters if p.default is p.empty and not _is_variadic(p)]
    if len(required) > len(offered) or any(p.kind not in _POSITIONAL for p in required):
        raise ArgumentError(
            f"{role} is called with ({', '.join(offered)}), but requires "
            f"({', '.join(p.name for p in required)}). Give the other arguments default values, "
            "or bind them with functools.partial."
        )
    if not isinstance(unwrap_partial(creator), type):
        takes_any = any(p.kind is p.VAR_POSITIONAL for p in parameters)
        return len(offered) if takes_any else min(len(offered), len(positional))
    count = len(required)
    while count < min(len(offered), len(positional)) and positional[count].name == offered[count]:
        count += 1
    return count


def takes_exactly(function: Callable[..., Any], count: int) -> bool:
    """Returns whether `function` requires `count` positional arguments and has no *args."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):
        return False
    required = [p for p in parameters if p.kind in _POSITIONAL and p.default is p.empty]
    return len(required) == count and not any(p.kind is p.VAR_POSITIONAL for p in parameters)


def positional_names(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the positional parameters, or no names if there is no signature."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (ValueError, TypeError):
        return []
    return [p.name for p in parameters if p.kind in _POSITIONAL]


def unwrap_partial(creator: Any) -> Any:
    """Returns the function or class inside any number of `functools.partial`s."""
    while isinstance(creator, functools.partial):
        creator = creator.func
    return creator


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
