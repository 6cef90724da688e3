"""A Keras loss or metric that needs all rows gives one process's numbers on every backend."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error

from tests.conformance.reference import assert_close, in_order, problem


def with_rmse(keras, weights):
    def rmse(y, output):
        return keras.losses.MeanSquaredError()(y, output) ** 0.5

    model = keras.Sequential([keras.Input(weights.shape[:1]), keras.layers.Dense(1)])
    model.set_weights([weights, np.zeros(1)])
    model.compile(keras.optimizers.SGD(0.1), rmse, metrics=[rmse])
    return model


def test_rmse_as_the_loss_and_as_a_metric(kit):
    if not hasattr(kit, "library"):
        pytest.skip("The model is a Keras one.")
    x, y, weights = problem(41)
    estimator = kit.estimator(with_rmse, (weights,), 2)
    kit.fit(estimator, (x, y), batch_size=4, shuffle=False)

    slopes, bias = weights[:, 0].astype(float), 0.0
    for rows in in_order(41, 4):
        errors = x[rows] @ slopes + bias - y[rows]
        gradient = errors / np.sqrt(np.mean(errors**2)) / len(errors)
        slopes, bias = slopes - 0.1 * gradient @ x[rows], bias - 0.1 * gradient.sum()
    assert_close(kit.weights(estimator), [slopes[:, None], [bias]])
    found = kit.evaluate(estimator, (x, y), batch_size=4)["rmse"]
    assert found == pytest.approx(root_mean_squared_error(y, x @ slopes + bias), rel=1e-5)
