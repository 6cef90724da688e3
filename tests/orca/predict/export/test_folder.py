"""An export replaces an earlier one in one step, and touches nothing else."""

import json

import pytest

from orca._predict.export import folder
from orca.data import storage
from orca.errors import CheckpointError

OLD, NEW = {"a": b"old", "b": b"older"}, {"a": b"new", "c": b"newer"}


@pytest.fixture
def place(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    folder.write(storage.resolve(tmp_path), OLD)
    return storage.resolve(tmp_path)


def edit_manifest(tmp_path, **changes):
    manifest = tmp_path / folder.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_a_new_export_replaces_only_the_old_one(place, tmp_path):
    folder.write(place, NEW)
    assert folder.read(place) == NEW
    assert len(list(tmp_path.glob("model-*"))) == 1
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("failing_write", [1, 2, 3])
@pytest.mark.parametrize("takes_effect", [False, True])
def test_an_interrupted_export_leaves_a_whole_one(
    place, tmp_path, monkeypatch, failing_write, takes_effect
):
    write, calls = storage.write, []

    def interrupted(path, content):
        assert folder.read(place) == OLD  # This is what a killed process would leave.
        calls.append(path)
        if len(calls) < failing_write or takes_effect:
            write(path, content)
        if len(calls) == failing_write:
            raise KeyboardInterrupt

    monkeypatch.setattr(storage, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        folder.write(place, NEW)
    is_complete = takes_effect and failing_write == 3
    assert folder.read(place) == (NEW if is_complete else OLD)
    assert is_complete or len(list(tmp_path.glob("model-*"))) == 1


def test_a_reader_follows_an_export_that_replaces_the_one_it_reads(place, monkeypatch):
    read = storage.read

    def read_and_replace(path):
        monkeypatch.setattr(storage, "read", read)
        content = read(path)
        folder.write(place, NEW)
        return content

    monkeypatch.setattr(storage, "read", read_and_replace)
    assert folder.read(place) == NEW


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: next(path.glob("*/a")).write_bytes(b"odd"), "damaged .the checksum of"),
        (lambda path: next(path.glob("*/a")).unlink(), "damaged .*/a is missing"),
        (lambda path: (path / folder.MANIFEST).write_text("{"), "damaged"),
        (lambda path: (path / folder.MANIFEST).unlink(), "not an export"),
        (lambda path: edit_manifest(path, format=2), "newer"),
        (lambda path: edit_manifest(path, folder="notes.txt"), "outside the export"),
    ],
)
def test_a_bad_export_is_named_and_can_be_replaced(place, tmp_path, damage, message):
    damage(tmp_path)
    with pytest.raises(CheckpointError, match=message):
        folder.read(place)
    folder.write(place, NEW)
    assert folder.read(place) == NEW
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_an_export_on_another_store():
    place = storage.resolve("memory://exports/income")
    folder.write(place, OLD)
    folder.write(place, NEW)
    assert folder.read(place) == NEW
    storage.remove(place)


def test_a_file_is_not_replaced(place):
    with pytest.raises(CheckpointError, match="is a file"):
        folder.check_target(place / "notes.txt")
