"""Adjusts a `BatchPlan` so that no worker ever gets an empty batch.

An estimator runs a filler batch at weight 0 in that case, which a user's loop cannot do.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from learn.data.plan import BatchPlan, Window


@dataclass(frozen=True)
class RebalancedPlan:
    """A plan's batches, with the last two cut anew if the last has fewer rows than workers."""

    plan: BatchPlan

    @property
    def steps(self) -> int:
        return self.plan.steps - (self._last_batch_is_too_small and self._has_one_row_batches)

    def windows(self, first_step: int = 0) -> Iterator[Window]:
        """Yields this worker's windows from that step on, as `BatchPlan.windows` does."""
        plan = self.plan
        if not self._last_batch_is_too_small:
            yield from replace(plan, first_step=first_step).windows()
            return
        step = start = min(first_step, plan.steps - 2)
        windows = replace(plan, first_step=start).windows()
        for window in windows:
            step += len(window.batches)
            if step < plan.steps - 1:
                yield window
                continue
            if step < plan.steps:  # The last batch is in a window of its own.
                window = _concatenate(window, next(windows))
            yield Window(window.rows, self._rebalance(window.batches)[first_step - start :])

    def follows_plan(self, steps: int) -> bool:
        """Returns whether the first so many steps have the plan's own batches."""
        return not self._last_batch_is_too_small or steps <= self.plan.steps - 2

    @property
    def _last_batch_is_too_small(self) -> bool:
        plan = self.plan
        left_over = plan.rows % plan.batch_size
        return not plan.drop_last and plan.steps > 1 and 0 < left_over < plan.workers

    @property
    def _has_one_row_batches(self) -> bool:
        return self.plan.batch_size == self.plan.workers

    def _rebalance(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        """Gives the last batch exactly one row, taken from the batch before it if need be."""
        tail = np.concatenate(batches[-2:])
        # A batch of one row has none to spare, so in that case the last two become one.
        return batches[:-2] + ([tail] if self._has_one_row_batches else [tail[:-1], tail[-1:]])


def _concatenate(earlier: Window, last: Window) -> Window:
    """Joins an epoch's last two windows. The rows still ascend, as its last chunk never moves."""
    shifted = [positions + len(earlier.rows) for positions in last.batches]
    return Window(np.concatenate([earlier.rows, last.rows]), earlier.batches + shifted)
