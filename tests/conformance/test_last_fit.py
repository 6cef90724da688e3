"""Later calls give the model the inputs of its last fit, or are refused."""

import threading

import numpy as np
import pandas as pd
import pytest

from orca.errors import ArgumentError
from tests.conformance.reference import FEATURES, assert_close
from tests.conformance.test_recovery import IN_ORDER, STEPS, WEIGHTS, X, Y, after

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
