"""Ray Train, fed by raydp with the features packed into one column.

Each worker reads its shard into tensors once and runs the hand-written loop. That shuffles as
thoroughly as the others do, and spares it Ray Data's streaming in every epoch.
"""

import tempfile
import time
from pathlib import Path

import pyarrow as pa
import ray.data
import ray.train
import torch
from pyspark.sql import DataFrame, functions
from ray.train.torch import TorchTrainer

from benchmarks import sessions
from benchmarks.contenders import ddp
from benchmarks.figures import Figures
from benchmarks.job import SECOND_FIT_ROWS, Job, Trained, second_fit
from benchmarks.models import Weights
from benchmarks.targets import END_TO_END, RAY_TRAIN
from benchmarks.workloads import LABEL, WORKERS, Workload, as_array


def turn(job: Job) -> Figures:
    with sessions.on_ray() as spark:
        df = sessions.read(spark, job.folder)
        began = time.perf_counter()
        trained = _fit(job.workload, _packed(job.workload, df), job.epochs)
        seconds = time.perf_counter() - began

        # No first fit on these rows: Ray Train keeps nothing of one but the converted rows.
        few = _packed(job.workload, df.limit(SECOND_FIT_ROWS))
        began = time.perf_counter()
        again = _fit(job.workload, few, 1, trained.weights)
        second = second_fit(RAY_TRAIN, time.perf_counter() - began, trained.weights, again)
    return job.figures(RAY_TRAIN, trained).add(END_TO_END, RAY_TRAIN, seconds).update(second)


def _packed(workload: Workload, df: DataFrame) -> ray.data.Dataset:
    return ray.data.from_spark(df.select(functions.array(*workload.features).alias("x"), LABEL))


def _fit(
    workload: Workload, rows: ray.data.Dataset, epochs: int, weights: Weights | None = None
) -> Trained:
    def work() -> None:  # nested, so that the workers need not import this module and Spark
        shard = ray.train.get_dataset_shard("train")
        table = pa.concat_tables(shard.iter_batches(batch_size=None, batch_format="pyarrow"))
        arrays = [as_array(table["x"]), as_array(table[LABEL])[:, None].copy()]
        trained = ddp.train(workload, arrays, epochs, weights)
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                torch.save(trained, Path(folder, "trained.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({}, checkpoint)

    with tempfile.TemporaryDirectory() as storage:
        result = TorchTrainer(
            work,
            datasets={"train": rows},
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS),
            run_config=ray.train.RunConfig(storage_path=storage),
        ).fit()
        return ddp.load(Path(result.checkpoint.path, "trained.pt"))
