"""Lets a task reach a store as the driver does. Spark's Python workers lack Spark's settings."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from learn.errors import DataError
from orca.data import storage
from orca.data._stores import jvm, s3, store_of
from orca.data._stores.hadoop import HadoopStore
from orca.data.pandas._files import File

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_PREFIX = "spark.hadoop."


@dataclass(frozen=True)
class Access:
    """It travels with the tasks, as Hadoop's configuration does with Spark's own."""

    variables: dict[str, str | None] = field(default_factory=dict, repr=False)
    hadoop: dict[str, str] | None = field(default=None, repr=False)

    @staticmethod
    def to(file: File, sc: Any) -> Access:
        store = store_of(file.location)
        if isinstance(store, HadoopStore):
            given = (pair for pair in sc.getConf().getAll() if pair[0].startswith(_PREFIX))
            return Access(hadoop={key.removeprefix(_PREFIX): value for key, value in given})
        if not isinstance(store, s3.S3Store):
            return Access()
        found = s3.Access.to(file.location.host)
        place = {"AWS_ENDPOINT_URL_S3": found.endpoint, "AWS_REGION": found.region}
        keys = dict(zip(_KEYS, found.keys, strict=True)) if found.keys[0] else {}
        return Access({name: value for name, value in place.items() if value} | keys)

    @contextmanager
    def granted(self, file: File) -> Iterator[None]:
        if self.hadoop:
            configuration = jvm.own().configuration
            for key, value in self.hadoop.items():
                configuration.set(key, value)
        before = {name: os.environ.get(name) for name in self.variables}
        _set(self.variables)
        try:
            _check_is_here(file)
            yield
        finally:
            _set(before)  # the worker goes on to other tasks


def _check_is_here(file: File) -> None:
    if file.location.is_local and getattr(storage.entry(file.location), "size", None) != file.size:
        raise DataError(
            f"The executor on {socket.gethostname()} does not see {file} as the driver does. On a "
            "cluster, put the file on HDFS, on S3 or in a folder that every machine mounts. If it "
            "is being written, wait for that to end."
        )


def _set(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
