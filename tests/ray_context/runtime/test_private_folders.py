"""The folders that keep Ray's files from other users."""

from pathlib import Path

import pytest

from ray_context.errors import ContextError
from ray_context.runtime import processes, ray_defaults


def test_a_folder_that_was_opened_to_others_is_closed_again(tmp_path):
    processes.private_folder(tmp_path).chmod(0o777)
    assert processes.private_folder(tmp_path).stat().st_mode & 0o777 == 0o700


def test_a_link_in_the_folders_place_is_refused(tmp_path):
    folder = processes.private_folder(tmp_path)
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(ContextError, match="is a link or belongs to another user"):
        processes.private_folder(tmp_path)


@pytest.mark.parametrize("way", ["option", "system_config", "variable"])
def test_rows_spill_to_a_private_folder_on_the_disk_that_the_user_names(tmp_path, way):
    named = {"object_spilling_directory": str(tmp_path / "disk")}
    options = {"option": named, "system_config": {"_system_config": named}}.get(way, {})
    env = {"RAY_object_spilling_directory": str(tmp_path / "disk")} if way == "variable" else {}
    folders = ray_defaults.private_folders(options, {"RAY_TMPDIR": str(tmp_path), **env})
    for option, parent in (("object_spilling_directory", "disk"), ("_temp_dir", "")):
        private = Path(folders[option]).parent
        assert private.parent == tmp_path / parent
        assert private.stat().st_mode & 0o777 == 0o700
