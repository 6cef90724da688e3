"""Tests searches of Keras models against the same gradient descent in NumPy."""

import numpy as np
import pytest
from ray import tune
from sklearn.metrics import r2_score

from orca.automl import hp
from orca.automl.auto_estimator import AutoEstimator
from orca.errors import ArgumentError
from tests.orca.automl import reference
from tests.orca.automl.reference import COLUMNS, FULL_BATCH, TRAIN, VALIDATION

slow = pytest.mark.slow


def line(config):
    keras = __import__(config.get("library", "keras"))
    layers = [keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(config["lr"]), "mse", metrics=["mae"])
    return model


def weights_of(model):
    return np.concatenate([weights.ravel() for weights in model.get_weights()])


@pytest.mark.parametrize(
    "backend", [pytest.param("ray", marks=slow), pytest.param("horovod", marks=pytest.mark.horovod)]
)
def test_distributed_trials_are_scored_on_all_rows(frames, backend):
    auto = AutoEstimator.from_keras(model_creator=line, workers_per_trial=2, backend=backend)
    space = {"lr": hp.grid_search([0.05, 0.3]), "batch_size": FULL_BATCH}
    auto.fit(frames[0], 3, frames[1], "mdape", search_space=space, **COLUMNS)
    expected = [reference.scores(reference.mdape, rate, 3) for rate in (0.3, 0.05)]
    assert auto.results().mdape.tolist() == pytest.approx(np.min(expected, 1), rel=1e-4)
    best = reference.weights([0.3] * 3)[np.argmin(expected[0])]
    assert weights_of(auto.get_best_model()) == pytest.approx(best, rel=1e-5)


@slow
def test_a_creator_without_validation_data_in_either_keras(spark):
    def rows(config):
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices(TRAIN).batch(config["batch_size"])

    auto = AutoEstimator.from_keras(model_creator=line, resources_per_trial={"cpu": 2})
    space = {"lr": 0.1, "batch_size": FULL_BATCH, "library": hp.grid_search(["keras", "tf_keras"])}
    auto.fit(rows, 2, metric="r2", search_space=space)
    last = reference.weights([0.1] * 2)[-1]
    expected = r2_score(TRAIN[1], TRAIN[0] @ last[:2] + last[2])
    assert auto.results().r2.tolist() == pytest.approx([expected] * 2, rel=1e-4)


@slow
def test_one_outputs_accuracy_is_found_under_its_short_name(spark):
    def two_outputs(config):
        import keras

        inputs = keras.Input((2,))
        first = keras.initializers.Constant([[1.0], [0.0]])
        output = keras.layers.Dense(1, "sigmoid", kernel_initializer=first, name="output")(inputs)
        model = keras.Model(inputs, [output, keras.layers.Dense(1, name="other")(inputs)])
        metrics = [["accuracy"], ["mae"]]
        model.compile(keras.optimizers.SGD(0.0), ["binary_crossentropy", "mse"], metrics=metrics)
        return model

    x = np.array([[1, 0], [2, 0], [-1, 0], [-2, 0]], "float32")
    y = np.array([[1], [1], [1], [0]], "float32")
    auto = AutoEstimator.from_keras(model_creator=two_outputs)
    auto.fit((x, (y, y)), metric="output_acc", metric_mode="max", search_space={"batch_size": 4})
    assert auto.results().output_acc.tolist() == [0.75]


@slow
def test_a_metric_that_the_model_lacks_ends_the_search_at_its_first_trial(spark):
    auto = AutoEstimator.from_keras(model_creator=line, resources_per_trial={"cpu": 2})
    with pytest.raises(ArgumentError, match=r"'val_auc'.*'loss', 'mae', 'val_loss', 'val_mae'"):
        auto.fit(TRAIN, metric="auc", n_sampling=9, search_space={"lr": 0.1})
    assert len(auto.results()) < 9


@slow
def test_a_trainable_keeps_a_callbacks_state_over_its_epochs(spark, tmp_path):
    import keras

    from orca.learn.tf2 import Estimator

    estimator = Estimator.from_keras(model_creator=line, config={"lr": 0.0})
    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    arguments = {"validation_data": VALIDATION, "batch_size": FULL_BATCH, "callbacks": [stopping]}
    results = tune.Tuner(
        estimator.as_trainable(TRAIN, epochs=5, **arguments),
        param_space={"lr": hp.grid_search([1.2, 0.1])},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    for result, (rate, epochs, best_epoch) in zip(results, [(1.2, 3, 1), (0.1, 5, 5)], strict=True):
        expected = reference.scores(reference.mse, rate, epochs)
        assert result.metrics_dataframe.val_loss.tolist() == pytest.approx(expected, rel=1e-4)
        estimator.load_checkpoint(f"{result.checkpoint.path}/model.ckpt")
        best = reference.weights([rate] * best_epoch)[-1]
        assert weights_of(estimator.get_model()) == pytest.approx(best, rel=1e-4)
