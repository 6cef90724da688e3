"""A loss, a metric and a layer that each need all the rows give what one process gives."""

import numpy as np
import pytest
from sklearn.metrics import root_mean_squared_error

from tests.conformance.reference import FEATURES, assert_close, frame, in_order, problem

COLUMNS = {"feature_cols": FEATURES, "label_cols": ["y"]}
RATE, EPSILON = 0.1, 1e-3


def descend_with_batch_norm(weights, x, y, batches):
    """Returns the weights, the scale and the shift after SGD on the root mean squared error."""
    weights, scale, shift = weights[:, 0], 1.0, 0.0
    for rows in batches:
        hidden = x[rows] @ weights
        deviation = np.sqrt(hidden.var() + EPSILON)
        normal = (hidden - hidden.mean()) / deviation
        error = scale * normal + shift - y[rows]
        slope = error / (len(rows) * np.sqrt(np.mean(error**2)))
        centred = slope - slope.mean() - normal * np.mean(slope * normal)
        weights = weights - RATE * x[rows].T @ centred * scale / deviation
        scale, shift = scale - RATE * slope @ normal, shift - RATE * slope.sum()
    return [weights[:, None], [scale], [shift]]


@pytest.mark.parametrize("workers", [3, 2])
def test_batch_norm_and_functions_as_the_loss_and_a_metric(kit, spark, workers):
    x, y, weights = problem(23)  # in batches of 7, the last of which has 2 rows
    data = frame(spark, x, y, [0, 22, 1])
    estimator = kit.normalised(weights, RATE, EPSILON, workers=workers)
    kit.fit(estimator, data, epochs=2, batch_size=7, shuffle=False, **COLUMNS)
    expected = descend_with_batch_norm(weights, x, y, in_order(23, 7, epochs=2))
    assert_close(kit.weights(estimator)[:3], expected)

    predictions = np.ravel(estimator.predict(x))
    losses = [len(r) * root_mean_squared_error(y[r], predictions[r]) for r in in_order(23, 7)]
    wanted = {"loss": sum(losses) / 23, "rmse": root_mean_squared_error(y, predictions)}
    assert kit.evaluate(estimator, data, batch_size=7, **COLUMNS) == pytest.approx(wanted, rel=1e-4)
