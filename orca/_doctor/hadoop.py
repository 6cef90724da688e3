"""Checks the Hadoop configuration that Spark would read. It prints no values except addresses."""

import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from orca._doctor.findings import Finding, Status

_VARIABLES = ("HADOOP_CONF_DIR", "YARN_CONF_DIR")
_CORE, _HDFS, _YARN = "core-site.xml", "hdfs-site.xml", "yarn-site.xml"
_RESOURCE_MANAGER = ("yarn.resourcemanager.address", "yarn.resourcemanager.hostname")
_REMEDY = "Copy the cluster's client configuration there, or unset the variable."


def configuration() -> Iterator[Finding]:
    folders = {name: Path(value) for name in _VARIABLES if (value := os.environ.get(name))}
    if not folders:
        yield Finding(
            Status.ABSENT,
            f"To use YARN or HDFS, set HADOOP_CONF_DIR to the folder with {_CORE} and {_YARN}.",
        )
        return
    files: dict[str, Path] = {}
    for name, folder in folders.items():
        present = [file for file in (_CORE, _HDFS, _YARN) if os.path.exists(folder / file)]
        # Both folders are on the class path, where the first file with a given name wins.
        files = {file: folder / file for file in present} | files
        if present:
            yield Finding(Status.OK, f"{name}={folder} has {', '.join(present)}")
        else:
            fault = f"has no {_CORE} or {_YARN}" if os.path.isdir(folder) else "is not a folder"
            yield Finding(Status.WARNING, f"{name}={folder} {fault}. {_REMEDY}")
    values: dict[str, str] = {}
    all_read = True
    for file, path in files.items():
        try:
            values |= _properties(path)
        except (OSError, ElementTree.ParseError) as error:
            all_read = False
            # Even a local Spark reads core-site.xml.
            status = Status.ERROR if file == _CORE else Status.WARNING
            yield Finding(status, f"{path} cannot be read ({error}). Repair it, or copy it again.")
    if files and all_read:
        yield from _addresses(values)


def _properties(path: Path) -> dict[str, str]:
    entries = ElementTree.parse(path).iter("property")
    return {_field(entry, "name"): _field(entry, "value") for entry in entries}


def _field(entry: ElementTree.Element, name: str) -> str:
    return entry.findtext(name, entry.get(name, "")).strip()


def _addresses(values: dict[str, str]) -> Iterator[Finding]:
    default = values.get("fs.defaultFS") or values.get("fs.default.name") or "file:///"
    yield Finding(Status.OK, f"The default file system is {default}")
    # With high availability, there is a key for each manager, with its id as a suffix.
    keys = [key for prefix in _RESOURCE_MANAGER for key in values if key.startswith(prefix)]
    if keys:
        managers = ", ".join(values[key] for key in keys)
        yield Finding(Status.OK, f"YARN's ResourceManager is at {managers}")
    else:
        yield Finding(Status.ABSENT, f"To use YARN, set {_RESOURCE_MANAGER[1]} in {_YARN}.")
    if values.get("hadoop.security.authentication", "").lower() == "kerberos":
        yield Finding(Status.OK, "Kerberos is on: run `kinit` before starting Spark.")
