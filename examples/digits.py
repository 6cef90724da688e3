"""Trains a small network to read handwritten digits, and shows what it makes of new ones.

The 1,797 images of 8 by 8 pixels come with scikit-learn. They go into a Spark DataFrame, and two
Ray workers train a PyTorch model on its rows.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import Estimator


def draw(pixels: list[float]) -> list[str]:
    """Returns an image as 8 lines of text, with denser characters for darker pixels."""
    shades = [" .+#"[round(3 * pixel)] for pixel in pixels]
    return ["".join(shades[start : start + 8]) for start in range(0, 64, 8)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--runtime",
    choices=["ray", "spark"],
    default="ray",
    help="ray runs Spark on Ray and needs the extra raydp, and spark runs Ray on Spark",
)
parser.add_argument("--cluster-mode", help='the cluster for --runtime spark, such as "standalone"')
parser.add_argument("--num-nodes", type=int, help="the number of nodes in that cluster")
arguments = parser.parse_args()

print("Starting Spark and Ray.", flush=True)
init_orca_context(arguments.cluster_mode, arguments.runtime, cores=2, num_nodes=arguments.num_nodes)
images, digits = load_digits(return_X_y=True)
rows = OrcaContext.get_spark_session().createDataFrame(
    zip((images / 16).tolist(), digits.tolist(), strict=True), "pixels array<double>, digit long"
)
train, test = rows.randomSplit([0.8, 0.2], seed=0)

print("Training a network on 2 workers to read handwritten digits.", flush=True)
estimator = Estimator.from_torch(
    model=lambda config: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
    optimizer=lambda model, config: torch.optim.Adam(model.parameters(), lr=5e-3),
    loss=nn.CrossEntropyLoss(),
    metrics=[Accuracy()],
    workers_per_node=2,
    use_tqdm=True,
    seed=0,
)
estimator.fit(train, epochs=15, batch_size=64, feature_cols=["pixels"], label_cols=["digit"])
scores = estimator.evaluate(test)

# predict returns a DataFrame with one more column, which is called "prediction".
predicted = estimator.predict(test.sample(0.1, seed=0), output="class")
one_of_each = {}
for row in predicted.collect():
    one_of_each.setdefault(row.digit, row)
shown = list(one_of_each.values())[:6]
print("\nHere are some images that the network was not trained on.\n")
for line in zip(*(draw(row.pixels) for row in shown), strict=True):
    print(" " * 14 + "   ".join(line))
print("written digit:", *(f"{row.digit:^10}" for row in shown))
print("network reads:", *(f"{row.prediction:^10.0f}" for row in shown))
print(f"\ntest accuracy: {scores['accuracy']:.1%} of {scores['num_samples']} such images")
