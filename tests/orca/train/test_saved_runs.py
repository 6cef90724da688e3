"""What `run` does with `checkpoint_path=` and `resume_from_checkpoint=`.

The loop runs in this process, in place of the workers. All of the driver's side is the real one.
"""

import errno
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from pyspark import SparkContext

from learn.errors import DamagedFileError
from orca import train
from orca.data import storage
from orca.errors import CheckpointError, DataError, InputError, WorkerLostError
from orca.train import Checkpoint, _checkpoint_writer

pytestmark = pytest.mark.usefixtures("in_this_process")

FIXTURES = Path(__file__).parents[2] / "fixtures"
CONFIG = {"epochs": 2, "rate": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.ckpt"


@pytest.fixture
def disk(monkeypatch):
    """A disk that refuses writes while its `is_full` is set, and counts them in `refused`."""
    state, fsync = mock.Mock(is_full=False, refused=0), os.fsync

    def fsync_unless_full(descriptor):
        if state.is_full:
            state.refused += 1
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_unless_full)
    return state


def summing(config):
    """A loop whose model is the sum of the rows that it has read, times the rate."""
    total = (train.get_checkpoint() or {"total": 0})["total"]
    for epoch in train.get_dataset_shard().iter_epochs(config["epochs"]):
        total += config["rate"] * sum(int(batch["id"].sum()) for batch in epoch.iter_batches(2))
        train.report({"epoch": epoch.epoch}, checkpoint={"total": total})
        train.report({"evaluated": epoch.epoch})
    return total


def run(fn=summing, rows=(1, 2, 3), config=CONFIG, **options):
    return train.run(fn, config, datasets={"train": rows}, progress_bar=False, **options)


def crash(report):
    raise ValueError("scripted")


def run_one_epoch_and_fail(path, **options):
    with pytest.raises(ValueError, match="scripted"):
        run(checkpoint_path=path, callbacks=[crash], **options)


def test_a_failed_write_is_tried_again_at_each_report(path, disk):
    saved = []

    def watch(report):
        saved.append(Checkpoint.load(path)["total"])
        disk.is_full = len(saved) < 5

    result = run(config=CONFIG | {"epochs": 3}, checkpoint_path=path, callbacks=[watch])
    assert (saved, disk.refused, result.returns) == ([6, 6, 6, 6, 6, 18], 3, [18])


def test_a_last_write_that_fails_raises_with_the_result(path, disk):
    with pytest.raises(train.ResultError, match=r"No space left.*error\.result") as caught:
        run(checkpoint_path=path, callbacks=[lambda _: setattr(disk, "is_full", True)])
    result = caught.value.result
    assert (result.returns, result.checkpoint["total"], len(result.history)) == ([12], 12, 4)
    assert (Checkpoint.load(path)["total"], disk.refused) == (6, 3)


def test_a_run_that_fails_on_a_full_disk_hands_over_its_checkpoint(path, disk):
    def fill_and_then_crash(report):
        disk.is_full = True
        if report.metrics == {"epoch": 1}:
            crash(report)

    with pytest.raises(ValueError, match=r"(?s)scripted.*error\.checkpoint\.save") as caught:
        run(checkpoint_path=path, callbacks=[fill_and_then_crash])
    assert (caught.value.checkpoint["total"], disk.refused) == (12, 2)


def test_a_store_that_hangs_is_not_tried_at_every_report(path, monkeypatch):
    def hang(*_):
        clock.return_value += 60
        raise CheckpointError("Timed out.")

    monkeypatch.setattr(
        _checkpoint_writer, "time", mock.Mock(time, monotonic=(clock := mock.Mock()))
    )
    monkeypatch.setattr(storage, "write", write := mock.Mock(side_effect=hang))
    clock.return_value = 0
    with pytest.raises(train.ResultError, match="Timed out"):
        run(checkpoint_path=path)
    assert write.call_count == 3  # for the two checkpoints, and at the end


