"""Tests the stages' Params. They need no Spark session."""

from types import SimpleNamespace

import numpy as np
import pytest
from pyspark.ml import Estimator
from pyspark.ml.tuning import ParamGridBuilder

from orca.errors import ArgumentError
from orca.ml import KerasEstimator, TorchEstimator
from orca.ml._params import resolve_columns


@pytest.mark.parametrize("kind", [TorchEstimator, KerasEstimator])
def test_params_behave_as_sparks(kind):
    stage = kind(epochs=np.int64(3), callbacks=()).setBatchSize(8).setWeightCol("w")
    assert isinstance(stage, Estimator)
    assert (stage.getEpochs(), stage.getBatchSize(), stage.getWeightCol()) == (3, 8, "w")
    assert (stage.getFeaturesCol(), stage.getSeed()) == ("features", None)
    assert "passes over the training rows (default: 1, current: 3)" in stage.explainParams()
    [grid] = ParamGridBuilder().addGrid(stage.config, [{"lr": 2}]).build()
    assert (stage.copy(grid).getConfig(), stage.getConfig()) == ({"lr": 2}, None)
    assert stage.setEpochs(None).getEpochs() == 1
    assert kind().getWeightCol() is None


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"batch_size": 8}, "no Param 'batch_size'. Did you mean 'batchSize'"),
        ({"epochs": 0}, "epochs must be a whole number of at least 1"),
        ({"featuresCol": ["a"]}, "featuresCol takes a string"),
        ({"featuresCols": "a"}, "featuresCols takes a list of column names"),
        ({"outputType": "logit"}, "Did you mean 'logits'"),
        ({"threshold": 2}, "from 0 to 1"),
        ({"config": {"batch_size": 1}}, "Set the Param batchSize"),
        ({"model": "resnet"}, "model takes a function"),
        ({"seed": -1}, "seed must be a whole number"),
    ],
)
def test_a_bad_param_is_refused_when_it_is_set(params, message):
    with pytest.raises(ArgumentError, match=message):
        TorchEstimator(**params)


def test_a_column_and_its_plural_are_not_both_set():
    stage = TorchEstimator(featuresCols=["a"])
    data = SimpleNamespace(columns=["a", "z"], sparkSession=SimpleNamespace(conf={}))
    with pytest.raises(ArgumentError, match="Both featuresCol and featuresCols"):
        resolve_columns(stage.setFeaturesCol("z"), "featuresCol", data)
    assert resolve_columns(stage.setFeaturesCols(None), "featuresCol", data) == ["z"]
