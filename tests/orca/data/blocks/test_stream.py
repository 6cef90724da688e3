"""Tests the sockets between Spark's tasks and a BlockOwner, without Spark or Ray."""

import numpy as np
import pyarrow as pa
import pytest

from orca.data._blocks import owner, stream
from orca.data._blocks.blocks import BLOCK_BYTES


def batches(*values):
    return [pa.record_batch({"id": [value]}) for value in values]


def send(endpoint, data):
    answer = stream.make_sender([endpoint], [None])(data)
    return [answer[1]] if answer else []


@pytest.fixture
def receiver():
    receiver = stream.Receiver("127.0.0.1", lambda data: [b["id"][0].as_py() for b in data])
    yield receiver
    receiver.close()


def test_only_the_attempts_that_spark_accepted_count(receiver):
    def dies_half_way():
        yield from batches(1)
        raise ValueError("the task died")

    with pytest.raises(ValueError, match="the task died"):
        send(receiver.endpoint, dies_half_way())
    later = send(receiver.endpoint, batches(3))
    assert send(receiver.endpoint, batches(8, 9))  # Spark discards this speculative attempt.
    earlier = send(receiver.endpoint, batches(1, 2))
    assert send(receiver.endpoint, []) == []
    assert receiver.close(earlier + later) == [[1, 2], [3]]
    assert receiver.failure is None


def test_a_wrong_secret_is_refused(receiver):
    with pytest.raises(ConnectionError):
        send(receiver.endpoint._replace(secret=bytes(32)), batches(1))


def test_a_task_that_outlives_the_conversion_fails(receiver):
    def closed_half_way():
        yield from batches(1)
        receiver.close()
        yield from batches(2)

    with pytest.raises(ConnectionError):
        send(receiver.endpoint, closed_half_way())


@pytest.mark.parametrize("kind", [MemoryError, OSError, pa.ArrowInvalid])
def test_a_failure_to_store_is_kept_for_the_driver(kind):
    def store(data):
        raise kind("the store is full")

    receiver = stream.Receiver("127.0.0.1", store)
    with pytest.raises(ConnectionError):
        send(receiver.endpoint, batches(1))
    receiver.close()
    assert repr(receiver.failure) == f"{kind.__name__}('the store is full')"


def test_batches_are_joined_up_to_the_size_of_a_block():
    half_blocks = (pa.record_batch({"id": np.full(BLOCK_BYTES // 16, n)}) for n in range(1, 6))
    tables = owner.join_batches(half_blocks)
    assert [table["id"].unique().to_pylist() for table in tables] == [[1, 2], [3, 4], [5]]
