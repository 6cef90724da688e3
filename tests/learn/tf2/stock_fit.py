"""Compares training on several workers with `keras.Model.fit` in one process."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from learn.tf2.adapters.library import weights_of
from tests.learn.tf2.libraries import creator
from tests.learn.tf2.models import assert_close, regression
from tests.learn.tf2.workers import assert_identical, feed, local_runner

# Three workers get 3, 2 and 2 rows of a full batch. The last batch has one row, so two get none.
ROWS, BATCH = 15, 7
X, Y = regression(ROWS)
RANDOM = np.random.default_rng(1)
WEIGHTS = RANDOM.uniform(0, 2, ROWS).astype("f4")
CLASSES = RANDOM.integers(0, 3, ROWS)
TOKENS = RANDOM.integers(1, 9, (ROWS, 4)) * (np.arange(4) < RANDOM.integers(1, 5, (ROWS, 1)))
TOKENS[[1, 4]] = 0  # the second worker's whole share of the first batch is masked


@dataclass
class Case:
    """A function that makes a compiled model, with the data and the arguments of its fit."""

    make: object
    data: tuple = (X, Y)
    options: dict = field(default_factory=dict)
    # Logs that Keras averages over batches, and the estimator over rows.
    by_rows: tuple = ()


def assert_as_stock(results, case, keras):
    """Asserts that the workers' weights and logs are those of two epochs of Keras's own fit."""
    runner = local_runner(creator(case.make, keras))
    if not runner.model.built:
        runner.build(case.data[0])
    model, before = runner.model, runner.model.get_weights()
    x, y, weights = (*case.data, None)[:3]
    history = model.fit(
        x, y, BATCH, epochs=2, sample_weight=weights, shuffle=False, verbose=0, **case.options
    ).history
    assert_identical(results)
    assert_close(results[0].weights, [weight.numpy() for weight in weights_of(model)])
    assert not np.allclose(results[0].weights[0], before[0], atol=1e-4)
    for name in history.keys() - set(case.by_rows):
        for result in results:
            assert result.logged(name) == pytest.approx(history[name], rel=2e-5), name


def check_case(workers, case, keras):
    """Trains the case for two epochs on the workers, and compares the result with Keras's."""
    results = workers.fit(
        creator(case.make, keras), feed(case.data, BATCH), epochs=2, **case.options
    )
    assert_as_stock(results, case, keras)
