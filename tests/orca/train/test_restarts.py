"""At which batch a loop continues after a restart, and when the restart is refused."""

import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from learn.own_loop.checkpoint import unpack
from orca import train
from orca.errors import ArgumentError
from tests.orca.train.fake_worker import HUNDRED, ids, positions, saved, shard, worker
from tests.orca.train.loops import counting_loop


def numbers(epochs):
    return [epoch.epoch for epoch in epochs]


def test_only_the_phase_that_was_open_is_resumed():
    with worker(HUNDRED) as channel:
        for _ in range(2):
            for epoch in train.get_dataset_shard().iter_epochs(3):
                list(epoch.iter_batches(50))
                train.report({}, checkpoint={})
        train.report({}, checkpoint={})
    own = shard(HUNDRED, start=saved(channel, 1))
    assert [numbers(own.iter_epochs(3)) for _ in range(2)] == [[2], [0, 1, 2]]
    own = shard(HUNDRED, start=saved(channel, 3))
    assert [numbers(own.iter_epochs(3, start=start)) for start in (3, None)] == [[], [1, 2]]
    for report in (3, 6):  # in the second phase, and after both
        with pytest.raises(ArgumentError, match=r"after call 1 of iter_epochs.*start="):
            shard(HUNDRED, start=saved(channel, report)).iter_epochs(3)


def test_a_file_of_format_1_continues_the_first_call_of_iter_epochs():
    sample = Path(__file__).parents[2] / "fixtures/train-format-1-dict.ckpt"
    start = unpack(sample.read_bytes(), "", trusted=False)  # after three epochs
    assert numbers(shard(HUNDRED, start=start).iter_epochs(4)) == [3]


@pytest.mark.parametrize("inner", ["val", "train"])
def test_an_inner_iter_epochs_is_whole_after_a_restart(inner):
    def loop():
        train.get_checkpoint()
        for epoch in train.get_dataset_shard().iter_epochs(4):
            list(epoch.iter_batches(50))
            for check in train.get_dataset_shard(inner).iter_epochs(1):
                list(check.iter_batches(50))
                train.report({"epoch": epoch.epoch}, checkpoint={})

    with worker(HUNDRED, names=("train", "val")) as channel:
        loop()
    with worker(HUNDRED, names=("train", "val"), start=saved(channel, 1)) as channel:
        loop()
    assert [report.metrics["epoch"] for report in channel.reports] == [2, 3]


