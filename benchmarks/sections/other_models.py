"""Epoch throughput of an embedding model and of a small CNN, beside hand-written DDP."""

from functools import partial
from pathlib import Path

from benchmarks.apart import apart
from benchmarks.contenders import ddp, estimator
from benchmarks.figures import Figures
from benchmarks.job import Job
from benchmarks.options import Options
from benchmarks.turns import alternate
from benchmarks.workloads import EMBEDDING, IMAGES


def run(options: Options, folder: Path) -> Figures:
    sizes = {workload: options.size(workload.rows, epochs=2) for workload in (EMBEDDING, IMAGES)}
    jobs = [Job.written(workload, folder, size) for workload, size in sizes.items()]
    turns = {
        "ddp": partial(apart, ddp.turn, jobs),
        "orca": partial(apart, estimator.epochs_turn, jobs),
    }
    figures = alternate(turns, sizes[IMAGES].rounds)
    for job in jobs:
        job.check_losses(figures)
    return figures
