"""The reference for the searches: a linear regression by full-batch gradient descent in NumPy."""

import numpy as np


def _rows(count, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(count, 2))
    return x, x @ [2.0, -1.0] + 5 + generator.normal(size=count) * 0.3


TRAIN, VALIDATION = _rows(41, 0), _rows(23, 1)
FULL_BATCH = 64  # This batch size covers all rows.
COLUMNS = {"feature_cols": ["a", "b"], "label_cols": ["y"]}


def weights(rates):
    """Returns the weights, with the bias last, after each epoch at these rates from zero."""
    x, history = np.c_[TRAIN[0], np.ones(len(TRAIN[0]))], [np.zeros(3)]
    for rate in rates:
        history.append(history[-1] - rate * 2 * x.T @ (x @ history[-1] - TRAIN[1]) / len(x))
    return history[1:]


def scores(metric, rate, epochs):
    x, y = VALIDATION
    return [metric(y, x @ w[:2] + w[2]) for w in weights([rate] * epochs)]


def mse(true, predicted):
    return np.mean((true - predicted) ** 2)


def mdape(true, predicted):
    return 100 * np.median(np.abs(true - predicted) / np.abs(true))
