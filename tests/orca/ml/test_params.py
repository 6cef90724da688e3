"""What needs no Spark session: Params, the head's columns, and the pickling of code."""

import pickletools
import threading
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tf_keras
from pyspark.ml import Estimator
from pyspark.ml.tuning import ParamGridBuilder
from scipy.special import expit, softmax
from torch import nn

from orca.errors import ArgumentError, CheckpointError
from orca.learn.metrics import Accuracy
from orca.learn.pytorch import TrainingOperator, callbacks, pytorch_metrics
from orca.learn.pytorch.callbacks import Callback, EarlyStopping
from orca.ml import KerasEstimator, TorchEstimator
from orca.ml._code import PYTHON, Code
from orca.ml._head import Head, by_suffix
from orca.ml.tf2 import _output_type


@pytest.mark.parametrize("kind", [TorchEstimator, KerasEstimator])
def test_params_behave_as_sparks(kind):
    stage = kind(epochs=np.int64(3), callbacks=()).setBatchSize(8).setWeightCol("w")
    assert isinstance(stage, Estimator)
    assert (stage.getEpochs(), stage.getBatchSize(), stage.getWeightCol()) == (3, 8, "w")
    assert (stage.getFeaturesCol(), stage.getSeed()) == ("features", None)
    assert "epochs: passes over the rows (default: 1, current: 3)" in stage.explainParams()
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
        ({"config": {"batch_size": 1}}, "Set batchSize"),
        ({"model": "resnet"}, "model takes a function"),
        ({"seed": -1}, "seed must be a whole number"),
    ],
)
def test_a_bad_param_is_refused_when_it_is_set(params, message):
    with pytest.raises(ArgumentError, match=message):
        TorchEstimator(**params)


def headed(output_type, output, **given):
    names = {"prediction": "p", "raw": "raw", "probability": "chance", "threshold": 0.5, **given}
    return Head(output_type=output_type, **names).columns(by_suffix(output))


Z = np.array([[2.0, -1.0, 0.5], [-800.0, 900.0, 0.0], [0.1, 0.3, 0.4]])


def test_one_logit_is_two_classes():
    found = headed("multilabel logits", Z[:, :1], threshold=0.6)
    np.testing.assert_allclose(found["raw"], np.c_[-Z[:, 0], Z[:, 0]])
    np.testing.assert_allclose(found["chance"], expit(found["raw"]))
    assert found["p"].tolist() == [1, 0, 0]


def test_two_logits_are_ranked_by_their_difference():
    found = headed("logits", Z[:, :2])
    np.testing.assert_allclose(found["raw"][:, 1], Z[:, 1] - Z[:, 0])
    np.testing.assert_allclose(found["chance"], softmax(Z[:, :2], axis=1))
    assert found["p"].tolist() == [0, 1, 1]


def test_several_classes_and_several_labels():
    chances = softmax(Z, axis=1)
    for found in (headed("logits", Z), headed("probabilities", chances)):
        np.testing.assert_allclose(found["chance"], chances)
        assert found["p"].tolist() == [0, 1, 2]
    for found in (headed("multilabel logits", Z), headed("multilabel probabilities", expit(Z))):
        np.testing.assert_allclose(found["chance"], expit(Z))
        np.testing.assert_array_equal(found["p"], Z > 0)
    assert headed("probabilities", np.array([0.25]))["chance"].tolist() == [[0.75, 0.25]]


def test_a_nan_output_is_no_class():
    scores = np.array([[np.nan, 1, 2], [3, 1, 2]])
    np.testing.assert_array_equal(headed("logits", scores)["p"], [np.nan, 0])
    np.testing.assert_array_equal(headed("logits", scores[:, :1])["p"], [np.nan, 1])
    np.testing.assert_array_equal(headed("multilabel logits", scores)["p"][0], [np.nan, 1, 1])


def test_a_column_and_its_plural_are_not_both_set():
    stage, data = (
        TorchEstimator(featuresCols=["a"]),
        SimpleNamespace(columns=["a", "z"], sparkSession=SimpleNamespace(conf={})),
    )
    with pytest.raises(ArgumentError, match="Both featuresCol and featuresCols"):
        stage.setFeaturesCol("z")._columns("featuresCol", data)
    assert stage.setFeaturesCols(None)._columns("featuresCol", data) == ["z"]


