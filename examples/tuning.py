"""Searches for the best settings of a network that reads scikit-learn's handwritten digits.

It tries eight combinations of width, learning rate and batch size, and tests the best of them.
"""

from sklearn.datasets import load_digits
from torch import nn

from orca import OrcaContext, init_orca_context
from orca.automl import hp
from orca.automl.auto_estimator import AutoEstimator


def network(config):
    width = config["width"]
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


init_orca_context(cluster_mode="local", cores=2)
images, digits = load_digits(return_X_y=True)
rows = OrcaContext.get_spark_session().createDataFrame(
    zip((images / 16).tolist(), digits.tolist(), strict=True), "pixels array<double>, digit long"
)
# The search chooses by the validation rows, so a fair score needs test rows that it never sees.
train, validation, test = rows.randomSplit([0.6, 0.2, 0.2], seed=0)

search = AutoEstimator.from_torch(
    model_creator=network, optimizer="Adam", loss="CrossEntropyLoss", seed=0
)
search.fit(
    train,
    epochs=16,
    validation_data=validation,
    feature_cols=["pixels"],
    label_cols=["digit"],
    metric="accuracy",
    search_space={
        "width": hp.choice([32, 64, 128]),
        "lr": hp.loguniform(1e-4, 1e-1),
        "batch_size": hp.choice([32, 64]),
    },
    n_sampling=8,
    scheduler="asha",  # This stops the trials that fall behind the others.
)
print(search.results().drop(columns="error").to_string())

predicted = search.get_best_estimator().predict(test, output="class")
accuracy = predicted.selectExpr("mean(int(prediction = digit))").first()[0]
print(f"test accuracy: {accuracy:.2%}")
