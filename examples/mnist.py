"""Reads handwritten MNIST digits (LeCun and Cortes) with a small convolutional network.

Each line of the CSV file has 784 pixels and then the digit. The lines may be sorted by digit,
because orca shuffles the rows across all workers in every epoch.
"""

import argparse
from pathlib import Path

import torch
from pyspark.sql import functions as F
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 5), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels.reshape(-1, 1, 28, 28) / 255)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path, help="a CSV file with no header, which may be gzipped")
arguments = parser.parse_args()

init_orca_context(cluster_mode="local", cores=2)
lines = OrcaContext.get_spark_session().read.text(str(arguments.path.resolve()))
numbers = F.split("value", ",").cast("array<int>")
# Every fifth row is kept for the test. Unlike randomSplit, this keeps the file's order.
rows = lines.select(
    F.slice(numbers, 1, 784).alias("pixels"),
    numbers[784].alias("digit"),
    (F.monotonically_increasing_id() % 5 == 0).alias("held_out"),
)

estimator = Estimator.from_torch(
    model=Net,
    optimizer=torch.optim.Adam,
    config={"lr": 2e-3},
    loss=nn.CrossEntropyLoss,
    metrics=Accuracy(),
    workers_per_node=2,
    seed=0,
)
train, test = rows.where("not held_out"), rows.where("held_out")
estimator.fit(train, epochs=5, batch_size=64, feature_cols=["pixels"], label_cols=["digit"])
scores = estimator.evaluate(test, batch_size=64)
print(f"test rows: {scores['num_samples']}")
print(f"test accuracy: {scores['accuracy']:.2%}")
