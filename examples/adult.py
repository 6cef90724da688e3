"""Predicts whether a person earns more than $50,000, from the raw columns of the Adult census data.

The table has numbers, text and missing values, and its label is text. A TabularPreprocessor
encodes all of these, and is exported together with the model.
"""

import argparse
from functools import partial
from pathlib import Path

import adult_data
import torch
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.data import TabularPreprocessor
from orca.learn.metrics import AUC, Accuracy
from orca.learn.pytorch import Estimator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="the folder with adult.data and adult.test")
parser.add_argument("--export", default="models/adult", help="where to export the model")
parser.add_argument(
    "--runtime", choices=["spark", "ray"], default="spark", help="ray needs the extra raydp"
)
arguments = parser.parse_args()


def make_model(config: dict) -> nn.Module:
    return nn.Sequential(nn.Linear(config["num_features"], 64), nn.ReLU(), nn.Linear(64, 1))


init_orca_context(runtime=arguments.runtime, cores=2)
spark = OrcaContext.get_spark_session()
train = adult_data.read(spark, arguments.folder / "adult.data")
test = adult_data.read(spark, arguments.folder / "adult.test")

estimator = Estimator.from_torch(
    model=make_model,
    optimizer=partial(torch.optim.Adam, lr=3e-3),
    loss=nn.BCEWithLogitsLoss(),
    metrics=[Accuracy(), AUC()],
    preprocessor=TabularPreprocessor(one_hot=adult_data.AMOUNTS),
    workers_per_node=2,
    seed=0,
)
estimator.fit(
    train, epochs=5, batch_size=256, feature_cols=adult_data.FEATURES, label_cols=["income"]
)

scores = estimator.evaluate(test, batch_size=1024)
print(f"test rows: {scores['num_samples']}")
print(f"test error: {1 - scores['accuracy']:.2%}")
print(f"test AUC: {scores['auc']:.4f}")
predicted = estimator.predict(test, output="class")
predicted.select("age", "education", "occupation", "income", "prediction").show(5)

estimator.export(arguments.export)
print(f"To serve the model, call orca.load_predictor({arguments.export!r}).")
