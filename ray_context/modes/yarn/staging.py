"""The user's folder `.orca` in the cluster's file system: kept archives, and each run's files."""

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
_SLOWEST_BYTES_A_SECOND = 1 << 20
_OURS = re.compile(r"(environment|editable|spark|orca)-[0-9a-f]+")
_T = TypeVar("_T")


class Store:
    def __init__(self, hadoop: Hadoop, run: str) -> None:
        self._hadoop = hadoop
        self._fs, self._root = self._ask(self._open, "Hadoop's file system cannot be written")
        self._run = hadoop.path(self._root, run)

    @property
    def run_folder(self) -> str:
        return self._run.toString()

    def kept(self, bundle: Bundle) -> str:
        """The URI of its archive, which is uploaded unless an earlier run did that.

        NodeManagers keep what they have unpacked while the file's time stays the same. So the
        time of its last use is on a folder around it.
        """
        folder = self._hadoop.path(self._root, bundle.name)
        path = self._hadoop.path(folder, f"{bundle.name}.tar")

        def claim() -> bool:
            self._fs.mkdirs(folder)
            self._fs.setTimes(folder, self._hadoop.jvm.System.currentTimeMillis(), -1)
            return self._fs.exists(path)

        if not self._ask(claim, f"{folder.toString()} cannot be written"):
            say(f"Packing {bundle.title}. It is kept for later runs in {folder.toString()}")
            self._upload(bundle, path)
        return path.toUri().toString()

    def read(self, name: str, start: int) -> bytes:
        """What has been added to a file of this run from `start` on, up to a few MiB."""
        path = self._hadoop.path(self._run, name)

        def read() -> bytes:
            if not self._fs.exists(path):
                return b""
            stream = self._fs.open(path)
            try:
                stream.seek(start)
                size = min(stream.available(), 4 << 20)
                tools = self._hadoop.jvm.org.apache.commons.io.IOUtils
                return bytes(tools.readFully(stream, size)) if size > 0 else b""
            finally:
                stream.close()

        return self._ask(read, f"{name} cannot be read")

    def prune(self, before: float) -> None:
        """Removes the archives, and the files of killed runs, that were long unused by then."""

        def prune() -> None:
            for entry in self._fs.listStatus(self._root):
                is_old = 0 < entry.getModificationTime() / 1000 < before - KEPT_SECONDS
                if is_old and _OURS.fullmatch(entry.getPath().getName()):
                    self._fs.delete(entry.getPath(), True)

        with suppress(ContextError):  # the next run tries again
            self._ask(prune, "")

    def close(self) -> None:
        with suppress(ContextError):  # it is pruned in time
            self._ask(lambda: self._fs.delete(self._run, True), "")

    def _open(self) -> tuple[Any, Any]:
        hadoop = self._hadoop
        classes = hadoop.jvm.org.apache.hadoop
        if staging := hadoop.spark_conf.get(STAGING):
            user = classes.security.UserGroupInformation.getCurrentUser().getShortUserName()
            home = hadoop.path(staging, user)  # as Spark has it
        else:
            home = classes.fs.FileSystem.get(hadoop.configuration).getHomeDirectory()
        fs = home.getFileSystem(hadoop.configuration)
        root = fs.makeQualified(hadoop.path(home, ".orca"))
        fs.mkdirs(home)
        fs.mkdirs(root, classes.fs.permission.FsPermission("700"))
        return fs, root

    def _upload(self, bundle: Bundle, path: Any) -> None:
        jvm = self._hadoop.jvm
        unfinished = self._hadoop.path(self._run, f"{uuid.uuid4().hex}.tar")

        def upload(source: str) -> bool:
            streams = jvm.java.io.FileInputStream(source), self._fs.create(unfinished)
            jvm.org.apache.hadoop.io.IOUtils.copyBytes(*streams, 1 << 20, True)
            # Another driver may have been quicker, and its containers rely on its file's time.
            return (
                self._fs.exists(path) or self._fs.rename(unfinished, path) or self._fs.exists(path)
            )

        try:
            with tempfile.TemporaryFile() as file:  # has no name, so even a kill leaves nothing
                bundle.write(file)
                source = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                failure = f"Could not upload {bundle.title}"
                seconds = file.tell() / _SLOWEST_BYTES_A_SECOND
                if not self._ask(lambda: upload(source), failure, seconds):
                    raise ContextError(f"{failure}: it could not be renamed to {path.toString()}.")
        except OSError as error:
            raise ContextError(
                f"Could not pack {bundle.title} in {tempfile.gettempdir()}: {error}. If that is "
                "full, set TMPDIR to a folder with room."
            ) from error

    def _ask(self, call: Callable[[], _T], failure: str, longer_by: float = 0.0) -> _T:
        remedy = (
            "Check fs.defaultFS in core-site.xml, and that the user (hadoop_user_name=) has a home "
            f'folder with room there, or name another folder by conf={{"{STAGING}": ...}}.'
        )
        return self._hadoop.ask(call, failure, remedy, longer_by)
