"""Runs a PyTorch loop with Horovod on two workers, on the rows of a Spark DataFrame.

train.run calls `loop` on every worker. If a worker is lost, it calls `loop` again on new workers,
and train.get_checkpoint then returns the last checkpoint that was reported.
"""

import horovod.torch as hvd
import torch
from pyspark.sql import functions as F
from torch import nn

from orca import OrcaContext, init_orca_context, train


def loop(config):
    hvd.init()
    model = train.prepare_model(nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)))
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), config["rate"]), model.named_parameters()
    )
    if checkpoint := train.get_checkpoint():
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])

    # After a restart, iter_epochs begins with the first epoch after the checkpoint.
    for shard in train.get_dataset_shard("train").iter_epochs(config["epochs"]):
        losses = []
        for x, y in shard.to_torch(32, feature_cols=["a", "b"], label_cols=["inside"]):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        train.report(
            {"epoch": shard.epoch, "loss": hvd.allreduce(torch.stack(losses).mean(), name="loss")},
            checkpoint={"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        )
    return [weights.detach().cpu().numpy() for weights in model.parameters()]


init_orca_context(cores=2)
# The model learns to tell whether a random point lies inside a circle.
points = OrcaContext.get_spark_session().range(2000)
points = points.select(F.randn(1).alias("a"), F.randn(2).alias("b"))
points = points.withColumn("inside", (F.hypot("a", "b") < 1.2).cast("long"))

result = train.run(
    loop,
    {"epochs": 3, "rate": 0.02},
    datasets={"train": points},
    backend="horovod",
    workers_per_node=2,
    seed=0,
)
# The history has one entry for each call of train.report.
print(*result.history, sep="\n")
