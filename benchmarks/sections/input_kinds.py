"""Epoch throughput of XShards and of a Ray Dataset, beside a DataFrame of the same rows."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray.data

from benchmarks import sessions
from benchmarks.apart import apart
from benchmarks.contenders import estimator
from benchmarks.figures import Figures, Measure
from benchmarks.job import Job
from benchmarks.options import Options
from benchmarks.turns import alternate
from benchmarks.workloads import TABULAR
from orca import OrcaContext
from orca.data.pandas import read_parquet

PEER = "Spark DataFrame"
OUTSIDE = Measure("Outside the epochs, by kind of input", "s", PEER)


def run(options: Options, folder: Path) -> Figures:
    size = options.size(800_000)
    job = Job.written(replace(TABULAR, name="tabular by kind of input"), folder, size, PEER)
    figures = apart(_compare, job, size.rounds)
    job.check_losses(figures)
    return figures


def _compare(job: Job, rounds: int) -> Figures:
    with sessions.with_orca() as spark:
        OrcaContext.get_ray_context()
        frames = read_parquet(str(job.folder))
        dicts = frames.assembleFeatureLabelCols(*TABULAR.columns.values())
        kinds = {
            PEER: (sessions.read(spark, job.folder), {}),
            "XShards of pandas frames": (frames, {}),
            "XShards of dicts": (dicts, dict.fromkeys(TABULAR.columns)),
            "Ray Dataset, materialized": (ray.data.read_parquet(str(job.folder)).materialize(), {}),
        }
        return alternate({n: partial(_turn, job, n, *kind) for n, kind in kinds.items()}, rounds)


def _turn(job: Job, name: str, data: Any, columns: dict[str, None]) -> Figures:
    began = time.perf_counter()
    trained = estimator.fit(estimator.make(TABULAR), TABULAR, data, job.epochs, **columns)
    outside = time.perf_counter() - began - sum(epoch.seconds for epoch in trained.epochs)
    return job.figures(name, trained).add(OUTSIDE, name, outside)
