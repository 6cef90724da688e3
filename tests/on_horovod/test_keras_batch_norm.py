"""BatchNormalization sums through Horovod, also in branches that could run in any order."""

import importlib

import pytest

from orca.learn.tf2 import Estimator
from tests.learn.tf2.libraries import creator
from tests.learn.tf2.models import assert_close, regression, towers

X, Y = regression(9)

pytestmark = [pytest.mark.horovod, pytest.mark.usefixtures("context")]


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_two_workers_match_stock_keras(library):
    make = creator(towers, importlib.import_module(library))
    estimator = Estimator.from_keras(model_creator=make, backend="horovod", workers_per_node=2)
    model = estimator.get_model()
    options = {"batch_size": 7, "epochs": 2, "shuffle": False, "verbose": 0}
    estimator.fit((X, Y), **options)
    model.fit(X, Y, **options)
    assert_close(estimator.get_model().get_weights(), model.get_weights())
