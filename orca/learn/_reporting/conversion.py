"""How far a conversion of rows has come, as another thread can see it."""

from __future__ import annotations

import time

from pyspark import SparkContext

from orca.data._blocks import transfer
from orca.learn._reporting.estimate import clock
from orca.learn._reporting.screens import Status
from ray_context.context import RayContext


class Conversion:
    def __init__(self, role: str | None) -> None:
        self._context, self._stage = RayContext.get(), f"converting the {role or 'data'}"
        self._stored = transfer.row_counter(self._context)
        self._before, self._rows = self._stored(), 0
        self._began = time.monotonic()

    def status(self) -> Status:
        self._rows = max(self._rows, self._stored() - self._before)
        seconds, facts = time.monotonic() - self._began, []
        if self._rows:
            facts += [f"{self._rows:,} rows", f"{self._rows / seconds:,.0f} rows/s"]
        done, tasks = _tasks(self._context.sc)
        if tasks:
            facts.append(f"{done:,}/{tasks:,} tasks")
        if 0 < done < tasks:
            facts.append(f"{clock(seconds * (tasks - done) / done)} left")
        else:
            facts.append(clock(seconds))
        return Status(self._stage, done / tasks if done else None, tuple(facts))


def _tasks(sc: SparkContext | None) -> tuple[int, int]:
    """Those that are done, and all, of the stages that Spark has begun for its running jobs."""
    if sc is None:
        return 0, 0
    tracker = sc.statusTracker()
    jobs = filter(None, map(tracker.getJobInfo, tracker.getActiveJobsIds()))
    stages = filter(None, map(tracker.getStageInfo, {n for job in jobs for n in job.stageIds}))
    begun = [stage for stage in stages if stage.numActiveTasks or stage.numCompletedTasks]
    return sum(min(s.numCompletedTasks, s.numTasks) for s in begun), sum(s.numTasks for s in begun)
