"""Trains a torch model on a Parquet table on HDFS, and writes its predictions for another table.

submit.sh runs this job on YARN. OUTPUT gets predictions/, and model.pt with the model and its
preprocessing.
"""

import argparse
import base64
import sys
from functools import partial

import torch
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.data import TabularPreprocessor
from orca.learn.pytorch import Estimator


def words() -> list[str]:
    """Returns the arguments, which submit.sh encodes so that YARN's shell cannot change them."""
    match sys.argv[1:]:
        case ["--packed", packed]:
            return base64.b64decode(packed).decode().split("\0")[:-1]
        case plain:
            return plain


def make_model(config: dict) -> nn.Module:
    return nn.Sequential(nn.Linear(config["num_features"], 32), nn.ReLU(), nn.Linear(32, 1))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", help="the address of a Parquet table with a label of 0 or 1")
parser.add_argument("score", help="the address of the rows to predict")
parser.add_argument("output", metavar="OUTPUT", help="a folder, such as hdfs:///models/tumours")
parser.add_argument("--label", required=True, help="the column to predict from all the others")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args(words())
if "://" not in arguments.output:
    parser.error(
        "YARN deletes the job's local files, so OUTPUT must be an address like hdfs:///out."
    )

sc = init_orca_context(cluster_mode="spark-submit")
spark = OrcaContext.get_spark_session()
train, score = spark.read.parquet(arguments.train), spark.read.parquet(arguments.score)

with Estimator.from_torch(
    model=make_model,
    optimizer=partial(torch.optim.Adam, lr=3e-3),
    loss=nn.BCEWithLogitsLoss(),
    preprocessor=TabularPreprocessor(),
    # If YARN runs this application a second time, it has the same id, and so fit resumes from the
    # checkpoints in this folder. A new application has another id, and starts from the beginning.
    model_dir=f"{arguments.output}/training/{sc.applicationId}",
    seed=0,
) as estimator:
    estimator.fit(
        train,
        epochs=arguments.epochs,
        batch_size=32,
        feature_cols=[name for name in train.columns if name != arguments.label],
        label_cols=[arguments.label],
        resume=True,
    )

estimator.save(f"{arguments.output}/model.pt")
predicted = estimator.predict(score, batch_size=1024, output="probability")
predicted.write.mode("overwrite").parquet(f"{arguments.output}/predictions")