def test_saved_metrics_and_callbacks_hold_no_private_class(tmp_path):
    things = [getattr(pytorch_metrics, n)() for n in pytorch_metrics.__all__]
    things += [callbacks.TensorBoardCallback(tmp_path), callbacks.MaxstepsCallback(1)]
    things += [callbacks.ModelCheckpoint(tmp_path), pytorch_metrics.Accuracy(from_logits=True)]
    code = Code.of({"all": things})
    texts = [arg for _, arg, _ in pickletools.genops(code.content) if isinstance(arg, str)]
    ours = {text for text in texts if text.startswith(("orca.", "learn.")) and ":" not in text}
    assert ours == {"orca.data.storage"}
    *_, saver, metric = code.open()["all"]
    assert (str(saver._folder), metric.metric.from_logits) == (str(tmp_path), True)


def test_columns_are_named_and_left_out():
    assert headed("values", Z[:, :1])["p"].shape == (3,)
    assert list(headed("values", [Z, Z])) == ["p_0", "p_1"]
    assert list(headed("values", {"a": Z, "b": Z})) == ["p_a", "p_b"]
    assert list(headed("logits", {"a": Z}, raw="", probability="")) == ["p"]
    assert headed("logits", Z[:0])["chance"].shape == (0, 3)
    with pytest.raises(ArgumentError, match=r"needs one output.*float64\[3\], float64\[3\]"):
        headed("logits", [Z, Z])
    with pytest.raises(ArgumentError, match="must differ"):
        headed("logits", Z, raw="P")


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_keras_loss_says_what_the_outputs_are(library):
    losses = library.losses
    for loss, activation, expected in [
        ("mse", None, "values"),
        (lambda y, output: output, None, "values"),
        ("binary_crossentropy", "sigmoid", "multilabel probabilities"),
        ([losses.sparse_categorical_crossentropy], "softmax", "probabilities"),
        (losses.SparseCategoricalCrossentropy(from_logits=True), None, "logits"),
        (losses.BinaryFocalCrossentropy(from_logits=True), None, "multilabel logits"),
        (losses.BinaryCrossentropy(from_logits=True), "sigmoid", "multilabel probabilities"),
    ]:
        model = library.Sequential([library.Input((2,)), library.layers.Dense(2, activation)])
        model.compile("sgd", loss)
        assert _output_type(model) == expected, loss


def test_saved_code_names_only_orcas_public_classes():
    class Hook(Callback):
        pass

    class Operator(TrainingOperator):
        pass

    code = Code.of({"all": [Hook(), Operator, Accuracy(), EarlyStopping(patience=4)]})
    texts = [arg for _, arg, _ in pickletools.genops(code.content) if isinstance(arg, str)]
    assert {text for text in texts if text.startswith(("orca.", "learn.", "ray_context."))} == {
        "orca.learn.metrics:Accuracy",
        "orca.learn.pytorch:TrainingOperator",
        "orca.learn.pytorch.callbacks:Callback",
        "orca.learn.pytorch.callbacks:EarlyStopping",
    }
    hook, _, metric, stopping = code.open()["all"]
    assert (isinstance(hook, Callback), type(metric), stopping.patience) == (True, Accuracy, 4)


def test_only_bytecode_ties_code_to_a_python():
    assert Code.of({"model": partial(nn.Linear, 2, 1)}).python is None
    code = Code.of({"model": lambda: 1})
    assert code.python == PYTHON
    with pytest.raises(CheckpointError, match=r"Python 3\.4's bytecode.*Load it with 3\.4"):
        Code(code.content, "3.4").open()


def test_code_that_cannot_travel_is_named():
    lock = threading.Lock()
    with pytest.raises(ArgumentError, match="'lock', a lock"):
        TorchEstimator(model=lambda config: lock).write()
    with pytest.raises(CheckpointError, match="cannot be imported: No module named 'gone'"):
        Code(b"cgone\nmodel\n.", None).open()
