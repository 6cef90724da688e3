"""Reads the statistics that a TrainingOperator's methods return, and merges them over workers."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from learn.errors import ArgumentError


@dataclass(frozen=True)
class OperatorStats:
    """What `train_epoch` or `validate` has returned on one worker."""

    rows: float = 0.0  # The weight of these values in the mean over the workers.
    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_result(
        cls, method: str, result: Any, totals: Mapping[str, Any] | None, rows: int
    ) -> Self:
        """Keeps only the entries that the operator has added or changed.

        `totals` are the statistics over all workers that the default method gave the operator, if
        it called that method. Those are exact already, and must not be averaged again.
        """
        totals = totals or {}
        values = {
            name: value.item() if torch.is_tensor(value) and _is_number(value) else value
            for name, value in as_dict(method, result).items()
            if name not in totals or totals[name] is not value
        }
        reported_rows = values.pop("num_samples", rows)
        return cls(float(reported_rows) if rows else 0.0, values)

    @classmethod
    def merge(cls, by_rank: Sequence[Self]) -> dict[str, Any]:
        """Averages numbers over the rows. For any other value, it takes the first worker's."""
        with_rows = [stats for stats in by_rank if stats.rows]
        merged = {}
        for name in dict.fromkeys(name for stats in with_rows for name in stats.values):
            values = [stats.values[name] for stats in with_rows if name in stats.values]
            weights = [stats.rows for stats in with_rows if name in stats.values]
            if all(map(_is_number, values)) and len(set(map(float, values))) > 1:
                merged[name] = np.average([*map(float, values)], weights=weights).item()
            else:
                merged[name] = values[0]
        return merged


def as_dict(method: str, result: Any) -> dict[str, Any]:
    """Returns the result of an operator's method as a dict, and raises if it is no mapping."""
    if not isinstance(result, Mapping | None):
        raise ArgumentError(
            f"The operator's {method} must return a dict of statistics, but returned a "
            f"{type(result).__name__}."
        )
    return dict(result or {})


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
