"""The storage contract and the estimators on a real HDFS, through Spark's JVM and without it."""

import sys
import uuid
from contextlib import contextmanager

import pytest

from orca import OrcaContext, init_orca_context, stop_orca_context
from orca.data import file, storage
from orca.data._storage.hadoop import jvm
from orca.errors import CheckpointError
from tests.orca.data.storage.contract import *  # noqa: F403
from tests.orca.data.storage.estimators import *  # noqa: F403
from tests.orca.data.storage.estimators import X, Y, torch_estimator
from tests.orca.data.storage.places import Place, hadoop_environment
from tests.yarn.programs import INSTALLED

pytestmark = [pytest.mark.yarn, pytest.mark.usefixtures("spark")]


@pytest.fixture(scope="module")
def spark(hdfs):
    conf = {
        "spark.ui.enabled": False,
        "spark.hadoop.fs.viewfs.mounttable.test.link./mount": f"{hdfs.url}/mounted",
    }
    with hadoop_environment(hdfs.conf_dir):
        init_orca_context(cluster_mode="local", cores=1, conf=conf)
        yield OrcaContext.get_spark_session()
        assert not jvm.STANDALONE_JVMS  # all went through Spark's
        stop_orca_context()


@pytest.fixture
def place(hdfs):
    folder = f"/storage/{uuid.uuid4().hex}"
    return Place(f"{hdfs.url}{folder}", lambda: files_in(hdfs, folder))


@pytest.fixture
def remote(place):
    return place


def files_in(hdfs, folder):
    """Lists the files through WebHDFS, independently of orca."""
    found = {}
    for name, status in hdfs.listing(folder).items():
        path = f"{folder}/{name}"
        if status["type"] == "DIRECTORY":
            found |= {f"{name}/{inner}": c for inner, c in files_in(hdfs, path).items()}
        else:
            found[name] = hdfs.read(path)
    return found


def admin(spark, url):
    path = spark._jvm.org.apache.hadoop.fs.Path(url)
    return path.getFileSystem(spark.sparkContext._jsc.hadoopConfiguration()), path


@contextmanager
def without_spark(hdfs, user):
    """Hides Spark's JVM, as in a worker whose executor runs for that user."""
    with hadoop_environment(hdfs.conf_dir, SPARK_USER=user), pytest.MonkeyPatch.context() as patch:
        patch.delenv("HADOOP_USER_NAME", raising=False)
        patch.setattr(jvm, "of_spark", lambda: None)
        yield


def test_with_and_without_a_host_and_behind_a_mount_it_is_one_file(hdfs, spark):
    paths = [f"{start}/m" for start in (f"{hdfs.url}/mounted", "hdfs:///mounted", "hdfs:/mounted")]
    for number, path in enumerate([*paths, "viewfs://test/mount/m"]):
        storage.write(path, f"{number}".encode())
        assert files_in(hdfs, "/mounted") == {"m": f"{number}".encode()}
    assert spark.read.text("hdfs:///mounted/m").first().value == "3"
    assert not file.exists("/mounted/m")  # though Spark would find it


def test_a_replaced_file_keeps_its_permissions(hdfs, spark):
    storage.write("hdfs:///private/m.pt", b"old")
    files, path = admin(spark, "hdfs:///private/m.pt")
    files.setPermission(path, spark._jvm.org.apache.hadoop.fs.permission.FsPermission("600"))
    storage.write("hdfs:///private/m.pt", b"new")
    assert hdfs.listing("/private")["m.pt"]["permission"] == "600"


def test_a_full_quota_leaves_the_old_file_and_refuses_to_train(spark, place):
    storage.write(f"{place.url}/last.ckpt", b"old")
    files, folder = admin(spark, place.url)
    files.setQuota(folder, 100, 1000)
    trainee = torch_estimator(model_dir=place.url)
    with pytest.raises(CheckpointError, match=r"Cannot write .*quota.*enough space"):
        trainee.save(f"{place.url}/last.ckpt")
    with pytest.raises(CheckpointError, match=r"Cannot write in .*quota.*writable folder"):
        trainee.fit((X, Y))
    assert place.files() == {"last.ckpt": b"old"}
    assert trainee.get_state_dict()["epoch"] == 0


def test_another_user_s_folder_can_be_read_and_not_written(hdfs, place):
    storage.write(f"{place.url}/m.pt", b"theirs")
    with without_spark(hdfs, "guest"):
        assert storage.read(f"{place.url}/m.pt") == b"theirs"
        assert not file.exists(f"{place.url}/missing")
        with pytest.raises(CheckpointError, match=r"Permission denied: user=guest.*writable"):
            storage.check_writable(place.url)


_IN_A_CONTAINER = """
import json, os, sys
import ray
from orca import init_orca_context
from orca.data import file

def work(copy):
    file.get_remote_file_to_local("hdfs:///container/in", copy)
    file.put_local_file_to_remote(copy, "hdfs:///container/out")
    return os.environ["CONTAINER_ID"]

init_orca_context("yarn-client", init_ray_on_spark=True, **json.loads(sys.argv[1]))
print(ray.get(ray.remote(work).remote(os.path.abspath("copy")), timeout=200))
"""


def test_a_worker_in_a_container_reaches_hdfs_by_itself(hdfs, run):
    hdfs.write("/container/in", b"rows")
    assert "container_" in run(sys.executable, "-c", _IN_A_CONTAINER, INSTALLED).ended(0).output
    assert hdfs.read("/container/out") == b"rows"