@pytest.mark.parametrize("counted", [False, True])
def test_a_pass_within_another_leaves_the_epoch_open(counted):
    with worker(HUNDRED) as channel:
        own = train.get_dataset_shard()
        for epoch in own.iter_epochs(1) if counted else [own]:
            for _ in epoch.iter_batches(40):
                next(own.iter_batches(10))
                list(own.iter_batches(50, shuffle=False))
                train.report({}, checkpoint={})
    assert positions(channel)[:2] == [(0, 1), (0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("distributed", [False, True])
def test_tensorflow_counts_only_the_batches_that_the_loop_has_had(distributed):
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(["CPU:0"]) if distributed else None
    with worker(HUNDRED, backend="tf2") as channel:
        for epoch in train.get_dataset_shard().iter_epochs(1):
            for _ in epoch.to_tf(25, strategy=strategy):
                time.sleep(0.1)  # for any thread to read ahead
                train.report({}, checkpoint={})
    assert positions(channel) == [(0, 1), (0, 2), (0, 3), (1, 0)]


def test_a_batch_that_is_copied_ahead_does_not_count():
    with (
        mock.patch.multiple(
            torch.cuda, Stream=mock.DEFAULT, stream=nullcontext, current_stream=mock.DEFAULT
        ) as cuda,
        worker(HUNDRED) as channel,
    ):
        loader = train.get_dataset_shard().to_torch(50, device="cuda", transform=lambda _: "text")
        for _ in loader:
            assert cuda["Stream"].return_value.record_event.call_count == 2
            train.report({}, checkpoint={})
    assert positions(channel) == [(0, 1), (1, 0)]


@pytest.fixture
def within_an_epoch():
    with worker(HUNDRED, 0, 4) as channel:
        next(batches := train.get_dataset_shard().iter_batches(5))
        train.report({}, checkpoint={})
        batches.close()
    return saved(channel)


@pytest.mark.parametrize("style", ["iter_epochs", "set_epoch", "one loader", "peeks"])
def test_a_restart_from_any_checkpoint_reads_exactly_the_batches_that_were_left(style):
    def loop():
        done, own = (train.get_checkpoint() or {"epoch": 0})["epoch"], train.get_dataset_shard()
        loader = own.to_torch(30)

        def passes():
            if style in ("set_epoch", "one loader"):
                for number in range(done if style == "set_epoch" else own.epoch, 3):
                    if style == "set_epoch":
                        loader.set_epoch(number)
                    yield number, loader
                return
            if style == "peeks":
                next(own.iter_batches(1))
                assert sum(len(batch["id"]) for batch in own.iter_batches(7)) == 100
            for epoch in own.iter_epochs(3):
                yield epoch.epoch, epoch.iter_batches(30)
                assert len(ids(epoch.iter_batches(50, shuffle=False))) == 2

        for number, batches in passes():
            for batch in batches:
                is_last = len(batch["id"]) < 30
                train.report({"rows": batch["id"]}, checkpoint={"epoch": number + is_last})

    with worker(HUNDRED) as whole:
        loop()
    expected = [report.metrics for report in whole.reports]
    assert len(expected) == 12
    for number in range(12):
        with worker(HUNDRED, start=saved(whole, number)) as resumed:
            loop()
        assert [report.metrics for report in resumed.reports] == expected[number + 1 :]
        assert positions(resumed) == positions(whole)[number + 1 :]


@pytest.mark.parametrize("every", [1, 4, 13])
@pytest.mark.parametrize("before", [None, "statistics", "peek"])
def test_a_loop_with_set_epoch_trains_on_exactly_the_batches_that_were_left(before, every):
    whole, channel = counting_loop(before=before, every=every)
    assert len(whole) == 30
    for number in range(30 // every):
        rest, resumed = counting_loop(saved(channel, number), before=before, every=every)
        assert rest == whole[(number + 1) * every :]
        assert before != "statistics" or resumed.rows_counted == 100
        assert [r.checkpoint for r in resumed.reports] == [
            r.checkpoint for r in channel.reports[number + 1 :]
        ]


def test_first_step_reads_an_epoch_again_after_its_last_batch():
    whole, channel = counting_loop()
    assert counting_loop(saved(channel, 9), first_step=0)[0] == whole


def test_iter_epochs_from_the_epoch_of_a_last_batch_gives_only_its_first_pass_nothing():
    with worker(HUNDRED) as channel:
        for epoch in train.get_dataset_shard().iter_epochs(1):
            for _ in epoch.iter_batches(50):
                train.report({}, checkpoint={})
    epochs = shard(HUNDRED, start=saved(channel, 1)).iter_epochs(2, start=0)
    assert [len(ids(epoch.iter_batches(20))) for epoch in epochs for _ in "ab"] == [0, 5, 5, 5]
    own = shard(HUNDRED, start=saved(channel, 1))
    phases = [[len(ids(epoch.iter_batches(20))) for epoch in own.iter_epochs(1)] for _ in "ab"]
    assert phases == [[], [5]]


@pytest.mark.parametrize("inner", ["val", "train"])
def test_a_validation_before_the_checkpoint_of_a_last_batch_leaves_the_epoch_read(inner):
    with worker(HUNDRED, names=("train", "val")) as channel:
        (own := train.get_dataset_shard()).set_epoch(0)
        for _ in own.iter_batches(50):
            list(train.get_dataset_shard(inner).iter_batches(50))
            train.report({}, checkpoint={})
    (own := shard(HUNDRED, start=saved(channel, 1))).set_epoch(0)
    assert [len(ids(own.iter_batches(50))) for _ in range(2)] == [0, 2]


def test_a_validation_that_was_left_at_its_last_batch_is_whole_after_a_restart():
    with worker(HUNDRED, names=("train", "val")) as channel:
        batches, val = train.get_dataset_shard().iter_batches(50), train.get_dataset_shard("val")
        next(batches)
        val.set_epoch(0)
        next(left_open := val.iter_batches(100))
        train.report({}, checkpoint={})
        next(batches)
        train.report({}, checkpoint={})
        left_open.close()
    for number in range(2):
        with worker(HUNDRED, names=("train", "val"), start=saved(channel, number)):
            train.get_checkpoint()
            (val := train.get_dataset_shard("val")).set_epoch(0)
            assert len(ids(val.iter_batches(100))) == 1


@pytest.mark.parametrize(
    ("at_first", "at_restart", "every"),
    [("statistics", "statistics", 1), ("peek", "peek", 1), ("peek", "peek", 7), (None, "peek", 1)],
)
def test_an_earlier_pass_is_refused_without_set_epoch(at_first, at_restart, every):
    options = {"sets_epoch": False, "every": every}
    start = saved(counting_loop(before=at_first, **options)[1], 14 // every - 1)
    with pytest.raises(ArgumentError, match=r"trained on twice.*set_epoch.*first_step=0"):
        counting_loop(start, before=at_restart, **options)
    assert len(counting_loop(start, before=at_restart, first_step=0, **options)[0]) == 20


def test_the_rest_of_an_epoch_needs_no_checkpoint_if_none_is_due():
    whole, channel = counting_loop(sets_epoch=False, every=7)
    for number in range(4):
        rest, _ = counting_loop(saved(channel, number), sets_epoch=False, every=7)
        assert rest == whole[(number + 1) * 7 :]


def test_a_restart_that_leaves_out_set_epoch_is_refused():
    with pytest.raises(ArgumentError, match=r"trained on twice.*set_epoch"):
        counting_loop(saved(counting_loop()[1], 13), sets_epoch=False)


@pytest.mark.slow
def test_tensorflow_goes_on_after_an_epoch_that_has_no_batch_left():
    import tensorflow as tf

    whole, channel = counting_loop()
    own = shard(HUNDRED, start=saved(channel, 9), backend="tf2")
    own.set_epoch(0)
    batches = iter(own.to_tf(10, strategy=tf.distribute.MirroredStrategy(["CPU:0"])))
    assert [next(batches)["id"].numpy().tolist() for _ in range(20)] == whole[10:]


@pytest.fixture
def in_the_second_epoch():
    with worker(HUNDRED) as channel:
        for epoch in train.get_dataset_shard().iter_epochs(2):
            for _ in epoch.iter_batches(20):
                train.report({}, checkpoint={})
    return saved(channel, 6)


def test_a_checkpoint_before_the_first_batch_of_a_restart_keeps_the_position(in_the_second_epoch):
    with worker(HUNDRED, start=in_the_second_epoch) as channel:
        train.get_checkpoint()
        train.report({}, checkpoint={})
        for _ in train.get_dataset_shard().iter_epochs(2):
            train.report({}, checkpoint={})
    found = [report.checkpoint.position("train") for report in channel.reports]
    assert found == [in_the_second_epoch.position("train")] * 2
    assert positions(channel) == [(1, 2)] * 2


def test_a_loop_that_starts_over_skips_nothing(in_the_second_epoch):
    epochs = shard(HUNDRED, start=in_the_second_epoch).iter_epochs(3, start=0)
    assert [len(ids(epoch.iter_batches(20))) for epoch in epochs] == [5, 5, 5]


def test_a_look_at_one_batch_does_not_use_up_the_position(in_the_second_epoch):
    for epoch in shard(HUNDRED, start=in_the_second_epoch).iter_epochs(2):
        next(epoch.iter_batches(20))
        assert len(ids(epoch.iter_batches(20))) == 3


def test_first_step_overrides_the_checkpoint(within_an_epoch):
    whole = ids(shard(HUNDRED, 0, 4).iter_batches(5))
    for first_step, expected in [(None, whole[1:]), (0, whole), (1, whole[1:]), (2, whole[2:])]:
        own = shard(HUNDRED, 0, 4, start=within_an_epoch)
        assert ids(own.iter_batches(5, first_step=first_step)) == expected


def test_fewer_workers_with_the_same_total_batch_read_the_rows_that_were_left(within_an_epoch):
    read = [ids(shard(HUNDRED, rank, 4).iter_batches(5))[0] for rank in range(4)]
    for rank in range(2):
        read += ids(shard(HUNDRED, rank, 2, start=within_an_epoch).iter_batches(10))
    assert sorted(np.concatenate(read)) == list(range(100))


@pytest.mark.parametrize(
    ("data", "workers", "options", "words"),
    [
        (HUNDRED, 2, {}, r"world_size\(\) has changed from 20 to 10"),
        (HUNDRED, 4, {"shuffle": False}, "shuffle has changed"),
        (HUNDRED, 4, {"shuffle": False, "first_step": 1}, "shuffle has changed"),
        ({"id": np.arange(100)[::-1]}, 4, {}, "the rows' order has changed"),
    ],
)
def test_an_epoch_is_not_continued_in_other_batches(within_an_epoch, data, workers, options, words):
    own = shard(data, 0, workers, start=within_an_epoch)
    with pytest.raises(ArgumentError, match=rf"1 batch\(es\) into epoch 0.*{words}.*first_step=0"):
        next(own.iter_batches(5, **options))
    whole = own.iter_batches(5, **options | {"first_step": 0})
    assert len(ids(whole)) == 20 // workers


def test_other_workers_do_not_continue_at_a_last_step_that_was_cut_anew():
    data = {"id": np.arange(9)}
    with worker(data, 0, 2) as channel:
        for _ in train.get_dataset_shard().iter_batches(2):
            train.report({}, checkpoint={})
    assert len(ids(shard(data, start=saved(channel, 0)).iter_batches(4))) == 2
    with pytest.raises(ArgumentError, match="workers has changed from 2 to 1"):
        next(shard(data, start=saved(channel, 1)).iter_batches(4))


def test_a_checkpoint_that_records_no_batching_continues_on_as_many_workers(within_an_epoch):
    position = replace(within_an_epoch.position("train"), batching=None)
    older = replace(within_an_epoch, positions={"train": position})
    assert len(ids(shard(HUNDRED, 0, 4, start=older).iter_batches(5))) == 4
    with pytest.raises(ArgumentError, match="workers has changed from 4 to 2"):
        next(shard(HUNDRED, 0, 2, start=older).iter_batches(10))


def test_a_checkpoint_from_the_second_pass_of_an_epoch_is_refused():
    with worker(HUNDRED) as channel:
        for epoch in train.get_dataset_shard().iter_epochs(1):
            list(epoch.iter_batches(50))
            for _ in epoch.iter_batches(50):
                train.report({}, checkpoint={})
    epochs = shard(HUNDRED, start=saved(channel)).iter_epochs(1)
    with pytest.raises(ArgumentError, match="in pass 2 of that epoch"):
        next(next(epochs).iter_batches(50))


@pytest.mark.slow
def test_tensorflow_continues_within_an_epoch(within_an_epoch):
    whole = ids(shard(HUNDRED, 0, 4).iter_batches(5))
    own = shard(HUNDRED, 0, 4, start=within_an_epoch, backend="tf2")
    with pytest.raises(ArgumentError, match="Keras's fit would take the rest of that epoch"):
        own.to_tf(5)
    for epoch in own.iter_epochs(1):
        assert ids(epoch.to_tf(5).as_numpy_iterator()) == whole[1:]


def test_first_step_is_refused_on_another_number_of_workers(within_an_epoch):
    own = shard(HUNDRED, 0, 2, start=within_an_epoch)
    for skip in (lambda: own.iter_batches(first_step=1), lambda: own.to_torch().skip(1)):
        with pytest.raises(ArgumentError, match=r"4 worker.*2 now.*first_step=0"):
            skip()
    whole = shard(HUNDRED, 0, 2, start=within_an_epoch, replicated=True)
    assert len(list(whole.iter_batches(20, first_step=1))) == 4
