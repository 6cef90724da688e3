"""S3 through Hadoop's s3a connector, which obeys all of the session's `fs.s3a` settings."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from orca.data._storage.hadoop import CLOSE_SECONDS, HadoopStore, ask
from orca.data._storage.location import Location
from orca.data._storage.store import Content

CLASS = "org.apache.hadoop.fs.s3a.S3AFileSystem"


class S3AStore(HadoopStore):
    writes_whole = True
    advice = (
        "Spark's s3a connector made the request. Check the bucket, and the endpoint and "
        "credentials in the session's fs.s3a settings."
    )

    @cached_property
    def _files(self) -> Any:
        configuration = self._jvm.configuration
        settings = configuration.getPropsWithPrefix("fs.s3a.").toString()
        key = _ClientKey(self._jvm.gateway, self._location.host, settings, configuration)
        return _client(key)

    def write(self, file: Location, content: Content) -> None:
        stream = ask(lambda: self._files.create(self._path(file), True))
        try:
            uploaded = _counter(stream, "stream_write_total_data")
            self._send(content, stream, progress=uploaded)
        except BaseException:
            with suppress(OSError):  # closing the stream would publish what it has so far
                ask(lambda: stream.abort(), CLOSE_SECONDS)
            raise
        ask(lambda: stream.close(), progress=uploaded)  # most of the upload happens here

    def copy_permissions(self, old: Location, new: Location) -> None:
        """Objects have none."""

    def _path(self, location: Location) -> Any:
        return super()._path(replace(location, scheme="s3a"))


@dataclass(frozen=True)
class _ClientKey:
    gateway: Any
    bucket: str
    settings: str = field(repr=False)
    configuration: Any = field(compare=False)


@lru_cache(maxsize=64)
def _client(key: _ClientKey) -> Any:
    """Hadoop's own cache would keep the settings with which the bucket was first used."""
    java = key.gateway.jvm
    address = java.org.apache.hadoop.fs.Path("s3a", key.bucket, "/").toUri()
    return java.org.apache.hadoop.fs.FileSystem.newInstance(address, key.configuration)


def _counter(stream: Any, name: str) -> Callable[[], int]:
    return lambda: ask(lambda: stream.getIOStatistics().counters().get(name))
