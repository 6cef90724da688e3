"""`output=` reads the loss of a real model, in each framework."""

import importlib

import numpy as np
import pandas as pd
import pytest
from torch import nn
from torch.nn import functional

from learn.prediction.scores import Conversion
from orca._predict.score_rules import score_rules
from orca.errors import ArgumentError
from orca.learn import pytorch
from orca.learn._estimator import trainer_of
from orca.learn.pytorch.callbacks import MainCallback
from tests.orca.predict.export.estimators import as_if_fitted


def rules_of(estimator):
    trainer = trainer_of(estimator)
    return score_rules(trainer.spec, trainer.snapshot_with_state())


def meanings(estimator):
    return [(rule.scores, rule.exclusive) for rule in rules_of(estimator)]


def torch_estimator(loss):
    return pytorch.Estimator.from_torch(model=nn.Linear(2, 3), loss=loss)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (nn.CrossEntropyLoss(), ("logits", True)),
        (functional.cross_entropy, ("logits", True)),
        (lambda config: nn.BCEWithLogitsLoss(), ("logits", False)),
        (nn.BCELoss, ("probabilities", False)),
    ],
)
def test_torch_losses(loss, expected):
    assert meanings(torch_estimator(loss)) == [expected]


def test_log_probabilities_become_probabilities():
    conversion = Conversion("probability", rules_of(torch_estimator(nn.NLLLoss())))
    np.testing.assert_allclose(conversion(np.log([[0.1, 0.2, 0.7]])), [[0.1, 0.2, 0.7]])


@pytest.mark.parametrize(
    ("loss", "cause"),
    [(None, "no loss"), (nn.MSELoss(), "MSELoss is not"), (lambda a, b: a - b, "<lambda> is not")],
)
def test_any_other_loss_is_refused_before_a_worker_starts(loss, cause):
    with pytest.raises(ArgumentError, match=f"{cause}.*leave out output="):
        torch_estimator(loss).predict(np.zeros((1, 2)), output="class")


def test_the_axis_of_the_classes_is_not_guessed_after_a_forward_hook():
    class Transposes(MainCallback):
        def on_iter_forward(self, runner):
            tokens, tags = runner.batch
            runner.loss = runner.criterion(runner.model(tokens).transpose(1, 2), tags)

    frame = pd.DataFrame({"tokens": [[0, 1, 2, 3, 4]], "tags": [[0, 1, 2, 1, 0]]})
    unfitted = pytorch.Estimator.from_torch(model=nn.Embedding(5, 3), loss=nn.CrossEntropyLoss())
    scores = np.random.default_rng(0).normal(size=(2, 5, 3))

    def classes(**fit):
        estimator = as_if_fitted(unfitted, frame, ["tokens"], ["tags"], **fit) if fit else unfitted
        return Conversion("class", rules_of(estimator))(scores)

    np.testing.assert_array_equal(classes(callbacks=[Transposes()]), scores.argmax(2))
    np.testing.assert_array_equal(classes(transform=dict), scores.argmax(1))
    for fit in ({}, {"transform": dict, "callbacks": [Transposes()]}):
        with pytest.raises(ArgumentError, match="which axis"):
            classes(**fit)


def test_an_unknown_output_is_refused():
    with pytest.raises(ArgumentError, match="probability"):
        torch_estimator(nn.BCELoss()).predict(np.zeros((1, 2)), output="probabilities")


@pytest.mark.slow
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_keras_losses(library):
    from orca.learn.tf2 import Estimator

    keras = importlib.import_module(library)
    losses, layers = keras.losses, keras.layers

    def estimator(loss, activation=None, kind="Sequential"):
        class Subclassed(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = layers.Dense(3, activation)

            def call(self, x):
                return self.dense(x)

        def create(config):
            x = keras.Input((2,))
            if kind == "Sequential":
                model = keras.Sequential([x, layers.Dense(3, activation), layers.Reshape((3,))])
            elif kind == "subclassed":
                (model := Subclassed())(np.zeros((1, 2), np.float32))
            else:
                heads = {name: layers.Dense(3, name=name)(x) for name in ("b", "a", "c")}
                model = keras.Model(x, heads)
            if loss is not None:
                model.compile("sgd", loss)
            return model

        return Estimator.from_keras(model_creator=create)

    on_logits = losses.SparseCategoricalCrossentropy(from_logits=True)
    for kind in ("Sequential", "subclassed"):
        assert meanings(estimator(on_logits, None, kind)) == [("logits", True)]
        assert meanings(estimator(on_logits, "softmax", kind)) == [("probabilities", True)]
    assert meanings(estimator("bce", "sigmoid")) == [("probabilities", False)]
    assert meanings(estimator("categorical_crossentropy", "softmax")) == [("probabilities", True)]
    assert meanings(estimator("hinge")) == [("logits", False)]
    by_name = {"b": losses.BinaryCrossentropy(from_logits=True), "a": "mse"}
    expected = [("values", False), ("logits", False), ("unused", False)]
    assert meanings(estimator(by_name, kind="heads")) == expected
    for loss, cause in ((None, "no loss"), ("mse", "mse is not"), (lambda a, b: b, "lambda")):
        with pytest.raises(ArgumentError, match=cause):
            rules_of(estimator(loss, "sigmoid"))
