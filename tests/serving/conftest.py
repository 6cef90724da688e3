import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context
from tests.cluster.conftest import SPARK_CONF
from tests.serving.servers import tracking_server


@pytest.fixture(scope="package")
def spark():
    """Starts one local Spark and Ray for all the tests of this folder."""
    init_orca_context(cluster_mode="local", cores=2, conf=SPARK_CONF)
    yield OrcaContext.get_spark_session()
    stop_orca_context()


@pytest.fixture(scope="package")
def tracking(tmp_path_factory):
    with tracking_server(tmp_path_factory.mktemp("mlflow")) as url:
        yield url
