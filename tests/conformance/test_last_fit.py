"""Later calls give the model the inputs of its last fit, or are refused."""

import threading

import numpy as np
import pandas as pd
import pytest

from orca.errors import ArgumentError
from tests.conformance.reference import FEATURES, assert_close, descend, in_order
from tests.conformance.test_recovery import IN_ORDER, STEPS, WEIGHTS, X, Y, after
from tests.conformance.test_resuming import FIXTURES

TABLE = pd.DataFrame(X, columns=FEATURES).assign(y=Y)


def divided(batch):
    return {name: values if name == "y" else values / 10 for name, values in batch.items()}


def test_the_transform_and_the_columns_are_remembered_also_in_a_file(kit, tmp_path):
    fitted, loaded = kit.linear(WEIGHTS, "mse"), kit.linear(0 * WEIGHTS, "mse")
    kit.fit(fitted, TABLE, feature_cols=FEATURES, label_cols=["y"], transform=divided)
    fitted.save(path := str(tmp_path / f"model{kit.suffix}"))
    loaded.load(path)
    weights, bias = kit.weights(fitted)
    shuffled = TABLE[TABLE.columns[::-1]]
    for estimator in (fitted, loaded):
        for call in (estimator.fit, estimator.evaluate, estimator.predict):
            with pytest.raises(ArgumentError, match="fitted with transform=divided"):
                call(TABLE)
            with pytest.raises(ArgumentError, match="another order") as refusal:
                call(TABLE, feature_cols=FEATURES[::-1], transform=divided)
            assert str(FEATURES) in str(refusal.value)
            assert str(FEATURES[::-1]) in str(refusal.value)
    for transform, x in ((divided, X / 10), (None, X)):
        expected = (x @ weights + bias)[:, 0]
        loss = kit.evaluate(loaded, shuffled, transform=transform)["loss"]
        assert loss == pytest.approx(((expected - Y) ** 2).mean(), rel=1e-4)
        predicted = loaded.predict(shuffled[FEATURES], transform=transform)["prediction"]
        np.testing.assert_allclose(np.ravel(predicted.tolist()), expected, atol=1e-5)
    with pytest.raises(ArgumentError, match=r"Pass feature_cols=.*The last fit had"):
        loaded.predict(TABLE[FEATURES[:2]], transform=None)


@pytest.mark.slow
def test_a_fit_on_a_second_thread_trains_on_from_the_first(kit):
    estimator = kit.linear(WEIGHTS, "mse")
    other = threading.Thread(target=kit.fit, args=(estimator, (X, Y)), kwargs=IN_ORDER)
    other.start()
    kit.fit(estimator, (X, Y), **IN_ORDER)
    other.join(120)
    assert_close(kit.weights(estimator), after(2 * STEPS))


@pytest.mark.workerless
def test_a_saved_file_of_format_2_still_loads(kit):
    """Each sample is `linear` after one step on all of TABLE, with transform=divided."""
    library = getattr(kit, "library", None)
    estimator = kit.linear(0 * WEIGHTS, "mse")
    name = f"keras-format-2-{library}.ckpt" if library else "torch-format-2.pt"
    estimator.load_checkpoint(FIXTURES / name)
    assert_close(kit.weights(estimator), descend(WEIGHTS, X / 10, Y, "mse", in_order(22, 22)))
    with pytest.raises(ArgumentError, match="fitted with transform=divided"):
        estimator.evaluate(TABLE)
    with pytest.raises(ArgumentError, match="another order"):
        estimator.evaluate(TABLE, feature_cols=FEATURES[::-1], transform=None)
