import pytest

from tests.learn.pytorch.workers import Team


@pytest.fixture(scope="package")
def team():
    started = Team()
    yield started
    started.close()
