"""Predicts the median house value of districts in California (Pace and Barry, 1997).

One of the table's columns has nulls, and another is text. A TabularPreprocessor encodes them, and
is exported together with the model.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.data import TabularPreprocessor
from orca.learn.metrics import MSE
from orca.learn.pytorch import Estimator

EPOCHS = 40
LABEL = "median_house_value"


class Network(nn.Module):
    def __init__(self, config: dict) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(config["num_features"], 128), nn.ReLU()),
            *(nn.Linear(128, 128), nn.ReLU()),
            *(nn.Linear(128, 64), nn.ReLU()),
            nn.Linear(64, 1),
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        # Layers learn best when their outputs are near 1, but the prediction should be in dollars.
        return 100_000 * self.layers(features)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path, help="the file housing.csv")
parser.add_argument("--export", default="models/housing", help="where to export the model")
arguments = parser.parse_args()

init_orca_context(cluster_mode="local", cores=2)
spark = OrcaContext.get_spark_session()
rows = spark.read.csv(str(arguments.path.resolve()), header=True, inferSchema=True)
train, test = rows.randomSplit([0.8, 0.2], seed=0)
features = [name for name in rows.columns if name != LABEL]

estimator = Estimator.from_torch(
    model=Network,
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=1e-2),
    scheduler_creator=lambda opt, config: torch.optim.lr_scheduler.CosineAnnealingLR(opt, EPOCHS),
    loss=nn.MSELoss(),
    metrics=[MSE()],
    preprocessor=TabularPreprocessor(),
    workers_per_node=2,
    seed=0,
)
estimator.fit(train, epochs=EPOCHS, batch_size=256, feature_cols=features, label_cols=[LABEL])

scores = estimator.evaluate(test, batch_size=1024)
print(f"test RMSE: {math.sqrt(scores['mse']):.0f} dollars")
predicted = estimator.predict(test)
predicted.selectExpr("median_income", "ocean_proximity", LABEL, "int(prediction)").show(5)

estimator.export(arguments.export)
print(f"To serve the model, call orca.load_predictor({arguments.export!r}).")
