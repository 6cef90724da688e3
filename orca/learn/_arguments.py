"""Checks the user's simple arguments, before anything starts.

Each function returns the value in its plain Python type, or raises an ArgumentError that names the
argument.
"""

import difflib
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from learn.errors import ArgumentError
from learn.step_options import StepOptions
from orca.common import OrcaContext


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)


def seed(value: Any) -> int | None:
    if (number := optional_count("seed", value, least=0)) is not None and number >= 2**64:
        raise ArgumentError(f"seed must be below 2**64, not {value}.")
    return number


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < 1e9:
        raise ArgumentError(f"{name} must be a positive number of seconds, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def trust(trusted: Any) -> bool:
    """Returns whether a file may run code, by the argument or by `OrcaContext`'s setting."""
    return flag("trusted", trusted) or OrcaContext.trust_saved_code


def step_options(
    precision: Any,
    use_fp16: Any,
    accumulate_steps: Any,
    clip_grad_norm: Any,
    sync_batch_norm: Any = True,
) -> StepOptions:
    if flag("use_fp16", use_fp16) and precision not in (None, "fp16"):
        raise ArgumentError(f"Pass use_fp16=True or precision={precision!r}, not both.")
    precision = "fp16" if use_fp16 else "fp32" if precision is None else precision
    is_norm = isinstance(clip_grad_norm, Real) and not isinstance(clip_grad_norm, bool)
    if clip_grad_norm is not None and not (is_norm and float(clip_grad_norm) > 0):
        raise ArgumentError(f"clip_grad_norm must be a positive number, not {clip_grad_norm!r}.")
    return StepOptions(
        precision=choice("precision", precision, ("fp32", "bf16", "fp16")),
        accumulate_steps=count("accumulate_steps", accumulate_steps),
        clip_grad_norm=None if clip_grad_norm is None else float(clip_grad_norm),
        sync_batch_norm=flag("sync_batch_norm", sync_batch_norm),
    )


def choice(name: str, value: Any, known: Collection[str]) -> str:
    if isinstance(value, str) and value in known:
        return value
    nearest = difflib.get_close_matches(str(value), known, 1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ArgumentError(f"{name} must be one of {list(known)}, not {value!r}.{hint}")


class CheckedConfig(dict[str, Any]):
    """A config that may hold `batch_size`, because orca itself has put it there."""


def config(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise ArgumentError(f"config must be a dict, not {value!r}.")
    if value and "batch_size" in value and not isinstance(value, CheckedConfig):
        raise ArgumentError("batch_size does not belong in config. Pass it to fit or evaluate.")
    return dict(value or {})
