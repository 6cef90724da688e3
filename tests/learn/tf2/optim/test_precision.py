"""Half precision trains as in Keras's own fit, and its loss scale is saved."""

import numpy as np
import pytest

from learn.tf2.options import Options
from learn.tf2.saving import checkpoint, optimizers
from tests.learn.tf2.libraries import quick_on
from tests.learn.tf2.models import assert_close, mlp, regression, sgd
from tests.learn.tf2.workers import assert_identical, feed, local_runner, spec

X, Y = regression(25)
DATA = feed((X, Y), 12)


def with_sgd(keras):
    return mlp(keras, optimizer=sgd(keras))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_matches_stock_keras(workers, keras, precision):
    half = spec(with_sgd, keras, precision=precision)
    model = local_runner(half).model
    assert model.layers[0].compute_dtype == {"bf16": "bfloat16", "fp16": "float16"}[precision]
    assert keras.mixed_precision.global_policy().name == "float32"
    runner = local_runner(half)
    runner.fit(DATA, None, Options(epochs=range(2)))
    model.fit(X, Y, batch_size=12, epochs=2, shuffle=False, verbose=0)
    assert_close(runner.model.get_weights(), model.get_weights())

    results = workers.fit(
        spec(with_sgd, keras, precision=precision, accumulate_steps=2), feed((X, Y), 25)
    )
    assert_identical(results)
    assert all(np.isfinite(weight).all() for weight in results[0].weights)


@quick_on("tf_keras")
def test_the_loss_scale_is_in_a_checkpoint(keras):
    def scale(runner):
        optimizer = runner.model.optimizer
        return float(optimizer.dynamic_scale if keras.__name__ == "keras" else optimizer.loss_scale)

    half, y = spec(with_sgd, keras, precision="fp16"), Y / 100
    y[0] = 200
    runner = local_runner(half)
    runner.fit(feed((X, y), 2), None, Options(epochs=range(1)))
    saved = checkpoint.from_file(checkpoint.to_file(runner.snapshot()), "file", 0, trusted=False)
    restored = local_runner(half, saved)
    assert scale(restored) == scale(runner) < 2**15
    assert_close(*(optimizers.variables_of(r.model.optimizer) for r in (restored, runner)))
