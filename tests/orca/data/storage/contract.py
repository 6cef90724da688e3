"""Tests that must pass on every store. A module that imports them provides the `place` fixture."""

import io
import random

import numpy as np
import pytest

from orca.data import file, storage
from orca.data._storage.routing import store_for
from orca.data._storage.store import CHUNK_BYTES
from orca.errors import CheckpointError

# Each name that could be misread as a pattern or an escape is next to the name it would become.
NAMES = ["a b", "a%20b", "100%", "m[01]", "m0", "m*", "m?v=1#top", "{m0,x}", "a+b", "模型 é.gz"]


def test_files_are_written_replaced_and_read(place):
    big = random.Random(0).randbytes(CHUNK_BYTES + 3)
    for content in (b"first", big, b""):
        storage.write(f"{place.url}/new/folder/m.pt", content)
        assert place.files() == {"new/folder/m.pt": content}
        assert storage.read(f"{place.url}//new/./folder/m.pt") == content
        assert storage.entry(f"{place.url}/new/folder/m.pt").size == len(content)


def test_special_characters_in_names_are_literal(place):
    folder = f"{place.url}/run [1] %41*"
    for content in (b"old ", b"new "):
        for name in NAMES:
            storage.write(f"{folder}/{name}", content + name.encode())
    assert place.files() == {f"run [1] %41*/{name}": f"new {name}".encode() for name in NAMES}
    listed = file.listdir(folder)
    assert listed == [f"{folder}/{name}" for name in sorted(NAMES)]
    assert [storage.read(path)[4:].decode() for path in listed] == sorted(NAMES)
    for name in ("m*", "m[01]", "{m0,x}"):
        storage.remove(f"{folder}/{name}")
    assert len(place.files()) == len(NAMES) - 3


def test_listing_and_pruning(place):
    for name in ("1/a", "1/deep/b", "10/a", "last.ckpt"):
        storage.write(f"{place.url}/{name}", b"12")
    storage.write(f"{place.url}/1/.orca-{'0' * 32}.partial", b"of a driver that was killed")
    found = [(e.location.name, e.is_folder) for e in storage.entries(f"{place.url}/")]
    assert found == [("1", True), ("10", True), ("last.ckpt", False)]
    assert [e.location.name for e in storage.walk(f"{place.url}/1")] == ["a", "deep", "b"]
    for name in ("1", "last.ckpt", "never there"):
        storage.remove(f"{place.url}/{name}")
    assert place.files() == {"10/a": b"12"}
    assert not file.exists(f"{place.url}/1")


def test_only_the_newest_checkpoints_are_kept(place):
    folder = f"{place.url}/checkpoints"
    storage.remove_temporary_files(folder)  # The folder does not exist yet.
    storage.write(f"{folder}/.orca-{'0' * 32}.partial", b"of a driver that was killed")
    for number in range(4):
        older = storage.entries(folder) if storage.is_folder(folder) else []
        storage.write(f"{folder}/{number}.ckpt", b"state")
        for entry in older[:-1]:
            storage.remove(entry.location)
    storage.remove_temporary_files(folder)
    assert sorted(place.files()) == ["checkpoints/2.ckpt", "checkpoints/3.ckpt"]
    for entry in storage.entries(folder):
        storage.remove(entry.location)
    storage.remove_temporary_files(folder)  # On an object store, the folder is gone by now.
    assert place.files() == {}


def test_a_folder_that_was_made_empty_is_removed(place):
    storage.make_folder(f"{place.url}/run/empty")
    storage.write(f"{place.url}/run/m.pt", b"1")
    storage.remove(f"{place.url}/run")
    assert not file.exists(f"{place.url}/run")


def test_append_adds_to_a_file(place):
    for line in (b"1\n", b"2\n"):
        storage.append(f"{place.url}/logs/log.csv", line)
    assert place.files() == {"logs/log.csv": b"1\n2\n"}


def test_check_writable_leaves_no_file(place):
    storage.check_writable(f"{place.url}/new")
    assert place.files() == {}


