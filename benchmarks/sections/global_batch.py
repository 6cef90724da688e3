"""What it costs to work on the global batch, beside hand-written DDP, which does not.

The tabular workload runs with its stock loss, with the same loss as a plain function, and with
BatchNorm after each hidden layer. DDP leaves its BatchNorm unsynchronised.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.apart import apart
from benchmarks.contenders import ddp, estimator
from benchmarks.figures import Figures
from benchmarks.job import Job
from benchmarks.options import Options
from benchmarks.turns import alternate
from benchmarks.workloads import TABULAR


def run(options: Options, folder: Path) -> Figures:
    size = options.size(TABULAR.rows // 4, epochs=5)
    job = Job.written(TABULAR, folder, size)
    names = "stock loss", "loss function", "BatchNorm"
    jobs = [replace(job, workload=replace(TABULAR, name=name)) for name in names]
    turns = {
        "ddp": partial(apart, ddp.turn, jobs),
        "orca": partial(apart, estimator.epochs_turn, jobs),
    }
    figures = alternate(turns, size.rounds)
    for job in jobs:
        job.check_losses(figures)
    return figures
