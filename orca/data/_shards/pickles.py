"""Shards in Spark's own files of pickles, which the executors write and read."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

from learn.errors import ArgumentError, CheckpointError
from orca.data import storage
from orca.data._shards.contents import Contents, Holds
from orca.data._shards.stage import Stage, own_errors

if TYPE_CHECKING:
    from pyspark import RDD, SparkContext

FORMAT_VERSION = 1
_RECORD = "_orca.json"  # Hadoop passes over such a name. Orca's own folders have none


def save(stage: Stage, path: Any, batch_size: int, contents: Contents) -> None:
    folder = storage.resolve(path)
    if storage.entry(folder) is not None:
        raise ArgumentError(f"{folder.redacted} exists already. Remove it, or give another path.")
    address = storage.for_spark(folder)
    stage = stage.steady()
    record = {"format": FORMAT_VERSION, "holds": contents.kept(stage.survey()).value}
    with own_errors():
        stage.map(lambda shard: shard).rdd.saveAsPickleFile(address, batch_size)
    storage.write(folder / _RECORD, json.dumps(record).encode())


def load(sc: SparkContext, path: Any, min_partitions: int | None, *, trusted: bool) -> RDD:
    from pyspark import RDD
    from pyspark.serializers import BatchedSerializer

    from orca.data._shards.unpickling import PlainSerializer

    source = storage.resolve(path)
    _check_format(source)
    if storage.is_file(source):
        files = [source]
    else:
        found = storage.entries(source) if storage.is_folder(source) else []
        files = [entry.location for entry in found if entry.location.name.startswith("part-")]
    if not files:
        raise ArgumentError(f"{source.redacted} has no saved shards. Give a path from save_pickle.")
    # One by one, since Hadoop lists a folder in any order. It takes each for a glob, and has no
    # way to escape a comma.
    files.sort(key=lambda file: (len(file.name), file.name))
    addresses = map(storage.for_spark, files)
    globs = [re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", one).replace(",", "?") for one in addresses]
    rdd = sc.pickleFile(",".join(globs), min_partitions or 1)
    return rdd if trusted else RDD(rdd._jrdd, sc, BatchedSerializer(PlainSerializer()))


def holds(path: Any) -> Holds:
    return Holds(_record(storage.resolve(path)).get("holds", Holds.UNKNOWN))


def _record(folder: storage.Location) -> dict[str, Any]:
    has_record = storage.is_folder(folder) and storage.is_file(folder / _RECORD)
    return json.loads(storage.read(folder / _RECORD)) if has_record else {}


def _check_format(folder: storage.Location) -> None:
    if _record(folder).get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder.redacted} was saved by a newer orca. Upgrade orca to load it."
        )
