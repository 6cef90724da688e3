"""Finds conflicts between a loaded file's optimizer and the one that the creators make.

A loaded optimizer brings its own settings, so training would silently ignore the creators' ones.
"""

import math
from collections.abc import Mapping
from typing import Any


def conflict(
    source: str,
    saved: Mapping[str, Any],
    own: Mapping[str, Any],
    *,
    has_ended_schedule: bool,
    rate_factor: int,
    warm_start: str,
) -> str | None:
    """Returns the message with which `fit` is to refuse, or None if it may continue training.

    Args:
        source: The file's path.
        saved: The optimizer's settings in the file, by name.
        own: The settings that the estimator's creators give.
        has_ended_schedule: Whether the loaded schedule has brought the learning rate down to 0.
        rate_factor: A saved rate may also be this many times the estimator's own, because a
            creator that multiplies by `hvd.size()` sees one worker on the driver.
        warm_start: The call that loads only the file's weights, as the message shows it.
    """
    changes = [
        f"{name} is {saved[name]} in the file and {value} in this estimator"
        for name, value in own.items()
        if name in saved and not _is_same(saved[name], value, rate_factor)
    ]
    remedy = f"To train its weights with a new optimizer, call {warm_start} on a new estimator."
    if changes:
        return (
            f"fit would ignore this estimator's settings, because the state loaded from {source} "
            f"brings its own: {'; '.join(changes)}. {remedy} To continue the saved training, "
            "create the estimator with the file's settings."
        )
    if has_ended_schedule:
        return (
            f"fit would train at a learning rate of 0, because the schedule loaded from {source} "
            f"has ended. {remedy} To continue a schedule, train from the start with one that "
            "covers all the epochs."
        )
    return None


def _is_same(saved: Any, own: Any, factor: int) -> bool:
    if isinstance(saved, float) and isinstance(own, float):
        return any(math.isclose(saved, own * times, rel_tol=1e-6) for times in (1, factor))
    return bool(saved == own)
