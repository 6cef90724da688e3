"""The tabular workload: epochs, DataFrame to model, waiting for data, and a second fit.

The clock of DataFrame to model starts with a running Spark and an uncached DataFrame, and stops
with the weights on the driver. Ray Train's Ray is running then, since raydp's Spark lives on it.
orca's is not, so its figure includes starting Ray.
"""

from functools import partial
from pathlib import Path

from benchmarks.apart import apart
from benchmarks.contenders import ddp, distributor, estimator, ray_train
from benchmarks.figures import Figures
from benchmarks.job import Job
from benchmarks.options import Options
from benchmarks.turns import alternate
from benchmarks.workloads import TABULAR


def run(options: Options, folder: Path) -> Figures:
    size = options.size(TABULAR.rows)
    job = Job.written(TABULAR, folder, size)
    ray = "is running when its clock starts" if options.ray_running else "starts on its clock"
    print(f"{size.rows:,} rows, {size.epochs} epochs. orca's Ray {ray}; Ray Train's is running.")
    turns = {
        "ddp": partial(apart, ddp.turn, [job], True),
        "orca": partial(apart, estimator.turn, job, options.ray_running),
        "distributor": partial(apart, distributor.turn, job),
        "ray-train": partial(apart, ray_train.turn, job),
    }
    figures = alternate({n: t for n, t in turns.items() if n not in options.without}, size.rounds)
    job.check_losses(figures)
    return figures
