"""Tests how a Keras stage infers its outputType."""

import keras
import pytest
import tf_keras

from orca.ml.tf2 import infer_output_type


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
        assert infer_output_type(model) == expected, loss
