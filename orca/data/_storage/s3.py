"""S3 and the servers that imitate it, through Arrow's client. It needs no jars, and no JVM."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from learn.errors import ArgumentError
from orca.data._storage.location import Location
from orca.data._storage.s3_settings import ADD_THE_CONNECTOR, S3Settings, default_region
from orca.data._storage.store import PIECE_BYTES, Content, Entry, Store
from orca.data._storage.waiting import patience, within

_T = TypeVar("_T")
_ATTEMPTS = 3
_QUEUED_BYTES = 64 << 20
_CONNECT_SECONDS = 5


class S3Store(Store):
    writes_whole = True

    def __init__(self, settings: S3Settings) -> None:
        self._settings = settings
        self._refuse(settings.unsupported)
        self.advice = (
            f"Check the bucket, the endpoint ({settings.endpoint or 'AWS'}) and the credentials. "
            "They come from the driver's fs.s3a settings in Spark, else from "
            "AWS_ENDPOINT_URL and AWS's usual variables and files."
        )

    @cached_property
    def _client(self) -> fs.S3FileSystem:
        return _ask(partial(_client, self._settings, patience(), os.getpid()))

    def entry(self, location: Location) -> Entry | None:
        return _entry(location, _ask(partial(self._client.get_file_info, _key(location))))

    def entries(self, folder: Location) -> list[Entry]:
        found = _ask(partial(self._client.get_file_info, fs.FileSelector(_key(folder))))
        return list(filter(None, (_entry(folder / info.base_name, info) for info in found)))

    def read(self, file: Location) -> Iterator[bytes]:
        with _ask(partial(self._client.open_input_file, _key(file))) as stream:
            while piece := _ask(partial(stream.read, PIECE_BYTES)):
                yield piece

    def write(self, file: Location, content: Content) -> None:
        self._refuse(self._settings.unsupported_in_writes)
        if isinstance(content, bytes):
            _ask(partial(self._upload, file, content))
            return
        with tempfile.NamedTemporaryFile(prefix="orca-") as spool:
            spool.writelines(content)
            spool.flush()
            with pa.memory_map(spool.name) as mapped:
                _ask(partial(self._upload, file, mapped.read_buffer()))

    def move(self, file: Location, target: Location) -> None:
        _ask(partial(self._client.move, _key(file), _key(target)))

    def make_folder(self, folder: Location) -> None:
        self._refuse(self._settings.unsupported_in_writes)
        _ask(partial(self._client.create_dir, _key(folder)))

    def remove_file(self, file: Location) -> None:
        _ask(partial(self._client.delete_file, _key(file)))

    def remove_folder(self, folder: Location) -> None:
        _ask(partial(self._client.delete_dir, _key(folder)))

    def factory_for_tasks(self) -> Callable[[], Store]:
        return partial(S3Store, self._settings)

    def _refuse(self, names: tuple[str, ...]) -> None:
        if names:
            raise ArgumentError(
                f"The Spark session sets {' and '.join(names)}, which only its s3a connector can "
                f"apply to the bucket {self._settings.bucket}. {ADD_THE_CONNECTOR}. If the bucket "
                "does not need those settings, unset them."
            )

    def _upload(self, file: Location, content: Any) -> None:
        # In a thread that Ctrl-C does not reach: Arrow's stream has no abort,
        # and publishes what it has when it is dropped. It would choose a compression by the name.
        with self._client.open_output_stream(_key(file), compression=None) as stream:
            for start in range(0, len(content), _QUEUED_BYTES):
                if start:
                    stream.flush()  # Arrow would queue a copy of all of it
                stream.write(memoryview(content)[start : start + _QUEUED_BYTES])


@lru_cache(maxsize=16)
def _client(settings: S3Settings, seconds: float, process: int) -> fs.S3FileSystem:
    """`process` keeps a fork off its parent's connections."""
    scheme, _, endpoint = (settings.endpoint or "https://").rstrip().partition("://")
    key, secret, token = settings.keys
    return fs.S3FileSystem(
        access_key=key,
        secret_key=secret,
        session_token=token,
        region=settings.region or _region(settings.bucket),
        scheme=scheme,
        endpoint_override=endpoint.rstrip("/") or None,
        connect_timeout=min(_CONNECT_SECONDS, seconds / _ATTEMPTS),
        request_timeout=max(1, seconds / _ATTEMPTS),  # of silence, not of a whole transfer
        retry_strategy=fs.AwsStandardS3RetryStrategy(_ATTEMPTS),
        background_writes=True,  # only so does a part that failed keep the rest unpublished
        allow_delayed_open=True,  # one request for a small file
    )


def _region(bucket: str) -> str:
    with suppress(OSError):  # a private network may reach only its own region
        return fs.resolve_s3_region(bucket)
    return default_region()


def _ask(step: Callable[[], _T]) -> _T:
    """The client bounds its own waits, and it alone knows whether an upload moves."""
    try:
        return within(None, step)
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT)) from None
    except pa.ArrowException as error:
        raise OSError(str(error)) from None


def _key(location: Location) -> str:
    return f"{location.host}{location.path}".rstrip("/")


def _entry(location: Location, info: fs.FileInfo) -> Entry | None:
    if info.type == fs.FileType.NotFound:
        return None
    return Entry(location, info.type == fs.FileType.Directory, info.size or 0)
