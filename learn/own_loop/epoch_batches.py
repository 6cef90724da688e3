"""A worker's batches of an epoch, for loops that cannot give an empty batch the weight 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from learn.data.plan import BatchPlan, Window


@dataclass(frozen=True)
class Deal:
    """The plan's batches, with its last two cut anew if the last has fewer rows than workers."""

    plan: BatchPlan  # its batch_size is that of all the workers together

    @property
    def steps(self) -> int:
        return self.plan.steps - (self._is_short and self._has_single_rows)

    def windows(self, first_step: int = 0) -> Iterator[Window]:
        plan = self.plan
        if not self._is_short:
            yield from replace(plan, first_step=first_step).windows()
            return
        step = start = min(first_step, plan.steps - 2)
        windows = replace(plan, first_step=start).windows()
        for window in windows:
            step += len(window.batches)
            if step < plan.steps - 1:
                yield window
                continue
            if step < plan.steps:
                window = _joined(window, next(windows))
            yield Window(window.rows, self._recut(window.batches)[first_step - start :])

    def follows_plan(self, steps: int) -> bool:
        """Returns whether the first so many steps have the plan's own batches."""
        return not self._is_short or steps <= self.plan.steps - 2

    @property
    def _is_short(self) -> bool:
        plan = self.plan
        left_over = plan.rows % plan.batch_size
        return not plan.drop_last and plan.steps > 1 and 0 < left_over < plan.workers

    @property
    def _has_single_rows(self) -> bool:
        return self.plan.batch_size == self.plan.workers

    def _recut(self, batches: list[np.ndarray]) -> list[np.ndarray]:
        tail = np.concatenate(batches[-2:])
        # A batch of one row has none to spare, so there the last two become one.
        return batches[:-2] + ([tail] if self._has_single_rows else [tail[:-1], tail[-1:]])


def _joined(earlier: Window, last: Window) -> Window:
    """The rows still ascend, since an epoch always ends with the data's last chunk."""
    moved = [positions + len(earlier.rows) for positions in last.batches]
    return Window(np.concatenate([earlier.rows, last.rows]), earlier.batches + moved)
