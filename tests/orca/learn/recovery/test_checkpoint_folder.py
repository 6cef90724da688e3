"""The checkpoints of a model_dir, and the choice of the one to resume, without workers."""

import io
import json
import threading
import zipfile
from dataclasses import replace

import pytest

from learn.state.resume_point import ResumePoint
from learn.state.snapshot import FitPosition, Snapshot, StateHandle
from orca.data import storage
from orca.data._storage.local import LocalStore
from orca.errors import CheckpointError
from orca.learn._recovery.checkpoint_file import StateFormat
from orca.learn._recovery.checkpoint_folder import CheckpointFolder
from orca.learn._recovery.identity import Run, RunIdentity
from orca.learn._recovery.resuming import find_resume_point
from orca.learn._recovery.state_store import StateStore

STATES = StateFormat("torch", lambda snapshot: snapshot.state.read(), lambda content, _: content)


def run(number, rate=0.1, loss="mse"):
    return Run(f"{number:08x}", RunIdentity.of({"lr": rate}, {"the loss": loss}, None))


RUN = run(1)


def snapshot(epoch, step=0, finished=False):
    results = ((b"stats",),) * epoch
    mark = FitPosition(first_epoch=0, first_step=0, step=step, results=results, finished=finished)
    state = b"weights %d" % epoch * 99
    return Snapshot(seed=1, epoch=epoch, global_step=epoch, state=StateHandle(state), position=mark)


@pytest.fixture
def folder(tmp_path):
    return CheckpointFolder(storage.resolve(tmp_path), STATES)


def write(folder, *epochs, of=RUN, finished=False):
    for epoch in epochs:
        start = snapshot(epoch, finished=finished and epoch == epochs[-1])
        folder.write_soon(of, ResumePoint(order="rows", start=start, identity=of.identity))
        assert folder.wait(60)


def resumed(folder, wanted=None, knows_rows=True, fits=True):
    """The epoch from which a new process would continue, or None for a new run."""
    found = find_resume_point(
        folder, wanted or run(99), knows_rows=knows_rows, order_for=str, fits=lambda _: fits
    )
    return found and found[1].start.epoch


def files(path):
    return sorted((path / "checkpoints").iterdir())


def test_the_last_three_are_kept_and_nothing_else_is_touched(folder, tmp_path):
    assert resumed(folder) is None
    for name in ("notes.txt", f".orca-{'0' * 32}.partial"):
        storage.write(tmp_path / "checkpoints" / name, b"there before")
    write(folder, 1, 2, 3, 4, 5)
    names = [file.name.partition("-")[0] for file in files(tmp_path)]
    assert names == ["00000003", "00000004", "00000005", "notes.txt"]
    assert resumed(folder) == 5


def test_the_newest_of_each_unfinished_run_outlasts_later_runs(folder):
    write(folder, 1, 2, of=run(1, rate=1))
    write(folder, 1, 2, 3, of=run(2, rate=2), finished=True)
    write(folder, 1, 2, 3, 4, of=run(3, rate=3))
    write(folder, 1, 2, 3, 4, 5, of=run(4, rate=4), finished=True)
    assert [resumed(folder, run(9, rate)) for rate in (1, 2, 3, 4)] == [2, None, 4, 5]
    assert len(folder.files()) == 5


