"""Which files go into an archive, and with which attributes."""

import os
import tarfile

from ray_context.environment import archives
from ray_context.environment.archives import Bundle, Link


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_links_are_kept_inside_followed_outside_and_never_loop(tmp_path):
    root, outside = tmp_path / "root", write(tmp_path / "outside" / "file").parent
    write(root / "folder" / "file")
    links = {"in": root / "folder", "out": outside, "broken": "nowhere", "up": tmp_path}
    for name, target in links.items():
        (root / name).symlink_to(target)
    (outside / "again").symlink_to(outside)
    assert archives.tree(root) == {
        "folder/file": root / "folder" / "file",
        "in": Link("folder"),
        "out/file": root / "out" / "file",
    }


def test_a_file_keeps_its_modification_time_and_executable_bit(tmp_path):
    program, text = write(tmp_path / "in" / "program"), write(tmp_path / "in" / "text", "words")
    program.chmod(0o700)
    os.utime(text, (0, 1234))
    with (tmp_path / "out.tar").open("wb") as file:
        Bundle("kind", "title", archives.tree(tmp_path / "in")).write(file)
    with tarfile.open(tmp_path / "out.tar") as archive:
        assert {entry.name: entry.mode for entry in archive} == {"program": 0o755, "text": 0o644}
        assert archive.getmember("text").mtime == 1234
