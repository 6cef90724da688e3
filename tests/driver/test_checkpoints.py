"""The checkpoints of a model_dir and the driver's journal, without workers."""

import io
import json
import threading
import zipfile
from dataclasses import replace

import pytest

from learn.snapshot import Bookmark, Snapshot
from orca.data import storage
from orca.errors import CheckpointError
from orca.learn._recovery.checkpoint_file import ResumePoint, StateFormat
from orca.learn._recovery.checkpoint_folder import CheckpointFolder
from orca.learn._recovery.state_store import StateStore

STATES = StateFormat("torch", lambda snapshot: snapshot.state, lambda content, _: content)


def snapshot(epoch, step=0):
    mark = Bookmark(first_epoch=0, first_step=0, step=step, results=((b"stats",),) * epoch)
    return Snapshot(seed=1, epoch=epoch, state=b"weights %d" % epoch * 99, bookmark=mark)


@pytest.fixture
def checkpoints(tmp_path):
    return CheckpointFolder(storage.resolve(tmp_path), STATES)


def write(checkpoints, *epochs):
    for epoch in epochs:
        checkpoints.write_soon(ResumePoint(order="rows", start=snapshot(epoch)))
        checkpoints.flush(60)


def files(folder):
    return sorted((folder / "checkpoints").iterdir())


def test_the_last_three_are_kept_and_nothing_else_is_touched(checkpoints, tmp_path):
    assert checkpoints.newest() is None
    for name in ("notes.txt", f".orca-{'0' * 32}.partial"):
        storage.write(tmp_path / "checkpoints" / name, b"there before")
    write(checkpoints, 1, 2, 3, 4, 5)
    names = [file.name for file in files(tmp_path)]
    assert names == ["00000003.ckpt", "00000004.ckpt", "00000005.ckpt", "notes.txt"]
    assert checkpoints.newest().start.state == snapshot(5).state


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-30], lambda b: b.replace(b"weights 2", b"weights 7", 1)]
)
def test_a_damaged_one_falls_back_to_the_one_before(checkpoints, tmp_path, damage):
    write(checkpoints, 1, 2)
    older, newest = files(tmp_path)
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match=r"2\.ckpt is damaged.*Resuming from .*1\.ckpt"):
        assert checkpoints.newest().start.epoch == 1
    older.write_bytes(b"")
    with pytest.raises(CheckpointError, match="No checkpoint can be resumed"):
        checkpoints.newest()


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"format": 2}, "newer orca"),
        ({"order": 2}, "newer orca"),
        ({"framework": "Keras"}, "a Keras model"),
    ],
)
def test_one_from_elsewhere_is_refused_and_not_passed_over(checkpoints, tmp_path, change, refusal):
    write(checkpoints, 1, 2)
    newest, name = files(tmp_path)[-1], "orca-checkpoint.json"
    index = json.loads(zipfile.ZipFile(io.BytesIO(newest.read_bytes())).read(name))
    with zipfile.ZipFile(newest, "w") as archive:
        archive.writestr(name, json.dumps(index | change))
    with pytest.raises(CheckpointError, match=refusal):
        checkpoints.newest()


def test_a_slow_store_holds_nothing_up_and_gets_the_newest(tmp_path):
    entered, released = threading.Event(), threading.Event()

    def slowly(snapshot):
        entered.set()
        assert released.wait(60)
        return snapshot.state

    checkpoints = CheckpointFolder(storage.resolve(tmp_path), replace(STATES, to_file=slowly))
    for epoch in range(1, 6):
        checkpoints.write_soon(ResumePoint(start=snapshot(epoch)))
        assert entered.wait(60)
    with pytest.raises(CheckpointError, match=r"over 0\.1 s"):
        checkpoints.flush(0.1)
    released.set()
    checkpoints.flush(60)
    assert (len(files(tmp_path)), checkpoints.newest().start.epoch) == (2, 5)


def test_a_write_that_fails_is_logged_and_the_next_is_made(checkpoints, tmp_path, caplog):
    (tmp_path / "checkpoints").touch()
    write(checkpoints, 1)
    assert "A checkpoint was not written" in caplog.text
    (tmp_path / "checkpoints").unlink()
    write(checkpoints, 2)
    assert checkpoints.newest().start.epoch == 2


def test_other_rows_take_the_journal_back_to_the_start_of_the_epoch():
    journal, start, midway = (
        StateStore(ResumePoint(start=Snapshot(seed=1)), None),
        snapshot(1),
        snapshot(1, 3),
    )
    assert journal.attempt("rows").latest is None
    journal.receive(start)
    journal.receive(midway)
    journal.count_restart()
    again = journal.attempt("rows")
    assert (again.start, again.midway, again.restarts) == (start, midway, {1: 1})
    with pytest.warns(UserWarning, match="another fingerprint.*Epoch 2 starts again"):
        assert journal.attempt("other rows").latest is journal.latest is start
    journal.finish()
    with pytest.warns(UserWarning, match="That call had finished"):
        journal.attempt("a third day's rows")
