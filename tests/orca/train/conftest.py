import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context


@pytest.fixture(scope="package")
def spark():
    """One local Spark, with Ray beside it, for the tests of this folder that need workers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")  # which the workers inherit
        conf = {"spark.sql.shuffle.partitions": 2, "spark.ui.enabled": False}
        init_orca_context(cluster_mode="local", cores=2, conf=conf)
        yield OrcaContext.get_spark_session()
        stop_orca_context()
