"""The weights are those of one process, on any number of workers and any partitions."""

import numpy as np
import pandas as pd
import pytest

from learn.data.plan import BatchPlan
from tests.conformance import reference
from tests.conformance.reference import FEATURES, assert_close, descend, frame, in_order, problem

COLUMNS = {"feature_cols": FEATURES, "label_cols": ["y"]}


@pytest.fixture(scope="module", params=[1, 3, 2])
def workers(request):
    return request.param


def test_every_loss_gives_the_weights_of_one_process(kit, workers):
    # 7 divides by no worker count here, and the last batch of 1 leaves workers with no rows.
    for loss in kit.losses():
        x, y, weights = problem(22, loss)
        estimator = kit.linear(weights, loss, workers=workers, rate=0.02)
        kit.fit(estimator, (x, y), loss, epochs=2, batch_size=7, shuffle=False)
        expected = descend(weights, x, y, loss, in_order(22, 7, epochs=2), rate=0.02)
        assert_close(kit.weights(estimator), expected)


def test_shuffled_training_depends_on_neither_workers_nor_partitions(kit, spark, workers):
    x, y, weights = problem(41)
    sizes = {1: [41], 2: [0, 39, 1, 0, 1], 3: [13, 14, 14]}[workers]
    estimator = kit.linear(weights, "mse", workers=workers, seed=7)
    kit.fit(estimator, frame(spark, x, y, sizes), epochs=2, batch_size=8, **COLUMNS)

    plans = [BatchPlan(rows=41, batch_size=8, shuffle=True, seed=7, epoch=e) for e in range(2)]
    batches = [w.rows[batch] for plan in plans for w in plan.windows() for batch in w.batches]
    assert_close(kit.weights(estimator), descend(weights, x, y, "mse", batches))


def test_a_seed_gives_the_same_deep_model_on_any_worker_count(kit, workers, results):
    x, y, _ = problem(50)
    estimator = kit.deep(3, workers=workers, seed=3)
    before = kit.weights(kit.deep(3, workers=workers, seed=3))
    kit.fit(estimator, (x, y), epochs=3, batch_size=5)
    after = kit.weights(estimator)
    # Adam moves each weight by at most about its rate a step, so the start was the seed's too.
    assert all(1e-4 < np.abs(a - b).max() < 0.1 for a, b in zip(after, before, strict=True))
    for earlier in results.setdefault(kit, []):
        assert_close(after, earlier)
    results[kit].append(after)


@pytest.fixture(scope="module")
def results():
    return {}


def test_weight_col_gives_the_weighted_sum_over_rows(kit, workers):
    x, y, weights = problem(15, "bce")
    row_weights = np.linspace(0, 3, 15)
    data = pd.DataFrame(x, columns=FEATURES).assign(y=y, w=row_weights)
    estimator = kit.linear(weights, "bce", workers=workers)
    kit.fit(estimator, data, batch_size=7, shuffle=False, weight_col="w", **COLUMNS)
    expected = descend(weights, x, y, "bce", in_order(15, 7), row_weights=row_weights)
    assert_close(kit.weights(estimator), expected)

    loss, _ = reference.loss_and_slope("bce", x @ expected[0] + expected[1], y, row_weights)
    result = kit.evaluate(estimator, data, batch_size=4, weight_col="w", **COLUMNS)
    assert result["loss"] == pytest.approx(loss, rel=1e-5)


def test_metrics_equal_scikit_learn_over_all_rows(kit, workers):
    x, y, weights = problem(101, "bce")
    order = np.argsort(y, kind="stable")  # so that most batches hold one class only
    x, y = x[order], y[order]
    estimator = kit.linear(weights, "bce", workers=workers, metrics=["accuracy", "auc"])
    expected = {name: reference.METRICS[name](y, x @ weights[:, 0]) for name in ("accuracy", "auc")}
    expected["loss"] = reference.loss_and_slope("bce", x @ weights, y)[0]
    assert kit.evaluate(estimator, (x, y), batch_size=10) == pytest.approx(expected, rel=1e-5)
