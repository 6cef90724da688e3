"""Implements `Store` on Hadoop's Java `FileSystem` class."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from orca.data._storage.atomic_write import replace_all
from orca.data._storage.hadoop.jvm import Jvm, call, translate_errors
from orca.data._storage.hadoop.task_jvm import TaskJvmSettings
from orca.data._storage.location import Location
from orca.data._storage.store import CHUNK_BYTES, Content, Entry, Store, chunks
from orca.data._storage.timeouts import ProgressCounter

# How long closing a stream may take after a failure, when the store may be unreachable.
CLOSE_AFTER_FAILURE_SECONDS = 2
_HDFS_CLASS = "org.apache.hadoop.hdfs.DistributedFileSystem"


class HadoopStore(Store):
    """Serves HDFS, or any other scheme for which the JVM has a connector.

    Each chunk passes between Python and the JVM in a temporary file, since py4j would encode it
    as text. Anything that may wait for the network runs inside `call`, which applies the timeout.
    """

    error_hint = (
        "If the store was not reached, check the NameNode's address and that it runs. An address "
        "with no host, or with a nameservice, needs HADOOP_CONF_DIR."
    )

    def __init__(self, location: Location, jvm: Jvm) -> None:
        self._location = location
        self._jvm = jvm
        self._java = jvm.gateway.jvm
        self._hadoop = self._java.org.apache.hadoop.fs

    @cached_property
    def _fs(self) -> Any:
        """Returns the Java FileSystem. Hadoop shares it with Spark, so it is never closed."""
        return self._path(self._location).getFileSystem(self._jvm.configuration)

    def entry(self, location: Location) -> Entry | None:
        try:
            return call(lambda: _entry(location, self._fs.getFileStatus(self._path(location))))
        except FileNotFoundError:
            return None

    def entries(self, folder: Location) -> list[Entry]:
        statuses = call(lambda: self._fs.listStatus(self._path(folder)))
        with translate_errors():  # The statuses are in the JVM's memory, so no timeout is needed.
            return [_entry(folder / status.getPath().getName(), status) for status in statuses]

    def read(self, file: Location) -> Iterator[bytes]:
        def copy_next_chunk() -> int:
            sink = self._java.java.io.FileOutputStream(buffer.name)
            try:
                return commons_io.IOUtils.copyLarge(stream, sink, 0, CHUNK_BYTES)
            finally:
                sink.close()

        commons_io = self._java.org.apache.commons.io
        stream = call(lambda: self._fs.open(self._path(file)))
        with _closing(stream), tempfile.NamedTemporaryFile(prefix="orca-") as buffer:
            while call(copy_next_chunk):
                yield Path(buffer.name).read_bytes()

    def write(self, file: Location, content: Content) -> None:
        stream = call(lambda: self._fs.create(self._path(file), True))
        with _closing(stream):
            self._write_to(stream, content)

    def move(self, file: Location, target: Location) -> None:
        if call(lambda: self._try_hdfs_rename(file, target)):
            return
        # Other connectors refuse to rename onto an existing file, or delete that file first.
        if self.entry(target) is not None:
            replace_all(self, {target: file}, back_up=[target])
        elif not call(lambda: self._fs.rename(self._path(file), self._path(target))):
            raise OSError(f"the store refused to rename {file.name}")

    def make_folder(self, folder: Location) -> None:
        if not call(lambda: self._fs.mkdirs(self._path(folder))):
            raise OSError("the store refused to make the folder")

    def remove_file(self, file: Location) -> None:
        self._remove(file, recursive=False)

    def remove_folder(self, folder: Location) -> None:
        self._remove(folder, recursive=True)

    def copy_permissions(self, source: Location, target: Location) -> None:
        status = call(lambda: self._fs.getFileStatus(self._path(source)))
        with suppress(OSError):  # Not every connector supports permissions.
            call(lambda: self._fs.setPermission(self._path(target), status.getPermission()))

    def factory_for_tasks(self) -> Callable[[], Store]:
        settings = call(lambda: TaskJvmSettings.of(self._jvm, self._fs))
        # S3AStore serves s3:// under the scheme s3a://, whose connector the task must look for.
        scheme = call(lambda: self._path(self._location).toUri().getScheme())
        return partial(self._open_in_task, replace(self._location, scheme=scheme), settings)

    @classmethod
    def _open_in_task(cls, location: Location, settings: TaskJvmSettings) -> Store:
        jvm = settings.start_jvm()
        if jvm.connector_class(location.scheme) is None:
            raise OSError(
                f"it lacks the driver's connector for {location.scheme}://. Give Spark the "
                "connector's jars in spark.jars, spark.jars.packages or "
                "spark.executor.extraClassPath"
            )
        return cls(location, jvm)

    def _write_to(
        self, stream: Any, content: Content, progress: ProgressCounter | None = None
    ) -> None:
        def copy_chunk() -> None:
            source = self._java.java.io.File(buffer.name)
            self._java.org.apache.commons.io.FileUtils.copyFile(source, stream)

        with tempfile.NamedTemporaryFile(prefix="orca-") as buffer:
            for chunk in chunks(content):
                Path(buffer.name).write_bytes(chunk)
                call(copy_chunk, progress=progress)

    def _remove(self, location: Location, *, recursive: bool) -> None:
        was_removed = call(lambda: self._fs.delete(self._path(location), recursive))
        if not was_removed and self.entry(location) is not None:
            raise OSError("the store refused to delete it")

    def _try_hdfs_rename(self, file: Location, target: Location) -> bool:
        """Replaces the target in one step, or returns False if the file is not on HDFS.

        A file behind a viewfs mount counts as being on HDFS if the mount leads there.
        """
        source = self._fs.resolvePath(self._path(file))
        if source.toUri().getScheme() != "hdfs":
            return False
        hdfs = source.getFileSystem(self._jvm.configuration)
        if not self._java.py4j.reflection.TypeUtil.isInstanceOf(_HDFS_CLASS, hdfs):
            return False
        rename_option = self._hadoop.Options.Rename
        options = self._jvm.gateway.new_array(rename_option, 1)
        options[0] = rename_option.OVERWRITE
        name = self._hadoop.Path(None, None, target.name)
        hdfs.rename(source, self._hadoop.Path(source.getParent(), name), options)
        return True

    def _path(self, location: Location) -> Any:
        """Builds Hadoop's Path from its parts, so that Hadoop does not parse the name as a URI."""
        return self._hadoop.Path(location.scheme, location.host or None, location.path)


def _entry(location: Location, status: Any) -> Entry:
    return Entry(location, status.isDirectory(), status.getLen())


@contextmanager
def _closing(stream: Any) -> Iterator[None]:
    """Closes a Java stream after the block, without letting that hide the block's own error."""
    try:
        yield
    except BaseException:
        with suppress(OSError):
            call(lambda: stream.close(), CLOSE_AFTER_FAILURE_SECONDS)
        raise
    call(lambda: stream.close())
