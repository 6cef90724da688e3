"""Predicts how a user will rate a film, from the raw ids of MovieTweetings.

The ratings go from 0 to 10, and were collected by Dooms, De Pessemier and Martens (2013). A
TabularPreprocessor numbers the ids for the model's embeddings. A user or a film that it has not
seen gets the number 0, so new ones get a prediction too.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
from pyspark.sql import functions as F
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.data import TabularPreprocessor
from orca.learn.metrics import MSE
from orca.learn.pytorch import Estimator

EPOCHS = 8
FACTORS = 8


class Recommender(nn.Module):
    """Adds a user's bias, a film's bias, and how well the two match, to the mean rating."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        self.mean = config["mean"]
        # The first number of each embedding is the bias, and the others describe a taste.
        self.users = nn.Embedding(config["vocab_sizes"]["user"], 1 + FACTORS)
        self.films = nn.Embedding(config["vocab_sizes"]["film"], 1 + FACTORS)
        for weights in self.parameters():
            nn.init.normal_(weights, std=0.01)

    def forward(self, user: torch.Tensor, film: torch.Tensor) -> torch.Tensor:
        user, film = self.users(user), self.films(film)
        return self.mean + user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]).sum(dim=1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path, help="the file ratings.dat")
parser.add_argument("--export", default="models/movies", help="where to export the model")
arguments = parser.parse_args()

init_orca_context(cluster_mode="local", cores=2)
ratings = OrcaContext.get_spark_session().read.csv(
    str(arguments.path.resolve()), "user long, film string, rating double, time long", sep="::"
)
train, test = ratings.randomSplit([0.8, 0.2], seed=0)
mean = train.agg(F.mean("rating")).first()[0]

estimator = Estimator.from_torch(
    model=Recommender,
    # Most users have rated only a few films. The weight decay keeps the model from memorising them.
    optimizer=partial(torch.optim.Adam, lr=0.02, weight_decay=2e-4),
    scheduler_creator=lambda opt, config: torch.optim.lr_scheduler.CosineAnnealingLR(opt, EPOCHS),
    loss=nn.MSELoss(),
    metrics=[MSE()],
    config={"mean": mean},
    preprocessor=TabularPreprocessor(ids=["user", "film"]),
    workers_per_node=2,
    seed=0,
)
estimator.fit(
    train, epochs=EPOCHS, batch_size=1024, feature_cols=["user", "film"], label_cols=["rating"]
)

scores = estimator.evaluate(test, batch_size=1024)
baseline = test.agg(F.mean((F.col("rating") - mean) ** 2)).first()[0]
print(f"test RMSE: {math.sqrt(scores['mse']):.3f}")
print(f"test RMSE of always guessing the mean rating: {math.sqrt(baseline):.3f}")
predicted = estimator.predict(test)
predicted.select("user", "film", "rating", F.round("prediction", 1).alias("prediction")).show(5)

estimator.export(arguments.export)
print(f"To serve the model, call orca.load_predictor({arguments.export!r}).")