@pytest.mark.parametrize("store", ["{}", "memory://{}"])
def test_another_unfinished_run_can_still_be_resumed(store, tmp_path):
    folder = store.format(tmp_path)
    run_one_epoch_and_fail(path := f"{folder}/last.ckpt")
    for _ in range(2):  # A finished run's checkpoint is replaced, and not kept.
        run(rows=(10, 20), checkpoint_path=path)
    last, kept = (entry.location for entry in storage.entries(folder))
    assert (Checkpoint.load(last)["total"], kept.name[:16]) == (60, "last.unfinished-")
    resumed = run(resume_from_checkpoint=str(kept))
    assert (resumed.returns, resumed.history[0]) == ([12], {"epoch": 1})


def test_a_resumed_run_replaces_its_own_checkpoint(path):
    run_one_epoch_and_fail(path)
    assert run(checkpoint_path=path, resume_from_checkpoint=path).returns == [12]
    assert list(path.parent.iterdir()) == [path]


def test_a_file_of_an_earlier_release_is_resumed_and_is_otherwise_kept(path):
    path.write_bytes(earlier := (FIXTURES / "train-format-1-dict.ckpt").read_bytes())
    resumed = run(lambda _: train.get_checkpoint()["epoch"], resume_from_checkpoint=path)
    assert (resumed.returns, resumed.seed) == ([2], 7)
    run(checkpoint_path=path)
    assert [file.read_bytes() for file in path.parent.glob("*unfinished*")] == [earlier]


@pytest.mark.parametrize(("failure", "kept"), [(CheckpointError, 1), (DamagedFileError, 0)])
def test_only_a_damaged_file_is_replaced_unread(path, failure, kept):
    run_one_epoch_and_fail(path)
    with mock.patch.object(storage, "read", side_effect=[failure(), path.read_bytes()]) as read:
        run(rows=(10, 20), checkpoint_path=path)
    assert read.call_count == 1 + kept
    assert (len(list(path.parent.glob("*unfinished*"))), Checkpoint.load(path)["total"]) == (
        kept,
        60,
    )


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rows": (1, 2, 4)}, r"the rows of datasets\['train'\]"),
        ({"config": CONFIG | {"rate": 2}}, r"config\['rate'\]"),
        ({"config": CONFIG | {"new": 2}}, r"config\['new'\]"),
        ({"seed": 1}, "the seed"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(path, change, words):
    run(checkpoint_path=path, seed=0)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=rf"differs in {words}\. .*to_dict"):
        run(checkpoint_path=path, resume_from_checkpoint=path, **change)
    assert path.read_bytes() == before


def test_more_epochs_and_reordered_rows_continue_the_run(path):
    run(checkpoint_path=path)
    result = run(rows=(3, 1, 2), config=CONFIG | {"epochs": 3}, resume_from_checkpoint=path)
    assert (result.returns, result.history[0]) == ([18], {"epoch": 2})


def test_the_dict_of_a_checkpoint_starts_a_new_run():
    state = run().checkpoint.to_dict()
    assert run(rows=(10, 20), resume_from_checkpoint=state).returns == [12 + 60]


def test_a_finished_run_is_handed_back_only_to_the_same_code(path):
    def edited(config):
        return summing(config) + 1

    run_one_epoch_and_fail(path, config=CONFIG | {"epochs": 1})
    again = {"checkpoint_path": path, "resume_from_checkpoint": path}
    for _ in range(2):  # The edit may be the fix for what stopped the run.
        assert run(edited, config=CONFIG | {"epochs": 1}, **again).returns == [7]
    assert run(config=CONFIG | {"epochs": 1}, **again).returns == [6]
    with pytest.raises(train.ResultError, match="its code differs"):
        run(edited, config=CONFIG | {"epochs": 1}, **again)


def test_other_code_that_reports_no_checkpoint_leaves_a_run_unfinished(path):
    run_one_epoch_and_fail(path)
    run(
        lambda _: train.get_checkpoint()["total"], checkpoint_path=path, resume_from_checkpoint=path
    )
    run(rows=(10, 20), checkpoint_path=path)
    (kept,) = path.parent.glob("*unfinished*")
    assert run(resume_from_checkpoint=kept).returns == [12]


