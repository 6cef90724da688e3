"""Callbacks' files that cannot be written are queued, and tried again."""

import pytest

from learn.distributed.channel import File
from orca.errors import CheckpointError
from orca.learn._reporting.file_writer import FileWriter


def test_files_that_cannot_be_written_wait_in_order_and_hold_up_no_other(tmp_path, caplog):
    writer, folder = FileWriter(), tmp_path / "blocked"
    folder.touch()
    for line in (b"1", b"2"):
        writer.on_file(File(str(folder / "best"), line))
        writer.on_file(File(str(folder / "log"), line, append=True))
    writer.on_file(File(str(tmp_path / "free"), b"3"))
    assert "was not written, and orca will try again" in caplog.text
    with pytest.raises(CheckpointError, match="best"):
        writer.on_end()
    assert (tmp_path / "free").read_bytes() == b"3"

    folder.unlink()
    writer.on_end()
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        "best": b"2",
        "log": b"12",
    }
