import importlib

import pytest

from tests.learn.tf2.workers import LIBRARIES, Team


@pytest.fixture(scope="package")
def team():
    started = Team()
    yield started
    started.close()


@pytest.fixture(params=LIBRARIES)
def keras(request):
    return importlib.import_module(request.param)
