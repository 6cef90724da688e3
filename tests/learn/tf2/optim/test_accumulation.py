"""Accumulation, clipping and half precision, beside Keras's own fit in one process."""

from functools import partial

import numpy as np
import pytest

from learn.errors import ArgumentError
from learn.step_options import StepOptions
from learn.tf2.options import Options
from learn.tf2.saving import checkpoint, optimizers
from learn.tf2.spec import KerasSpec
from tests.learn.tf2.workers import alone, assert_close, assert_identical, creator, feed, mlp, on
from tests.learn.tf2.workers import regression as problem

X, Y = problem(25)  # in batches of 12, the last leaves two of three workers with no row
DATA = feed((X, Y), 12)


def with_sgd(keras, loss="mse", **settings):
    return mlp(keras, loss, keras.optimizers.SGD(0.05, momentum=0.5, **settings), metrics=["mae"])


def spec(keras, make=with_sgd, **step_options):
    return KerasSpec(model_creator=creator(make, keras), step_options=StepOptions(**step_options))


def stock(model):
    history = model.fit(X, Y, batch_size=12, epochs=2, shuffle=False, verbose=0).history
    return model.get_weights(), history


@on("keras")
def test_a_clipped_step_in_parts_equals_the_whole_step(team, keras):
    weights, history = stock(alone(creator(partial(with_sgd, global_clipnorm=0.5), keras)).model)
    assert not np.allclose(
        weights[0], stock(alone(creator(with_sgd, keras)).model)[0][0], atol=1e-3
    )
    parts = spec(keras, accumulate_steps=3, clip_grad_norm=0.5)
    results = team.fit(parts, DATA, epochs=2)
    assert_identical(results)
    assert_close(results[0].weights, weights)
    assert results[0].logged("mae") == pytest.approx(history["mae"], rel=1e-5)

    runner = alone(parts)
    runner.fit(DATA, None, Options(epochs=range(1)))
    runner = alone(parts, runner.snapshot())
    runner.fit(DATA, None, Options(epochs=range(1)))
    assert_close(runner.model.get_weights(), weights)
    assert int(runner.model.optimizer.iterations) == 6


@on("tf_keras")
def test_what_parts_cannot_equal_is_refused(keras):
    def summed(keras):
        return with_sgd(keras, keras.losses.MeanSquaredError(reduction="sum"))

    def own_step(keras):
        return type("Own", (keras.Sequential,), {"train_step": lambda self, data: {}})()

    with pytest.raises(ArgumentError, match="mean over rows"):
        alone(spec(keras, summed, accumulate_steps=2)).fit(DATA, None, Options(epochs=range(1)))
    with pytest.raises(ArgumentError, match="own train_step"):
        alone(spec(keras, own_step, accumulate_steps=2))
    with pytest.raises(ArgumentError, match="has clipnorm"):
        alone(spec(keras, partial(with_sgd, clipnorm=1.0), clip_grad_norm=1.0))


@on("tf_keras")
@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=pytest.mark.slow), "fp16"])
def test_half_precision_is_kerass_own(team, keras, precision):
    half = spec(keras, precision=precision)
    model = alone(half).model
    assert model.layers[0].compute_dtype == {"bf16": "bfloat16", "fp16": "float16"}[precision]
    assert keras.mixed_precision.global_policy().name == "float32"
    runner = alone(half)
    runner.fit(DATA, None, Options(epochs=range(2)))
    assert_close(runner.model.get_weights(), stock(model)[0])

    results = team.fit(spec(keras, precision=precision, accumulate_steps=2), feed((X, Y), 25))
    assert_identical(results)
    assert all(np.isfinite(weight).all() for weight in results[0].weights)


@on("tf_keras")
def test_the_loss_scale_is_in_a_checkpoint(keras):
    def scale(runner):
        optimizer = runner.model.optimizer
        return float(optimizer.dynamic_scale if keras.__name__ == "keras" else optimizer.loss_scale)

    half, y = spec(keras, precision="fp16"), Y / 100
    y[0] = 200
    runner = alone(half)
    runner.fit(feed((X, y), 2), None, Options(epochs=range(1)))
    saved = checkpoint.from_file(checkpoint.to_file(runner.snapshot()), "file", 0, trusted=False)
    restored = alone(half, saved)
    assert scale(restored) == scale(runner) < 2**15
    assert_close(*(optimizers.variables_of(r.model.optimizer) for r in (restored, runner)))
