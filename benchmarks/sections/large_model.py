"""A dense model of 200 MB beside DDP, and what snapshots cost with a sparse table of that size.

Each contender first trains a tiny model on the same rows. Its peak memory is the baseline.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from benchmarks import sessions
from benchmarks.apart import apart
from benchmarks.contenders import ddp, estimator
from benchmarks.figures import Figures
from benchmarks.job import Epoch, Job, Trained
from benchmarks.memory import TotalGauge
from benchmarks.options import Options
from benchmarks.sections.recovery_callbacks import Cost
from benchmarks.targets import DDP, LARGE_MEMORY, LARGE_SNAPSHOTS, LARGE_STEP, ORCA
from benchmarks.turns import alternate
from benchmarks.workloads import HIDDEN, LARGE_DENSE, LARGE_TABLE
from learn.machine import use_huge_pages
from orca.data import to_blocks
from orca.learn.pytorch.callbacks import Callback

# This upper limit also covers steps that were slowed by work in the background, or by noise.
OUTSIDE_STEPS = "orca, all but its median steps"
_T = TypeVar("_T")


class StepTime(Callback):
    """Adds the median seconds of a step, and the time of its end, to each epoch's statistics."""

    def before_train_epoch(self, runner) -> None:
        self.times = [time.perf_counter()]

    def after_train_iter(self, runner) -> None:
        self.times.append(time.perf_counter())

    def after_train_epoch(self, runner) -> None:
        runner.epoch_stats["step"] = statistics.median(b - a for a, b in pairwise(self.times))
        runner.epoch_stats["ended"] = time.monotonic()  # One machine has one such clock.


def run(options: Options, folder: Path) -> Figures:
    size = options.size(LARGE_TABLE.rows)
    rows = options.scaled(LARGE_DENSE.rows, LARGE_DENSE.rows // 2)
    dense = Job(LARGE_DENSE, LARGE_DENSE.write(folder, rows), rows, epochs=1)
    tiny = replace(dense, workload=replace(LARGE_DENSE, name="tiny", hidden=HIDDEN))
    table = Job.written(LARGE_TABLE, folder, size)
    turns = {
        "ddp": partial(apart, _by_ddp, tiny, dense),
        "orca": partial(apart, _by_orca, tiny, dense, table),
    }
    figures = alternate(turns, size.rounds)
    dense.check_losses(figures)
    table.check_losses(figures)
    return figures


def _by_ddp(tiny: Job, dense: Job) -> Figures:
    use_huge_pages()  # The peer's processes inherit this setting, which orca's workers also have.
    _, baseline = _with_peak(partial(ddp.spawn, [(tiny, DDP)]))
    (trained,), peak = _with_peak(partial(ddp.spawn, [(dense, DDP)]))
    return _dense_figures(DDP, dense, trained, peak - baseline)


def _by_orca(tiny: Job, dense: Job, table: Job) -> Figures:
    with sessions.with_orca() as spark:
        rows = to_blocks(sessions.read(spark, dense.folder))
        _, baseline = _with_peak(partial(_fit, estimator.make(tiny.workload), tiny, rows))
        model = estimator.make(dense.workload)
        history, peak = _with_peak(partial(_fit, model, dense, rows))
        figures = _dense_figures(ORCA, dense, _trained(model, history), peak - baseline)

        model, rows = estimator.make(table.workload), to_blocks(sessions.read(spark, table.folder))
        _fit(model, table, rows, max_steps=1)  # The workers build the model off the clock.
        began = time.monotonic()
        history = _fit(model, table, rows, Cost())
        seconds = time.monotonic() - began
        figures.update(table.figures(ORCA, _trained(model, history)))
    in_steps = sum(epoch["batch_count"] * epoch["step"] for epoch in history)
    # After its last epoch, a fit does little but take the last snapshot and wait for it.
    in_snapshots = history[-1]["snapshot_seconds"] + began + seconds - history[-1]["ended"]
    figures.add(LARGE_SNAPSHOTS, ORCA, 100 * in_snapshots / seconds)
    return figures.add(LARGE_SNAPSHOTS, OUTSIDE_STEPS, 100 * (1 - in_steps / seconds))


def _fit(model: Any, job: Job, rows: Any, *callbacks: Callback, **length: int) -> list[Any]:
    given = {"batch_size": job.workload.batch_size, **job.workload.columns}
    length = length or {"epochs": job.epochs}
    return model.fit(rows, callbacks=[StepTime(), *callbacks], **given, **length)


def _trained(model: Any, history: list[Any]) -> Trained:
    epochs = [Epoch(s["num_samples"], s["seconds"], median_step=s["step"]) for s in history]
    return Trained(model.get_model().state_dict(), epochs)


def _with_peak(work: Callable[[], _T]) -> tuple[_T, float]:
    gauge = TotalGauge()
    try:
        return work(), gauge.peak()
    finally:
        gauge.end()


def _dense_figures(contender: str, job: Job, trained: Trained, memory: float) -> Figures:
    return (
        job.figures(contender, trained)
        .add(LARGE_STEP, contender, *(epoch.median_step for epoch in trained.epochs))
        .add(LARGE_MEMORY, contender, memory)
    )
