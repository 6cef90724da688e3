"""Manages the user's `.orca` folder in the cluster's file system.

It caches archives between runs, and has a subfolder for the files of each run.
"""

from __future__ import annotations

import os
import re
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ray_context.environment.archives import Bundle
from ray_context.errors import ContextError
from ray_context.modes.yarn.hadoop import Hadoop, say

KEPT_SECONDS = 7 * 24 * 3600  # after an archive's last use
STAGING = "spark.yarn.stagingDir"
_MIN_BYTES_PER_SECOND = 1 << 20
_OWN_FOLDER_NAME = re.compile(r"(environment|editable|spark|orca)-[0-9a-f]+")
_T = TypeVar("_T")


class StagingFolder:
    """The `.orca` folder, as one run uses it. `close` removes that run's subfolder."""

    def __init__(self, hadoop: Hadoop, run: str) -> None:
        self._hadoop = hadoop
        self._fs, self._root = self._request(self._open, "Hadoop's file system cannot be written")
        self._run = hadoop.path(self._root, run)

    @property
    def run_folder(self) -> str:
        return self._run.toString()

    def upload_once(self, bundle: Bundle) -> str:
        """Returns the URI of the bundle's archive, and uploads it unless an earlier run has.

        NodeManagers keep an unpacked archive for as long as the file's modification time stays the
        same. So the time of its last use is recorded on its parent folder.
        """
        folder = self._hadoop.path(self._root, bundle.name)
        path = self._hadoop.path(folder, f"{bundle.name}.tar")

        def mark_as_used() -> bool:
            self._fs.mkdirs(folder)
            self._fs.setTimes(folder, self._hadoop.jvm.System.currentTimeMillis(), -1)
            return self._fs.exists(path)

        if not self._request(mark_as_used, f"{folder.toString()} cannot be written"):
            say(f"Packing {bundle.title}. It is kept for later runs in {folder.toString()}")
            self._upload(bundle, path)
        return path.toUri().toString()

    def read(self, name: str, start: int) -> bytes:
        """Returns up to a few MiB of a file of this run, from the offset `start` on."""
        path = self._hadoop.path(self._run, name)

        def read() -> bytes:
            if not self._fs.exists(path):
                return b""
            stream = self._fs.open(path)
            try:
                stream.seek(start)
                size = min(stream.available(), 4 << 20)
                io_utils = self._hadoop.jvm.org.apache.commons.io.IOUtils
                return bytes(io_utils.readFully(stream, size)) if size > 0 else b""
            finally:
                stream.close()

        return self._request(read, f"{name} cannot be read")

    def prune(self, before: float) -> None:
        """Removes the archives, and the files of killed runs, long unused at the time `before`."""

        def prune() -> None:
            for entry in self._fs.listStatus(self._root):
                is_old = 0 < entry.getModificationTime() / 1000 < before - KEPT_SECONDS
                if is_old and _OWN_FOLDER_NAME.fullmatch(entry.getPath().getName()):
                    self._fs.delete(entry.getPath(), True)

        with suppress(ContextError):  # the next run tries again
            self._request(prune, "")

    def close(self) -> None:
        with suppress(ContextError):  # a later run prunes it
            self._request(lambda: self._fs.delete(self._run, True), "")

    def _open(self) -> tuple[Any, Any]:
        hadoop = self._hadoop
        classes = hadoop.jvm.org.apache.hadoop
        if staging := hadoop.spark_conf.get(STAGING):
            user = classes.security.UserGroupInformation.getCurrentUser().getShortUserName()
            home = hadoop.path(staging, user)  # the same layout as Spark's
        else:
            home = classes.fs.FileSystem.get(hadoop.configuration).getHomeDirectory()
        fs = home.getFileSystem(hadoop.configuration)
        root = fs.makeQualified(hadoop.path(home, ".orca"))
        fs.mkdirs(home)
        fs.mkdirs(root, classes.fs.permission.FsPermission("700"))
        return fs, root

    def _upload(self, bundle: Bundle, path: Any) -> None:
        jvm = self._hadoop.jvm
        partial_path = self._hadoop.path(self._run, f"{uuid.uuid4().hex}.tar")

        def upload(source: str) -> bool:
            streams = jvm.java.io.FileInputStream(source), self._fs.create(partial_path)
            jvm.org.apache.hadoop.io.IOUtils.copyBytes(*streams, 1 << 20, True)
            # Never replace another driver's upload, since its containers rely on that file's time.
            return (
                self._fs.exists(path)
                or self._fs.rename(partial_path, path)
                or self._fs.exists(path)
            )

        try:
            with tempfile.TemporaryFile() as file:  # it has no name, so even a kill leaves nothing
                bundle.write(file)
                source = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                failure = f"Could not upload {bundle.title}"
                seconds = file.tell() / _MIN_BYTES_PER_SECOND
                if not self._request(lambda: upload(source), failure, seconds):
                    raise ContextError(f"{failure}: it could not be renamed to {path.toString()}.")
        except OSError as error:
            raise ContextError(
                f"Could not pack {bundle.title} in {tempfile.gettempdir()}: {error}. If that is "
                "full, set TMPDIR to a folder with room."
            ) from error

    def _request(self, call: Callable[[], _T], failure: str, extra_seconds: float = 0.0) -> _T:
        remedy = (
            "Check fs.defaultFS in core-site.xml, and that the user (hadoop_user_name=) has a "
            f'home folder with room there, or name another folder with conf={{"{STAGING}": ...}}.'
        )
        return self._hadoop.request(call, failure, remedy, extra_seconds)
