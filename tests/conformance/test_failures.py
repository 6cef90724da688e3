"""A failure ends the call with its cause, and the estimator goes on from its last snapshot."""

import pytest

from orca.errors import ArgumentError, ResourceError, WorkerError
from tests.conformance.reference import assert_close, descend, in_order, problem

IN_ORDER = {"batch_size": 4, "shuffle": False}


def assert_goes_on(kit, estimator, x, y, weights):
    """Checks that the estimator trains on after one good epoch and one that failed."""
    assert_close(kit.weights(estimator), descend(weights, x, y, "mse", in_order(16, 4)))
    kit.fit(estimator, (x, y), **IN_ORDER)
    assert_close(kit.weights(estimator), descend(weights, x, y, "mse", in_order(16, 4, epochs=2)))


def test_the_second_worker_raises_on_its_second_batch(kit, tmp_path):
    def users_own_bug():
        with open(tmp_path / "fired", "a") as log:
            log.write("once")
        raise KeyError("no such key")

    x, y, weights = problem(16)
    estimator = kit.linear(weights, "mse")
    kit.fit(estimator, (x, y), **IN_ORDER)
    with pytest.raises(WorkerError, match="rank 1 raised KeyError") as caught:
        kit.fit(estimator, (x, y), callbacks=[kit.failing(1, 1, users_own_bug)], **IN_ORDER)
    assert caught.value.rank == 1
    assert isinstance(caught.value.__cause__, KeyError)
    assert f'{__file__}", line' in str(caught.value)
    assert 'raise KeyError("no such key")' in str(caught.value)
    assert (tmp_path / "fired").read_text() == "once"  # never retried
    assert_goes_on(kit, estimator, x, y, weights)


@pytest.mark.workerless
def test_more_workers_than_cores_are_refused_at_once(kit):
    with pytest.raises(ResourceError, match="needs 4 cores on each node, and the context has"):
        kit.deep(3, workers=4)


@pytest.mark.workerless
def test_code_that_refers_to_spark_is_named_on_the_driver(kit, spark):
    x, y, weights = problem(4)
    lookup_table = spark.range(3)

    def transform(batch):
        return {**batch, "y": batch["y"] * lookup_table.count()}

    with pytest.raises(ArgumentError, match="'lookup_table', a DataFrame"):
        kit.fit(kit.linear(weights, "mse"), (x, y), transform=transform)


@pytest.mark.parametrize(
    "wrong", [{"batch_size": 0}, {"batch_size": 2.5}, {"epochs": -1}, {"shuffle": "no"}], ids=str
)
@pytest.mark.workerless
def test_a_wrong_argument_is_named(kit, wrong):
    x, y, weights = problem(4)
    with pytest.raises(ArgumentError, match=next(iter(wrong))):
        kit.fit(kit.linear(weights, "mse"), (x, y), **wrong)


@pytest.mark.workerless
def test_batch_size_in_config_is_refused(kit):
    with pytest.raises(ArgumentError, match="batch_size does not belong in config"):
        kit.deep(3, config={"batch_size": 8})
