"""The arguments of one call of fit, evaluate or predict, other than its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from learn.pytorch.callbacks import CallbackList


@dataclass(frozen=True, kw_only=True)
class Options:
    callbacks: CallbackList
    epochs: int = 1
    max_steps: int | None = None  # In a fit, this takes the place of `epochs`.
    profile: bool = False
    info: Mapping[str, Any] = field(default_factory=dict)  # The operator's hooks receive this.
