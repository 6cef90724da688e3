import pytest

from orca import init_orca_context, stop_orca_context


@pytest.fixture(scope="module")
def context():
    """Starts Ray without Spark. These tests use arrays; the conformance suite uses DataFrames."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # The workers must choose loopback.
        yield init_orca_context(runtime="ray", cores=2)
        stop_orca_context()
