"""HDFS, and any other file system of Hadoop's, through its Java client. It needs no libhdfs."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from orca.data._storage import jvm
from orca.data._storage.location import Location
from orca.data._storage.replacing import replace_all
from orca.data._storage.store import DAMAGED, PIECE_BYTES, Content, Entry, Store, pieces
from orca.data._storage.task_jvm import TaskJvmSettings
from orca.data._storage.waiting import patience, within

_T = TypeVar("_T")
_Progress = Callable[[], int] | None
_ALWAYS = ("hdfs", "viewfs", "webhdfs", "swebhdfs", "ofs", "o3fs")
_NEVER = ("http", "https", "ftp", "sftp")  # fsspec's clients for these are the more complete
_HDFS = "org.apache.hadoop.hdfs.DistributedFileSystem"
CLOSE_SECONDS = 2
# HDFS also calls a block missing when its DataNodes do not answer, but then it lists them.
_DAMAGE = re.compile(r"ChecksumException: |BlockMissingException: .*Block locations: Dead nodes:")


def serves(scheme: str) -> bool:
    """Also any scheme for which the running Spark has a connector, and so the credentials."""
    return scheme in _ALWAYS or (scheme not in _NEVER and connector(scheme) is not None)


def connector(scheme: str, within_jvm: jvm.Jvm | None = None) -> str | None:
    """Returns the name of the class that serves the scheme, by default in the running Spark."""
    if (found := within_jvm or ask(jvm.of_spark)) is None:
        return None
    java = found.gateway.jvm
    systems = ask(lambda: java.org.apache.hadoop.fs.FileSystem)
    try:
        return ask(lambda: systems.getFileSystemClass(scheme, found.configuration).getName())
    except TimeoutError:
        raise
    except OSError:
        return None


class HadoopStore(Store):
    """Bytes cross in a scratch file, a piece at a time: py4j would send them as text."""

    advice = (
        "If the store was not reached, check the NameNode's address and that it runs. An address "
        "with no host, or with a nameservice, needs HADOOP_CONF_DIR."
    )

    def __init__(self, location: Location, within_jvm: jvm.Jvm | None = None) -> None:
        self._jvm = within_jvm or ask(jvm.of_spark) or jvm.own()
        self._java = self._jvm.gateway.jvm
        self._hadoop = self._java.org.apache.hadoop.fs
        self._location = location

    @cached_property
    def _files(self) -> Any:
        """For use within `ask`. Hadoop shares it with Spark, so it is never closed."""
        return self._path(self._location).getFileSystem(self._jvm.configuration)

    def entry(self, location: Location) -> Entry | None:
        try:
            return ask(lambda: _entry(location, self._files.getFileStatus(self._path(location))))
        except FileNotFoundError:
            return None

    def entries(self, folder: Location) -> list[Entry]:
        statuses = ask(lambda: self._files.listStatus(self._path(folder)))
        with _in_python_terms():  # these are in the JVM's memory, so nothing waits
            return [_entry(folder / status.getPath().getName(), status) for status in statuses]

    def read(self, file: Location) -> Iterator[bytes]:
        def next_piece() -> int:
            sink = self._java.java.io.FileOutputStream(scratch.name)
            try:
                return commons.IOUtils.copyLarge(stream, sink, 0, PIECE_BYTES)
            finally:
                sink.close()

        commons = self._java.org.apache.commons.io
        stream = ask(lambda: self._files.open(self._path(file)))
        with _closing(stream), tempfile.NamedTemporaryFile(prefix="orca-") as scratch:
            while ask(next_piece):
                yield Path(scratch.name).read_bytes()

    def write(self, file: Location, content: Content) -> None:
        stream = ask(lambda: self._files.create(self._path(file), True))
        with _closing(stream):
            self._send(content, stream)

    def move(self, file: Location, target: Location) -> None:
        if ask(lambda: self._moved_by_hdfs(file, target)):
            return
        if self.entry(target) is not None:  # the others would refuse, or delete it first
            replace_all(self, {target: file}, set_aside=[target])
        elif not ask(lambda: self._files.rename(self._path(file), self._path(target))):
            raise OSError(f"the store refused to rename {file.name}")

    def make_folder(self, folder: Location) -> None:
        if not ask(lambda: self._files.mkdirs(self._path(folder))):
            raise OSError("the store refused to make the folder")

    def remove_file(self, file: Location) -> None:
        self._remove(file, recursive=False)

    def remove_folder(self, folder: Location) -> None:
        self._remove(folder, recursive=True)

    def copy_permissions(self, old: Location, new: Location) -> None:
        status = ask(lambda: self._files.getFileStatus(self._path(old)))
        with suppress(OSError):  # not every store has any
            ask(lambda: self._files.setPermission(self._path(new), status.getPermission()))

    def factory_for_tasks(self) -> Callable[[], Store]:
        settings = ask(lambda: TaskJvmSettings.of(self._jvm, self._files))
        scheme = ask(lambda: self._path(self._location).toUri().getScheme())
        return partial(self._in_task, replace(self._location, scheme=scheme), settings)

    @classmethod
    def _in_task(cls, location: Location, settings: TaskJvmSettings) -> Store:
        configured = ask(partial(settings.applied_to, settings.start()))
        if connector(location.scheme, configured) is None:
            raise OSError(
                f"it lacks the driver's connector for {location.scheme}://. Give Spark the "
                "connector's jars in spark.jars, spark.jars.packages or "
                "spark.executor.extraClassPath"
            )
        return cls(location, configured)

    def _send(self, content: Content, stream: Any, progress: _Progress = None) -> None:
        def send_piece() -> None:
            piece = self._java.java.io.File(scratch.name)
            self._java.org.apache.commons.io.FileUtils.copyFile(piece, stream)

        with tempfile.NamedTemporaryFile(prefix="orca-") as scratch:
            for piece in pieces(content):
                Path(scratch.name).write_bytes(piece)
                ask(send_piece, progress=progress)

    def _remove(self, location: Location, *, recursive: bool) -> None:
        removed = ask(lambda: self._files.delete(self._path(location), recursive))
        if not removed and self.entry(location) is not None:
            raise OSError("the store refused to delete it")

    def _moved_by_hdfs(self, file: Location, target: Location) -> bool:
        """HDFS replaces a file in one step, also when it is behind a viewfs mount."""
        source = self._files.resolvePath(self._path(file))
        if source.toUri().getScheme() != "hdfs":
            return False
        files = source.getFileSystem(self._jvm.configuration)
        if not self._java.py4j.reflection.TypeUtil.isInstanceOf(_HDFS, files):
            return False
        rename = self._hadoop.Options.Rename
        options = self._jvm.gateway.new_array(rename, 1)
        options[0] = rename.OVERWRITE
        name = self._hadoop.Path(None, None, target.name)
        files.rename(source, self._hadoop.Path(source.getParent(), name), options)
        return True

    def _path(self, location: Location) -> Any:
        """From its parts, so that Hadoop parses nothing."""
        return self._hadoop.Path(location.scheme, location.host or None, location.path)


def ask(step: Callable[[], _T], seconds: float | None = None, progress: _Progress = None) -> _T:
    """What a step in the JVM gives, or an OSError."""

    def run() -> _T:
        with _in_python_terms():
            return step()

    return within(seconds or patience(), run, progress)


def _entry(location: Location, status: Any) -> Entry:
    return Entry(location, status.isDirectory(), status.getLen())


@contextmanager
def _closing(stream: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(OSError):
            ask(lambda: stream.close(), CLOSE_SECONDS)
        raise
    ask(lambda: stream.close())


@contextmanager
def _in_python_terms() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # pyspark hooks into py4j, and raises errors of its own while it handles Java's.
        first: BaseException = error
        while first.__context__ is not None and not hasattr(first, "java_exception"):
            first = first.__context__
        if not hasattr(first, "java_exception"):
            raise OSError(f"the JVM did not answer: {error}") from None
        kind, _, message = first.java_exception.toString().partition(": ")
        message = f"{kind.rpartition('.')[2]}: {message.partition(chr(10))[0]}"
        if _DAMAGE.match(message):
            raise OSError(DAMAGED, message) from None
        is_missing = kind == "java.io.FileNotFoundException"
        raise (FileNotFoundError if is_missing else OSError)(message) from None
