"""Which of a real HDFS's failures to read a file count as damage."""

import uuid

import pytest

from learn.errors import CheckpointError, DamagedFileError
from orca.data import storage
from orca.data._storage.hadoop import jvm
from tests.orca.data.storage.places import dead_address, hadoop_environment

pytestmark = pytest.mark.yarn


@pytest.fixture
def configuration(hdfs):
    with hadoop_environment(hdfs.conf_dir):
        found = jvm.standalone().configuration
        found.set("dfs.client.retry.window.base", "1000")  # milliseconds
        yield found


@pytest.fixture
def stored(hdfs, configuration, tmp_path_factory):
    """The address of a new file, and its only block on the DataNode's disk."""
    name = uuid.uuid4().hex
    hdfs.write(f"/damage/{name}", name.encode())
    blocks = tmp_path_factory.getbasetemp().glob("hdfs*/data/**/blk_*[0-9]")
    [block] = {b.resolve() for b in blocks if b.stat().st_size == 32 and b.read_text() == name}
    return f"{hdfs.url}/damage/{name}", block


def test_a_changed_block_is_damage(stored):
    path, block = stored
    block.write_bytes(b"x" * 32)
    for _ in range(2):  # the second time, the NameNode knows of it
        with pytest.raises(DamagedFileError, match="ChecksumException"):
            storage.read(path)


def test_a_lost_block_is_damage(stored):
    path, block = stored
    for file in [block, *block.parent.glob(f"{block.name}_*.meta")]:
        file.unlink()
    with pytest.raises(DamagedFileError, match="BlockMissingException"):
        storage.read(path)


def test_a_datanode_that_cannot_be_reached_is_not_damage(stored, configuration):
    with dead_address("refusing") as proxy:  # only connections to DataNodes go through it
        factory = "org.apache.hadoop.net.SocksSocketFactory"
        configuration.set("hadoop.rpc.socket.factory.class.ClientProtocol", factory)
        configuration.set("hadoop.socks.server", proxy)
        with pytest.raises(CheckpointError, match="BlockMissingException") as caught:
            storage.read(stored[0])
    assert caught.type is CheckpointError
