"""Restarts that would train an epoch twice, or give a pass for statistics too few rows."""

import numpy as np
import pytest

from orca import train
from orca.errors import ArgumentError
from tests.orca.train.fake_worker import HUNDRED, ids, saved, worker
from tests.orca.train.loops import counting_loop

STYLES = ["plain", "set_epoch", "iter_epochs"]


def epoch_loop(start=None, *, style, when="after", adds=0, first=0, before=None, **options):
    """Runs three epochs of ten batches, counted from `first`, and keeps the epoch's number.

    A restart begins at that number plus `adds`. `when` is "after" for a checkpoint after each
    pass, or the number of batches between checkpoints.
    """
    with worker(HUNDRED, start=start, names=("train", "val")) as channel:
        checkpoint, own, trained = train.get_checkpoint(), train.get_dataset_shard(), []
        begin, step = (checkpoint["epoch"] + adds, checkpoint["step"]) if checkpoint else (first, 0)
        if before:
            before(own)
        shards = (
            own.iter_epochs(3, start=begin)
            if style == "iter_epochs"
            else [own] * (3 - begin + first)
        )
        for epoch, shard in enumerate(shards, begin):
            if style == "set_epoch":
                shard.set_epoch(epoch)
            for rows in shard.iter_batches(10, **options):
                trained.append(rows["id"].tolist())
                step += 1
                if when != "after" and step % when == 0:
                    train.report({}, checkpoint={"epoch": epoch, "step": step})
            list(train.get_dataset_shard("val").iter_batches(50))
            if when == "after":
                train.report({}, checkpoint={"epoch": epoch, "step": step})
    return trained, channel


@pytest.mark.parametrize("epoch", range(3))
@pytest.mark.parametrize("style", STYLES)
def test_a_restart_at_the_epoch_that_ended_before_the_checkpoint_is_refused(style, epoch):
    whole, channel = epoch_loop(style=style)
    with pytest.raises(ArgumentError, match=rf"trained on twice. Begin at epoch {epoch + 1}"):
        epoch_loop(saved(channel, epoch), style=style)
    assert epoch_loop(saved(channel, epoch), style=style, adds=1)[0] == whole[10 * (epoch + 1) :]


@pytest.mark.parametrize("style", ["set_epoch", "iter_epochs"])
def test_first_step_reads_an_epoch_that_has_ended_again(style):
    whole, channel = epoch_loop(style=style)
    assert epoch_loop(saved(channel, 1), style=style, first_step=0)[0] == whole[10:]


@pytest.mark.parametrize(("every", "first"), [(1, 0), (5, 0), (10, 0), (1, 1), (10, 1)])
def test_a_plain_loop_that_repeats_the_epoch_of_a_last_batch_is_refused(every, first):
    options = {"style": "plain", "when": every, "first": first}
    whole, channel = epoch_loop(**options)
    start = saved(channel, 10 // every - 1)
    with pytest.raises(ArgumentError, match=rf"trained on twice.*epoch {first + 1}.*set_epoch"):
        epoch_loop(start, **options)
    assert epoch_loop(start, adds=1, **options)[0] == whole[10:]


def plain_passes(states, start=None):
    """Makes a pass over each data set that `states` names, and reports its state after it."""
    with worker(HUNDRED, start=start, names=("train", "val")) as channel:
        train.get_checkpoint()
        for name, state in states:
            list(train.get_dataset_shard(name).iter_batches(50))
            train.report({}, checkpoint=state)
    return channel


@pytest.mark.parametrize(
    "states",
    [
        [(name, {"epoch": e, "after": name}) for e in range(2) for name in ("train", "val")],
        [("train", {"epoch": 0, "best": np.ones(2)})] * 3,
        [("train", {"epoch": e, "phase": phase}) for phase in range(2) for e in range(2)],
        [("train", {"epoch": "first", "step": step}) for step in range(3)],
    ],
    ids=["a checkpoint after validation", "the best epoch", "two phases", "no number"],
)
def test_a_loop_may_report_one_epoch_twice_for_another_reason(states):
    whole = plain_passes(states)
    for done in range(1, len(states)):
        resumed = plain_passes(states[done:], saved(whole, done - 1))
        assert resumed.reports[-1].checkpoint == whole.reports[-1].checkpoint


def test_a_validation_may_set_the_same_epoch_each_time():
    def loop(start, first):
        with worker(HUNDRED, start=start, names=("train", "val")) as channel:
            train.get_checkpoint()
            for epoch in range(first, 2):
                for name, number in (("train", epoch), ("val", 0)):
                    (own := train.get_dataset_shard(name)).set_epoch(number)
                    assert len(ids(own.iter_batches(50))) == 2
                train.report({}, checkpoint={"epoch": epoch})
        return channel

    assert len(loop(saved(loop(None, 0)), 1).reports) == 1


@pytest.mark.parametrize(("before", "number"), [("peek", 0), ("peek", 1), ("statistics", 0)])
def test_an_extra_pass_that_is_shorter_than_the_spacing_of_checkpoints_is_refused(before, number):
    start = saved(counting_loop(sets_epoch=False, every=7)[1], number)
    with pytest.raises(ArgumentError, match=r"trained on twice.*set_epoch"):
        counting_loop(start, before=before, sets_epoch=False, every=7)


def test_passes_may_follow_the_training_that_was_left_after_the_last_checkpoint():
    with worker(HUNDRED, start=saved(counting_loop(sets_epoch=False, every=7)[1], 3)):
        train.get_checkpoint()
        own = train.get_dataset_shard()
        assert [len(ids(own.iter_batches(10))) for _ in range(3)] == [2, 10, 10]
        train.report({}, checkpoint={})


@pytest.mark.parametrize("adds", [0, 1])
@pytest.mark.parametrize("in_the_first_run", [True, False])
@pytest.mark.parametrize("choose", [lambda own: 0, lambda own: own.epoch, lambda own: 99])
def test_statistics_after_set_epoch_get_all_rows_or_the_restart_is_refused(
    choose, in_the_first_run, adds
):
    counts = []

    def statistics(own):
        own.set_epoch(choose(own))
        counts.append(sum(map(len, ids(own.iter_batches(10)))))

    options = {"style": "set_epoch", "when": 10 if adds else 5, "adds": adds}
    whole, channel = epoch_loop(before=statistics if in_the_first_run else None, **options)
    for number in range(len(channel.reports)):
        if adds and not in_the_first_run and number == 0:
            continue  # A correct loop that goes back to its saved epoch makes the same calls.
        try:
            rest, _ = epoch_loop(saved(channel, number), before=statistics, **options)
        except ArgumentError as error:
            assert "statistics" in str(error) and "set_epoch" in str(error)
        else:
            assert (counts[-1], rest) == (100, whole[(number + 1) * options["when"] :])
