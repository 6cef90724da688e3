"""Gradient accumulation and clipping give the result of Keras's own fit on whole batches."""

from functools import partial

import numpy as np
import pytest

from learn.errors import ArgumentError
from learn.tf2.options import Options
from tests.learn.tf2.libraries import creator, quick_on
from tests.learn.tf2.models import assert_close, mlp, regression
from tests.learn.tf2.workers import assert_identical, feed, local_runner, spec

X, Y = regression(25)  # The last batch has one row, so two of three workers get none.
DATA = feed((X, Y), 12)


def with_sgd(keras, loss="mse", **settings):
    return mlp(keras, loss, keras.optimizers.SGD(0.05, momentum=0.5, **settings), metrics=["mae"])


def stock(model):
    history = model.fit(X, Y, batch_size=12, epochs=2, shuffle=False, verbose=0).history
    return model.get_weights(), history


@quick_on("keras")
def test_a_clipped_step_in_micro_batches_equals_the_whole_step(workers, keras):
    weights, history = stock(
        local_runner(creator(partial(with_sgd, global_clipnorm=0.5), keras)).model
    )
    assert not np.allclose(
        weights[0], stock(local_runner(creator(with_sgd, keras)).model)[0][0], atol=1e-3
    )
    parts = spec(with_sgd, keras, accumulate_steps=3, clip_grad_norm=0.5)
    results = workers.fit(parts, DATA, epochs=2)
    assert_identical(results)
    assert_close(results[0].weights, weights)
    assert results[0].logged("mae") == pytest.approx(history["mae"], rel=1e-5)

    runner = local_runner(parts)
    runner.fit(DATA, None, Options(epochs=range(1)))
    runner = local_runner(parts, runner.snapshot())
    runner.fit(DATA, None, Options(epochs=range(1)))
    assert_close(runner.model.get_weights(), weights)
    assert int(runner.model.optimizer.iterations) == 6


@quick_on("tf_keras")
def test_options_that_conflict_with_the_model_are_refused(keras):
    def summed(keras):
        return with_sgd(keras, keras.losses.MeanSquaredError(reduction="sum"))

    def own_step(keras):
        return type("Own", (keras.Sequential,), {"train_step": lambda self, data: {}})()

    with pytest.raises(ArgumentError, match="mean over rows"):
        local_runner(spec(summed, keras, accumulate_steps=2)).fit(
            DATA, None, Options(epochs=range(1))
        )
    with pytest.raises(ArgumentError, match="own train_step"):
        local_runner(spec(own_step, keras, accumulate_steps=2))
    with pytest.raises(ArgumentError, match="has clipnorm"):
        local_runner(spec(partial(with_sgd, clipnorm=1.0), keras, clip_grad_norm=1.0))
