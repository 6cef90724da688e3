import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context

SPARK_CONF = {"spark.sql.shuffle.partitions": 2, "spark.ui.enabled": False}


@pytest.fixture(scope="package")
def spark(tmp_path_factory):
    """One local Spark, and no Ray. viewfs://test/mount leads to the tests' temporary folder."""
    folder = tmp_path_factory.getbasetemp().as_uri()
    mount = {"spark.hadoop.fs.viewfs.mounttable.test.link./mount": folder}
    init_orca_context(cluster_mode="local", cores=2, conf=SPARK_CONF | mount)
    yield OrcaContext.get_spark_session()
    stop_orca_context()


@pytest.fixture(params=["spark", "pandas"])
def backend(request):
    OrcaContext.pandas_read_backend = request.param
    yield request.param
    OrcaContext.pandas_read_backend = "spark"


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
