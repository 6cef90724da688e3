import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from learn.errors import CheckpointError, DamagedFileError
from learn.state.archive import ZipFormat, verify_checksums

FORMAT = ZipFormat(
    version=2, has_row_order=True, index_name="index.json", written_by="save", remedy="Try again."
)
CONTENT = FORMAT.pack({"loss": np.float32(0.5)}, {"text": b"as written", "a.npy": np.arange(3)})
ALTERED = CONTENT.replace(b"as written", b"as altered")


def with_index(index):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("index.json", json.dumps(index))
    return buffer.getvalue()


def test_the_index_and_the_members_come_back():
    with FORMAT.open(CONTENT, "file") as archive:
        assert archive.index == {"format": 2, "order": 1, "loss": 0.5}
        assert archive.read("text") == b"as written"
        assert archive.read_array("a.npy").tolist() == [0, 1, 2]


@pytest.mark.parametrize("header", [{"format": 3}, {"format": 1, "order": 2}])
def test_a_newer_file_is_refused_and_does_not_count_as_damaged(header):
    with (
        pytest.raises(CheckpointError, match="file was saved by a newer orca") as caught,
        FORMAT.open(with_index(header), "file"),
    ):
        pass
    assert not isinstance(caught.value, DamagedFileError)


@pytest.mark.parametrize(
    "content",
    [CONTENT[:-30], ALTERED, b"text", with_index({}), with_index({"format": 1})],
    ids=["cut short", "altered", "no zip", "no version", "no member"],
)
def test_a_damaged_or_foreign_file_is_named_with_the_remedy(content):
    message = r"file is damaged, or is not a file that save wrote \(.+\)\. Try again\."
    with pytest.raises(DamagedFileError, match=message), FORMAT.open(content, "file") as archive:
        archive.read("text")


def test_running_out_of_memory_does_not_count_as_damage():
    with pytest.raises(MemoryError), FORMAT.open(CONTENT, "file"):
        raise MemoryError


def test_a_format_recognises_only_its_own_files():
    assert FORMAT.matches(CONTENT)
    assert not replace(FORMAT, index_name="other.json").matches(CONTENT)
    assert not FORMAT.matches(b"\x89HDF" + CONTENT)


def test_checksums_find_an_altered_member():
    verify_checksums(CONTENT)
    with pytest.raises(ValueError, match="the checksum of text is wrong"):
        verify_checksums(ALTERED)
