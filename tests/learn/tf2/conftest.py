import importlib

import pytest

from tests.learn.tf2.libraries import LIBRARIES
from tests.learn.tf2.workers import Workers


@pytest.fixture(scope="package")
def workers():
    started = Workers()
    yield started
    started.close()


@pytest.fixture(params=LIBRARIES)
def keras(request):
    return importlib.import_module(request.param)
