"""Detects spam in SMS messages (Almeida and Gómez Hidalgo, 2011) with a Keras model.

The text column goes to the model as it is, and a TextVectorization layer splits it into words.
"""

import argparse
import importlib
from pathlib import Path

from pyspark.sql import functions as F

from orca import OrcaContext, init_orca_context
from orca.learn.tf2 import Estimator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path, help="the file SMSSpamCollection")
parser.add_argument(
    "--keras", choices=["keras", "tf_keras"], default="keras", help="tf_keras is Keras 2"
)
arguments = parser.parse_args()


def make_model(config):
    keras = importlib.import_module(config["keras"])
    words = keras.layers.TextVectorization(output_mode="multi_hot", vocabulary=config["words"])
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            words,
            keras.layers.Dense(16, "relu"),
            keras.layers.Dense(1, "sigmoid"),
        ]
    )
    metrics = ["accuracy", keras.metrics.Precision(), keras.metrics.Recall()]
    model.compile(keras.optimizers.Adam(5e-3), "binary_crossentropy", metrics=metrics)
    return model


init_orca_context(cores=2)
# Quotes are read as ordinary characters, because a message may open one and never close it.
messages = OrcaContext.get_spark_session().read.csv(
    str(arguments.path.resolve()), "kind string, text string", sep="\t", quote=""
)
messages = messages.withColumn("spam", F.col("kind") == "spam")
# Splitting by the hash of the text keeps a repeated message from being in both parts.
is_held_out = F.crc32("text") % 5 == 0
train, test = messages.where(~is_held_out), messages.where(is_held_out)

# Spark finds the words that occur more than once. It splits them as TextVectorization does.
cleaned = F.lower(F.regexp_replace("text", r"\p{Punct}", ""))
counts = train.select(F.explode(F.split(cleaned, r"\s+")).alias("word")).groupBy("word").count()
words = sorted(row.word for row in counts.where("count > 1 and word != ''").collect())

config = {"keras": arguments.keras, "words": words}
estimator = Estimator.from_keras(
    model_creator=make_model, config=config, workers_per_node=2, seed=0
)
estimator.fit(train, epochs=4, batch_size=64, feature_cols=["text"], label_cols=["spam"])
scores = estimator.evaluate(test, batch_size=64)
print(f"test rows: {test.count()}")
for name in ("accuracy", "precision", "recall"):
    print(f"test {name}: {scores[name]:.2%}")
