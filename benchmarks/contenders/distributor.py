"""Spark's TorchDistributor, whose workers read the DataFrame from Parquet staged for them."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from pyspark.ml.torch.distributor import TorchDistributor

from benchmarks import sessions
from benchmarks.contenders import ddp
from benchmarks.figures import Figures
from benchmarks.job import Job
from benchmarks.targets import DISTRIBUTOR, END_TO_END
from benchmarks.workloads import WORKERS

# Neither helps with floats that are read once, and both take time.
_STAGING = {"compression": "none", "parquet.enable.dictionary": "false"}


def turn(job: Job) -> Figures:
    with sessions.plain() as spark, tempfile.TemporaryDirectory() as scratch:
        df = sessions.read(spark, job.folder)
        staged, result = replace(job, folder=Path(scratch, "rows")), Path(scratch, "trained.pt")
        began = time.perf_counter()
        df.write.options(**_STAGING).parquet(str(staged.folder))
        # Local mode is the quicker on one machine: one torchrun, and no barrier job.
        distributor = TorchDistributor(WORKERS, local_mode=True, use_gpu=False)
        distributor.run(ddp.train_on_files, staged, result)
        trained = ddp.load(result)
        seconds = time.perf_counter() - began
    return job.figures(DISTRIBUTOR, trained).add(END_TO_END, DISTRIBUTOR, seconds)
