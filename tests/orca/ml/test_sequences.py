"""Tests a stage whose model returns a score for each token."""

import numpy as np
import pytest
from torch import nn, optim

from orca.ml import TorchEstimator

pytestmark = pytest.mark.slow


def test_each_row_gets_its_own_tokens_also_after_loading(spark, tmp_path, trusting):
    def pad(batch):
        longest = max(map(len, batch["features"]))
        return {
            name: np.stack([np.pad(row, (0, longest - len(row))) for row in rows])
            for name, rows in batch.items()
        }

    sentences = [[6.0], [1.0, 2.0, 3.0], [4.0, 5.0]]
    schema = "features array<double>, label array<double>"
    df = spark.createDataFrame([(row, row) for row in sentences], schema).coalesce(1)
    # PReLU leaves positive values as they are, whatever it learns.
    stage = TorchEstimator(
        model=nn.PReLU, optimizer=optim.SGD, loss=nn.MSELoss, batchTransform=pad, workersPerNode=1
    )
    model = stage.fit(df)
    model.save(str(tmp_path / "model"))
    for fitted in (model, type(model).load(str(tmp_path / "model"))):
        assert [row.prediction for row in fitted.transform(df).collect()] == sentences
