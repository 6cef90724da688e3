import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context
from tests.orca.data.shards.local_rdd import LocalContext

SPARK_CONF = {
    "spark.sql.session.timeZone": "America/New_York",
    "spark.sql.execution.arrow.maxRecordsPerBatch": 3,
    "spark.ui.enabled": False,
}


@pytest.fixture(scope="package")
def spark():
    """One local Spark for all the tests of this folder. Ray is never started."""
    init_orca_context(cluster_mode="local", cores=2, conf=SPARK_CONF)
    yield OrcaContext.get_spark_session()
    stop_orca_context()


@pytest.fixture
def local(monkeypatch):
    """Makes XShards run in this process, with no Spark."""
    context = LocalContext()
    monkeypatch.setattr(OrcaContext, "get_spark_context", lambda: context)
    return context


@pytest.fixture
def setting():
    """Sets one of OrcaContext's settings for this test."""
    before = OrcaContext._eager_mode, OrcaContext._shard_size
    yield lambda name, value: setattr(OrcaContext, name, value)
    OrcaContext._eager_mode, OrcaContext._shard_size = before
