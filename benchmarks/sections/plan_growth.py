"""BatchPlan on one of 1,024 workers, for 10^10 rows beside 10^8."""

import time
import tracemalloc
from dataclasses import replace
from itertools import islice
from pathlib import Path

from benchmarks.checks import check_rows
from benchmarks.figures import Figures, Measure
from benchmarks.options import Options
from learn.data.plan import BatchPlan

WORKERS, SHARE = 1024, 32  # rows of a batch on each worker
SMALL, LARGE = 10**8, 10**10
_ROW_BYTES = 260  # the tabular workload's
_WINDOWS = 32  # of the 48 or so that the smaller total has

_PEER = f"{SMALL:,} rows"
MEMORY = Measure("BatchPlan on 1,024 workers: peak memory", "kB", _PEER)
WINDOW = Measure("BatchPlan on 1,024 workers: a window", "ms", _PEER)
RESUMING = Measure("BatchPlan on 1,024 workers: resuming at the last step", "s", _PEER)


def run(options: Options, folder: Path) -> Figures:
    figures = Figures()
    for rows in (SMALL, options.scaled(LARGE, 2 * SMALL)):
        name = f"{rows:,} rows"
        plan = BatchPlan(
            rows=rows,
            batch_size=WORKERS * SHARE,
            shuffle=True,
            workers=WORKERS,
            row_bytes=_ROW_BYTES,
        )
        began = time.perf_counter()
        _walk(plan)
        figures.add(WINDOW, name, 1000 * (time.perf_counter() - began) / _WINDOWS)

        began = time.perf_counter()
        next(replace(plan, first_step=plan.steps - 1).windows())
        figures.add(RESUMING, name, time.perf_counter() - began)

        tracemalloc.start()  # sees NumPy's arrays too, and slows all, so it is apart from the clock
        try:
            _walk(plan)
            figures.add(MEMORY, name, tracemalloc.get_traced_memory()[1] / 1000)
        finally:
            tracemalloc.stop()
    return figures


def _walk(plan: BatchPlan) -> None:
    for window in islice(plan.windows(), _WINDOWS):
        check_rows("BatchPlan", len(window.rows), SHARE * len(window.batches))
