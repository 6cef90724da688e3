"""Exports models of both Keras libraries, and compares the predictor with a call of the model."""

import importlib
import io
import json
import zipfile

import numpy as np
import pandas as pd
import pytest

import orca
from orca._predict.export import folder
from orca.data import storage
from orca.errors import CheckpointError
from orca.learn.tf2 import Estimator
from tests.orca.predict.export import estimators
from tests.orca.predict.export.estimators import as_if_fitted, predictions

pytestmark = pytest.mark.slow
NUMBERS = pd.DataFrame({"a": [0.5, -1.0, 2.0], "b": [1, 0, 4]})
STACKED = NUMBERS.to_numpy(np.float32)


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return importlib.import_module(request.param)


def people_estimator(keras):
    def create(config):
        x = keras.Input((config["num_features"],), name="features")
        user = keras.Input((), dtype="int64", name="user")
        embedded = keras.layers.Embedding(config["vocab_sizes"]["user"], 2)(user)
        hidden = keras.layers.Concatenate()([x, embedded])
        model = keras.Model([x, user], keras.layers.Dense(config["num_classes"])(hidden) * 2)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("adam", loss, metrics=[lambda labels, scores: scores[:, 0]])
        return model

    estimator = Estimator.from_keras(
        model_creator=create, preprocessor=estimators.people_preprocessor()
    )
    return as_if_fitted(estimator, estimators.people(), estimators.FEATURES, ["income"])


def with_layer(keras, make_layer):
    def create(config):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), make_layer()])
        model.compile("sgd", lambda labels, outputs: outputs - labels)
        return model

    return as_if_fitted(Estimator.from_keras(model_creator=create), NUMBERS, ["a", "b"])


def test_raw_columns_are_predicted_after_a_load_with_no_creator(keras, tmp_path):
    estimator = people_estimator(keras)
    logits = np.asarray(estimator.get_model()(list(estimators.encoded_people())))
    predictor = orca.load_predictor(estimator.export(tmp_path / "export"))
    result = predictor.predict(estimators.people(), output="probability")
    expected = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(predictions(result), expected, atol=1e-5)
    assert predictor.classes == estimators.CLASSES

    estimator.save(tmp_path / "model.keras")
    loaded = Estimator.from_keras()
    loaded.load(tmp_path / "model.keras", compile=False, trusted=True)
    for include_code in (False, True):
        loaded.export(tmp_path / "export", include_code=include_code)
        result = orca.load_predictor(tmp_path / "export", include_code).predict(estimators.people())
        np.testing.assert_allclose(predictions(result), logits, atol=1e-5)


def test_text_and_sequences_of_any_length(keras, tmp_path):
    def create(config):
        word, tokens = keras.Input((1,), dtype="string"), keras.Input((None,), dtype="int32")
        one_hot = keras.layers.StringLookup(vocabulary=["x", "y"], output_mode="one_hot")(word)
        return keras.Model([word, tokens], [one_hot, keras.layers.Embedding(5, 2)(tokens)])

    frame = pd.DataFrame({"word": ["x"], "tokens": [[1, 2]]})
    estimator = as_if_fitted(Estimator.from_keras(model_creator=create), frame, list(frame))
    predictor = orca.load_predictor(estimator.export(tmp_path))
    [row] = predictor.predict([{"word": "y", "tokens": [4, 0, 3]}], output_cols=["hot", "vectors"])
    assert row["hot"] == [0, 0, 1]
    np.testing.assert_allclose(row["vectors"], estimator.get_model().get_weights()[-1][[4, 0, 3]])


@pytest.mark.parametrize("kind", ["class", "lambda", "function", "registered function"])
def test_the_users_own_layers_need_include_code(keras, tmp_path, kind):
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    def twice(x):
        return 2 * x

    layers = {"class": Twice, "lambda": lambda: keras.layers.Lambda(lambda x: 2 * x)}
    if kind == "registered function":
        keras.utils.register_keras_serializable("test")(twice)
    try:
        estimator = with_layer(keras, layers.get(kind, lambda: keras.layers.Activation(twice)))
        with pytest.raises(CheckpointError, match="include_code=True"):
            estimator.export(tmp_path)
        predictor = orca.load_predictor(estimator.export(tmp_path, include_code=True), True)
    finally:
        keras.utils.get_custom_objects().pop("test>twice", None)
    kernel, bias = estimator.get_model().get_weights()
    expected = 2 * (STACKED @ kernel + bias)
    np.testing.assert_allclose(predictions(predictor.predict(NUMBERS)), expected, atol=1e-5)
    keras.utils.get_custom_objects().pop("test>twice", None)


@pytest.mark.parametrize(
    "layer",
    [
        {"class_name": "Lambda", "config": {"function": "relu"}},
        {"class_name": "TFOpLambda", "config": {"function": "io.write_file"}},
        {"class_name": "Layer", "module": "a_module_of_the_users", "config": {}},
    ],
    ids=lambda layer: layer["class_name"],
)
def test_a_model_file_that_names_code_is_refused(keras, tmp_path, layer):
    with_layer(keras, keras.layers.ReLU).export(tmp_path)
    files, changed = folder.read(storage.resolve(tmp_path)), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(files["model.keras"])) as old:
        config = json.loads(old.read("config.json"))
        config["config"]["layers"][-1] = layer
        with zipfile.ZipFile(changed, "w") as new:
            for name in old.namelist():
                new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))
    folder.write(storage.resolve(tmp_path), files | {"model.keras": changed.getvalue()})
    with pytest.raises(CheckpointError, match="export never writes"):
        orca.load_predictor(tmp_path)
