"""Reaches S3 through Hadoop's s3a connector, which applies all the session's `fs.s3a` settings."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from orca.data._storage.hadoop.jvm import call
from orca.data._storage.hadoop.store import CLOSE_AFTER_FAILURE_SECONDS, HadoopStore
from orca.data._storage.location import Location
from orca.data._storage.store import Content

S3A_CONNECTOR_CLASS = "org.apache.hadoop.fs.s3a.S3AFileSystem"


class S3AStore(HadoopStore):
    has_atomic_writes = True
    error_hint = (
        "Spark's s3a connector made the request. Check the bucket, and the endpoint and "
        "credentials in the session's fs.s3a settings."
    )

    @cached_property
    def _fs(self) -> Any:
        configuration = self._jvm.configuration
        settings = configuration.getPropsWithPrefix("fs.s3a.").toString()
        key = _CacheKey(self._jvm.gateway, self._location.host, settings, configuration)
        return _file_system(key)

    def write(self, file: Location, content: Content) -> None:
        stream = call(lambda: self._fs.create(self._path(file), True))
        progress = partial(_uploaded_bytes, stream)
        try:
            self._write_to(stream, content, progress)
        except BaseException:
            with suppress(OSError):  # Closing the stream instead would publish a partial object.
                call(lambda: stream.abort(), CLOSE_AFTER_FAILURE_SECONDS)
            raise
        call(lambda: stream.close(), progress=progress)  # Most of the upload happens here.

    def copy_permissions(self, source: Location, target: Location) -> None:
        """Does nothing, since S3's objects have no file permissions."""

    def _path(self, location: Location) -> Any:
        return super()._path(replace(location, scheme="s3a"))


@dataclass(frozen=True)
class _CacheKey:
    gateway: Any
    bucket: str
    settings: str = field(repr=False)
    configuration: Any = field(compare=False)


@lru_cache(maxsize=64)
def _file_system(key: _CacheKey) -> Any:
    """Returns a Java FileSystem for this bucket and these settings.

    Hadoop's own cache is bypassed, since it keeps the settings with which a bucket was first used.
    """
    hadoop = key.gateway.jvm.org.apache.hadoop.fs
    address = hadoop.Path("s3a", key.bucket, "/").toUri()
    return hadoop.FileSystem.newInstance(address, key.configuration)


def _uploaded_bytes(stream: Any) -> int:
    return call(lambda: stream.getIOStatistics().counters().get("stream_write_total_data"))
