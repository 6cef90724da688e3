import pytest

from tests.cluster.conftest import spark_session
from tests.conformance.kits import KITS, Entry


@pytest.fixture(scope="package")
def spark():
    yield from spark_session(cores=3)


@pytest.fixture(scope="package", params=KITS)
def kit(request, spark):
    return request.param.load()


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_for_its_kit(item)])
    items[:] = filter(is_for_its_kit, items)
    for item in items:
        parameters = parameters_of(item)
        entry = parameters.get("kit")
        # Any other number of workers than two is slow, because new workers take seconds to start.
        if isinstance(entry, Entry) and (
            parameters.get("workers", 2) != 2
            or any(part in item.nodeid for part in entry.slow_tests)
        ):
            item.add_marker(pytest.mark.slow)


def parameters_of(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def is_for_its_kit(item):
    parameters = parameters_of(item)
    entry = parameters.get("kit")
    if not isinstance(entry, Entry):
        return True
    if any(part in item.nodeid for part in entry.leaves_out):
        return False
    return entry.only_workers is None or not (
        item.get_closest_marker("workerless")
        or parameters.get("workers", entry.only_workers) != entry.only_workers
    )
