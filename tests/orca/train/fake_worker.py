"""Puts this process in a worker's place, with no Ray and no Spark."""

from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from learn.data.batches import TableFeed
from learn.data.table_stats import TableStats
from learn.distributed.channel import LocalChannel
from learn.distributed.worker_info import WorkerInfo
from learn.own_loop.link import Reported
from learn.own_loop.reader import Source
from learn.own_loop.session import Job, Session
from orca import train
from orca.train._inside import inside


class Link(LocalChannel):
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
        return [message for message in self.sent if isinstance(message, Reported)]


def source(columns, replicated=False):
    table = pa.table(columns)
    blocks = [table.slice(start, 50) for start in range(0, len(table), 50)]
    survey = TableStats.of(table)
    feed = TableFeed(
        refs=tuple(blocks),
        block_rows=tuple(map(len, blocks)),
        row_bytes=survey.row_bytes(table.column_names),
        selection=None,
        batch_size=1,
    )
    return Source(
        name="train", feed=feed, schema=table.schema, survey=survey, replicated=replicated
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
    sources = (
        []
        if columns is None
        else [replace(source(columns, replicated), name=name) for name in names]
    )
    job, link = Job(backend=backend, seed=seed, sources=sources), Link()
    with inside(Session(job, WorkerInfo(rank=rank, size=size), link, start)):
        yield link


def shard(*arguments, **options):
    with worker(*arguments, **options):
        train.get_checkpoint()
        return train.get_dataset_shard("train")


def ids(batches):
    return [batch["id"].tolist() for batch in batches]