def test_of_runs_with_one_identity_the_best_match_is_resumed(folder):
    write(folder, 7, of=run(1))
    write(folder, 1, of=run(2))
    write(folder, 12, of=run(3), finished=True)
    write(folder, 3, of=run(4, loss="mae"))
    assert resumed(folder) == 7  # the unfinished one that has got furthest
    assert resumed(folder, run(2)) == 1  # the estimator's own
    assert resumed(folder, run(9, loss="mae")) == 3  # the one with the same code
    assert resumed(folder, run(9, loss="fixed")) == 7


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"wanted": run(9, rate=0.01)}, "the newest saved run differs in lr."),
        ({"wanted": run(9, loss="mae")}, "the finished run differs in the loss."),
        ({"knows_rows": False}, "a data creator's rows may have changed"),
        ({"fits": False}, "differs in the parameters' shapes"),
    ],
)
def test_a_new_run_logs_what_differs(folder, caplog, arguments, reason):
    write(folder, 1, finished=True)
    assert resumed(folder) == 1
    assert resumed(folder, **arguments) is None
    assert reason in caplog.text


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-30], lambda b: b.replace(b"weights 2", b"weights 7", 1)]
)
def test_a_damaged_one_falls_back_to_the_one_before(folder, tmp_path, caplog, damage):
    write(folder, 1, 2)
    older, newest = files(tmp_path)
    newest.write_bytes(damage(newest.read_bytes()))
    assert resumed(folder) == 1
    assert f"{newest} is damaged" in caplog.text
    older.write_bytes(b"")
    with pytest.raises(CheckpointError, match="No checkpoint can be resumed"):
        resumed(folder)


def test_a_read_that_times_out_is_not_damage(folder, tmp_path, monkeypatch):
    write(folder, 1, 2)
    read, newest = LocalStore.read, files(tmp_path)[-1]

    def slow_for_the_newest(store, file):
        if file.name == newest.name:
            raise TimeoutError("no answer")
        return read(store, file)

    monkeypatch.setattr(LocalStore, "read", slow_for_the_newest)
    with pytest.raises(CheckpointError, match=r"^Cannot read.*no answer"):
        resumed(folder)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"format": 3}, "newer orca"),
        ({"order": 2}, "newer orca"),
        ({"framework": "Keras"}, "a Keras model"),
    ],
)
def test_one_from_elsewhere_is_refused_and_not_passed_over(folder, tmp_path, change, refusal):
    write(folder, 1, 2)
    newest, name = files(tmp_path)[-1], "orca-checkpoint.json"
    index = json.loads(zipfile.ZipFile(io.BytesIO(newest.read_bytes())).read(name))
    with zipfile.ZipFile(newest, "w") as archive:
        archive.writestr(name, json.dumps(index | change))
    with pytest.raises(CheckpointError, match=refusal):
        resumed(folder)


def test_a_slow_store_holds_nothing_up_and_gets_the_newest(tmp_path):
    entered, released = threading.Event(), threading.Event()

    def slowly(snapshot):
        entered.set()
        assert released.wait(60)
        return snapshot.state.read()

    folder = CheckpointFolder(storage.resolve(tmp_path), replace(STATES, to_file=slowly))
    for epoch in range(1, 6):
        folder.write_soon(RUN, ResumePoint(start=snapshot(epoch), identity=RUN.identity))
        assert entered.wait(60)
    with pytest.raises(CheckpointError, match=r"over 0\.1 s"):
        folder.flush(0.1)
    released.set()
    folder.flush(60)
    assert (len(files(tmp_path)), resumed(folder)) == (2, 5)


def test_a_write_that_fails_is_tried_again_and_raises_only_at_the_end(folder, tmp_path, caplog):
    (tmp_path / "checkpoints").touch()
    write(folder, 1, 2)
    assert caplog.text.count("A checkpoint was not written") == 1
    with pytest.raises(CheckpointError, match="Cannot write"):
        folder.flush(60)
    (tmp_path / "checkpoints").unlink()
    folder.flush(60)
    assert resumed(folder) == 2


def test_another_order_takes_the_call_back_to_the_start_of_the_epoch():
    store, saved = StateStore(), []
    store.begin(ResumePoint(start=Snapshot(seed=1), order="rows"), saved.append, {"a": 1})
    assert store.attempt("rows").latest is None
    store.receive(snapshot(1))
    store.receive(snapshot(1, 3))
    store.count_restart()
    again = store.attempt("rows")
    assert (again.start.epoch, again.midway.position.step, again.restarts) == (1, 3, {1: 1})
    with pytest.warns(UserWarning, match="another fingerprint.*Epoch 2 starts again"):
        assert store.attempt("other rows").latest is again.start
    assert (store.latest.position.step, store.latest.metadata) == (0, {"a": 1})
    store.finish()
    assert [point.is_finished for point in saved] == [False, False, True]
