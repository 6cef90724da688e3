"""From Parquet on HDFS to predictions on HDFS, through Spark ML features and a torch model.

submit.sh runs it on YARN. OUTPUT gets features/ (a PipelineModel), model.pt and predictions/.
"""

import argparse
import base64
import sys
from functools import partial

import torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import StandardScaler, VectorAssembler
from pyspark.ml.functions import vector_to_array
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.data.file import exists
from orca.learn.pytorch import Estimator


def words() -> list[str]:
    """The command line. submit.sh packs it into one word, which YARN's shell leaves alone."""
    match sys.argv[1:]:
        case ["--packed", packed]:
            return base64.b64decode(packed).decode().split("\0")[:-1]
        case plain:
            return plain


def make_model(config: dict) -> nn.Module:
    return nn.Sequential(nn.Linear(config["width"], 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", help="the address of Parquet: numbers, and a label of 0 or 1")
parser.add_argument("score", help="the address of the rows to predict")
parser.add_argument("output", metavar="OUTPUT", help="a folder, such as hdfs:///models/tumours")
parser.add_argument("--label", required=True, help="all other columns are features")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args(words())
if "://" not in arguments.output:
    parser.error("OUTPUT must be an address, since a local path is the driver's container's")

sc = init_orca_context(cluster_mode="spark-submit")
spark = OrcaContext.get_spark_session()
train, score = spark.read.parquet(arguments.train), spark.read.parquet(arguments.score)

# YARN's second attempt has the same id, and so resumes. A new application starts afresh.
work = f"{arguments.output}/training/{sc.applicationId}"

numbers = [name for name in train.columns if name != arguments.label]
# A run resumes only on the very same rows, and a scaler that is fitted again may round its sums
# differently. So an attempt uses the features of the one that began to train.
if not exists(f"{work}/model"):
    assemble = VectorAssembler(inputCols=numbers, outputCol="raw")
    scale = StandardScaler(inputCol="raw", outputCol="features", withMean=True)
    Pipeline(stages=[assemble, scale]).fit(train).write().overwrite().save(f"{work}/features")
features = PipelineModel.load(f"{work}/features")

with Estimator.from_torch(
    model=make_model,
    optimizer=partial(torch.optim.Adam, lr=3e-3),
    loss=nn.BCELoss(),
    config={"width": len(numbers)},
    model_dir=f"{work}/model",
    seed=0,
) as estimator:
    estimator.fit(
        features.transform(train),
        epochs=arguments.epochs,
        batch_size=32,
        feature_cols=["features"],
        label_cols=[arguments.label],
        resume=True,
    )

features.write().overwrite().save(f"{arguments.output}/features")
estimator.save(f"{arguments.output}/model.pt")
predicted = estimator.predict(features.transform(score), batch_size=1024, feature_cols=["features"])
predicted = predicted.drop("raw").withColumn("features", vector_to_array("features"))
predicted.write.mode("overwrite").parquet(f"{arguments.output}/predictions")
