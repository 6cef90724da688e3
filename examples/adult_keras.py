"""Predicts whether a person earns more than $50,000, as adult.py does, but with a Keras model."""

import argparse
import importlib
from pathlib import Path

import adult_data

from orca import OrcaContext, init_orca_context
from orca.data import TabularPreprocessor
from orca.learn.tf2 import Estimator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="the folder with adult.data and adult.test")
parser.add_argument("--export", default="models/adult-keras", help="where to export the model")
parser.add_argument(
    "--keras", choices=["keras", "tf_keras"], default="keras", help="tf_keras is Keras 2"
)
arguments = parser.parse_args()


def make_model(config):
    keras = importlib.import_module(config["keras"])
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((config["num_features"],)), *layers])
    metrics = ["accuracy", keras.metrics.AUC()]
    model.compile(keras.optimizers.Adam(3e-3), "binary_crossentropy", metrics=metrics)
    return model


init_orca_context(cores=2)
spark = OrcaContext.get_spark_session()
train = adult_data.read(spark, arguments.folder / "adult.data")
test = adult_data.read(spark, arguments.folder / "adult.test")

estimator = Estimator.from_keras(
    model_creator=make_model,
    config={"keras": arguments.keras},
    preprocessor=TabularPreprocessor(one_hot=adult_data.AMOUNTS),
    workers_per_node=2,
    seed=0,
)
estimator.fit(
    train, epochs=5, batch_size=256, feature_cols=adult_data.FEATURES, label_cols=["income"]
)

scores = estimator.evaluate(test, batch_size=1024)
print(f"test rows: {test.count()}")
print(f"test error: {1 - scores['accuracy']:.2%}")
print(f"test AUC: {scores['auc']:.4f}")
predicted = estimator.predict(test, output="class")
predicted.select("age", "education", "occupation", "income", "prediction").show(5)

estimator.export(arguments.export)
print(f"To serve the model, call orca.load_predictor({arguments.export!r}).")