def test_a_last_report_without_training_does_not_make_a_finished_run_ones_own(path):
    def trained(config):
        state = dict(train.get_checkpoint() or {"total": 0, "done": 0})
        for epoch in train.get_dataset_shard().iter_epochs(config["epochs"], start=state["done"]):
            state["total"] += sum(int(batch["id"].sum()) for batch in epoch.iter_batches(2))
        return state | {"done": config["epochs"]}

    def first(config):
        train.report({}, checkpoint=trained(config) | {"by": "first"})

    def edited(config):
        train.report({}, checkpoint=trained(config) | {"by": "edited"})

    again = {"checkpoint_path": path, "resume_from_checkpoint": path}
    run(first, checkpoint_path=path)
    assert run(first, **again).checkpoint["total"] == 12
    before = path.read_bytes()
    with pytest.raises(train.ResultError, match="its code differs"):
        run(edited, **again)
    assert path.read_bytes() == before
    assert run(edited, config=CONFIG | {"epochs": 3}, **again).checkpoint["total"] == 18


def test_a_finished_run_without_datasets_is_continued_only_by_training(path):
    def loop(config):
        model, done = torch.nn.Linear(2, 1), 0
        optimizer = torch.optim.Adam(model.parameters())
        if checkpoint := train.get_checkpoint():
            model.load_state_dict(checkpoint["model"])
            optimizer.load_state_dict(checkpoint["optimizer"])
            done = checkpoint["done"]
        for _ in range(done, config["epochs"]):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        train.report({}, checkpoint=state | {"done": config["epochs"]})

    train.run(loop, {"epochs": 1}, progress_bar=False, checkpoint_path=path)
    again = {"progress_bar": False, "resume_from_checkpoint": path}
    with pytest.raises(train.ResultError, match="its rows may differ"):
        train.run(loop, {"epochs": 1}, **again)
    assert train.run(loop, {"epochs": 2}, **again).checkpoint["done"] == 2


def test_a_finished_run_that_read_its_own_rows_is_not_handed_back():
    def loop():
        if not train.get_checkpoint():
            train.report({}, checkpoint={})

    finished = train.run(loop, progress_bar=False).checkpoint
    with pytest.raises(train.ResultError, match="its rows may differ"):
        train.run(loop, progress_bar=False, resume_from_checkpoint=finished)


@pytest.mark.parametrize("made_again", [[3, 2, 1], [1, 2, 4]])
def test_a_restart_continues_only_on_the_same_rows(made_again):
    rows = [1, 2, 3]

    def lose_the_rows(report):
        if rows != made_again:
            rows[:] = made_again
            raise WorkerLostError("scripted", 0)

    if 4 in made_again:
        with pytest.raises(DataError, match="made again and came out differently"):
            run(rows=rows, callbacks=[lose_the_rows])
    else:
        result = run(rows=rows, callbacks=[lose_the_rows])
        assert (result.restarts, result.returns) == (1, [12])


def test_a_path_on_the_drivers_container_is_refused_before_training(path, monkeypatch):
    context = mock.Mock(getConf=lambda: {"spark.submit.deployMode": "cluster"})
    monkeypatch.setattr(SparkContext, "_active_spark_context", context)
    with pytest.raises(InputError, match="driver's container"):
        run(checkpoint_path=path, callbacks=[crash])


def test_the_sample_of_format_2_is_resumed_only_by_its_own_run():
    """The sample is what `run_one_epoch_and_fail` leaves."""
    sample = FIXTURES / "train-format-2.ckpt"
    resumed = run(resume_from_checkpoint=sample)
    assert (resumed.returns, resumed.history[0]) == ([12], {"epoch": 1})
    with pytest.raises(CheckpointError, match="belongs to another run"):
        run(rows=(10, 20), resume_from_checkpoint=sample)