def test_errors_tell_files_folders_and_missing_paths_apart(place):
    storage.write(f"{place.url}/folder/file", b"kept")
    for message, call in {
        "read .*/missing": lambda: storage.read(f"{place.url}/missing"),
        "read .*/folder": lambda: storage.read(f"{place.url}/folder"),
        "write .*: it is a folder": lambda: storage.write(f"{place.url}/folder", b""),
        "write in .*: Not a directory": lambda: storage.check_writable(f"{place.url}/folder/file"),
        "list .*: No such file": lambda: file.listdir(f"{place.url}/missing"),
        "list .*: Not a directory": lambda: file.listdir(f"{place.url}/folder/file"),
        "make the folder .*: File exists": lambda: file.makedirs(f"{place.url}/folder/file"),
    }.items():
        with pytest.raises(CheckpointError, match=f"Cannot {message}"):
            call()
    assert place.files() == {"folder/file": b"kept"}


@pytest.mark.parametrize("fault", [OSError("the source broke off"), KeyboardInterrupt()], ids=type)
def test_a_write_that_is_cut_short_leaves_the_old_file(place, fault):
    def cut_short():
        yield b"the first half"
        raise fault

    storage.write(f"{place.url}/m.pt", b"old")
    for name in ("m.pt", "new.pt"):
        with pytest.raises(CheckpointError if isinstance(fault, OSError) else KeyboardInterrupt):
            storage.write_all({f"{place.url}/{name}": cut_short()})
    assert place.files() == {"m.pt": b"old"}


@pytest.mark.parametrize("took_effect", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_files_that_belong_together_change_together(place, monkeypatch, took_effect):
    """Makes each rename fail in turn, and checks that old and new files never exist together."""
    old, new = {"m/a": b"old", "m/v/b": b"old"}, {"m/a": b"new", "m/c": b"new", "m/v/b": b"new"}
    storage.write_all({f"{place.url}/{name}": content for name, content in old.items()})
    store_class, moves = type(store_for(storage.resolve(place.url))), []
    move = store_class.move

    def failing(*arguments):
        moves.append({content for name, content in place.files().items() if name in new})
        if len(moves) != failure or took_effect:
            move(*arguments)
        if len(moves) == failure:
            raise OSError("the link dropped")

    monkeypatch.setattr(store_class, "move", failing)
    contents = {f"{place.url}/{name}": content for name, content in new.items()}
    for failure in range(1, 6):  # noqa: B007
        moves.clear()
        with pytest.raises(CheckpointError, match="the link dropped"):
            storage.write_all(contents)
        assert place.files() == old
        assert all(len(seen) <= 1 for seen in moves)
    failure = None
    storage.write_all(contents)
    assert place.files() == new


def test_folders_and_files_are_uploaded_and_downloaded(place, tmp_path):
    tree = {"a b.txt": "\ufeffone\r\n\n  twö\n".encode(), "deep/empty": b"", "deep/%41.gz": b"raw"}
    np.save(array := io.BytesIO(), np.arange(6).reshape(2, 3))
    tree["x.npy"] = array.getvalue()
    source, back = tmp_path / "source", tmp_path / "back"
    (source / "deep/hollow").mkdir(parents=True)
    for name, content in tree.items():
        (source / name).write_bytes(content)

    for _ in range(2):  # The second copy must not go inside the first.
        file.put_local_file_to_remote(source, f"{place.url}/data")
        file.get_remote_dir_to_local(f"{place.url}/data", back)
    assert place.files() == {f"data/{name}": content for name, content in tree.items()}
    assert {
        str(f.relative_to(back)): f.read_bytes() for f in back.rglob("*") if f.is_file()
    } == tree
    assert (back / "deep/hollow").is_dir()
    assert file.open_text(f"{place.url}/data/a b.txt") == ["one", "", "  twö"]
    assert file.load_numpy(f"{place.url}/data/x.npy").tolist() == [[0, 1, 2], [3, 4, 5]]

    for _ in range(2):
        file.makedirs(f"{place.url}/made/here")
    assert (file.exists(f"{place.url}/made/here"), file.exists(f"{place.url}/mad")) == (True, False)
    assert file.listdir(f"{place.url}/made/here") == []
    file.put_local_file_to_remote(source / "deep/%41.gz", f"{place.url}/made/here")
    file.get_remote_file_to_local(f"{place.url}/made/here/%41.gz", tmp_path / "new/name")
    assert (tmp_path / "new/name").read_bytes() == b"raw"

    for name in ("a b.txt", "x.npy"):  # A trailing slash means a folder, even a missing one.
        file.put_local_file_to_remote(source / name, f"{place.url}/run/")
        file.get_remote_file_to_local(f"{place.url}/run/{name}", f"{tmp_path}/out/")
    assert sorted(f.name for f in (tmp_path / "out").iterdir()) == ["a b.txt", "x.npy"]
