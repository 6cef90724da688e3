"""The predictor that MLflowCallback logs, for each kind of column and of output.

The estimators train in this process. tests/serving has the tests on Spark and on MLflow's servers.
"""

import datetime

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from orca.data import TabularPreprocessor
from orca.learn.pytorch import Estimator
from orca.learn.pytorch.callbacks import MLflowCallback
from tests.conformance.reference import assert_close
from tests.orca.ml.conftest import store  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process", "store")]

ROWS = pd.DataFrame({"x": [1.0, 2.0, 4.0], "y": [0, 1, 1]})


def fitted(model, rows, features, loss=None, callback=None, **arguments):
    callback = callback or MLflowCallback(log_model=False, log_predictor=True)
    estimator = Estimator.from_torch(
        model=model,
        optimizer=torch.optim.SGD,
        loss=loss or nn.BCEWithLogitsLoss(),
        config={"lr": 0.1},
        **arguments,
    )
    estimator.fit(rows, feature_cols=features, label_cols=["y"], callbacks=[callback])
    return estimator, callback


def test_every_kind_of_column_passes_the_signature_and_one_score_is_a_number():
    rows = ROWS.assign(
        single=np.float32([0.5, np.nan, 2]),
        flag=[True, None, False],
        count=pd.array([1, None, 3], "Int32"),
        day=[datetime.date(2020, 1, 1), None, datetime.date(2021, 5, 6)],
        time=pd.to_datetime(["2020-01-01T10:00+02:00", None, "2020-01-03T10:00+02:00"]),
        vector=[[1, 2], [3, 4], [5, 6]],
    )
    features = [name for name in rows if name != "y"]
    estimator, callback = fitted(
        lambda config: nn.Linear(config["num_features"], 1),
        rows,
        features,
        preprocessor=TabularPreprocessor(),
    )
    model = mlflow.pyfunc.load_model(callback.predictor_uri)
    assert model.metadata.get_output_schema().to_dict()[0]["type"] == "double"
    logits = np.ravel(list(estimator.predict(rows)["prediction"]))
    assert_close([model.predict(rows), model.predict(rows.iloc[[1]])], [logits, logits[[1]]])
    assert_close([model.predict(rows, {"output": "probability"})], [1 / (1 + np.exp(-logits))])
    assert model.predict(rows, {"output": "class"}).tolist() == (logits > 0).tolist()
    assert_close([model.predict(rows.astype({"x": int}))], [logits])
    assert len(model.predict(rows[:0])) == 0


def test_several_outputs_are_a_frame():
    class Two(nn.Linear):
        def forward(self, x):
            return {"score": super().forward(x), "pair": torch.cat([x, -x], dim=1)}

    def loss(output, y):
        return ((output["score"].ravel() - y.ravel()) ** 2).mean()

    estimator, callback = fitted(lambda config: Two(1, 1), ROWS, [["x"]], loss)
    model, module = mlflow.pyfunc.load_model(callback.predictor_uri), estimator.get_model()
    types = {each["name"]: each["type"] for each in model.metadata.get_output_schema().to_dict()}
    assert types == {"score": "double", "pair": "array"}
    found, x = model.predict(ROWS), ROWS["x"].to_numpy()
    expected = [x * module.weight.item() + module.bias.item(), np.c_[x, -x]]
    assert_close([found["score"], np.stack(found["pair"])], expected)


def test_a_model_that_cannot_be_exported_keeps_its_fit_and_its_run(caplog):
    estimator, callback = fitted(
        nn.Linear(1, 1),
        ROWS,
        [["x"]],
        callback=MLflowCallback(model_args={"pip_requirements": ["torch"]}),
        preprocessor=lambda batch: batch | {"x": batch["x"] / 2},
    )
    assert "could not log its predictor" in caplog.text and "without its code" in caplog.text
    assert (callback.predictor_uri, len(estimator.history)) == (None, 1)
    assert mlflow.get_run(callback.run_id).info.status == "FINISHED"
    module = mlflow.pytorch.load_model(callback.model_uri)
    assert torch.equal(module.weight, estimator.get_model().weight)
