import pytest

from tests.learn.pytorch.workers import WorkerProcesses


@pytest.fixture(scope="package")
def processes():
    started = WorkerProcesses()
    yield started
    started.close()
