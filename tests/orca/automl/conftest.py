import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context
from tests.cluster.conftest import SPARK_CONF
from tests.orca.automl.reference import TRAIN, VALIDATION


@pytest.fixture(scope="package")
def spark():
    """Starts one local Spark and Ray for all the tests of this folder."""
    init_orca_context(cluster_mode="local", cores=2, conf=SPARK_CONF)
    yield OrcaContext.get_spark_session()
    stop_orca_context()


@pytest.fixture(scope="package")
def frames(spark):
    def frame(x, y):
        rows = [(*features, label) for features, label in zip(x.tolist(), y.tolist(), strict=True)]
        return spark.createDataFrame(rows, "a double, b double, y double")

    return frame(*TRAIN), frame(*VALIDATION)
