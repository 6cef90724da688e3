"""Runs a loop's calls in this process as if it were a worker, with no Ray and no Spark."""

from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from learn.data.batches import TableFeed
from learn.data.table_stats import TableStats
from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.own_loop.checkpoint import pack, unpack
from learn.own_loop.reader import DatasetFeed
from learn.own_loop.session import LoopSpec, ReportMessage, Session
from orca import train
from orca.train._loop_api import activate

HUNDRED = {"id": np.arange(100)}


class FakeChannel(LocalChannel):
    """Records what a loop sends, and counts the blocks that it fetches."""

    def __init__(self):
        self.sent, self.fetched, self.stopping = [], 0, False

    def fetch(self, ref):
        self.fetched += 1
        return ref

    def send(self, message):
        self.sent.append(message)

    def flush(self):
        pass

    def stop_requested(self):
        return self.stopping

    @property
    def reports(self):
        return [message for message in self.sent if isinstance(message, ReportMessage)]


def dataset_feed(name, columns, replicated=False):
    """Returns a data set of these columns, in blocks of 50 rows."""
    table = pa.table(columns)
    blocks = [table.slice(start, 50) for start in range(0, len(table), 50)]
    stats = TableStats.of(table)
    feed = TableFeed(
        refs=tuple(blocks),
        block_rows=tuple(map(len, blocks)),
        row_bytes=stats.row_bytes(table.column_names),
        selection=None,
        batch_size=1,
    )
    return DatasetFeed(
        name=name, feed=feed, schema=table.schema, stats=stats, replicated=replicated
    )


@contextmanager
def worker(
    columns=None,
    rank=0,
    size=1,
    *,
    seed=0,
    start=None,
    replicated=False,
    backend="torch_distributed",
    names=("train",),
):
    """Makes `orca.train`'s functions work in the block. `start` is the checkpoint of a restart."""
    datasets = [] if columns is None else [dataset_feed(n, columns, replicated) for n in names]
    spec, channel = LoopSpec(backend=backend, seed=seed, datasets=datasets), FakeChannel()
    with activate(Session(spec, WorkerInfo(rank=rank, size=size), channel, start)):
        yield channel


def shard(*arguments, **options):
    """Returns the "train" shard of a `worker` with these arguments."""
    with worker(*arguments, **options):
        train.get_checkpoint()
        return train.get_dataset_shard("train")


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def saved(channel, number=0):
    """Returns a reported checkpoint after a trip through its file, which must keep all of it."""
    return unpack(pack(channel.reports[number].checkpoint), "", trusted=True)


def positions(channel):
    """Returns the (epoch, step) in "train" of each reported checkpoint."""
    found = (report.checkpoint.position("train") for report in channel.reports)
    return [(position.epoch, position.step) for position in found]
