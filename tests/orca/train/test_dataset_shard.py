"""Which rows a worker gets, and when."""

import threading
import time
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from learn.data import plan
from learn.own_loop.reader import LoopStopped
from orca import train
from orca.errors import ArgumentError, DataError
from tests.orca.train.fake_worker import HUNDRED, ids, positions, shard, worker


@settings(max_examples=150)
@given(
    rows=st.integers(1, 70),
    workers=st.integers(1, 5),
    size=st.integers(1, 6),
    shuffle=st.booleans(),
    window=st.sampled_from([8, 200, 1 << 20]),
    skipped=st.integers(0, 12),
)
@example(rows=25, workers=3, size=4, shuffle=True, window=8, skipped=2)  # the last row's own window
@example(rows=25, workers=3, size=4, shuffle=True, window=1 << 20, skipped=2)
@example(rows=7, workers=2, size=1, shuffle=True, window=8, skipped=3)
def test_each_row_is_read_once_and_all_workers_take_as_many_steps(
    rows, workers, size, shuffle, window, skipped
):
    assume(rows >= workers)  # The driver refuses fewer.
    with mock.patch.multiple(plan, CHUNK_BYTES=min(window, 64), WINDOW_BYTES=window):
        shards = [shard({"id": np.arange(rows)}, rank, workers) for rank in range(workers)]
        shards = [next(own.iter_epochs(start=1)) for own in shards]
        read = [ids(own.iter_batches(size, shuffle=shuffle)) for own in shards]
        rest = [ids(own.iter_batches(size, shuffle=shuffle, first_step=skipped)) for own in shards]
    assert sorted(row for own in read for batch in own for row in batch) == list(range(rows))
    assert {len(own) for own in read} == {own.steps(size) for own in shards} == {len(read[0])}
    assert [sum(map(len, own)) for own in read] == [own.count() for own in shards]
    assert rest == [own[skipped:] for own in read]
    lengths = np.array([list(map(len, own)) for own in read])
    assert lengths.min() > 0
    assert (lengths[:, :-2] == size).all()
    assert lengths.max() <= (2 if size == 1 and rows % workers else size)


def test_the_workers_batches_together_are_one_workers():
    parts = [ids(shard(HUNDRED, rank, 3).iter_batches(5)) for rank in range(3)]
    together = [sorted(np.concatenate(step)) for step in zip(*parts, strict=True)]
    assert together == [sorted(batch) for batch in ids(shard(HUNDRED).iter_batches(15))]


def test_drop_last_gives_only_full_batches():
    for rank in range(3):
        batches = ids(shard(HUNDRED, rank, 3).iter_batches(11, drop_last=True))
        assert list(map(len, batches)) == [11] * 3
    with pytest.raises(DataError, match="100 rows, and one step takes 102"):
        shard(HUNDRED, 0, 3).iter_batches(34, drop_last=True)


def test_a_replicated_data_set_is_whole_on_every_worker():
    own = shard(HUNDRED, 2, 3, replicated=True)
    assert own.count() == 100
    assert ids(own.iter_batches(60, shuffle=False)) == [list(range(60)), list(range(60, 100))]


def test_each_pass_has_a_new_order_which_the_seed_decides():
    def orders(seed):
        own = shard(HUNDRED, seed=seed)
        return [ids(own.iter_batches(10)) for _ in range(2)]

    first, second = orders(1)
    assert first != second
    assert orders(1) == [first, second] != orders(2)
    counted = shard(HUNDRED, seed=1)
    next(counted.iter_batches(1))  # a look at the shapes costs no epoch
    assert [ids(epoch.iter_batches(10)) for epoch in counted.iter_epochs(2)] == [first, second]
    counted.set_epoch(1)
    assert ids(counted.iter_batches(10)) == second


@pytest.mark.parametrize(("steps", "resumes_at"), [(0, 1), (4, 1), (10, 2)])
def test_a_restart_goes_on_with_the_first_unread_batch(steps, resumes_at):
    with worker(HUNDRED) as channel:
        own = train.get_dataset_shard()
        list(own.iter_batches(10))
        batches = own.iter_batches(10)
        for _ in range(steps):
            next(batches)
        train.report({}, checkpoint={})
    expected = [ids(epoch.iter_batches(10)) for epoch in shard(HUNDRED).iter_epochs(4)]
    start = channel.reports[0].checkpoint
    assert ids(shard(HUNDRED, start=start).iter_batches(10)) == expected[resumes_at][steps % 10 :]


def test_a_second_pass_within_an_epoch_makes_a_restart_skip_nothing():
    with worker(HUNDRED) as channel:
        own = train.get_dataset_shard()
        for epoch in own.iter_epochs(2):
            list(epoch.iter_batches(10))
            list(own.iter_batches(50, shuffle=False))
            train.report({}, checkpoint={})
    assert positions(channel) == [(1, 0), (2, 0)]


def test_data_that_fits_is_fetched_once_and_larger_data_by_windows():
    with worker({"id": np.arange(500)}) as channel:
        for epoch in train.get_dataset_shard().iter_epochs(3):
            list(epoch.iter_batches(10))
    assert channel.fetched == 10
    with (
        mock.patch.multiple(plan, CHUNK_BYTES=400, WINDOW_BYTES=400),
        worker({"id": np.arange(500)}) as channel,
    ):
        next(train.get_dataset_shard().iter_batches(10, prefetch=0))
    assert 1 <= channel.fetched <= 2


def test_batches_are_made_while_the_loop_works():
    made = threading.Semaphore(0)
    batches = shard(HUNDRED).iter_batches(1, transform=lambda _: made.release(), prefetch=3)
    next(batches)
    assert all(made.acquire(timeout=10) for _ in range(6))
    assert not made.acquire(timeout=0.05)


def test_stats_count_the_wait_and_not_the_loops_own_time():
    def slow_at_row_50(batch):
        time.sleep(0.2 if 50 in batch["id"] else 0)

    own = shard(HUNDRED)
    assert own.stats()["wait_max"] == 0
    for _ in own.iter_batches(10, transform=slow_at_row_50, prefetch=0):
        time.sleep(0.05)
    stats = own.stats()
    assert (stats["batches"], stats["rows"]) == (10, 100)
    assert stats["wait_median"] < 0.05 < stats["wait_p95"] < stats["wait_max"]
    assert stats["wait_total"] >= stats["wait_max"] >= 0.2
    assert 0 < stats["mib_per_second"] < 800 / 2**20 / 0.6


def test_the_drivers_stop_ends_the_loop_at_its_next_batch():
    with worker(HUNDRED) as channel:
        batches = train.get_dataset_shard().iter_batches(1)
    next(batches)
    channel.stopping = True
    with pytest.raises(LoopStopped):
        next(batches)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"columns": ["Id"]}, "Did you mean 'id'"),
        ({"columns": []}, "columns= is empty"),
        ({"transform": 3}, "transform= takes a function"),
        ({"floats": "half"}, "floats must be one of"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_first_batch(options, words):
    with pytest.raises(ArgumentError, match=words):
        shard(HUNDRED).iter_batches(**options)
