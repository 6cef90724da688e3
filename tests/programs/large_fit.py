"""Trains on 320 MB of rows in one partition, with a store of 100 MB that spills to a folder."""

import sys

import torch

from learn.data import plan
from orca import OrcaContext, init_orca_context
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import Callback
from tests.cluster import store

ROWS, WIDTH = 100_000, 800


def model():
    plan.WINDOW_BYTES = 64 << 20  # in each worker, so that it holds a fifth of its rows at a time
    return torch.nn.Linear(WIDTH, 1)


class Tally(Callback):
    def before_train_epoch(self, runner):
        self.seen = torch.zeros(ROWS)

    def after_train_iter(self, runner):
        assert (runner.batch[0] == runner.target.reshape(-1, 1) / ROWS).all()
        self.seen[runner.target.long().ravel()] += 1

    def after_train_epoch(self, runner):
        torch.distributed.all_reduce(self.seen)
        runner.epoch_stats["once"] = bool((self.seen == 1).all())


runtime, spill = sys.argv[1:]
extra = {"object-spilling-directory": spill}
init_orca_context(
    runtime=runtime,
    cores=2,
    object_store_memory="100m",
    extra_params=extra,
    conf={"spark.sql.execution.arrow.maxRecordsPerBatch": 1000},
)
rows = OrcaContext.get_spark_session().range(ROWS, numPartitions=1)
rows = rows.selectExpr("id", f"array_repeat(float(id / {ROWS}), {WIDTH}) x")
estimator = Estimator.from_torch(
    model=model, optimizer=torch.optim.Adam, loss=torch.nn.MSELoss, workers_per_node=2
)
stats = estimator.fit(
    rows, 2, batch_size=500, feature_cols=["x"], label_cols=["id"], callbacks=[Tally()]
)
assert [epoch["once"] for epoch in stats] == [True, True]
assert store.stats().spilled_bytes_total > 200e6
assert store.drains_to(0)
