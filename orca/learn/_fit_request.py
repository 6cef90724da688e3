"""The arguments of one call of fit, in the form that both frameworks share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orca.data._convert.selection import ColumnArguments


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    data: Any
    validation_data: Any
    columns: ColumnArguments
    batch_size: int
    shuffle: bool | None
    options: Any  # the framework's own arguments, which go to its runner
    bar: bool | None
    resume: bool
    steps_per_epoch: int | None = None
    # The framework's own arguments that are part of the run's identity, by name.
    settings: Mapping[str, Any] = field(default_factory=dict)
