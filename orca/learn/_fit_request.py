"""Describes one call of fit, in a form that both frameworks share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from orca.data._convert.selection import ColumnArguments
from orca.learn._recovery.state_store import StateStore
from orca.learn._spec import EstimatorSpec


@dataclass(frozen=True, kw_only=True)
class FitRequest:
    """The arguments of one call of fit."""

    data: Any
    validation_data: Any
    columns: ColumnArguments
    batch_size: int
    shuffle: bool | None
    options: Any  # the framework's own arguments, which go to its runner
    bar: bool | None  # whether to show a progress bar; None means only in a notebook
    resume: bool
    steps_per_epoch: int | None = None
    # Those of the framework's own arguments that are part of the run's identity, by name.
    identity_settings: Mapping[str, Any] = field(default_factory=dict)
    # Those that an experiment tracker records, by name.
    logged_arguments: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FitContext:
    """What a callback that runs on the driver can see of a call of fit."""

    request: FitRequest
    estimator: Any
    current_spec: Callable[[], EstimatorSpec]
    store: StateStore

    @property
    def spec(self) -> EstimatorSpec:
        """The estimator's spec. It has the fitted preprocessor from `on_attempt_start` on."""
        return self.current_spec()
