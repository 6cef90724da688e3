"""Tests Hadoop's client in a process with no Spark. tests/yarn tests it on a real HDFS."""

import uuid

import pytest

from orca.data import file, storage
from orca.data._storage.hadoop.store import HadoopStore
from orca.errors import CheckpointError
from tests.orca.data.storage import contract
from tests.orca.data.storage.places import dead_address, hadoop_environment, on_disk

pytestmark = pytest.mark.usefixtures("mounted")


@pytest.mark.parametrize(
    "check", [contract.test_files_are_written_replaced_and_read, contract.test_listing_and_pruning]
)
def test_the_basic_operations(mounted, check):
    """The slow tier runs the rest of the contract on viewfs."""
    name = uuid.uuid4().hex
    check(on_disk(f"viewfs://test/mount/{name}", mounted / name))


@pytest.mark.parametrize("kind", ["refusing", pytest.param("silent", marks=pytest.mark.slow)])
def test_a_namenode_that_does_not_answer(monkeypatch, kind):
    assert not file.exists("viewfs://test/mount/warm")
    monkeypatch.setenv("ORCA_STORAGE_TIMEOUT", "3")
    cause = "no answer in 3 s.*ORCA_STORAGE_TIMEOUT" if kind == "silent" else "refused"
    with dead_address(kind) as address, pytest.raises(CheckpointError, match=f"{cause}.*NameNode"):
        storage.check_writable(f"hdfs://{address}/models")


def test_an_address_with_no_host_needs_the_configuration():
    with pytest.raises(CheckpointError, match=r"Incomplete HDFS URI.*HADOOP_CONF_DIR"):
        storage.read("hdfs:///models/m.pt")


def test_without_java_the_error_points_to_the_driver(tmp_path):
    with (
        hadoop_environment(tmp_path, JAVA_HOME=tmp_path),
        pytest.raises(CheckpointError, match=r"needs Java and Spark.s jars.*JAVA_HOME"),
    ):
        storage.read("hdfs:///models/m.pt")


def test_a_store_that_cannot_rename_over_a_file_gets_the_old_one_back(mounted, monkeypatch):
    path, move, failed = "viewfs://test/mount/back/m.pt", HadoopStore.move, []

    def failing(store, source, target):
        if source.suffix == ".partial" and not (mounted / "back/m.pt").exists():
            failed.append(source)
            raise OSError("the link dropped")
        move(store, source, target)

    storage.write(path, b"old")
    monkeypatch.setattr(HadoopStore, "move", failing)
    with pytest.raises(CheckpointError, match="the link dropped"):
        storage.write(path, b"new")
    assert (len(failed), storage.read(path)) == (1, b"old")
