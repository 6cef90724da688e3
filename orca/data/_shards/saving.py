"""Saves and loads shards as Spark's pickle files, which the executors write and read."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from learn.errors import ArgumentError
from learn.state.archive import FileFormat
from orca.data import storage
from orca.data._shards.shard_rdd import ShardKind, ShardRDD
from orca.data._shards.task_errors import reraise_task_errors

if TYPE_CHECKING:
    from pyspark import SparkContext

FORMAT = FileFormat(version=1, remedy="Save the shards again.")
# Hadoop ignores a file whose name starts with "_". Folders that BigDL Orca saved do not have it.
_HEADER_FILE = "_orca.json"


def save(shards: ShardRDD, path: Any, batch_size: int) -> None:
    from pyspark.serializers import BatchedSerializer

    from orca.data._shards.unpickling import StoredSerializer

    folder = storage.resolve(path)
    if storage.entry(folder) is not None:
        raise ArgumentError(f"{folder.redacted} exists already. Remove it, or give another path.")
    address = storage.for_spark(folder)
    shards = shards.with_cache()
    header = {**FORMAT.header(), "holds": shards.kind().value}
    serializer = BatchedSerializer(StoredSerializer(), batch_size)
    with reraise_task_errors():
        # This is the body of saveAsPickleFile, which has no argument for another pickler.
        shards.rdd._reserialize(serializer)._jrdd.saveAsObjectFile(address)
    storage.write(folder / _HEADER_FILE, json.dumps(header).encode())


def load(sc: SparkContext, path: Any, min_partitions: int | None, *, trusted: bool) -> ShardRDD:
    from pyspark import RDD
    from pyspark.serializers import BatchedSerializer

    from orca.data._shards.unpickling import RestrictedSerializer

    source = storage.resolve(path)
    kind = _read_header(source)
    # The files are named one by one, because Hadoop lists a folder in any order.
    patterns = [_to_glob(storage.for_spark(file)) for file in _part_files(source)]
    rdd = sc.pickleFile(",".join(patterns), min_partitions or 1)
    if not trusted:
        # PySpark has no public way to read a file with another unpickler.
        rdd = RDD(rdd._jrdd, sc, BatchedSerializer(RestrictedSerializer()))
    return ShardRDD(rdd, origin=kind)


def _read_header(source: storage.Location) -> ShardKind:
    """Checks the version of saved shards, and returns their kind."""
    file = source / _HEADER_FILE
    if not (storage.is_folder(source) and storage.is_file(file)):
        return ShardKind.UNKNOWN
    with FORMAT.reading(file.redacted):
        header = json.loads(storage.read(file))
        FORMAT.check_version(header, source.redacted)
        return ShardKind(header.get("holds", ShardKind.UNKNOWN))


def _part_files(source: storage.Location) -> list[storage.Location]:
    """Returns the files of the partitions, in the order of their numbers."""
    if storage.is_file(source):
        return [source]
    entries = storage.entries(source) if storage.is_folder(source) else []
    files = [entry.location for entry in entries if entry.location.name.startswith("part-")]
    if not files:
        raise ArgumentError(
            f"{source.redacted} has no saved shards. Give the path of a folder that save_pickle "
            "wrote."
        )
    return sorted(files, key=lambda file: (len(file.name), file.name))


def _to_glob(address: str) -> str:
    """Escapes an address for Hadoop, which takes it as a glob. A comma cannot be escaped."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", address).replace(",", "?")
