import uuid

import pytest

from tests.orca.data.storage import object_store, places

pytest.register_assert_rewrite(
    "tests.orca.data.storage.contract", "tests.orca.data.storage.estimators"
)


@pytest.fixture(scope="package")
def s3_server():
    with places.s3_server() as server:
        yield server


@pytest.fixture
def s3(s3_server):
    s3_server.denied.clear()
    s3_server.signatures.clear()
    yield s3_server
    s3_server.denies = lambda environ: False


@pytest.fixture(scope="package")
def mounted(tmp_path_factory):
    """Returns the folder behind viewfs://test/mount, which uses Hadoop's client but no daemon."""
    folder, conf = tmp_path_factory.mktemp("mounted"), tmp_path_factory.mktemp("conf")
    places.write_core_site(conf, {"fs.viewfs.mounttable.test.link./mount": folder.as_uri()})
    with places.hadoop_environment(conf):
        yield folder


@pytest.fixture(
    params=["local", "s3", pytest.param("viewfs", marks=pytest.mark.slow), "memory", "bucket"]
)
def place(request, tmp_path):
    """Returns an empty folder on each kind of store."""
    kind, name = request.param, uuid.uuid4().hex
    if kind == "local":
        return places.on_disk(f"{tmp_path}/{name}", tmp_path / name)
    if kind == "viewfs":
        folder = request.getfixturevalue("mounted") / name
        return places.on_disk(f"viewfs://test/mount/{name}", folder)
    if kind == "memory":
        return places.in_memory(name)
    if kind == "bucket":
        return object_store.in_bucket(name)
    return request.getfixturevalue("s3").place(kind, name)


@pytest.fixture
def hadoop_settings(spark):
    """Changes the running Spark's Hadoop settings for one test."""
    configuration, before = spark.sparkContext._jsc.hadoopConfiguration(), {}

    def set_all(settings):
        for name, value in settings.items():
            before.setdefault(name, configuration.getRaw(name))
            configuration.set(name, value)

    yield set_all
    for name, value in before.items():
        if value is None:
            configuration.unset(name)
        else:
            configuration.set(name, value)
